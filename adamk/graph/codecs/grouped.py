"""The codec of quantised weights: codes of 4 or 8 bits, in groups that share a scale. packing.py packs them.

A weight is `scale * (code - zero)`, or `scale * code` where the code is an FP8 or FP4 number. A matrix is packed as
slabs of 8 rows, and a slab as records of 128 columns; the last of each is padded. A record holds, in this order:

| Part   | Shape                                 | Holds                                                            |
|--------|---------------------------------------|------------------------------------------------------------------|
| codes  | [2 units][8 rows][4 lanes][2 runs][8] | column 64 * unit + 32 * run + 8 * lane + CODE_ORDER[bits][i]     |
| scales | [groups][8 rows]                      | in `scale_type`; a group wider than a record repeats in each one |
| zeros  | [groups][8 rows]                      | uint16; left out of a symmetric format                           |
| blocks | [2 units][8 rows][2 halves][2 runs]   | only in NVFP4: a second factor for each 16 columns, in a byte    |

fp4.py gives the bits of FP4's codes and blocks. Any run of records is one copy, and each lane of a warp finds its
tensor-core operands in one load.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, ClassVar, Literal, cast

from adamk.errors import InputError
from adamk.graph.codecs.codec import Codec, Tiles

if TYPE_CHECKING:
    import torch

Codes = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]
ScaleType = Literal["fp16", "bf16", "fp32", "e8m0"]
"""The last is a power of two: the exponent of a float32."""

SLAB_ROWS = 8
RECORD_COLUMNS = 128
BLOCK_COLUMNS = 16
WHOLE_ROW = 0
"""As a group size."""
CODE_ORDER = {4: (0, 4, 2, 6, 1, 5, 3, 7), 8: (0, 2, 1, 3, 4, 6, 5, 7)}
"""From the lowest bits up. One mask then takes two neighbouring columns as 16-bit numbers, or four as bytes."""
_ZERO_BYTES = 2
_SPELLING = re.compile(r"(int4|int8|fp8)/(row|g\d+)/(sym|asym)/(fp16|bf16|fp32)")


@dataclass(frozen=True)
class WeightFormat(Codec):
    packed: ClassVar[bool] = True
    slab_rows: ClassVar[int] = SLAB_ROWS
    product_rows: ClassVar[int] = 2 * SLAB_ROWS
    unit_columns: ClassVar[int] = RECORD_COLUMNS

    codes: Codes
    group: int
    """The columns that share a scale, or WHOLE_ROW. A row's last group may be shorter."""
    symmetric: bool
    """The zero point is then the middle code, 8 or 128. Floating codes have none, and count as symmetric."""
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
        return 4 if self.codes == "int4" or self.is_fp4 else 8

    @property
    def is_fp4(self) -> bool:
        return self.codes in ("mxfp4", "nvfp4")

    @property
    def floating(self) -> bool:
        return self.codes == "fp8" or self.is_fp4

    @property
    def label(self) -> str:
        """As `model.quantization` and the benchmark name it."""
        return self.codes if self.floating else f"w{self.bits}a16"

    @property
    def scale_columns(self) -> int:
        """The columns that each of a record's scales covers."""
        return min(self.group or RECORD_COLUMNS, RECORD_COLUMNS)

    @property
    def bytes_per_scale(self) -> int:
        return {"fp32": 4, "e8m0": 1}.get(self.scale_type, 2)

    @property
    def code_bytes(self) -> int:
        """In a record, as are the next three."""
        return SLAB_ROWS * RECORD_COLUMNS * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        return RECORD_COLUMNS // self.scale_columns * SLAB_ROWS * self.bytes_per_scale

    @property
    def zero_bytes(self) -> int:
        return 0 if self.symmetric else RECORD_COLUMNS // self.scale_columns * SLAB_ROWS * _ZERO_BYTES

    @property
    def block_bytes(self) -> int:
        return SLAB_ROWS * RECORD_COLUMNS // BLOCK_COLUMNS if self.codes == "nvfp4" else 0

    @property
    def record_bytes(self) -> int:
        return self.code_bytes + self.scale_bytes + self.zero_bytes + self.block_bytes

    @property
    def growth(self) -> float:
        return self.record_bytes / self.code_bytes

    def groups(self, columns: int) -> int:
        """A row's scales before packing."""
        return -(-columns // (self.group or columns))

    def stored_shape(self, *shape: int) -> tuple[int, int]:
        """Slabs, and the bytes of one. A stack of matrices is packed as one matrix of all their rows."""
        return -(-prod(shape[:-1]) // SLAB_ROWS), -(-shape[-1] // RECORD_COLUMNS) * self.record_bytes

    def size_bytes(self, *shape: int) -> int:
        slabs, size = self.stored_shape(*shape)
        return slabs * size

    def stored_type(self, dtype: torch.dtype) -> torch.dtype:
        import torch

        return torch.uint8

    def decode(self, stored: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        from adamk.graph.codecs.packing import unpack

        return unpack(stored, self, shape, dtype)

    @property
    def takes_digits(self) -> bool:
        return not self.floating

    @property
    def takes_subnormals(self) -> bool:
        return self.codes == "int4" and self.symmetric and self.scale_columns >= Codec.unit_columns

    def tiles(self, digits: bool, full: bool, subnormals: bool) -> Tiles:
        kind = "digit" if digits and self.takes_digits else "subnormal" if subnormals else "packed"
        return Tiles(f"{kind.capitalize()}Tiles<{self.device_name}>", f"product/{kind}_product.cuh", self.device_struct)

    @property
    def device_name(self) -> str:
        return "".join(map(str.capitalize, str(self).split("/")))

    @property
    def device_struct(self) -> str:
        """What kernels/product/packed_codes.cuh takes. SCALES and ZEROS are offsets in a record, or 0 for none."""
        scale = f"using Scale = {self.scale_type.capitalize()}; " if self.bytes_per_scale == 2 else ""
        blocks = f", BLOCKS = {self.code_bytes + self.scale_bytes}" if self.block_bytes else ""
        return (
            f"struct {self.device_name} {{ {scale}static constexpr int BITS = {self.bits}, "
            f"FLOATING = {int(self.floating)}, SCALE_COLUMNS = {self.scale_columns}, "
            f"SCALE_BYTES = {self.bytes_per_scale}, SCALES = {self.code_bytes}, "
            f"ZEROS = {self.zero_bytes and self.code_bytes + self.scale_bytes}, RECORD_BYTES = {self.record_bytes}"
            f"{blocks}; }};"
        )

    def __str__(self) -> str:
        """Such as `int4/g128/sym/fp16`. Each kind of FP4 has only one format."""
        if self.is_fp4:
            return self.codes
        group = f"g{self.group}" if self.group else "row"
        return f"{self.codes}/{group}/{'sym' if self.symmetric else 'asym'}/{self.scale_type}"

    @classmethod
    def parse(cls, text: str) -> WeightFormat:
        if text in (named := {str(form): form for form in (MXFP4, NVFP4)}):
            return named[text]
        if not (found := _SPELLING.fullmatch(text)):
            raise InputError(f"{text!r} is not a weight format that this adamk knows, such as int4/g128/sym/fp16.")
        codes, group, zeros, scale_type = found.groups()
        size = WHOLE_ROW if group == "row" else int(group[1:])
        return cls(cast(Codes, codes), size, zeros == "sym", cast(ScaleType, scale_type))


MXFP4 = WeightFormat("mxfp4", 32, True, "e8m0")
NVFP4 = WeightFormat("nvfp4", WHOLE_ROW, True, "fp32")
"""A row's scale is that of the checkpoint's whole tensor, so each expert of a stack keeps its own."""
