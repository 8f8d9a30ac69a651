"""Between a matrix's codes, scales and zero points and the packed form of grouped.py, on any device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from adamk.graph.codecs import fp4
from adamk.graph.codecs.grouped import BLOCK_COLUMNS, CODE_ORDER, RECORD_COLUMNS, SLAB_ROWS, WeightFormat

SCALE_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "e8m0": torch.bfloat16}
_BF16_MANTISSA_BITS = 7
# Weights that are worked on at once. They bound the temporaries: a GPU wants few launches, and a CPU its cache.
_PIECE_WEIGHTS = {"cuda": 1 << 24, "cpu": 1 << 20}


@dataclass(frozen=True)
class Quantised:
    codes: Tensor
    """uint8 `[rows, columns]`: unsigned integers, or the bits of FP8 or FP4 numbers."""
    scales: Tensor
    """`[rows, groups]`."""
    zeros: Tensor | None = None
    """Integers from 0 to 256, `[rows, groups]`. None in a symmetric format."""
    blocks: Tensor | None = None
    """NVFP4's factors, as fp16 `[rows, columns / 16]`. Each is an E4M3 number, and not negative."""


def piece_weights(device: torch.device) -> int:
    return _PIECE_WEIGHTS.get(device.type, _PIECE_WEIGHTS["cuda"])


def row_pieces(shape: Sequence[int], device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Cuts a matrix into runs of whole slabs. Gives each one's rows and slabs."""
    step = max(piece_weights(device) // (shape[1] * SLAB_ROWS), 1)
    for first in range(0, -(-shape[0] // SLAB_ROWS), step):
        yield slice(first * SLAB_ROWS, min((first + step) * SLAB_ROWS, shape[0])), slice(first, first + step)


def pack(matrix: Quantised, form: WeightFormat) -> Tensor:
    """uint8, in `form.stored_shape`. Rows can be packed in pieces of whole slabs, and the pieces joined."""
    rows, columns = matrix.codes.shape
    slabs, records = -(-rows // SLAB_ROWS), -(-columns // RECORD_COLUMNS)
    spare_rows = slabs * SLAB_ROWS - rows
    codes = functional.pad(matrix.codes, (0, records * RECORD_COLUMNS - columns, 0, spare_rows))
    if (matrix.blocks is None) == bool(form.block_bytes):
        raise ValueError(f"blocks go with nvfp4, and this is {form}")
    blocks = matrix.blocks
    if blocks is not None:
        blocks = functional.pad(blocks, (0, codes.shape[1] // BLOCK_COLUMNS - blocks.shape[1], 0, spare_rows))
        codes = codes * (blocks != 0).repeat_interleave(BLOCK_COLUMNS, dim=1)  # In bf16, no block's byte gives 0.
    # Slab, row, record, unit, run, lane, column.
    codes = codes.view(slabs, SLAB_ROWS, records, 2, 2, 4, 8)
    codes = fp4.to_words(codes) if form.is_fp4 else codes[..., list(CODE_ORDER[form.bits])]
    if form.codes == "int4":
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    parts = [codes.permute(0, 2, 3, 1, 5, 4, 6).reshape(slabs, records, -1)]

    starts = torch.arange(0, records * RECORD_COLUMNS, form.scale_columns, device=codes.device)
    group = starts.clamp(max=columns - 1) // (form.group or columns)

    def by_record(values: Tensor, dtype: torch.dtype) -> Tensor:
        values = functional.pad(values.to(dtype)[:, group], (0, 0, 0, spare_rows))
        return (
            values.view(slabs, SLAB_ROWS, -1).transpose(1, 2).reshape(slabs, records, -1).contiguous().view(torch.uint8)
        )

    if form.scale_type == "e8m0":
        parts.append(by_record(matrix.scales.bfloat16().view(torch.int16) >> _BF16_MANTISSA_BITS, torch.uint8))
    else:
        parts.append(by_record(matrix.scales, SCALE_TYPES[form.scale_type]))
    if (matrix.zeros is None) != form.symmetric:
        raise ValueError(f"zero points go with an asymmetric format, and this is {form}")
    if matrix.zeros is not None:
        parts.append(by_record(matrix.zeros, torch.int16))
    if blocks is not None:
        blocks = fp4.to_block_bytes(blocks).view(slabs, SLAB_ROWS, records, 2, 2, 2)
        parts.append(blocks.permute(0, 2, 3, 1, 5, 4).reshape(slabs, records, -1))
    return torch.cat(parts, dim=2).flatten(1)


def unpack_codes(packed: Tensor, form: WeightFormat) -> Quantised:
    """With the padded rows and columns, and a scale for each `form.scale_columns` columns."""
    slabs = len(packed)
    sizes = (form.code_bytes, form.scale_bytes, form.zero_bytes, form.block_bytes)
    codes, scales, zeros, blocks = packed.view(slabs, -1, form.record_bytes).split(sizes, dim=2)  # type: ignore[no-untyped-call]
    codes = codes.unflatten(2, (2, SLAB_ROWS, 4, 2, -1)).permute(0, 3, 1, 2, 5, 4, 6)
    if form.codes == "int4":
        codes = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)
    if form.is_fp4:
        codes = fp4.from_words(codes)
    else:
        # Strided views, not an index: no tensor is made on the host, so a CUDA graph can capture this.
        codes = codes.unflatten(-1, (2, 2, 2)).transpose(-1, -3 if form.bits == 4 else -2)
    if form.block_bytes:
        blocks = fp4.from_block_bytes(blocks.unflatten(2, (2, SLAB_ROWS, 2, 2)).permute(0, 3, 1, 2, 5, 4))
    if form.scale_type == "e8m0":
        scales = scales.short() << _BF16_MANTISSA_BITS

    def by_row(part: Tensor, dtype: torch.dtype) -> Tensor:
        values = part.contiguous().view(dtype).view(slabs, -1, SLAB_ROWS)
        return values.transpose(1, 2).reshape(slabs * SLAB_ROWS, -1)

    return Quantised(
        codes.reshape(slabs * SLAB_ROWS, -1),
        by_row(scales, SCALE_TYPES[form.scale_type]),
        None if form.symmetric else by_row(zeros, torch.int16),
        blocks.reshape(slabs * SLAB_ROWS, -1) if form.block_bytes else None,
    )


def dequantise(packed: Tensor, form: WeightFormat, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The weights, worked out in float32 and rounded once to `dtype`."""
    matrix = unpack_codes(packed, form)
    codes = matrix.codes.view(len(matrix.codes), -1, form.scale_columns)
    if form.codes == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    elif form.is_fp4:
        values = fp4.values_of(codes)
        if matrix.blocks is not None:
            values.view(*matrix.blocks.shape, BLOCK_COLUMNS).mul_(matrix.blocks[..., None])
    else:
        values = codes.float().sub_(1 << form.bits - 1 if matrix.zeros is None else matrix.zeros[..., None].float())
    values = values.mul_(matrix.scales[..., None].float()).flatten(1)
    return values[: prod(shape[:-1]), : shape[-1]].to(dtype).contiguous().view(shape)


def unpack(packed: Tensor, form: WeightFormat, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As `dequantise`, some rows at a time, so that it takes little more memory than its result."""
    values = torch.empty((prod(shape[:-1]), shape[-1]), dtype=dtype, device=packed.device)
    for rows, slabs in row_pieces(values.shape, packed.device):
        values[rows] = dequantise(packed[slabs], form, (rows.stop - rows.start, shape[-1]), dtype)
    return values.view(shape)
