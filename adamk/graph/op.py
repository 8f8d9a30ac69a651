"""An op of a graph, and what the definition of its kind must say about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from adamk.graph.codecs import DENSE, ELEMENT_BYTES, Codec, WeightFormat
from adamk.graph.codecs.fp8_cache import Fp8Cache

if TYPE_CHECKING:
    import torch
    from torch import Tensor

LAYER = "{layer}"
"""Stands for the layer's index in the names of a block's weights."""

OPS: dict[str, Definition] = {}
"""By kind. A definition enters itself."""


@dataclass(frozen=True)
class Weight:
    name: str
    """The tensor's name in the checkpoint. A tied head names the embedding's tensor."""
    shape: tuple[int, ...]
    formats: tuple[WeightFormat | None, ...] = ()
    """How a product's matrix is packed: one entry for all layers, or one for each. None or no entry is 16 bits."""

    def in_layer(self, layer: int) -> str:
        return self.name.replace(LAYER, str(layer))

    def format_in(self, layer: int) -> WeightFormat | None:
        return self.formats[layer if len(self.formats) > 1 else 0] if self.formats else None


@dataclass(frozen=True)
class Op:
    """It gives a value: a row of `width` numbers for each token."""

    kind: str
    inputs: tuple[str, ...]
    output: str
    """Unique in its block, together with the prologue and the epilogue."""
    width: int
    weights: tuple[Weight, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Numbers and tuples of numbers."""
    block: int = 0
    """In `Graph.body`, the block that it belongs to."""

    @property
    def definition(self) -> Definition:
        return OPS[self.kind]

    def is_a(self, *families: type[Definition]) -> bool:
        return isinstance(OPS.get(self.kind), families)

    def runs_on_heads(self, head_dim: int) -> bool:
        return self.definition.on_heads and self.definition.reach(self) in (1, head_dim)

    def codec(self, weight: Weight, layer: int) -> Codec:
        return weight.format_in(layer) or self.definition.codec


@dataclass(frozen=True)
class Attr:
    name: str
    type: type[int] | type[float]
    count: Literal["one", "many", "per layer"] = "one"
    """All but the first are tuples. One for each layer has entries for the layers of other blocks too."""
    optional: bool = False


@dataclass(frozen=True)
class PagedState:
    """A key and a value of `heads` heads for each token of a sequence, kept in the pages of the KV cache."""

    heads: int
    head_dim: int
    window: int
    """The positions that a token sees, its own included, or 0 for all of them."""
    fp8: tuple[Fp8Cache, Fp8Cache] | None = None
    """How the keys and the values are stored, unless in the graph's type."""

    @property
    def token_bytes(self) -> int:
        return 2 * self.heads * self.head_dim * (1 if self.fp8 else ELEMENT_BYTES)

    def tokens_in_view(self, length: int) -> int:
        return min(length, self.window or length)

    def is_within(self, window: int) -> bool:
        """Whether it has a window, and none longer than that."""
        return 0 < self.window <= window


STATE_COPIES = 2


@dataclass(frozen=True)
class RecurrentState:
    """Float32 numbers that a sequence keeps in its seat, however long it is: matrices, and then a tail.

    A seat has two copies, and the state before position p is in copy p % 2. So a step overwrites nothing that it
    reads. Before position 0 the state is zero, whatever is stored.

    In a chain, only the first row stores its state. The others leave entries in a journal, and are replayed if kept.
    """

    matrices: tuple[int, int, int]
    """Their shape: one for each head."""
    tail: tuple[int, int]
    """A convolution's last inputs, the oldest first."""
    chain_rows: int
    """The most rows that a sequence may have in a step."""
    entry_bytes: int
    """What a row leaves in the journal."""

    @property
    def numbers(self) -> int:
        """In one copy."""
        return prod(self.matrices) + prod(self.tail)

    @property
    def copy_bytes(self) -> int:
        return 4 * self.numbers

    def parts(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the matrices and the tail, in a tensor whose last axis is one copy."""
        size, outer = prod(self.matrices), state.shape[:-1]
        return state[..., :size].view(*outer, *self.matrices), state[..., size:].view(*outer, *self.tail)


class Site(Protocol):
    """What a pass in PyTorch offers an op beside its operands."""

    @property
    def tokens(self) -> Tensor: ...

    @property
    def positions(self) -> Tensor: ...

    def rotation(self, rope: Op, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[tokens, 1, pairs]`."""

    def attend(self, attention: Op, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Over the layer's state, to which it first adds k and v. All are `[tokens, heads, head_dim]`."""

    def recur(self, advance: Callable[..., tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> Tensor:
        """Calls `advance` with each sequence's state in the layer and its part of the inputs, and keeps the new one."""

    def exchange(self, collective: Op, x: Tensor) -> Tensor: ...


class DeviceCode(Protocol):
    """How a generated kernel spells what a device function may take."""

    layer: str
    position: str
    length: str
    """The token's position, and the length of its sequence."""

    def weight(self, weight: Weight) -> str: ...

    def real(self, value: float) -> str: ...

    def table(self, entries: Sequence[float]) -> str:
        """The name of a constant array, of ints if they all are."""


class Invalid(Exception):
    """The message is a clause that says what is wrong with an op, a graph or a schedule."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise Invalid(message)


class Definition:
    """All that adamk knows of one kind of op. The family that it derives from says which stage of the kernel takes it.

    The MLIR dialect, the checks of a graph, the PyTorch engine and the passes all ask it.
    """

    kind: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]] = ("x",)
    weights: ClassVar[tuple[str, ...]] = ()
    """A name that ends in `?` may be left out."""
    attrs: ClassVar[tuple[Attr, ...]] = ()
    codec: ClassVar[Codec] = DENSE
    """Of its weights, unless they have formats."""
    on_heads: ClassVar[bool] = False
    """Whether attention can apply it to each head of q, k or v, if it reaches no further."""
    divisible: ClassVar[bool] = True
    """Whether each of several cards can work out a part of its columns."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            OPS[cls.kind] = cls()

    def check(self, op: Op, widths: Sequence[int]) -> None:
        """Raises `Invalid`. `widths` are the inputs'. The operands' number and the attrs' types are right."""
        require(set(widths) <= {op.width}, f"inputs of width {list(widths)} cannot give width {op.width}")

    def beyond_kernel(self, op: Op) -> str | None:
        """A clause that names a size which is valid, but which the kernel does not take."""
        return None

    def forward(self, op: Op, site: Site, *operands: Any, **_: Any) -> Tensor:
        """Its meaning. The operands are its inputs, `[tokens, width]`, and then its weights, decoded.

        It rounds where transformers does and in the same order, so that on one machine the two give the same bits.
        torch is imported inside it, because reading a graph must stay quick.
        """
        raise NotImplementedError

    def reach(self, op: Op) -> int:
        """The run of columns that must stay together, on one card and in one warp."""
        return 1

    def input_parts(self, op: Op, parts: int) -> Sequence[int]:
        """Into how many parts each input is cut, where the result is cut into `parts`. Raises `Invalid`."""
        return [parts] * len(op.inputs)

    def attrs_of_part(self, op: Op, input_parts: Sequence[int]) -> Mapping[str, Any]:
        return op.attrs

    def weight_runs(self, op: Op, input_parts: Sequence[int]) -> Mapping[Weight, Sequence[tuple[int, int]]]:
        """The weights that are cut with it, unless it is a product. The first axis of each is runs, end to end, each
        with its size and its number of parts."""
        return {}

    def state(self, op: Op, layer: int) -> PagedState | None:
        """What it keeps of each token of a sequence from one step to the next."""
        return None

    def recurrent_state(self, op: Op) -> RecurrentState | None:
        """What it keeps of a sequence as a whole."""
        return None

    def bytes_read(self, op: Op, weight_bytes: int, rows: int, experts: float) -> int:
        """Of one of its weights, in a step of `rows` rows that choose that many different experts."""
        return weight_bytes

    def flops(self, op: Op, layer: int, tokens: int, experts: float) -> int:
        """On the tensor cores, for a prompt whose tokens choose that many experts each."""
        return 0

    def device_name(self, op: Op) -> str:
        """On heads, the device function that takes this op."""
        return self.kind

    def device_arguments(self, op: Op, code: DeviceCode) -> list[str]:
        """What its device function takes after the inputs."""
        numbers = (op.attrs[attr.name] for attr in self.attrs if attr.name in op.attrs)
        return [*map(code.weight, op.weights), *map(code.real, numbers)]
