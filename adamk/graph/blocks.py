"""One decode step as plain data. The compiler lowers it; prefill and the CPU engine interpret it.

A value is a row of `width` numbers for each token. The ops are:

| kind            | inputs  | weights                   | attrs                                           |
|-----------------|---------|---------------------------|-------------------------------------------------|
| embedding       |         | table [vocabulary, width] |                                                 |
| rms_norm        | x       | gain [n]                  | eps, offset?; each run of n columns is apart    |
| layer_norm      | x       | gain [width], bias?       | eps                                             |
| linear          | x       | weight [out, in], bias?   |                                                 |
| slice           | x       |                           | start, run, stride                              |
| rope            | x       |                           | head_dim, frequencies, scale, tables?           |
| attention       | q, k, v |                           | heads, kv_heads, head_dim, scale, windows, cap? |
| silu, tanh      | x       |                           |                                                 |
| gelu, gelu_tanh | x       |                           |                                                 |
| add, mul        | a, b    |                           |                                                 |
| scale           | x       |                           | factor                                          |
| reorder         | x       | order [width], int32      |                                                 |
| route           | scores  |                           | top, normalise                                  |
| expert_linear   | x, r    | stack [experts, out, in]  |                                                 |
| expert_sum      | x, r    | stack [experts, out, in]  |                                                 |
| all_reduce      | x       |                           | ranks                                           |
| all_gather      | x       |                           | ranks                                           |

`rms_norm` adds `offset` to its gain. Column i of `slice` is column start + i // run * stride + i % run of x.
`rope` turns columns i and i + head_dim / 2 of each head by position * frequencies[i] (a float32 product, in
radians) and multiplies by `scale`. Where layers differ, `frequencies` has several tables end to end, and `tables` has
each layer's number among them. With `short_context` (longrope), every position of a sequence that is longer than
that turns by `long_frequencies`, so a sequence that outgrows it must be prefilled again.
`attention` first appends k and v to its layer's cache. `windows` has an entry
for each layer: the positions that a token sees, its own included, or 0 for all of them. With `cap`, a scaled score s
becomes cap * tanh(s / cap). Column i of `reorder` is column order[i] of x; it brings together the columns that share
a scale in an activation-ordered weight.

`route` has a score for each expert. It gives the numbers of the `top` highest, the highest first and the lower number
in a tie, and then their weights: the softmax over all scores, or if `normalise` is 1, over the chosen ones. With
such a value r, `expert_linear` gives each chosen expert's product with x, end to end. `expert_sum` takes that many
parts, multiplies each by its expert's matrix, and adds them up by the weights.

Every rank of a sharded graph runs the same ops, on its own part of the weights. `all_reduce` adds up the ranks' x,
and `all_gather` lays them end to end, both in the order of the ranks.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from adamk.graph.codecs import WeightFormat
from adamk.spec import DType

CARRIED = "hidden"
"""In the body and the epilogue, the name of the value that the previous layer (or the prologue) ended with."""

LAYER = "{layer}"
"""Stands for the layer's index in the names of the body's weights."""

PACKED_COPY = ".packed"
"""Ends the name of a tied head that is packed, and so a copy of the embedding's table."""

ELEMENTWISE = frozenset({"add", "gelu", "gelu_tanh", "mul", "scale", "silu", "tanh"})
EXPERT_KINDS = frozenset({"expert_linear", "expert_sum"})
MATRIX_KINDS = EXPERT_KINDS | {"linear"}
"""The ops whose first weight may be packed. A stack of experts is packed as one matrix of all their rows."""


@dataclass(frozen=True)
class Weight:
    name: str
    """The tensor's name in the checkpoint. A tied head names the embedding's tensor."""
    shape: tuple[int, ...]
    formats: tuple[WeightFormat | None, ...] = ()
    """How a linear op's matrix is packed: one entry for all layers, or one for each. None or no entry is 16 bits."""

    def in_layer(self, layer: int) -> str:
        return self.name.replace(LAYER, str(layer))

    def format_in(self, layer: int) -> WeightFormat | None:
        return self.formats[layer if len(self.formats) > 1 else 0] if self.formats else None


@dataclass(frozen=True)
class Op:
    kind: str
    inputs: tuple[str, ...]
    output: str
    """Unique in the graph."""
    width: int
    weights: tuple[Weight, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Numbers and tuples of numbers."""


@dataclass(frozen=True)
class Graph:
    """Three runs of ops in execution order. The last op of each gives its result; the epilogue's is the logits."""

    dtype: DType
    layers: int
    prologue: tuple[Op, ...]
    body: tuple[Op, ...]
    epilogue: tuple[Op, ...]

    @property
    def vocabulary(self) -> int:
        return self.epilogue[-1].width

    @property
    def attention(self) -> Op:
        """The body's one attention op, which fixes the shape of the KV cache."""
        (op,) = (op for op in self.body if op.kind == "attention")
        return op

    @property
    def route(self) -> Op | None:
        """The body's one route op, if it is a mixture of experts."""
        return next((op for op in self.body if op.kind == "route"), None)

    @property
    def short_context(self) -> int | None:
        """The length beyond which a sequence has other rope frequencies, and so other keys and values."""
        return next((op.attrs["short_context"] for op in self.body if "short_context" in op.attrs), None)

    @property
    def ranks(self) -> int:
        """The cards that share the step."""
        return max(int(op.attrs.get("ranks", 1)) for op in (*self.prologue, *self.body, *self.epilogue))

    @property
    def parameters(self) -> int:
        orders = self.orders()
        own = (item for item in self.tensors().items() if item[0] not in orders and not item[0].endswith(PACKED_COPY))
        return sum(prod(shape) for _, shape in own)

    def unrolled(self) -> Iterator[tuple[Op, int]]:
        """Every op as it runs, with its layer (0 outside the body)."""
        yield from ((op, 0) for op in self.prologue)
        yield from ((op, layer) for layer in range(self.layers) for op in self.body)
        yield from ((op, 0) for op in self.epilogue)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of every checkpoint tensor that the step reads, in order of first use."""
        return {weight.in_layer(layer): weight.shape for op, layer in self.unrolled() for weight in op.weights}

    def formats(self) -> dict[str, WeightFormat]:
        """Those of `tensors` that are packed."""
        matrices = ((op.weights[0], layer) for op, layer in self.unrolled() if op.kind in MATRIX_KINDS)
        return {weight.in_layer(layer): form for weight, layer in matrices if (form := weight.format_in(layer))}

    def orders(self) -> frozenset[str]:
        """Those of `tensors` that are the int32 orders of `reorder` ops."""
        return frozenset(op.weights[0].in_layer(layer) for op, layer in self.unrolled() if op.kind == "reorder")


def frequencies_in(rope: Mapping[str, Any], layer: int, length: int) -> tuple[float, ...]:
    """From a rope op's attrs, one layer's table for a sequence of `length` tokens."""
    size = rope["head_dim"] // 2
    first = rope["tables"][layer] * size if "tables" in rope else 0
    name = "long_frequencies" if length > rope.get("short_context", length) else "frequencies"
    return tuple(rope[name][first : first + size])
