"""For each phase, the struct that tells its op in kernels/ the sizes, the addresses and what is fused into it."""

from adamk.graph import Op
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.ops import Given
from adamk.ir.layout import mean_bytes
from adamk.ir.schedule import (
    AbsorbPhase,
    AttendPhase,
    EmbedPhase,
    ExpandPhase,
    JoinPhase,
    NormalisePhase,
    Phase,
    ProjectPhase,
    RecurPhase,
    ReorderPhase,
    RoutePhase,
    gates_of,
)
from adamk.ir.stages import HeadInput
from adamk.passes.codegen.phase_code import CONSUMER, EITHER_ROLE, PhaseCode, epilogue_lines, paging
from adamk.passes.codegen.projection import project
from adamk.passes.codegen.recurrence import recur
from adamk.passes.codegen.symbols import Symbols, block, constants, optional_real, real, type_name


def phase_code(phase: Phase, symbols: Symbols, workspace: int) -> PhaseCode:
    match phase:
        case EmbedPhase():
            return _embed(phase, symbols)
        case ReorderPhase():
            return _reorder(phase, symbols)
        case NormalisePhase():
            return _normalise(phase, symbols, workspace)
        case RoutePhase():
            return _route(phase, symbols)
        case ProjectPhase():
            return project(phase, symbols, workspace)
        case AttendPhase():
            return attend(phase, symbols, workspace)
        case AbsorbPhase() | ExpandPhase():
            return _head_product(phase, symbols, workspace)
        case JoinPhase():
            return join(phase, symbols)
        case RecurPhase():
            return recur(phase, symbols, workspace)


def _embed(phase: EmbedPhase, symbols: Symbols) -> PhaseCode:
    symbols.headers.add("ops/embedding.cuh")
    op, epilogue = phase.stage.op, phase.stage.epilogue
    body = ["constexpr bool mine = true;", *epilogue_lines(epilogue, {op.output: "value"}, symbols, lambda _: "0")]
    members = [
        constants(WIDTH=op.width, **({"BY_ROW": 1} if op.is_a(Given) else {})),
        f"static DEV u64 table({CONSUMER}) {{ return {symbols.weight(op.weights[0])}; }}",
        *block(f"static DEV void finish({CONSUMER}, int row, int column, float value)", body),
    ]
    return PhaseCode(members, "embed")


def _reorder(phase: ReorderPhase, symbols: Symbols) -> PhaseCode:
    symbols.headers.add("ops/reorder.cuh")
    members = [
        constants(WIDTH=phase.stage.op.width),
        f"static DEV u64 order({CONSUMER}) {{ return {symbols.weight(phase.stage.op.weights[0])}; }}",
        f"static DEV auto input({CONSUMER}) {{ return {symbols.channel(phase.stage.input)}; }}",
        f"static DEV auto output({CONSUMER}) {{ return {symbols.channel(phase.stage.output)}; }}",
    ]
    return PhaseCode(members, "reorder")


def _normalise(phase: NormalisePhase, symbols: Symbols, workspace: int) -> PhaseCode:
    symbols.headers.add("ops/normalise.cuh")
    stage, inputs = phase.stage, phase.stage.epilogue.inputs
    weights = [weight for op in stage.norms for weight in op.weights]

    def normed(op: Op) -> str:
        gain, *bias = (f"widen<K::Type>(operands.weights[{weights.index(weight)}])" for weight in op.weights)
        gain = f"({real(op.attrs['offset'])} + {gain})" if "offset" in op.attrs else gain
        return " + ".join([f"moments.{op.kind}(x, {real(op.attrs['eps'])}) * {gain}", *bias])

    fetch = [
        f"operands.weights[{i}] = read_only<u16>({symbols.weight(weight)} + column * {ELEMENT_BYTES});"
        for i, weight in enumerate(weights)
    ]
    fetch += [f"operands.inputs[{i}] = {symbols.channel(link)}.peek(row, column);" for i, link in enumerate(inputs)]
    fetch += [f"prefetch({symbols.weight(weight)});" for op in stage.epilogue.ops for weight in op.weights]
    known = {op.output: normed(op) for op in stage.norms}
    finish = epilogue_lines(stage.epilogue, known, symbols, lambda i: f"operands.inputs[{i}]")
    finish_parameters = "int row, int column, bool mine, float x, Moments moments, const Fetched& operands"
    members = [
        constants(WIDTH=stage.width, SUMS=workspace),
        *(constants(GROUPS=op.attrs["groups"]) for op in stage.norms[:1] if "groups" in op.attrs),
        f"struct Fetched {{ u16 weights[{len(weights)}]; u32 inputs[{max(len(inputs), 1)}]; }};",
        f"static DEV auto input({CONSUMER}) {{ return {symbols.channel(stage.input)}; }}",
        *block(f"static DEV void fetch({CONSUMER}, int row, int column, Fetched& operands)", fetch),
        *block(f"static DEV void finish({CONSUMER}, {finish_parameters})", finish),
    ]
    return PhaseCode(members, "normalise")


def _route(phase: RoutePhase, symbols: Symbols) -> PhaseCode:
    symbols.headers.add("ops/route.cuh")
    members = [
        constants(EXPERTS=phase.stage.input.width, NORMALISE=phase.stage.op.attrs["normalise"]),
        f"static DEV auto input({CONSUMER}) {{ return {symbols.channel(phase.stage.input)}; }}",
    ]
    members += optional_real("SCALE", phase.stage.op.attrs.get("scale"))
    for weight in phase.stage.op.weights:
        name = "gains" if "gains" in phase.stage.op.attrs else "bias"
        members.append(f"static DEV u64 {name}({CONSUMER}) {{ return {symbols.weight(weight)}; }}")
    return PhaseCode(members, "route")


def attend(phase: AttendPhase, symbols: Symbols, workspace: int) -> PhaseCode:
    stage, tiling = phase.stage, phase.tiling
    kind = "latent_" if stage.latent else "tree_" * tiling.takes_trees
    symbols.headers.add(f"ops/{kind}attention.cuh")
    window = str(stage.windows[0])
    if len(set(stage.windows)) > 1:
        window = symbols.table(stage.windows) + "[layer]"
    inputs = {"query": stage.query, "key": stage.key, "value": stage.value}
    gains = [weight for head in inputs.values() for op in head.ops for weight in op.weights]
    members = [
        constants(HEADS=stage.heads, KV_HEADS=stage.kv_heads, HEAD_DIM=stage.head_dim),
        constants(
            UNIT_HEADS=tiling.unit_heads,
            SPLITS=tiling.splits,
            FRAME_TILES=tiling.frame_tiles,
            RECORD_STRIDE=tiling.record_stride,
        ),
        *[constants(CONTIGUOUS=1)] * symbols.contiguous_cache,
        *paging(stage.name, "cached tokens", tiling, symbols, workspace),
        f"static constexpr float SCALE = {real(stage.scale)};",
        *optional_real("CAP", stage.cap),
        *symbols.cache_scales(stage.key_scales, stage.value_scales),
        f"static DEV int window(int layer) {{ return {window}; }}",
        f"{EITHER_ROLE} keys(Role& c) {{ return {symbols.cache(values=False)}; }}",
        f"{EITHER_ROLE} values(Role& c) {{ return {symbols.cache(values=True)}; }}",
        _output(phase, symbols),
        *block(
            "static DEV void warm(Loader<K>& c)",
            [f"c.warm({symbols.weight(gain)}, {gain.shape[0] * ELEMENT_BYTES});" for gain in (*gains, *stage.sinks)],
        ),
    ]
    members += [f"static DEV u64 sinks({CONSUMER}) {{ return {symbols.weight(it)}; }}" for it in stage.sinks]
    if stage.bidirectional:
        members += [
            f"static DEV int bidirectional(int layer) {{ return {symbols.table(stage.bidirectional)}[layer]; }}"
        ]
    sizes = ("TURNED", "TURNED", "RANK") if stage.latent else ("HEAD_DIM",) * 3
    for (name, head), size in zip(inputs.items(), sizes, strict=True):
        members.append(f"static DEV auto {name}_input({CONSUMER}) {{ return {symbols.channel(head.input)}; }}")
        parameters = f"{CONSUMER}, Head& head, int row, int index, int position"
        members += block(
            f"template <class Head> static DEV void {name}({parameters})", _head_input(name, head, size, symbols)
        )
    if latent := stage.latent:
        own = [
            constants(RANK=latent.sizes.rank, TURNED=latent.sizes.turned),
            f"static DEV auto absorbed({CONSUMER}) {{ return {symbols.channel(latent.absorbed)}; }}",
        ]
        return PhaseCode([*own, *members], "attend_latents", "load_latents")
    if tiling.takes_trees:
        rows = constants(UNIT_ROWS=tiling.unit_rows, WARP_ROWS=tiling.warp_rows)
        return PhaseCode([rows, *members], "attend_trees", "load_shared_cache")
    return PhaseCode(members, "attend", "load_cache")


def _output(phase: AttendPhase | JoinPhase, symbols: Symbols) -> str:
    output = symbols.channel(phase.output if isinstance(phase, AttendPhase) else phase.stage.output)
    for gate in gates_of(phase):
        symbols.headers.add("ops/gated_output.cuh")
        output = f"gated(c, {output}, {symbols.channel(gate)})"
    return f"static DEV auto output({CONSUMER}) {{ return {output}; }}"


def _head_input(name: str, head: HeadInput, size: str, symbols: Symbols) -> list[str]:
    return [
        *(f"auto op{i} = {_head_op(op, size, symbols)};" for i, op in enumerate(head.ops)),
        f"head.receive(c, {name}_input(c), row, index);",
        *(f"op{i}(head);" for i in range(len(head.ops))),
    ]


def _head_op(op: Op, size: str, symbols: Symbols) -> str:
    arguments = ", ".join(["head", *op.definition.device_arguments(op, symbols)])
    return f"{type_name(op.definition.device_name(op), 'Head')}<{size}, K::Type>({arguments})"


def _head_product(phase: AbsorbPhase | ExpandPhase, symbols: Symbols, workspace: int) -> PhaseCode:
    symbols.headers.add("ops/latent_products.cuh")
    sizes = phase.latent.sizes
    members = [
        constants(RANK=sizes.rank, PLAIN=sizes.plain, VALUE=sizes.value),
        f"static DEV u64 expansion({CONSUMER}) {{ return {symbols.weight(phase.latent.expansion)}; }}",
        f"static DEV auto input({CONSUMER}) {{ return {symbols.channel(phase.input)}; }}",
        f"static DEV auto output({CONSUMER}) {{ return {symbols.channel(phase.output)}; }}",
    ]
    if isinstance(phase, AbsorbPhase):
        return PhaseCode(members, "absorb")
    joining = constants(SPLITS=phase.splits, MEANS=workspace, MEAN_BYTES=mean_bytes(sizes.rank))
    return PhaseCode([joining, *members], "expand")


def join(phase: JoinPhase, symbols: Symbols) -> PhaseCode:
    symbols.headers.add("ops/join.cuh")
    members = [
        constants(
            HEADS=phase.stage.heads, HEAD_DIM=phase.stage.head_dim, SPLITS=phase.splits, ITEM_LANES=phase.item_lanes
        ),
        f"static DEV auto input({CONSUMER}) {{ return {symbols.channel(phase.input)}; }}",
        _output(phase, symbols),
    ]
    return PhaseCode(members, "join_splits")
