"""PyTorch's fastest products with quantised matrices and with chosen experts, for baselines and the reference.

| Codes  | Tokens | Product                                                                                           |
|--------|--------|---------------------------------------------------------------------------------------------------|
| int4   | any    | `_weight_int4pack_mm`, which takes only bf16                                                      |
| 8 bits | 1      | a sum that the compiler fuses with the unpacking                                                  |
| 8 bits | more   | cuBLAS on a 16-bit copy, as PyTorch has no tensor-core kernel for 8-bit weights and 16-bit inputs |
| FP4    | any    | the same                                                                                          |

`times` takes x as [batch, top, in], or [batch, 1, in] for all alike, and the experts' numbers as [batch, top].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from adamk.graph import Graph
from adamk.graph.codecs import BLOCK_COLUMNS, WeightFormat, fp4
from adamk.graph.codecs.packing import dequantise, unpack, unpack_codes

_INNER_TILES = 8
"""Of 16 columns each: the kernel's widest loads."""
_WIDEST_GROUP = 256
_ROW_STEP = 16
"""The CPU's kernel needs as many rows, and the GPU's half."""


@dataclass(frozen=True)
class Int4Matrix:
    codes: Tensor
    group: int
    scales_and_offsets: Tensor
    """[groups, rows, 2]. A weight is (code - 8) * scale + offset."""
    rows: int

    def times(self, x: Tensor) -> Tensor:
        aten = torch.ops.aten
        product = aten._weight_int4pack_mm if x.is_cuda else aten._weight_int4pack_mm_for_cpu
        x = _padded(x, len(self.scales_and_offsets) * self.group).contiguous()
        padded: Tensor = product.default(x, self.codes, self.group, self.scales_and_offsets)
        return padded[:, : self.rows]


@dataclass(frozen=True)
class ByteMatrix:
    codes: Tensor
    """[rows, groups, columns of a group]: int8 around its zero point if that is the middle, else uint8; or FP8."""
    scales: Tensor
    zeros: Tensor | None

    def times(self, x: Tensor) -> Tensor:
        _, groups, size = self.codes.shape
        weights = self.codes.float() if self.zeros is None else self.codes.float() - self.zeros
        terms = _padded(x, groups * size).view(-1, 1, groups, size).float() * (weights * self.scales.float())
        return terms.sum((2, 3)).to(x.dtype)


Matrix = Tensor | Int4Matrix | ByteMatrix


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
    form: WeightFormat

    @classmethod
    def of(cls, packed: Tensor, form: WeightFormat, shape: tuple[int, ...]) -> "CodeStack":
        matrix = unpack_codes(packed, form)
        scales, size = matrix.scales, form.scale_columns
        if matrix.blocks is not None:
            scales, size = scales[:, :1] * matrix.blocks, BLOCK_COLUMNS
        codes = matrix.codes.view(*shape[:2], -1, size)
        if form.bits == 4:
            low, high = codes.chunk(2, dim=-1)
            codes = low | high << 4
        middle = 0 if form.floating else 1 << form.bits - 1
        zeros = middle if matrix.zeros is None else matrix.zeros.reshape(*shape[:2], -1, 1)
        codes = codes.view(torch.float8_e4m3fn) if form.codes == "fp8" else codes
        return cls(codes, scales.reshape(*shape[:2], -1, 1), zeros, form)

    def times(self, x: Tensor, chosen: Tensor) -> Tensor:
        codes, (groups, size) = self.codes[chosen], self.codes.shape[2:]
        parts: tuple[Tensor, ...] = (codes & 15, codes >> 4) if self.form.bits == 4 else (codes,)
        parts = tuple(map(fp4.values_of, parts)) if self.form.is_fp4 else parts
        zeros = self.zeros[chosen] if isinstance(self.zeros, Tensor) else self.zeros
        padded = F.pad(x, (0, groups * len(parts) * size - x.shape[-1]))
        wide = padded.view(*x.shape[:2], 1, groups, len(parts), size).float()
        terms = sum((part.float() - zeros) * wide[..., half, :] for half, part in enumerate(parts))
        return (self.scales[chosen].float() * terms).sum((-2, -1)).to(x.dtype)


Operand = Matrix | DenseStack | CodeStack


def times(x: Tensor, matrix: Matrix) -> Tensor:
    return F.linear(x, matrix) if isinstance(matrix, Tensor) else matrix.times(x)


def has_int4(graph: Graph) -> bool:
    return any(form.codes == "int4" for form in graph.formats().values())


def product_names(graph: Graph, tokens: int) -> list[str]:
    """What multiplies the graph's packed matrices."""

    def name(form: WeightFormat, stack: bool) -> str:
        if form.codes == "int4":
            return "int4pack_mm"
        return "fused unpacking" if (stack if form.is_fp4 else tokens == 1) else "16-bit copies"

    shapes, formats = graph.tensors(), sorted(graph.formats().items(), key=lambda item: item[1].bits)
    return list(dict.fromkeys(name(form, len(shapes[matrix]) > 2) for matrix, form in formats))


def joined(
    parts: Sequence[tuple[Tensor, tuple[int, ...]]], form: WeightFormat, tokens: int, dtype: torch.dtype
) -> Matrix:
    """Packed matrices with their shapes, as one that has all their rows."""
    if form.is_fp4 or (form.bits == 8 and tokens > 1):
        return torch.cat([unpack(packed, form, shape, dtype) for packed, shape in parts])
    unpacked = [(unpack_codes(packed, form), shape[0]) for packed, shape in parts]
    codes = torch.cat([matrix.codes[:rows] for matrix, rows in unpacked])
    scales = torch.cat([matrix.scales[:rows] for matrix, rows in unpacked])
    zeros = [matrix.zeros[:rows] for matrix, rows in unpacked if matrix.zeros is not None]
    return (_int4 if form.bits == 4 else _bytes)(codes, scales, torch.cat(zeros) if zeros else None, form)


def _int4(codes: Tensor, scales: Tensor, zeros: Tensor | None, form: WeightFormat) -> Int4Matrix:
    rows, columns = codes.shape
    wide = form.group % _WIDEST_GROUP == 0 and columns % _WIDEST_GROUP == 0
    group = _WIDEST_GROUP if wide else form.scale_columns
    offsets = torch.zeros_like(scales) if zeros is None else (8 - zeros.float()) * scales.float()
    pairs = torch.stack([each.bfloat16()[:, :: group // form.scale_columns].T for each in (scales, offsets)], dim=2)
    codes, pairs = (F.pad(each, (0, 0, 0, -rows % _ROW_STEP)).contiguous() for each in (codes, pairs))
    if codes.is_cuda:
        codes = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], _INNER_TILES)
    else:
        codes = torch._convert_weight_to_int4pack_for_cpu(codes.int(), _INNER_TILES)
    return Int4Matrix(codes, group, pairs, rows)


def _bytes(codes: Tensor, scales: Tensor, zeros: Tensor | None, form: WeightFormat) -> ByteMatrix:
    if form.codes == "fp8":
        codes = codes.view(torch.float8_e4m3fn)
    elif zeros is None:
        codes = (codes ^ 128).view(torch.int8)
    groups = scales.shape[1] if form.group else 1
    return ByteMatrix(
        codes.view(len(codes), groups, -1),
        scales[:, :groups, None].contiguous(),
        None if zeros is None else zeros[:, :groups, None].contiguous(),
    )


def _padded(x: Tensor, columns: int) -> Tensor:
    return x if x.shape[1] == columns else F.pad(x, (0, columns - x.shape[1]))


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
