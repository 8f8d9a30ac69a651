"""Keys or values in 8 bits: E4M3 floats, with one scale for all of a layer's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_LARGEST = 448


@dataclass(frozen=True)
class Fp8Cache:
    """adamk/kernels/core/fp8.cuh does the same on the device."""

    scale: float

    def encode(self, x: Tensor) -> Tensor:
        """Larger numbers stop at the largest. What is not finite becomes NaN, so that its sequence still fails."""
        import torch

        scaled = x.float() * (1 / self.scale)
        return (scaled.clamp(-_LARGEST, _LARGEST) + scaled * 0).to(torch.float8_e4m3fn)

    def decode(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return (stored.float() * self.scale).to(dtype)

    def rounded(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x), x.dtype)
