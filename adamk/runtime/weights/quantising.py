"""Quantises a matrix by rounding to the nearest code, group by group. It uses no calibration data."""

import torch
from torch import Tensor
from torch.nn import functional

from adamk.graph.codecs import WeightFormat
from adamk.graph.codecs.packing import SCALE_TYPES, Quantised, pack, row_pieces

_FP8_MOST = 448.0


def quantise(matrix: Tensor, form: WeightFormat) -> Quantised:
    """Codes are chosen for the scales as they are stored, so the scales' rounding adds no error."""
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
