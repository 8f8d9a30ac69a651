"""Narrows a graph to one rank's part, and puts in the sums over the ranks.

A matrix that gives a divided value is cut by rows. One that takes such a value is cut by columns, and gives a partial
sum. Partial sums that are added to each other, as in a parallel layer, cross between the cards together.

A region is the values that are joined by anything but a matrix product. It can be divided if matrices give it and
matrices take it, as with attention or an MLP. The residual stream and a router's scores cannot be.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import gcd

from adamk.graph import CARRIED, LAYER, Graph, Op, Weight
from adamk.graph.codecs import BLOCK_COLUMNS, RECORD_COLUMNS, WeightFormat
from adamk.graph.op import Invalid
from adamk.graph.ops import (
    Attention,
    Elementwise,
    ExpertProduct,
    LatentAttention,
    Norm,
    Positional,
    Product,
    Recurrent,
    Selection,
)
from adamk.graph.sharding import HEAD_PART, Cut, Sharding, Span
from adamk.ir.layout import COPY_COLUMNS
from adamk.passes.fuse.rewrites import expert_unit
from adamk.passes.shard.padding import with_padded_experts


def rewritten(graph: Graph, ranks: int) -> Sharding:
    if ranks == 1:
        return Sharding(graph, graph, {})
    by_block: list[dict[str, Cut]] = []
    blocks: list[tuple[Op, ...]] = []
    for block in (with_padded_experts(it, ranks) for it in graph.blocks):
        shares, own = shares_in(block, ranks), dict[str, Cut]()
        partial = {op.output for op in block if op.is_a(Product) and op.inputs[0] in shares}
        names = [op.output for op in blocks[0] if op.kind == "all_reduce"] if blocks else []
        blocks.append(_with_sums(list(_Narrowing(block, shares, own).ops()), partial, ranks, names))
        by_block.append(own)
    cuts = _joined_cuts(graph, by_block)
    return Sharding(graph, replace(graph.with_blocks(blocks), epilogue=_with_cut_head(graph, ranks, cuts)), cuts)


def _joined_cuts(graph: Graph, by_block: Sequence[Mapping[str, Cut]]) -> dict[str, Cut]:
    ways: dict[str, dict[int, Cut | None]] = {}
    for op, layer in graph.layer_ops():
        for weight in op.weights:
            ways.setdefault(weight.name, {})[layer] = by_block[graph.layer_blocks[layer]].get(weight.name)
    cuts = {name: cut for own in by_block for name, cut in own.items()}
    for name, by_layer in ways.items():
        if len(set(by_layer.values())) > 1:
            if LAYER not in name:
                raise Invalid(f"its kinds of block would cut {name} in different ways")
            del cuts[name]
            cuts |= {name.replace(LAYER, str(layer)): cut for layer, cut in by_layer.items() if cut}
    return cuts


@dataclass(frozen=True)
class Share:
    """How a value is divided, as in `Span`."""

    parts: int
    order: str | None = None


class _Narrowing:
    """Adds to `cuts` as it goes."""

    def __init__(self, ops: Sequence[Op], shares: Mapping[str, Share], cuts: dict[str, Cut]) -> None:
        self._ops = ops
        self._shares = shares
        self._cuts = cuts
        self._reorders = {op.output: op for op in ops if op.kind == "reorder" and op.output in shares}

    def ops(self) -> Iterator[Op]:
        for op in self._ops:
            if op.output in self._reorders:
                continue
            if op.is_a(Product) and op.inputs[0] in self._shares:
                yield self._by_columns(op)
            elif op.is_a(Product) and (op.output in self._shares or self._slices(op.output)):
                yield self._by_rows(op)
            elif op.output in self._shares:
                yield self._narrowed(op)
            else:
                yield op

    def _slices(self, source: str) -> list[Op]:
        return [op for op in self._ops if op.kind == "slice" and op.inputs == (source,) and op.output in self._shares]

    def _width(self, op: Op) -> int:
        return op.width // self._shares[op.output].parts

    def _narrowed(self, op: Op) -> Op:
        if not self._reorders.keys().isdisjoint(op.inputs):
            raise Invalid(f"the {op.kind} op `{op.output}` reads a value in activation order")
        width = self._width(op)
        if op.kind == "slice":
            slices = self._slices(op.inputs[0])
            start = sum(map(self._width, slices[: slices.index(op)]))
            return replace(op, width=width, attrs={"start": start, "run": width, "stride": width})
        parts = [self._shares.get(name, Share(1)).parts for name in op.inputs]
        runs = op.definition.weight_runs(op, parts)
        weights = tuple(self._by_runs(it, runs[it]) if it in runs else it for it in op.weights)
        return replace(op, width=width, weights=weights, attrs=op.definition.attrs_of_part(op, parts))

    def _by_runs(self, weight: Weight, runs: Sequence[tuple[int, int]]) -> Weight:
        starts = accumulate((size for size, _ in runs), initial=0)
        spans = tuple(Span(size, parts, start, size, size) for (size, parts), start in zip(runs, starts, strict=False))
        self._cuts[weight.name] = Cut(weight.name, "filters" if weight.shape[1:] else "rows", spans)
        return replace(weight, shape=(sum(size // parts for size, parts in runs), *weight.shape[1:]))

    def _by_rows(self, op: Op) -> Op:
        matrix, *bias = op.weights
        *experts, rows, columns = matrix.shape
        if slices := self._slices(op.output):
            spans = tuple(self._span(it, it.width, **it.attrs) for it in slices)
        else:
            spans = (self._span(op, rows, 0, rows, rows),)
        kept = sum(span.size // span.parts for span in spans)
        self._cuts |= {weight.name: Cut(weight.name, "rows", spans) for weight in op.weights}
        self._cuts |= {it.name: Cut(it.name, "columns") for it in bias if experts}
        weights = (
            replace(matrix, shape=(*experts, kept, columns)),
            *(replace(it, shape=(*experts, kept)) for it in bias),
        )
        return replace(op, width=op.width // rows * kept, weights=weights)

    def _span(self, op: Op, size: int, start: int, run: int, stride: int) -> Span:
        share = self._shares[op.output]
        if size % share.parts:
            raise Invalid(f"the {size} columns of `{op.output}` do not divide among {share.parts} cards")
        return Span(size, share.parts, start, run, stride, share.order)

    def _by_columns(self, op: Op) -> Op:
        (matrix, *bias), source, undone = op.weights, op.inputs[0], None
        ranks = self._shares[source].parts
        if reorder := self._reorders.get(source):
            (source,) = reorder.inputs
            if not self._shares[source].order:
                # A rank's heads hold any number of each group's columns, which no packed format can describe.
                matrix, undone = replace(matrix, formats=()), reorder.weights[0].name
        *rows, columns = matrix.shape
        unit = BLOCK_COLUMNS if any(form and form.block_bytes for form in matrix.formats) else COPY_COLUMNS
        if op.is_a(ExpertProduct):
            unit = expert_unit(replace(matrix, shape=(*rows, columns // ranks)))
        if columns % (ranks * unit):
            raise Invalid(
                f"the {columns} columns of {matrix.name} do not divide into {ranks} multiples of {unit}, "
                "as the kernel needs"
            )
        formats = tuple(form and _regrouped(form, matrix, columns // ranks) for form in matrix.formats)
        self._cuts[matrix.name] = Cut(matrix.name, "columns", order=undone)
        self._cuts |= {weight.name: Cut(weight.name, "once") for weight in bias}
        weights = Weight(matrix.name, (*rows, columns // ranks), formats), *bias
        return replace(op, inputs=(source, *op.inputs[1:]), weights=weights)


def _regrouped(form: WeightFormat, matrix: Weight, kept: int) -> WeightFormat:
    """A group that two ranks share becomes smaller ones with the same scale, so that no weight changes its value."""
    if form.groups(matrix.shape[-1]) == 1 or form.group % kept == 0:
        return form
    common = gcd(form.group, kept)
    group = common if common % RECORD_COLUMNS == 0 else gcd(common, RECORD_COLUMNS)
    if group < 32:
        raise Invalid(
            f"{matrix.name} is packed in groups of {form.group}, and a card's {kept} columns are no multiple of 32"
        )
    return replace(form, group=group)


def _with_sums(ops: Sequence[Op], partial: set[str], ranks: int, names: Sequence[str]) -> tuple[Op, ...]:
    """The sums take `names` in turn, so that all layers use the same buffers for them, whatever their blocks."""
    readers = {op.output: [other for other in ops if op.output in other.inputs] for op in ops}
    for op in ops:
        if op.kind == "add" and all(name in partial and readers[name] == [op] for name in op.inputs):
            partial = partial - set(op.inputs) | {op.output}
    summed = {name: f"{name}.all_reduce" for name in partial}
    summed |= zip((op.output for op in ops if op.output in partial), names, strict=False)
    result = []
    for op in ops:
        result.append(replace(op, inputs=tuple(summed.get(name, name) for name in op.inputs)))
        if op.output in partial:
            result.append(Op("all_reduce", (op.output,), summed[op.output], op.width, attrs={"ranks": ranks}))
    return tuple(result)


def _with_cut_head(graph: Graph, ranks: int, cuts: dict[str, Cut]) -> tuple[Op, ...]:
    """The head stays whole where the vocabulary does not divide."""
    ops, logits = graph.epilogue, graph.epilogue[-1]
    at = max((index for index, op in enumerate(ops) if op.kind == "linear"), default=None)
    if at is None or logits.width % ranks:
        return ops
    head, *after = ops[at:]
    shares = {op.output: Share(ranks) for op in ops[at:]}
    if not all(op.is_a(Elementwise) and shares.keys() >= set(op.inputs) for op in after):
        return ops
    head, *after = _Narrowing(ops[at:], shares, cuts).ops()
    matrix, *bias = head.weights
    if any(matrix.name == weight.name for op in graph.prologue for weight in op.weights):
        cuts[matrix.name + HEAD_PART] = cuts.pop(matrix.name)
        head = replace(head, weights=(replace(matrix, name=matrix.name + HEAD_PART), *bias))
    gather = Op("all_gather", (logits.output,), f"{logits.output}.all_gather", logits.width, attrs={"ranks": ranks})
    return (*ops[:at], head, *after, gather)


def shares_in(body: Sequence[Op], ranks: int) -> dict[str, Share]:
    """By value. A fused matrix's result has none, as each of its slices has its own."""
    shares: dict[str, Share] = {}
    for region in _regions(body):
        ops = [op for op in body if op.output in region]
        closed = CARRIED not in region and body[-1].output not in region and all(op.definition.divisible for op in ops)
        if closed and not _is_latent(ops) and not any(op.inputs[0] in shares for op in ops):
            shares |= _divided(ops, ranks)
    for op in body:
        if op.is_a(Attention, Recurrent) and op.output not in shares:
            raise Invalid(f"{op.kind} does not lie between matrices of its own, so its heads cannot be divided")
    return shares


def _is_latent(ops: Sequence[Op]) -> bool:
    """A matrix's result that is normed as a whole, and any turned key beside it. Every rank works them out."""
    normed = any(op.is_a(Norm) and op.definition.reach(op) == op.width for op in ops)
    return normed and all(op.is_a(Norm, Positional, Selection) or op.kind == "linear" for op in ops)


def _kept_whole(op: Op) -> set[str]:
    """The inputs that every rank has all of: a latent, and the key beside it."""
    return set(op.inputs[1:3] if op.is_a(LatentAttention) else ())


def _regions(body: Sequence[Op]) -> list[set[str]]:
    """In the order of their first values."""
    regions = [{CARRIED}]
    for op in body:
        inputs = set(op.inputs) - _kept_whole(op)
        joined = [] if op.is_a(Product) else [region for region in regions if region & inputs]
        if not joined:
            regions.append({op.output})
            continue
        joined[0].update({op.output}, *joined[1:])
        regions = [region for region in regions if region not in joined[1:]]
    return regions


def _divided(ops: Sequence[Op], ranks: int) -> dict[str, Share]:
    """From the region's last op back to its matrices."""
    shares: dict[str, Share] = {}
    fused = {op.inputs[0] for op in ops if op.kind == "slice"}
    any_order = all(op.definition.reach(op) == 1 for op in ops)
    for op in reversed(ops):
        if op.output in fused:
            if op.kind != "linear" or op.output in shares:
                raise Invalid(f"`{op.output}` is sliced, and is not a fused matrix's result that only slices read")
            continue
        share = shares.setdefault(op.output, Share(ranks))
        wanted = [replace(share, parts=parts) for parts in op.definition.input_parts(op, share.parts)]
        if op.kind == "reorder" and any_order:
            wanted = [Share(ranks, op.weights[0].name)]
        elif (reach := op.definition.reach(op) // op.attrs.get("groups", 1)) > 1 and op.width // reach % share.parts:
            raise Invalid(f"the {op.kind} op `{op.output}` reaches over the columns of several cards")
        if not op.is_a(Product) and op.kind != "slice":
            for name, each in zip(op.inputs, wanted, strict=False):
                if name not in _kept_whole(op) and shares.setdefault(name, each) != each:
                    raise Invalid(f"the readers of `{name}` need it divided in different ways")
    return shares
