"""Between a 16-bit graph and one with packed weights: the formats, the `reorder` ops and a tied head's own copy."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from adamk.graph.blocks import PACKED_COPY, Graph
from adamk.graph.codecs import FLOAT32, WeightFormat
from adamk.graph.op import Op, Weight
from adamk.graph.ops import Attention, ExpertProduct, Product, Recurrent, Route
from adamk.graph.ops.products import Slice

HEAD = "lm_head.weight"
"""The head's matrix in a checkpoint. `with_formats` calls a tied head so too."""


@dataclass(frozen=True)
class Ordering:
    """The tensors whose columns follow one `reorder` op, by name."""

    gains: tuple[str, ...]
    matrices: tuple[str, ...]


def router(graph: Graph) -> Weight | None:
    """The matrix that scores the experts. adamk never quantises it: it is small, and its errors change the choice."""
    scores = graph.route.inputs if graph.route else ()
    return next((op.weights[0] for op in graph.body if op.output in scores and op.kind == "linear"), None)


def linears(graph: Graph) -> Iterator[tuple[str, Weight, int | None]]:
    """Each matrix or stack as it runs: its name, the weight, and its layer (None for the head).

    The router is left out, and so is a matrix of one row, such as the gate of a shared expert.
    """
    table, kept = graph.prologue[0].weights[0].name, router(graph)
    runs = [
        (graph.prologue, None),
        *((graph.layer(layer), layer) for layer in range(graph.layers)),
        (graph.epilogue, None),
    ]
    for ops, layer in runs:
        for weight in (op.weights[0] for op in ops if op.is_a(Product) and op.weights[0] != kept and op.width > 1):
            yield _checkpoint_name(weight, layer or 0, table), weight, layer


def with_formats(
    graph: Graph, formats: Mapping[str, WeightFormat], ordered: Collection[str] = (), untie: bool = False
) -> Graph:
    """The graph with the 16-bit matrices in `formats` packed, and a `reorder` ahead of those in `ordered`.

    A packed tied head is a copy of the embedding's table, or with `untie` a tensor of its own in the checkpoint.
    """
    table, tensors = graph.prologue[0].weights[0].name, graph.tensors()

    def rewrite(ops: Sequence[Op], layers: int) -> tuple[Op, ...]:
        packed, sources = [], set()
        for op in ops:
            if op.is_a(Product):
                weight, *bias = op.weights
                having = [layer for layer in range(layers) if weight.in_layer(layer) in tensors]
                # A layer without this matrix must not add a format for the kernel to compile.
                names = [_checkpoint_name(weight, it if it in having else having[0], table) for it in range(layers)]
                if any(each := tuple(map(formats.get, names))):
                    name = weight.name if weight.name != table else HEAD if untie else table + PACKED_COPY
                    op = replace(op, weights=(Weight(name, weight.shape, each[:1] if _alike(each) else each), *bias))
                if any(name in ordered for name in names):
                    sources.add(op.inputs[0])
            packed.append(op)
        for source in sorted(sources):
            packed = _reordered(packed, source)
        return tuple(packed)

    return replace(graph, epilogue=rewrite(graph.epilogue, 1)).with_blocks(
        [rewrite(it, graph.layers) for it in graph.blocks]
    )


def unquantised(graph: Graph, untie: bool = False) -> Graph:
    """The 16-bit graph that `with_formats` started from. With `untie`, a packed tied head stays apart, as HEAD."""

    def plain(weight: Weight) -> Weight:
        copy = weight.name.endswith(PACKED_COPY)
        return Weight(HEAD if copy and untie else weight.name.removesuffix(PACKED_COPY), weight.shape)

    def rewrite(ops: Sequence[Op]) -> tuple[Op, ...]:
        before = {op.output: op.inputs[0] for op in ops if op.kind == "reorder"}
        return tuple(
            replace(op, inputs=tuple(before.get(it, it) for it in op.inputs), weights=tuple(map(plain, op.weights)))
            for op in ops
            if op.kind != "reorder"
        )

    return replace(graph, epilogue=rewrite(graph.epilogue)).with_blocks(list(map(rewrite, graph.blocks)))


def orderings(graph: Graph) -> dict[str, Ordering]:
    """By the name of the order."""
    found = {}
    for ops, layer in (*((graph.layer(layer), layer) for layer in range(graph.layers)), (graph.epilogue, 0)):
        for reorder in (op for op in ops if op.kind == "reorder"):
            norms = [op for op in ops if op.kind == "rms_norm" and op.inputs == (reorder.output,)]
            values = {op.output for op in (reorder, *norms)}
            readers = [op for op in ops if op.kind == "linear" and op.inputs[0] in values]
            gains, matrices = (tuple(op.weights[0].in_layer(layer) for op in it) for it in (norms, readers))
            found[reorder.weights[0].in_layer(layer)] = Ordering(gains, matrices)
    return found


def own_copies(graph: Graph) -> list[str]:
    """The tensors that another engine holds in a layout of its own, or not at all, so that a plugin must load them.

    They are the packed matrices with their biases, the orders, what the orders permute, and the routed experts with
    their router. Each of an engine's kernels for experts interleaves, pads or shuffles them in its own way. The kernel
    also needs a few weights in float32, such as a recurrent op's. Where one matrix has each KV head's q, k and v side
    by side, as Falcon 40B's does, an engine sorts its rows.
    """
    formats, scores, mingled = graph.formats(), router(graph), _mingled_heads(graph)
    names = {name for order, it in orderings(graph).items() for name in (order, *it.gains, *it.matrices)}
    names |= {name for name, codec in graph.codecs().items() if codec is FLOAT32}
    for op, layer in graph.unrolled():
        is_packed = op.kind == "linear" and op.weights[0].in_layer(layer) in formats
        if is_packed or op.is_a(ExpertProduct, Route, Recurrent) or scores in op.weights or op.output in mingled:
            names.update(weight.in_layer(layer) for weight in op.weights)
    return [name for name in graph.tensors() if name in names]


def _mingled_heads(graph: Graph) -> set[str]:
    """The values from which attention's own values are taken in several runs."""
    values = {op.inputs[2] for op in graph.body if op.is_a(Attention)}
    slices = (op for op in graph.body if op.is_a(Slice) and op.output in values)
    return {op.inputs[0] for op in slices if op.attrs["run"] < min(op.width, op.attrs["stride"])}


def _checkpoint_name(weight: Weight, layer: int, table: str) -> str:
    return HEAD if weight.name.removesuffix(PACKED_COPY) == table else weight.in_layer(layer)


def _alike(formats: Sequence[WeightFormat | None]) -> bool:
    return len(set(formats)) == 1


def _reordered(ops: list[Op], source: str) -> list[Op]:
    """Reorders the input of every linear op that reads `source`: ahead of its norm, where only they read that."""
    readers = [op for op in ops if source in op.inputs]
    moved = [op for op in readers if op.kind == "linear"]
    matrix = moved[0].weights[0]
    width = matrix.shape[1]
    order = Weight(f"{matrix.name.removesuffix('.weight')}.order", (width,))
    norms = [op for op in ops if op.output == source and op.kind == "rms_norm" and op.weights[0].shape == (width,)]
    if norms and moved == readers:
        moved = norms
    reorder = Op("reorder", moved[0].inputs, f"{source}.reordered", width, (order,))
    place = ops.index(moved[0])
    ops = [replace(op, inputs=(reorder.output,)) if op in moved else op for op in ops]
    return [*ops[:place], reorder, *ops[place:]]
