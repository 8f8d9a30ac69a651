"""Brings a matrix into adamk's packed layout, on the device: by rounding, or from a checkpoint's own layout."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from adamk.checkpoint.quantisation.matrices import StoredMatrix
from adamk.errors import InputError
from adamk.graph.codecs import BLOCK_COLUMNS, WeightFormat, fp4
from adamk.graph.codecs.packing import SCALE_TYPES, Quantised, pack, row_pieces

_FP8_MOST = 448.0
_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1
"""Of a float32."""
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def quantise(matrix: Tensor, form: WeightFormat) -> Quantised:
    """Codes are chosen for the scales as they are stored, so the scales' rounding adds no error."""
    if form.is_fp4:
        return _to_fp4(matrix, form)
    rows, columns = matrix.shape
    size = form.group or columns
    groups = functional.pad(matrix.float(), (0, -columns % size)).view(rows, -1, size)
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    top = (1 << form.bits) - 1
    reach = 2 * torch.maximum(-low, high) if form.symmetric else high - low
    scales = _rounded_up(reach / (2 * _FP8_MOST if form.codes == "fp8" else top), SCALE_TYPES[form.scale_type])
    steps = scales.float().masked_fill(scales == 0, 1)
    zeros = None if form.symmetric else (-low / steps).round_().clamp_(0, top)
    if form.codes == "fp8":
        codes = (groups / steps).clamp_(-_FP8_MOST, _FP8_MOST).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = (groups / steps).round_().add_(1 << form.bits - 1 if zeros is None else zeros).clamp_(0, top).byte()
    return Quantised(codes.view(rows, -1)[:, :columns], scales[..., 0], None if zeros is None else zeros[..., 0])


def _to_fp4(matrix: Tensor, form: WeightFormat) -> Quantised:
    (rows, columns), size = matrix.shape, BLOCK_COLUMNS if form.block_bytes else form.group
    groups = functional.pad(matrix.float(), (0, -columns % size)).view(rows, -1, size)
    reach, blocks = groups.abs().amax(-1) / fp4.LARGEST, None
    if form.block_bytes:
        scales = reach.amax(-1, keepdim=True) / _FP8_MOST
        blocks = (reach / scales.masked_fill(scales == 0, 1)).clamp_(max=_FP8_MOST).to(torch.float8_e4m3fn).half()
        steps = scales * blocks
    else:
        # Adding a full mantissa rounds up to a power of two, and leaves a scale that is not finite so.
        bits = reach.nan_to_num(torch.inf, torch.inf).view(torch.int32)
        steps = scales = (bits + _MANTISSA & ~_MANTISSA).view(torch.float32)
    codes = fp4.nearest_codes(groups / steps.masked_fill(steps == 0, 1)[..., None])
    return Quantised(codes.view(rows, -1)[:, :columns], scales, None, blocks)


def quantise_packed(matrix: Tensor, form: WeightFormat, device: torch.device | str | None = None) -> Tensor:
    """Quantises and packs on `device`, by default the matrix's own, some rows at a time. It may be a stack."""
    matrix = matrix.flatten(0, -2)
    packed = torch.empty(form.stored_shape(*matrix.shape), dtype=torch.uint8, device=device or matrix.device)
    for rows, slabs in row_pieces(matrix.shape, packed.device):
        packed[slabs] = pack(quantise(matrix[rows].to(packed.device), form), form)
    return packed


def _rounded_up(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A scale that was rounded down would clip its group's largest weight."""
    nearest = scales.to(dtype)
    bits = nearest.view(torch.int32 if dtype == torch.float32 else torch.int16)
    return (bits + (nearest.float() < scales)).view(dtype)


def repack(
    matrix: StoredMatrix, parts: Mapping[str, Tensor], form: WeightFormat, order: Tensor | None, label: str
) -> Tensor:
    """`parts` are the matrix's tensors as stored, by their fields. `order` must sort its columns by group."""
    where, device = f"{label}: '{matrix.module}'", parts["codes"].device
    scales = _spread(_scales(matrix, parts["scales"], form, where), matrix, form)
    blocks = _blocks(parts["blocks"], where) if "blocks" in parts else None
    middle = torch.full((), 1 << form.bits - 1, device=device)
    points = _zeros(matrix, parts["zeros"], where) if "zeros" in parts else middle
    zeros = None if form.symmetric else _spread(points, matrix, form)
    if parts["codes"].dtype == torch.int8 and form.bits == 4 and ((parts["codes"] < -8) | (parts["codes"] > 7)).any():
        raise InputError(f"{where} has codes of more than the 4 bits that the settings give it. Correct 'num_bits'.")

    packed = torch.empty(form.stored_shape(*matrix.shape), dtype=torch.uint8, device=device)
    for rows, slabs in row_pieces(matrix.shape, device):
        codes = _codes(matrix, parts["codes"], rows)[:, : matrix.shape[1]]
        codes = codes.contiguous() if order is None else codes.index_select(1, order)
        packed[slabs] = pack(
            Quantised(codes, scales[rows], *(it if it is None else it[rows] for it in (zeros, blocks))), form
        )
    return packed


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned numbers in each row of words, from the lowest bits up."""
    octets = words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), dim=-1).flatten(1)


def _awq_fields(words: Tensor) -> Tensor:
    """AWQ fills a word with the numbers 0, 2, 4, 6, 1, 3, 5, 7."""
    return _fields(words, 4).view(len(words), -1, 2, 4).transpose(2, 3).flatten(1)


def _codes(matrix: StoredMatrix, stored: Tensor, rows: slice) -> Tensor:
    """uint8 `[rows, columns]`, perhaps with spare columns. The rows start a slab, and so one of AWQ's words."""
    layout, bits = matrix.storage.layout, matrix.storage.form.bits
    if layout == "awq":
        return _awq_fields(stored[:, rows.start // 8 : -(-rows.stop // 8)]).T[: rows.stop - rows.start]
    if layout in ("gptq", "gptq_v2"):
        return _fields(stored[:, rows].T, bits)
    if stored.dtype in (torch.int32, torch.uint8):
        return _fields(stored[rows], bits)
    codes = stored[rows].view(torch.uint8)
    return codes + (1 << bits - 1) if stored.dtype == torch.int8 else codes


def _scales(matrix: StoredMatrix, stored: Tensor, form: WeightFormat, where: str) -> Tensor:
    if form.scale_type == "e8m0":
        stored = (stored.int() << _MANTISSA_BITS).view(torch.float32)
    elif form.block_bytes and matrix.storage.layout == "compressed-tensors":
        stored = 1 / stored  # ModelOpt stores a factor, and this library a divisor.
    if not stored.isfinite().all():
        raise InputError(
            f"{where} has scales that are not finite. Quantise the model again, or use another checkpoint."
        )
    scales = stored.to(SCALE_TYPES[form.scale_type])
    if scales.dtype != stored.dtype and not torch.equal(scales.float(), stored.float()):
        raise InputError(
            f"{where} has scales in {matrix.scales.dtype}, which the artifact's {form.scale_type} would round. "
            "Build an artifact for these weights, with model.source set to their folder."
        )
    return scales.T if matrix.storage.layout in ("gptq", "gptq_v2", "awq") else scales


def _blocks(stored: Tensor, where: str) -> Tensor:
    blocks = stored.half()
    if not (blocks >= 0).all():
        raise InputError(
            f"{where} has block scales that are negative or NaN. Quantise the model again, or use another checkpoint."
        )
    return blocks.abs_()


def _zeros(matrix: StoredMatrix, stored: Tensor, where: str) -> Tensor:
    """As unsigned codes, one row for each row of scales."""
    layout, form, rows = matrix.storage.layout, matrix.storage.form, matrix.shape[0]
    middle = 1 << form.bits - 1
    if layout == "awq":
        zeros = _awq_fields(stored).T[:rows]
    elif layout in ("gptq", "gptq_v2"):
        # Version 1 stores a zero point less one. Its writers subtract from whole words, so a 0 borrows from the next.
        zeros = _fields(stored + _ONE_IN_EACH_FIELD[form.bits] * (layout == "gptq"), form.bits).T[:rows]
        _check_version(layout, zeros, middle, where)
    elif stored.dtype == torch.int32:
        zeros = _fields(stored.T, form.bits).T[:rows]
    else:
        zeros = stored.float() + middle
    if form.symmetric and (zeros != middle).any():
        raise InputError(f"{where} has zero points off the middle, but the settings call it symmetric. Correct them.")
    return zeros


def _check_version(layout: str, zeros: Tensor, middle: int, where: str) -> None:
    """Only symmetric weights show a wrong label: all their zero points then come out one off the middle."""
    other, stored, off = ("gptq_v2", middle, 1) if layout == "gptq" else ("gptq", middle - 1, -1)
    if (zeros == middle + off).all():
        raise InputError(
            f"{where} stores all its zero points as {stored}, as {other} does, but the settings' 'checkpoint_format' "
            f'is {layout}. If the weights are right, set it to "{other}".'
        )


def _spread(values: Tensor, matrix: StoredMatrix, form: WeightFormat) -> Tensor:
    """From one value for each stored block, row or matrix, to one for each row and each of `form`'s groups."""
    (rows, columns), storage = matrix.shape, matrix.storage
    if values.numel() == 1:
        return values.reshape(1, 1).expand(rows, form.groups(columns))
    starts = torch.arange(0, columns, form.group or columns, device=values.device)
    blocks = torch.arange(rows, device=values.device) // storage.block_rows
    return values.reshape(len(values), -1)[blocks][:, starts // (storage.form.group or columns)]
