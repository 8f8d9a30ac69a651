"""Products with the chosen experts of a stack, for the baselines and for the float32 reference.

`times` takes x as [batch, top, in], or [batch, 1, in] for all alike, and the experts' numbers as [batch, top].
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from adamk.artifact.formats import WeightFormat
from adamk.runtime.packing import dequantise, unpack_codes


@dataclass(frozen=True)
class DenseStack:
    weights: Tensor

    def times(self, x: Tensor, chosen: Tensor) -> Tensor:
        experts, _, columns = self.weights.shape
        if chosen.numel() < experts:
            # The compiler makes one kernel of this, which reads the chosen matrices where they lie.
            return (self.weights[chosen].float() * x[:, :, None].float()).sum(-1).to(x.dtype)
        rows = torch.arange(len(x), device=x.device)[:, None]
        by_expert = x.new_zeros((experts, len(x), columns)).index_put((chosen, rows), x)
        return torch.bmm(by_expert, self.weights.mT)[chosen, rows]


@dataclass(frozen=True)
class CodeStack:
    """PyTorch's 4-bit kernel cannot pick its matrix on the device, so the compiler fuses the unpacking with a sum."""

    codes: Tensor
    """[experts, out, groups, bytes]. With 4 bits, the low ones hold the first half of a group."""
    scales: Tensor
    """[experts, out, groups, 1]"""
    zeros: Tensor | int
    bits: int

    @classmethod
    def of(cls, packed: Tensor, form: WeightFormat, shape: tuple[int, ...]) -> "CodeStack":
        matrix = unpack_codes(packed, form)
        codes = matrix.codes.view(*shape[:2], -1, form.scale_columns)
        if form.bits == 4:
            low, high = codes.chunk(2, dim=-1)
            codes = low | high << 4
        middle = 0 if form.codes == "fp8" else 1 << form.bits - 1
        zeros = middle if matrix.zeros is None else matrix.zeros.reshape(*shape[:2], -1, 1)
        codes = codes.view(torch.float8_e4m3fn) if form.codes == "fp8" else codes
        return cls(codes, matrix.scales.reshape(*shape[:2], -1, 1), zeros, form.bits)

    def times(self, x: Tensor, chosen: Tensor) -> Tensor:
        codes, (groups, size) = self.codes[chosen], self.codes.shape[2:]
        parts = (codes & 15, codes >> 4) if self.bits == 4 else (codes,)
        zeros = self.zeros[chosen] if isinstance(self.zeros, Tensor) else self.zeros
        padded = F.pad(x, (0, groups * len(parts) * size - x.shape[-1]))
        wide = padded.view(*x.shape[:2], 1, groups, len(parts), size).float()
        terms = sum((part.float() - zeros) * wide[..., half, :] for half, part in enumerate(parts))
        return (self.scales[chosen].float() * terms).sum((-2, -1)).to(x.dtype)


@dataclass(frozen=True)
class ExactStack:
    """In float32, with one matrix widened at a time."""

    stored: Tensor
    form: WeightFormat | None
    shape: tuple[int, ...]

    def times(self, x: Tensor, chosen: Tensor) -> Tensor:
        x, result = x.expand(*chosen.shape, -1), x.new_empty((*chosen.shape, self.shape[1]))
        for expert in set(chosen.flatten().tolist()):
            own = self.stored.chunk(self.shape[0])[expert]
            matrix = dequantise(own, self.form, self.shape[1:], torch.float32) if self.form else own[0].float()
            result[chosen == expert] = F.linear(x[chosen == expert], matrix)
        return result
