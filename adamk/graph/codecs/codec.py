"""What every codec answers. The answers here are those for a tensor that is stored as it is."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

if TYPE_CHECKING:
    import torch

ELEMENT_BYTES = 2
"""Activations, cached keys and weights that are not packed are fp16 or bf16."""


class Tiles(NamedTuple):
    """The device code that multiplies a tile of a matrix."""

    type: str
    header: str
    declaration: str = ""


@dataclass(frozen=True)
class Codec:
    """Row-major 16-bit numbers, as checkpoints hold them."""

    packed: ClassVar[bool] = False
    """Whether decoding is work: for the kernel in registers, and for prefill into a buffer."""
    slab_rows: ClassVar[int] = 1
    """Rows that lie together, so that no copy and no SM's share may part them."""
    product_rows: ClassVar[int] = 8
    """The rows that one tensor-core instruction takes."""
    unit_columns: ClassVar[int] = 64
    """A tile that ends inside a row is a multiple of this wide."""

    @property
    def takes_digits(self) -> bool:
        """Whether the integer tensor cores can multiply its codes."""
        return False

    @property
    def takes_subnormals(self) -> bool:
        """Whether the tensor cores can multiply its codes as subnormal bf16 numbers."""
        return False

    @property
    def growth(self) -> float:
        """Its bytes, over those of the codes alone."""
        return 1

    def size_bytes(self, *shape: int) -> int:
        return prod(shape) * ELEMENT_BYTES

    def stored_shape(self, *shape: int) -> tuple[int, ...]:
        return shape

    def stored_type(self, dtype: torch.dtype) -> torch.dtype:
        """`dtype` is the one that the model computes in."""
        return dtype

    def decode(self, stored: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return stored

    def tiles(self, digits: bool, full: bool, subnormals: bool) -> Tiles:
        """The arguments are a `ProjectionTiling`'s. Each holds where the codec has such a product."""
        return (
            Tiles("FullTiles", "product/full_product.cuh") if full else Tiles("DenseTiles", "product/tile_product.cuh")
        )


class _Indices(Codec):
    """int32 numbers of columns."""

    def size_bytes(self, *shape: int) -> int:
        return prod(shape) * 4

    def stored_type(self, dtype: torch.dtype) -> torch.dtype:
        import torch

        return torch.int32


class _Float32(Codec):
    """For a few numbers that 16 bits would spoil."""

    def size_bytes(self, *shape: int) -> int:
        return prod(shape) * 4

    def stored_type(self, dtype: torch.dtype) -> torch.dtype:
        import torch

        return torch.float32


DENSE, FLOAT32, INDICES = Codec(), _Float32(), _Indices()
