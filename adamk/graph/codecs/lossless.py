"""The codec that holds bf16 weights in 12.1 bits, and loses nothing. lossless_packing.py packs them.

Neighbouring weights have few different exponents. Each run of 256 in a row is divided by a power of two that brings its
largest exponent down to 15. The top four bits of every exponent are then 0, and the other twelve are the weight's code.
Subnormal codes hold the zeros and some of the tail. A weight that no code holds, about one in 10,000, has a code of 0
and a patch. A matrix is packed as slabs of 8 rows, and a slab as records of 256 columns; the last of each is padded.

| Part    | Shape                           | Holds                                                                    |
|---------|---------------------------------|--------------------------------------------------------------------------|
| 4 units | [8 rows][4 lanes][2 runs][8]    | the low byte of column 64 * unit + 32 * run + 8 * lane + i               |
|         | [8 rows][4 lanes][2 runs] words | the HIGH_BITS of those of columns 0 to 3; then of 4 to 7, rotated by 4   |
| patches | [6] words                       | a weight, over a bit for its unit and its place there; 0 for none        |
| scales  | [8 rows] bytes                  | the exponent field of the row's power of two                             |

A record that needs more patches is crowded. Its scales are 0, and its codes are the weights' own twelve bits. The other
four are in the matrix's spill, as words like those of the high bits. The first patch is then CROWDED, and the upper
halves of the next four spell the address of the record's part of the spill. So the worst matrix takes 16.1 bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import ClassVar

from adamk.graph.codecs.codec import Codec, Tiles
from adamk.graph.codecs.grouped import SLAB_ROWS

COLUMNS, UNITS, PATCHES = 256, 4, 6
"""In a record."""
UNIT_WEIGHTS = SLAB_ROWS * COLUMNS // UNITS
CODE_BYTES = SLAB_ROWS * COLUMNS * 3 // 2
RECORD_BYTES = CODE_BYTES + PATCHES * 4 + SLAB_ROWS
SPILL_BYTES = SLAB_ROWS * COLUMNS // 2
HIGH_BITS = 0x87
"""Of a weight's high byte: the sign, and the exponent's bits that a code has."""
CROWDED = (2 << UNITS) * UNIT_WEIGHTS - UNIT_WEIGHTS
"""The bits of all units, and the one above them."""


@dataclass(frozen=True)
class Lossless(Codec):
    """No graph names it. A kernel reads a copy of a matrix in it, and all else the matrix itself."""

    packed: ClassVar[bool] = True
    slab_rows: ClassVar[int] = SLAB_ROWS
    product_rows: ClassVar[int] = 2 * SLAB_ROWS
    unit_columns: ClassVar[int] = COLUMNS

    @property
    def growth(self) -> float:
        return RECORD_BYTES / CODE_BYTES

    def stored_shape(self, *shape: int) -> tuple[int, int]:
        """Slabs, and the bytes of one. A stack of matrices is packed as one matrix of all their rows."""
        return -(-prod(shape[:-1]) // SLAB_ROWS), -(-shape[-1] // COLUMNS) * RECORD_BYTES

    def size_bytes(self, *shape: int) -> int:
        """Without the spill, which only the weights' values settle."""
        return prod(self.stored_shape(*shape))

    def tiles(self, digits: bool, full: bool, subnormals: bool) -> Tiles:
        return Tiles("LosslessTiles", "product/lossless_product.cuh")

    def __str__(self) -> str:
        return "lossless"


LOSSLESS = Lossless()
