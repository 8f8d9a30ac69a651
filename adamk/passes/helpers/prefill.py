"""A graph's prefill: its launches, and a kernel's source for each that PyTorch does not run."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import cast

from adamk.artifact.helpers import Launch, LaunchKind, Prefill
from adamk.graph import CARRIED, Graph, Op
from adamk.ir.layout import LANES
from adamk.passes.codegen.symbols import block, constants, optional_real, real
from adamk.passes.helpers.groups import FROM_MEMORY, Attention, Chain, Rows, groups_of
from adamk.passes.helpers.source import REDUCTION_BYTES, Source, generate_unpackers, kernel

_WARPS = 4
"""In a block that works on heads."""
_ROW_THREADS, _NORM_THREADS = 256, 512
_RUN = 8
"""The columns in a thread's widest load."""

Generated = tuple[Launch, Source | None]


def generate_prefill(graph: Graph, page_tokens: int) -> tuple[Prefill, list[Source]]:
    """Raises `UncoveredError` for a graph that the helpers cannot compute."""
    numbers, kind = count(), graph.dtype.capitalize()

    def generated(ops: Sequence[Op]) -> Iterator[Generated]:
        widths = {op.output: op.width for op in ops} | {CARRIED: graph.prologue[-1].width}
        for group in groups_of(ops):
            if isinstance(group, Rows):
                yield _rows(group, f"rows_{next(numbers)}", kind, widths)
            elif isinstance(group, Attention):
                yield _heads(group, kind, page_tokens)
                yield _attention(group.op, kind, page_tokens)
            else:
                own = cast(LaunchKind, group.kind)
                yield Launch(own, group.inputs, _weights([group]), (group.output,), group.width), None

    runs = [list(generated(ops)) for ops in (graph.prologue, graph.body, graph.epilogue)]
    prologue, body, epilogue = (tuple(launch for launch, _ in run) for run in runs)
    unpackers, sources = generate_unpackers(graph)
    sources += [source for run in runs for _, source in run if source]
    return Prefill(prologue, body, epilogue, unpackers), sources


def _rows(group: Rows, entry: str, kind: str, widths: Mapping[str, int]) -> Generated:
    ops, width = group.ops, group.ops[0].width
    made = {op.output for op in ops}
    inputs = tuple(dict.fromkeys(name for op in ops for name in op.inputs if name not in made))
    normed = any(op.kind in ("rms_norm", "layer_norm") for op in ops)
    threads = min(_NORM_THREADS if normed else _ROW_THREADS, -(-width // (_RUN * LANES)) * LANES)
    blocks = 1 if normed else -(-width // (_RUN * threads))
    context = ("tokens",) * any(op.kind == "embedding" for op in ops)
    launch = Launch(
        "rows", inputs, _weights(ops), group.outputs, width, context, entry, threads, blocks, REDUCTION_BYTES
    )

    local = {name: f"v{index}" for index, name in enumerate([*inputs, *(op.output for op in ops)])}
    stored = {name: f"args.input{index}" for index, name in enumerate(inputs)}
    in_order = {name for op in ops if op.kind not in FROM_MEMORY for name in op.inputs}
    body = [f"Row {local[name]} = Row::load({stored[name]});" for name in inputs if name in in_order]
    for op in ops:
        values = stored if op.kind in FROM_MEMORY else local
        operands, function = [*(values[name] for name in op.inputs), *_parameters(op, launch)], op.kind
        if op.kind == "slice":
            function += "<{}, {start}, {run}, {stride}>".format(widths[op.inputs[0]], **op.attrs)
        body.append(f"Row {local[op.output]} = Row::{function}({', '.join(operands)});")
    body += [f"{local[name]}.save(args.output{index});" for index, name in enumerate(launch.outputs)]
    row = f"using Row = TokenRow<{kind}, {width}, {threads}, {blocks}>;"
    return launch, kernel(entry, threads, "prefill/token_row.cuh", _arguments(launch), [row], body)


def _heads(group: Attention, kind: str, page_tokens: int) -> Generated:
    """A warp for each head of q, k and v. The queries are its output; keys and values go into the cache."""
    heads, kv_heads, size = (group.op.attrs[name] for name in ("heads", "kv_heads", "head_dim"))
    ropes = [op.attrs["tables"] for chain in group.chains for op in chain.ops if "tables" in op.attrs]
    by_length = any("short_context" in op.attrs for chain in group.chains for op in chain.ops)
    launch = Launch(
        kind="heads",
        inputs=tuple(chain.source for chain in group.chains),
        weights=_weights([op for chain in group.chains for op in chain.ops]),
        outputs=(_queries(group.op),),
        width=heads * size,
        context=("positions", "places", "keys", "values", *["layer"] * bool(ropes), *["lengths"] * by_length),
        entry="heads",
        threads=_WARPS * LANES,
        blocks=-(-(heads + 2 * kv_heads) // _WARPS),
    )
    tables: dict[tuple[float, ...], str] = {}

    def branch(index: int, chain: Chain, first: int, count: int, ending: str) -> list[str]:
        lines = [
            f"int head = unit - {first};",
            f"u64 offset = ((u64)token * {count} + head) * {size * 2};",
            f"Head x(args.input{index} + offset);",
        ]
        for op in chain.ops:
            parameters = _parameters(op, launch)
            if op.kind == "rope":
                table = tables.setdefault(tuple(op.attrs["frequencies"]), f"FREQUENCIES_{len(tables)}")
                if "short_context" in op.attrs:
                    long = tables.setdefault(tuple(op.attrs["long_frequencies"]), f"FREQUENCIES_{len(tables)}")
                    length = "read_only<int>(args.lengths + token * 4)"
                    table = f"({length} > {op.attrs['short_context']} ? {long} : {table})"
                if "tables" in op.attrs:
                    table += f" + ROPES_{ropes.index(op.attrs['tables'])}[args.layer] * {size // 2}"
                parameters = [table, real(op.attrs["scale"]), "position"]
            lines.append(f"x.{op.kind}({', '.join(parameters)});")
        return block(f"{'else ' * bool(index)}if (unit < {first + count})", [*lines, ending])

    q, k, v = group.chains
    cache = f"x.cache<{kv_heads}, {page_tokens}>(args.{{}}, place, head);"
    body = [
        f"int token = sm_index() / {launch.blocks};",
        f"int unit = sm_index() % {launch.blocks} * {_WARPS} + thread_index() / LANES;",
        "int position = read_only<int>(args.positions + token * 4), place = read_only<int>(args.places + token * 4);",
        *branch(0, q, 0, heads, "x.save(args.output0 + offset);"),
        *branch(1, k, heads, kv_heads, cache.format("keys")),
        *branch(2, v, heads + kv_heads, kv_heads, cache.format("values")),
    ]
    declarations = [
        f"using Head = TokenHead<{kind}, {size}>;",
        *(f"GLOBAL_TABLE float {name}[] = {{{', '.join(map(real, values))}}};" for values, name in tables.items()),
        *(f"TABLE int ROPES_{ropes.index(it)}[] = {{{', '.join(map(str, it))}}};" for it in dict.fromkeys(ropes)),
    ]
    return launch, kernel(
        launch.entry, launch.threads, "prefill/token_head.cuh", _arguments(launch), declarations, body
    )


def _attention(op: Op, kind: str, page_tokens: int) -> Generated:
    heads, kv_heads, size = (op.attrs[name] for name in ("heads", "kv_heads", "head_dim"))
    context = ("tiles", "tables", "keys", "values", "window")
    launch = Launch(
        "attention", (_queries(op),), (), (op.output,), op.width, context, "attention", _WARPS * LANES, heads
    )
    shape = [
        f"using Type = {kind};",
        constants(HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=size, PAGE_TOKENS=page_tokens, WARPS=_WARPS),
        f"static constexpr float SCALE = {real(op.attrs['scale'])};",
        *optional_real("CAP", op.attrs.get("cap")),
    ]
    arguments = _arguments(launch)
    call = f"attend_tiles<S>({', '.join(f'args.{name}' for name in arguments)});"
    declarations = block("struct S", shape, "};")
    return launch, kernel(
        launch.entry, launch.threads, "prefill/prefill_attention.cuh", arguments, declarations, [call]
    )


def _queries(attention: Op) -> str:
    return f"queries of {attention.output}"


def _weights(ops: Sequence[Op]) -> tuple[str, ...]:
    return tuple(weight.name for op in ops for weight in op.weights)


def _parameters(op: Op, launch: Launch) -> list[str]:
    """What an op's device function takes after its inputs."""
    weights = [f"args.weight{launch.weights.index(weight.name)}" for weight in op.weights]
    numbers = [real(op.attrs[name]) for name in ("eps", "offset", "factor") if name in op.attrs]
    return [*weights, *numbers, *["args.tokens"] * (op.kind == "embedding")]


def _arguments(launch: Launch) -> list[str]:
    kinds = {"input": launch.inputs, "weight": launch.weights, "output": launch.outputs}
    return [*(f"{kind}{index}" for kind, names in kinds.items() for index in range(len(names))), *launch.context]
