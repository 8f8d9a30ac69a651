"""Cuts a graph into what prefill launches: products, and a generated kernel for all that lies between them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from adamk.artifact.helpers import FRESH_CONTEXT, Launch, LaunchKind, Prefill
from adamk.graph import CARRIED, Graph, Op, Weight
from adamk.graph.ops import Collective, Elementwise, LatentAttention, Norm, Product, Recurrent, Route, Selection
from adamk.graph.ops import attention as attention_ops
from adamk.ir.layout import LANES
from adamk.passes.codegen.symbols import Tables, block
from adamk.passes.helpers.attention import attention_kernels, cache_scales
from adamk.passes.helpers.recurrence import delta_kernels
from adamk.passes.helpers.source import (
    REDUCTION_BYTES,
    Source,
    arguments_of,
    generate_experts,
    generate_unpackers,
    kernel,
)

_WARPS = 4
"""In a block that works on heads."""
_ROW_THREADS, _NORM_THREADS = 256, 512
_RUN = 8
"""The columns in a thread's widest load."""


class UncoveredError(Exception):
    """No helper kernel computes an op where it stands."""


@dataclass(frozen=True)
class Rows:
    """Ops of one width, each on a token's whole value."""

    ops: tuple[Op, ...]
    outputs: tuple[str, ...]
    """Those of their results that something else reads."""


@dataclass(frozen=True)
class Chain:
    """The ops on single heads that lead to one of attention's inputs."""

    source: str
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class Attention:
    op: Op
    chains: tuple[Chain, ...]
    """For q, k and v."""


@dataclass(frozen=True)
class Added:
    """A block's last matrix, and the add that joins its product to the residual. One library call does both."""

    linear: Op
    add: Op


Group = Op | Rows | Attention | Added
"""A bare op is left to PyTorch, unless it is recurrent."""


def groups_of(ops: Sequence[Op]) -> list[Group]:
    """An op on rows is put off until a product or attention needs it, so that it fuses with those that follow."""
    attentions = {op.output: _with_chains(op, ops) for op in ops if op.is_a(attention_ops.Attention)}
    chained = {op.output for found in attentions.values() for chain in found.chains for op in chain.ops}
    groups: list[Group] = []
    pending: list[Op] = []

    def flush(needed: Sequence[str]) -> None:
        for width in dict.fromkeys(op.width for op in pending if op.output in needed):
            fused = [op for op in pending if op.width == width]
            pending[:] = [op for op in pending if op.width != width]
            read = {ops[-1].output, *(name for op in ops if op not in fused for name in op.inputs)}
            groups.append(Rows(tuple(fused), tuple(op.output for op in fused if op.output in read)))

    for op in ops:
        if op.is_a(Product, Route, Collective, Recurrent):
            flush(op.inputs)
            groups.append(op)
        elif op.output in attentions:
            flush([*(chain.source for chain in attentions[op.output].chains), *op.inputs[3:]])
            groups.append(attentions[op.output])
        elif op.output in chained:
            continue
        elif op.is_a(Selection):
            flush(op.inputs)
            pending.append(op)
        elif op.kind == "row_scale":
            flush(op.inputs[:1])
            pending.append(op)
        elif op.kind == "embedding" or op.is_a(Elementwise) or (op.is_a(Norm) and op.definition.reach(op) == op.width):
            pending.append(op)
        else:
            raise UncoveredError(op.output)
    flush([ops[-1].output])
    match groups:
        case [*others, Op(kind="linear", weights=[_]) as linear, Rows(ops=[Op(kind="add") as add])]:
            if add.inputs.count(linear.output) == 1 and not set(add.inputs) & set(linear.inputs):
                return [*others, Added(linear, add)]
    return groups


def _with_chains(attention: Op, ops: Sequence[Op]) -> Attention:
    readers = Counter(name for op in ops for name in op.inputs)
    assert isinstance(attention.definition, attention_ops.Attention)
    chains = []
    for source, size in zip(attention.inputs, attention.definition.head_sizes(attention), strict=False):
        on_heads = {op.output: op for op in ops if readers[op.output] == 1 and op.runs_on_heads(size)}
        chain: list[Op] = []
        while source in on_heads:
            chain.insert(0, on_heads[source])
            (source,) = chain[0].inputs
        chains.append(Chain(source, tuple(chain)))
    return Attention(attention, tuple(chains))


Generated = tuple[Launch, Sequence[Source]]


def generate_prefill(graph: Graph, page_tokens: int) -> tuple[Prefill, list[Source]]:
    """Raises `UncoveredError` for a graph that the helpers cannot compute."""
    kind = graph.dtype.capitalize()
    made: list[tuple[Group, list[Generated]]] = []

    def generated(group: Group, ops: Sequence[Op]) -> list[Generated]:
        if isinstance(group, Rows):
            widths = {op.output: op.width for op in ops} | {CARRIED: graph.prologue[-1].width}
            return [_rows(group, f"rows_{len(made)}", kind, widths)]
        if isinstance(group, Attention):
            entry, is_latent = f"heads_{len(made)}", group.op.is_a(LatentAttention)
            heads = _latent_heads(group, entry, kind) if is_latent else _heads(group, entry, kind, page_tokens)
            return [heads, attention_kernels(group.op, _queries(group.op), len(made), kind, page_tokens)]
        if isinstance(group, Added):
            linear, add = group.linear, group.add
            inputs = (*linear.inputs, *(name for name in add.inputs if name != linear.output))
            return [(Launch("linear", inputs, _weights([linear]), (add.output,), add.width), [])]
        if group.is_a(Recurrent):
            return [(launch, [source]) for launch, source in delta_kernels(group, len(made), kind)]
        own = cast(LaunchKind, group.kind)
        return [(Launch(own, group.inputs, _weights([group]), (group.output,), group.width), [])]

    def launches(ops: Sequence[Op], block: int = 0) -> Iterator[Launch]:
        """Blocks share the kernels of the groups that they have in common."""
        for group in groups_of(ops):
            if (found := next((each for other, each in made if other == group), None)) is None:
                made.append((group, found := generated(group, ops)))
            yield from (replace(launch, block=block) for launch, _ in found)

    prologue = tuple(launches(graph.prologue))
    body = tuple(launch for block, ops in enumerate(graph.blocks) for launch in launches(ops, block))
    epilogue = tuple(launches(graph.epilogue))
    unpackers, sources = generate_unpackers(graph)
    experts, expert_sources = generate_experts(graph)
    sources += [*expert_sources, *(source for _, each in made for _, own in each for source in own)]
    return Prefill(prologue, body, epilogue, unpackers, experts), sources


class _Code(Tables):
    """The `DeviceCode` of one launch's kernel."""

    layer, position, length = "args.layer", "position", "read_only<int>(args.lengths + token * 4)"

    def __init__(self, weights: Sequence[str]) -> None:
        super().__init__()
        self._weights = weights

    def weight(self, weight: Weight) -> str:
        return f"args.weight{self._weights.index(weight.name)}"


def _rows(group: Rows, entry: str, kind: str, widths: Mapping[str, int]) -> Generated:
    ops, width = group.ops, group.ops[0].width
    made = {op.output for op in ops}
    inputs = tuple(dict.fromkeys(name for op in ops for name in op.inputs if name not in made))
    normed = any(op.is_a(Norm) for op in ops)
    threads = min(_NORM_THREADS if normed else _ROW_THREADS, -(-width // (_RUN * LANES)) * LANES)
    blocks = 1 if normed else -(-width // (_RUN * threads))
    context = ("tokens",) * any(op.kind == "embedding" for op in ops)
    in_order = {name for op in ops if not op.is_a(Selection) for name in op.inputs}
    loads = {name: "load" if widths[name] == width else "spread" for name in inputs if name in in_order}
    picked = {name for op in ops if op.is_a(Selection) for name in op.inputs}
    pitched = [index for index, name in enumerate(inputs) if loads.get(name) == "load" and name not in picked]
    context += _pitches(pitched)
    launch = Launch(
        "rows", inputs, _weights(ops), group.outputs, width, context, entry, threads, blocks, REDUCTION_BYTES
    )

    local = {name: f"v{index}" for index, name in enumerate([*inputs, *(op.output for op in ops)])}
    stored = {name: f"args.input{index}" for index, name in enumerate(inputs)}
    pitches = {inputs[index]: f", Row::token(), args.pitch{index}" for index in pitched}
    body = [f"Row {local[name]} = Row::{load}({stored[name]}{pitches.get(name, '')});" for name, load in loads.items()]
    for op in ops:
        values = stored if op.is_a(Selection) else local
        operands, function = [values[name] for name in op.inputs], op.kind
        arguments = op.definition.device_arguments(op, _Code(launch.weights))
        if op.is_a(Elementwise):
            function = f"map<op_{op.kind}>"
        elif op.kind == "slice":
            function, arguments = "slice<{}, {start}, {run}, {stride}>".format(widths[op.inputs[0]], **op.attrs), []
        elif op.kind == "embedding":
            arguments.append("args.tokens")
        body.append(f"Row {local[op.output]} = Row::{function}({', '.join([*operands, *arguments])});")
    body += [f"{local[name]}.save(args.output{index});" for index, name in enumerate(launch.outputs)]
    row = f"using Row = TokenRow<{kind}, {width}, {threads}, {blocks}>;"
    return launch, [kernel(entry, threads, "prefill/token_row.cuh", arguments_of(launch), [row], body)]


def _heads(group: Attention, entry: str, kind: str, page_tokens: int) -> Generated:
    """A warp for each head of q, k and v. The queries are its output; keys and values go into the cache."""
    heads, kv_heads, size = (group.op.attrs[name] for name in ("heads", "kv_heads", "head_dim"))
    launch = Launch(
        kind="heads",
        inputs=tuple(chain.source for chain in group.chains),
        weights=_weights([op for chain in group.chains for op in chain.ops]),
        outputs=(_queries(group.op),),
        width=heads * size,
        context=("positions", "places", "keys", "values", "layer", "lengths", *FRESH_CONTEXT, *_pitches(range(3))),
        entry=entry,
        threads=_WARPS * LANES,
        blocks=-(-(heads + 2 * kv_heads) // _WARPS),
    )
    code = _Code(launch.weights)

    def branch(index: int, chain: Chain, first: int, count: int, ending: str) -> list[str]:
        lines = [
            f"int head = unit - {first};",
            f"u64 offset = ((u64)token * {count} + head) * {size * 2};",
            f"Head x(args.input{index} + (token * args.pitch{index} + head * {size}) * 2);",
        ]
        return block(f"{'else ' * bool(index)}if (unit < {first + count})", [*lines, *_applied(chain, code), ending])

    q, k, v = group.chains
    scales = cache_scales(group.op, code)
    factor = ", S::{0}_factor(args.layer)" * bool(scales)
    cache = f"x.cache<{kv_heads}, {page_tokens}>(args.{{0}}s, place, head{factor});"
    cache += " if (args.fresh_{0}s) x.save(args.fresh_{0}s + offset);"
    body = [
        *_token_and_unit(launch),
        *branch(0, q, 0, heads, "x.save(args.output0 + offset);"),
        *branch(1, k, heads, kv_heads, cache.format("key")),
        *branch(2, v, heads + kv_heads, kv_heads, cache.format("value")),
    ]
    declarations = [f"using Head = TokenHead<{kind}, {size}>;", *code.declarations]
    declarations += block("struct S", scales, "};") if scales else []
    return launch, [kernel(entry, launch.threads, "prefill/token_head.cuh", arguments_of(launch), declarations, body)]


def _latent_heads(group: Attention, entry: str, kind: str) -> Generated:
    """A warp for each head's turned query, which are its output, and one each for the key and the latent."""
    heads, rank, turned, _, _ = LatentAttention.sizes(group.op)
    launch = Launch(
        kind="heads",
        inputs=tuple(chain.source for chain in group.chains),
        weights=_weights([op for chain in group.chains for op in chain.ops]),
        outputs=(_queries(group.op),),
        width=heads * turned,
        context=("positions", "places", "keys", "values", "layer", "lengths", *_pitches(range(3))),
        entry=entry,
        threads=_WARPS * LANES,
        blocks=-(-(heads + 2) // _WARPS),
    )
    code, cache = _Code(launch.weights), f"x.cache_latent<{(rank + turned) // 2}, {{}}>(args.keys, args.values, place);"

    def branch(index: int, test: str, size: int, column: str, ending: str) -> list[str]:
        head = f"TokenHead<{kind}, {size}> x(args.input{index} + (token * args.pitch{index} + {column}) * 2);"
        return block(test, [head, *_applied(group.chains[index], code), ending])

    query = f"x.save(args.output0 + ((u64)token * {heads} + unit) * {turned * 2});"
    body = [
        *_token_and_unit(launch),
        *branch(0, f"if (unit < {heads})", turned, f"unit * {turned}", query),
        *branch(1, f"else if (unit == {heads})", turned, "0", cache.format(rank)),
        *branch(2, f"else if (unit == {heads + 1})", rank, "0", cache.format(0)),
    ]
    source = kernel(entry, launch.threads, "prefill/token_head.cuh", arguments_of(launch), code.declarations, body)
    return launch, [source]


def _token_and_unit(heads: Launch) -> list[str]:
    return [
        f"int token = sm_index() / {heads.blocks};",
        f"int unit = sm_index() % {heads.blocks} * {_WARPS} + thread_index() / LANES;",
        "int position = read_only<int>(args.positions + token * 4), place = read_only<int>(args.places + token * 4);",
    ]


def _applied(chain: Chain, code: _Code) -> list[str]:
    return [
        f"x.{op.definition.device_name(op)}({', '.join(op.definition.device_arguments(op, code))});" for op in chain.ops
    ]


def _pitches(inputs: Iterable[int]) -> tuple[str, ...]:
    return tuple(f"pitch{index}" for index in inputs)


def _queries(attention: Op) -> str:
    return f"queries of {attention.output}"


def _weights(ops: Sequence[Op]) -> tuple[str, ...]:
    return tuple(weight.name for op in ops for weight in op.weights)
