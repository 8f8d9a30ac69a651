"""One decode step as plain data. The compiler lowers it; prefill and the PyTorch engine interpret it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from adamk.graph.codecs import INDICES, Codec, WeightFormat
from adamk.graph.op import Op, PagedState, RecurrentState
from adamk.graph.ops import LatentAttention, Recurrent, Route
from adamk.spec import DType

CARRIED = "hidden"
"""In a block and in the epilogue, the name of the value that the previous layer, or the prologue, ended with."""

PACKED_COPY = ".packed"
"""Ends the name of a tied head that is packed, and so a copy of the embedding's table."""

Block = tuple[Op, ...]


@dataclass(frozen=True)
class Graph:
    """A prologue, a block for each layer, and an epilogue. The last op of each gives its result, at last the logits."""

    dtype: DType
    layers: int
    prologue: tuple[Op, ...]
    body: tuple[Op, ...]
    """The ops of every kind of block, each marked with its own."""
    epilogue: tuple[Op, ...]
    pattern: tuple[int, ...] = ()
    """Each layer's block. Empty if there is only one."""

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Without the marks, so that ops which blocks have in common are equal."""
        count = 1 + max((op.block for op in self.body), default=0)
        return tuple(tuple(replace(op, block=0) for op in self.body if op.block == index) for index in range(count))

    @property
    def layer_blocks(self) -> tuple[int, ...]:
        return self.pattern or (0,) * self.layers

    def with_blocks(self, blocks: Sequence[Sequence[Op]]) -> "Graph":
        return replace(self, body=tuple(replace(op, block=index) for index, ops in enumerate(blocks) for op in ops))

    def layer(self, layer: int) -> Block:
        return self.blocks[self.pattern[layer] if self.pattern else 0]

    def layer_ops(self) -> Iterator[tuple[Op, int]]:
        """Every op of the layers as it runs, with its layer."""
        return ((op, layer) for layer in range(self.layers) for op in self.layer(layer))

    def unrolled(self) -> Iterator[tuple[Op, int]]:
        """The same for the whole step. Outside the layers, the layer is 0."""
        yield from ((op, 0) for op in self.prologue)
        yield from self.layer_ops()
        yield from ((op, 0) for op in self.epilogue)

    @cached_property
    def states(self) -> Mapping[int, PagedState]:
        """By layer, for those that keep one. The KV cache has a part for each, in this order."""
        return {layer: state for op, layer in self.layer_ops() if (state := op.definition.state(op, layer))}

    @cached_property
    def recurrences(self) -> Mapping[int, RecurrentState]:
        """By layer, for those that keep a recurrent state. A seat has a part for each, in this order."""
        return {layer: state for op, layer in self.layer_ops() if (state := op.definition.recurrent_state(op))}

    @property
    def chain_rows(self) -> int | None:
        """With recurrent state, the most rows that one sequence may have in a step."""
        return min((state.chain_rows for state in self.recurrences.values()), default=None)

    def with_chain_rows(self, rows: int) -> "Graph":
        body = (replace(op, attrs={**op.attrs, "chain_rows": rows}) if op.is_a(Recurrent) else op for op in self.body)
        return replace(self, body=tuple(body))

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """The KV cache's parts, and the heads and head size that they all have. It needs `has_one_cache_shape`."""
        (shape,) = set(self.cache_shapes)
        return len(self.states), *shape

    @property
    def cache_shapes(self) -> tuple[tuple[int, int], ...]:
        """The heads and the head size of each of the KV cache's parts."""
        return tuple((state.heads, state.head_dim) for state in self.states.values())

    @property
    def has_one_cache_shape(self) -> bool:
        return len(set(self.cache_shapes)) <= 1

    @property
    def caches_latents(self) -> bool:
        return any(op.is_a(LatentAttention) for op in self.body)

    @property
    def caches_fp8(self) -> bool:
        return any(state.fp8 for state in self.states.values())

    def with_cache_scales(self, keys: Sequence[float], values: Sequence[float]) -> "Graph":
        """With an FP8 cache. Each has a scale for every layer."""
        scales = {"key_scales": tuple(map(float, keys)), "value_scales": tuple(map(float, values))}
        body = (replace(op, attrs={**op.attrs, **scales}) if op.kind == "attention" else op for op in self.body)
        return replace(self, body=tuple(body))

    def held_window(self, context: int) -> int:
        """The longest window that is shorter than the context, or 0. The layers within it need no older tokens.

        With a `short_context` there is none, as beams go through prefill again into pages that were fixed ahead.
        """
        windows = (state.window for state in self.states.values() if state.window < context)
        return 0 if self.short_context else max(windows, default=0)

    def cache_part(self, layer: int) -> int:
        return list(self.states).index(layer)

    @property
    def vocabulary(self) -> int:
        return self.epilogue[-1].width

    @property
    def route(self) -> Op | None:
        """In a mixture of experts, the route op. Where several blocks have one, they choose equally many."""
        return next((op for op in self.body if op.is_a(Route)), None)

    @property
    def routed_layers(self) -> tuple[int, ...]:
        return tuple(layer for op, layer in self.layer_ops() if op.is_a(Route))

    @property
    def short_context(self) -> int | None:
        """The length beyond which a sequence has other rope frequencies, and so other keys and values."""
        return next((op.attrs["short_context"] for op in self.body if "short_context" in op.attrs), None)

    @property
    def bidirectional(self) -> bool:
        """Whether some layer's rows see later rows."""
        return any("bidirectional" in op.attrs for op in self.body)

    @property
    def ranks(self) -> int:
        """The cards that share the step."""
        return max(int(op.attrs.get("ranks", 1)) for op in (*self.prologue, *self.body, *self.epilogue))

    @property
    def parameters(self) -> int:
        """As transformers counts them, without orders and its buffers: a router's bias and a layer's scale."""
        ops = ((op, layer) for op, layer in self.layer_ops() if op.is_a(Route) or op.kind == "learned_scale")
        buffers = (it.in_layer(layer) for op, layer in ops if "gains" not in op.attrs for it in op.weights)
        others = {*self.orders(), *buffers}
        own = (item for item in self.tensors().items() if item[0] not in others and not item[0].endswith(PACKED_COPY))
        return sum(prod(shape) for _, shape in own)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of every checkpoint tensor that the step reads, in order of first use."""
        return {weight.in_layer(layer): weight.shape for op, layer in self.unrolled() for weight in op.weights}

    def codecs(self) -> dict[str, Codec]:
        """How each of `tensors` is stored."""
        return {it.in_layer(layer): op.codec(it, layer) for op, layer in self.unrolled() for it in op.weights}

    def formats(self) -> dict[str, WeightFormat]:
        """Those that are quantised."""
        return {name: codec for name, codec in self.codecs().items() if isinstance(codec, WeightFormat)}

    def orders(self) -> frozenset[str]:
        """Those that are the orders of `reorder` ops."""
        return frozenset(name for name, codec in self.codecs().items() if codec is INDICES)
