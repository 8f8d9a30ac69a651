"""A packed weight format: all that the solver, the cost model, the loader and the tile product know about one.

A weight is `scale * (code - zero)`, or `scale * code` where the code is an FP8 (e4m3) number. A matrix is packed as
slabs of 8 rows, and a slab as records of 128 columns; the last of each is padded. A record holds, in this order:

| Part   | Shape                                 | Holds                                                            |
|--------|---------------------------------------|------------------------------------------------------------------|
| codes  | [2 units][8 rows][4 lanes][2 runs][8] | column 64 * unit + 32 * run + 8 * lane + CODE_ORDER[bits][i]     |
| scales | [groups][8 rows]                      | in `scale_type`; a group wider than a record repeats in each one |
| zeros  | [groups][8 rows]                      | uint16; left out of a symmetric format                           |

So any run of records is one copy, and each lane of a warp finds its tensor-core operands in one load.
"""

import re
from dataclasses import dataclass
from math import prod
from typing import Literal, cast

from adamk.errors import InputError

Codes = Literal["int4", "int8", "fp8"]
ScaleType = Literal["fp16", "bf16", "fp32"]

SLAB_ROWS = 8
RECORD_COLUMNS = 128
WHOLE_ROW = 0
"""As a group size."""
CODE_ORDER = {4: (0, 4, 2, 6, 1, 5, 3, 7), 8: (0, 2, 1, 3, 4, 6, 5, 7)}
"""From the lowest bits up. One mask then takes two neighbouring columns as 16-bit numbers, or four as bytes."""
_ZERO_BYTES = 2
_SPELLING = re.compile(r"(int4|int8|fp8)/(row|g\d+)/(sym|asym)/(fp16|bf16|fp32)")


@dataclass(frozen=True)
class WeightFormat:
    codes: Codes
    group: int
    """The columns that share a scale, or WHOLE_ROW. A row's last group may be shorter."""
    symmetric: bool
    """The zero point is then the middle code, 8 or 128. FP8 has none, and counts as symmetric."""
    scale_type: ScaleType

    def __post_init__(self) -> None:
        if self.group < 0 or (self.group not in (32, 64) and self.group % RECORD_COLUMNS):
            raise InputError(
                f"Groups of {self.group} weights are not supported: only 32, 64, a multiple of 128 or a whole row."
            )
        if self.codes == "fp8" and not self.symmetric:
            raise InputError("FP8 weights with zero points are not supported.")

    @property
    def bits(self) -> int:
        return 4 if self.codes == "int4" else 8

    @property
    def label(self) -> str:
        """As `model.quantization` and the benchmark name it."""
        return "fp8" if self.codes == "fp8" else f"w{self.bits}a16"

    @property
    def scale_columns(self) -> int:
        """The columns that each of a record's scales covers."""
        return min(self.group or RECORD_COLUMNS, RECORD_COLUMNS)

    @property
    def bytes_per_scale(self) -> int:
        return 4 if self.scale_type == "fp32" else 2

    @property
    def code_bytes(self) -> int:
        """In a record, as are the next two."""
        return SLAB_ROWS * RECORD_COLUMNS * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        return RECORD_COLUMNS // self.scale_columns * SLAB_ROWS * self.bytes_per_scale

    @property
    def zero_bytes(self) -> int:
        return 0 if self.symmetric else RECORD_COLUMNS // self.scale_columns * SLAB_ROWS * _ZERO_BYTES

    @property
    def record_bytes(self) -> int:
        return self.code_bytes + self.scale_bytes + self.zero_bytes

    def groups(self, columns: int) -> int:
        """A row's scales before packing."""
        return -(-columns // (self.group or columns))

    def packed_shape(self, *shape: int) -> tuple[int, int]:
        """Slabs, and the bytes of one. A stack of matrices is packed as one matrix of all their rows."""
        return -(-prod(shape[:-1]) // SLAB_ROWS), -(-shape[-1] // RECORD_COLUMNS) * self.record_bytes

    def packed_bytes(self, *shape: int) -> int:
        slabs, size = self.packed_shape(*shape)
        return slabs * size

    def __str__(self) -> str:
        """Such as `int4/g128/sym/fp16`."""
        group = f"g{self.group}" if self.group else "row"
        return f"{self.codes}/{group}/{'sym' if self.symmetric else 'asym'}/{self.scale_type}"

    @classmethod
    def parse(cls, text: str) -> "WeightFormat":
        if not (found := _SPELLING.fullmatch(text)):
            raise InputError(f"{text!r} is not a weight format that this adamk knows, such as int4/g128/sym/fp16.")
        codes, group, zeros, scale_type = found.groups()
        size = WHOLE_ROW if group == "row" else int(group[1:])
        return cls(cast(Codes, codes), size, zeros == "sym", cast(ScaleType, scale_type))
