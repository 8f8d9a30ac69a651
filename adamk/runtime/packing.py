"""Between a matrix's codes, scales and zero points and the packed form of `adamk.artifact.formats`, on any device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from adamk.artifact.formats import CODE_ORDER, RECORD_COLUMNS, SLAB_ROWS, WeightFormat

SCALE_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Quantised:
    codes: Tensor
    """uint8 `[rows, columns]`: unsigned integers, or the bits of FP8 numbers."""
    scales: Tensor
    """`[rows, groups]`."""
    zeros: Tensor | None = None
    """Integers from 0 to 256, `[rows, groups]`. None in a symmetric format."""


def pack(matrix: Quantised, form: WeightFormat) -> Tensor:
    """uint8, in `form.packed_shape`. Rows can be packed in pieces of whole slabs, and the pieces joined."""
    rows, columns = matrix.codes.shape
    slabs, records = -(-rows // SLAB_ROWS), -(-columns // RECORD_COLUMNS)
    spare_rows = slabs * SLAB_ROWS - rows
    codes = functional.pad(matrix.codes, (0, records * RECORD_COLUMNS - columns, 0, spare_rows))
    # Slab, row, record, unit, run, lane, column.
    codes = codes.view(slabs, SLAB_ROWS, records, 2, 2, 4, 8)[..., list(CODE_ORDER[form.bits])]
    if form.bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    parts = [codes.permute(0, 2, 3, 1, 5, 4, 6).reshape(slabs, records, -1)]

    starts = torch.arange(0, records * RECORD_COLUMNS, form.scale_columns, device=codes.device)
    group = starts.clamp(max=columns - 1) // (form.group or columns)

    def by_record(values: Tensor, dtype: torch.dtype) -> Tensor:
        values = functional.pad(values.to(dtype)[:, group], (0, 0, 0, spare_rows))
        return (
            values.view(slabs, SLAB_ROWS, -1).transpose(1, 2).reshape(slabs, records, -1).contiguous().view(torch.uint8)
        )

    parts.append(by_record(matrix.scales, SCALE_TYPES[form.scale_type]))
    if (matrix.zeros is None) != form.symmetric:
        raise ValueError(f"zero points go with an asymmetric format, and this is {form}")
    if matrix.zeros is not None:
        parts.append(by_record(matrix.zeros, torch.int16))
    return torch.cat(parts, dim=2).flatten(1)


def dequantise(packed: Tensor, form: WeightFormat, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The weights, worked out in float32 and rounded once to `dtype`."""
    slabs = len(packed)
    sizes = (form.code_bytes, form.scale_bytes, form.zero_bytes)
    codes, scales, zeros = packed.view(slabs, -1, form.record_bytes).split(sizes, dim=2)
    codes = codes.unflatten(2, (2, SLAB_ROWS, 4, 2, -1)).permute(0, 3, 1, 2, 5, 4, 6)
    if form.bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)
    # Strided views, not an index: no tensor is made on the host, so a CUDA graph can capture this.
    codes = codes.unflatten(-1, (-1, 2, 16 // form.bits)).transpose(-1, -2)
    codes = codes.reshape(slabs * SLAB_ROWS, -1, form.scale_columns)

    def by_row(part: Tensor, dtype: torch.dtype) -> Tensor:
        values = part.contiguous().view(dtype).view(slabs, -1, SLAB_ROWS)
        return values.transpose(1, 2).reshape(slabs * SLAB_ROWS, -1, 1).float()

    if form.codes == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = codes.float().sub_(1 << form.bits - 1 if form.symmetric else by_row(zeros, torch.int16))
    values = values.mul_(by_row(scales, SCALE_TYPES[form.scale_type])).flatten(1)
    return values[: shape[0], : shape[1]].to(dtype).contiguous()
