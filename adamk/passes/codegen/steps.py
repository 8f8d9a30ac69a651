"""For each step, the struct that tells its op in kernels/ the sizes, the addresses and what is fused into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from adamk.artifact.cost import ELEMENT_BYTES
from adamk.artifact.formats import WeightFormat
from adamk.artifact.graph import Op
from adamk.ir.layout import Tiling, takes_digits
from adamk.ir.schedule import AttendStep, EmbedStep, JoinStep, NormaliseStep, ProjectStep, ReorderStep, Step
from adamk.ir.stages import Epilogue, HeadInput, Projection, Segment
from adamk.passes.codegen.formats import format_name, format_struct
from adamk.passes.codegen.symbols import Symbols, block, constants, optional_real, real, region_constants

_CONSUMER = "Consumer<K>& c"
_EITHER_ROLE = "template <class Role> static DEV u64"


@dataclass(frozen=True)
class StepCode:
    members: list[str]
    consume: str
    """The function that the consumer warps call."""
    load: str | None = None
    """The function that the loader warps call."""
    rarer: tuple[list[str], ...] = ()
    """Where layers differ in format: for each but the commonest, the members that replace some of the struct's."""
    selector: str = ""
    """Gives the layer's place among those, counting from 1, or 0."""


def step_code(step: Step, symbols: Symbols, workspace: int) -> StepCode:
    match step:
        case EmbedStep():
            return _embed(step, symbols)
        case ReorderStep():
            return _reorder(step, symbols)
        case NormaliseStep():
            return _normalise(step, symbols, workspace)
        case ProjectStep():
            return _project(step, symbols, workspace)
        case AttendStep():
            return _attend(step, symbols, workspace)
        case JoinStep():
            return _join(step, symbols)


def _embed(step: EmbedStep, symbols: Symbols) -> StepCode:
    symbols.headers.add("embedding.cuh")
    op, epilogue = step.stage.op, step.stage.epilogue
    body = ["constexpr bool mine = true;", *_epilogue(epilogue, {op.output: "value"}, symbols, lambda _: "0")]
    members = [
        constants(WIDTH=op.width),
        f"static DEV u64 table({_CONSUMER}) {{ return {symbols.weight(op.weights[0])}; }}",
        *block(f"static DEV void finish({_CONSUMER}, int row, int column, float value)", body),
    ]
    return StepCode(members, "embed")


def _reorder(step: ReorderStep, symbols: Symbols) -> StepCode:
    symbols.headers.add("reorder.cuh")
    members = [
        constants(WIDTH=step.stage.op.width),
        f"static DEV u64 order({_CONSUMER}) {{ return {symbols.weight(step.stage.op.weights[0])}; }}",
        f"static DEV auto input({_CONSUMER}) {{ return {symbols.channel(step.stage.input)}; }}",
        f"static DEV auto output({_CONSUMER}) {{ return {symbols.channel(step.stage.output)}; }}",
    ]
    return StepCode(members, "reorder")


def _normalise(step: NormaliseStep, symbols: Symbols, workspace: int) -> StepCode:
    symbols.headers.add("normalise.cuh")
    stage, inputs = step.stage, step.stage.epilogue.inputs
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
    known = {op.output: normed(op) for op in stage.norms}
    finish = _epilogue(stage.epilogue, known, symbols, lambda i: f"operands.inputs[{i}]")
    finish_parameters = "int row, int column, bool mine, float x, Moments moments, const Fetched& operands"
    members = [
        constants(WIDTH=stage.width, SUMS=workspace),
        f"struct Fetched {{ u16 weights[{len(weights)}]; u32 inputs[{max(len(inputs), 1)}]; }};",
        f"static DEV auto input({_CONSUMER}) {{ return {symbols.channel(stage.input)}; }}",
        *block(f"static DEV void fetch({_CONSUMER}, int row, int column, Fetched& operands)", fetch),
        *block(f"static DEV void finish({_CONSUMER}, {finish_parameters})", finish),
    ]
    return StepCode(members, "normalise")


def _project(step: ProjectStep, symbols: Symbols, workspace: int) -> StepCode:
    stage, tiling = step.stage, step.tiling
    kind = "counted" if tiling.counted else "tagged"
    symbols.headers |= {"projection.cuh", f"{kind}_gather.cuh"}

    def weight_row(segment: Segment) -> list[str]:
        matrix = _by_part([symbols.weight(op.weights[0]) for op in segment.parts])
        rows = [_matrix_row(op) for op in segment.parts]
        row = rows[0] if len(set(rows)) == 1 else f"({_by_part(rows)})"
        return [f"return ({matrix}) + (u64)({row} / Tiles::PIECE_ROWS) * Tiles::bytes(COLUMNS);"]

    def fetch(segment: Segment) -> list[str]:
        lines = [
            f"operands.biases[{i}] = "
            f"read_only<u16>({symbols.weight(op.weights[1])} + {_matrix_row(op)} * {ELEMENT_BYTES});"
            for i, op in enumerate(segment.parts)
            if op.weights[1:]
        ]
        for i, link in enumerate(segment.epilogue.inputs):
            lines.append(f"operands.inputs[{i}] = {symbols.channel(link)}.peek(row, column);")
        return lines

    def finish(segment: Segment) -> list[str]:
        sums = {
            op.output: f"sums[{i}]" + f" + widen<K::Type>(operands.biases[{i}])" * len(op.weights[1:])
            for i, op in enumerate(segment.parts)
        }
        return _epilogue(segment.epilogue, sums, symbols, lambda i: f"operands.inputs[{i}]")

    finish_parameters = "int row, int output, bool mine, const float (&sums)[PARTS], const Fetched& operands"
    members = [
        constants(COLUMNS=stage.columns, PARTS=stage.parts, NORMED=stage.norm is not None),
        constants(
            TILE_ROWS=tiling.tile_rows,
            CHUNK_COLUMNS=tiling.chunk_columns,
            BLOCK_OUTPUTS=tiling.block_outputs,
            CHUNK_BUFFERS=tiling.chunk_buffers,
            GATHER_ROWS=tiling.gather_rows,
        ),
        constants(
            ACTIVATION_ROW_BYTES=tiling.activation_row_bytes,
            PARTIAL_STRIDE=tiling.partial_stride,
            PARTIALS_REUSE_ACTIVATIONS=tiling.partials_reuse_activations,
        ),
        *_tiles(stage.formats[0], tiling.tile_columns, tiling.digits, symbols),
        *_paging(stage.name, "weights", tiling, symbols, workspace),
        f"using Fetched = Operands<PARTS, {stage.side_inputs}>;",
        f"template <class S> using Gather = {kind.capitalize()}Gather<S, K>;",
        f"static DEV auto input({_CONSUMER}) {{ return {symbols.channel(stage.input)}; }}",
        *_norm(stage.norm, symbols),
        *block(
            "template <class Tiles> static DEV u64 weight_row(Loader<K>& c, int part, int output)",
            _by_segment(stage, weight_row),
        ),
        *block(
            f"static DEV void fetch({_CONSUMER}, int row, int output, Fetched& operands)", _by_segment(stage, fetch)
        ),
        *block(f"static DEV void finish({_CONSUMER}, {finish_parameters})", _by_segment(stage, finish)),
    ]
    rarer = tuple(
        _tiles(*each, tiling.digits, symbols) for each in zip(stage.formats[1:], tiling.rarer_tile_columns, strict=True)
    )
    places = (str(stage.formats.index(form)) for form in stage.layer_formats)
    selector = symbols.table("TABLE int", "FORMATS", places) + "[c.layer()]" if rarer else ""
    return StepCode(members, "project", "load_weights", rarer, selector)


def _by_part(expressions: Sequence[str]) -> str:
    return "".join(f"part == {i} ? {each} : " for i, each in enumerate(expressions[:-1])) + expressions[-1]


def _matrix_row(linear: Op) -> str:
    """The row that gives `column`. It is another where the op has only a slice of its matrix."""
    if not linear.attrs:
        return "column"
    start, run, stride = (linear.attrs[name] for name in ("start", "run", "stride"))
    return f"({start} + column)" if run == stride else f"({start} + column / {run} * {stride} + column % {run})"


def _tiles(form: WeightFormat | None, columns: int, digits: int, symbols: Symbols) -> list[str]:
    kind = "digit" if digits and takes_digits(form) else "packed"
    if form:
        symbols.headers.add(f"{kind}_product.cuh")
        if format_struct(form) not in symbols.declarations:
            symbols.declarations.append(format_struct(form))
    tiles = f"{kind.capitalize()}Tiles<{format_name(form)}>" if form else "DenseTiles"
    return [f"using Tiles = {tiles};", constants(TILE_COLUMNS=columns)]


def _norm(norm: Op | None, symbols: Symbols) -> list[str]:
    if norm is None:
        return []
    return [
        f"static constexpr float EPSILON = {real(norm.attrs['eps'])};",
        *optional_real("GAIN_OFFSET", norm.attrs.get("offset")),
        f"{_EITHER_ROLE} gain(Role& c) {{ return {symbols.weight(norm.weights[0])}; }}",
    ]


def _by_segment(stage: Projection, emit: Callable[[Segment], list[str]]) -> list[str]:
    """Runs each segment's code on its own outputs, with `column` counted from the segment's start."""
    lines: list[str] = []
    start = 0
    for segment in stage.segments:
        body = emit(segment)
        body = [f"int column = output - {start};", *body] if body else []
        start += segment.width
        if len(stage.segments) == 1:
            return body
        test = "" if segment is stage.segments[-1] else f"if (output < {start})"
        lines += block(("else " * bool(lines) + test).strip(), body)
    return lines if any("column" in line for line in lines) else []


def _epilogue(epilogue: Epilogue, known: dict[str, str], symbols: Symbols, peeked: Callable[[int], str]) -> list[str]:
    """`known` has an expression for each value that the thread has worked out."""
    lines: list[str] = []
    names: dict[str, str] = {}

    def define(value: str, expression: str) -> None:
        names[value] = f"v{len(names)}"
        lines.append(f"float {names[value]} = {expression};")

    for value, expression in known.items():
        define(value, expression)
    for i, link in enumerate(epilogue.inputs):
        define(link.value, f"{symbols.channel(link)}.settle(c, {peeked(i)}, row, column)")
    for op in epilogue.ops:
        symbols.headers.add("elementwise.cuh")
        arguments = [*(names[name] for name in op.inputs), *map(real, op.attrs.values())]
        define(op.output, f"op_{op.kind}({', '.join(arguments)})")
    lines += [f"if (mine) {symbols.channel(out)}.publish(row, column, {names[out.value]});" for out in epilogue.outputs]
    if epilogue.logits:
        lines.append(f"offer_logit(c, row, column, mine, {names[epilogue.logits]});")
    return lines


def _attend(step: AttendStep, symbols: Symbols, workspace: int) -> StepCode:
    symbols.headers.add("attention.cuh")
    stage, tiling = step.stage, step.tiling
    window = str(stage.windows[0])
    if len(set(stage.windows)) > 1:
        window = symbols.table("TABLE int", "WINDOWS", map(str, stage.windows)) + "[layer]"
    inputs = {"query": stage.query, "key": stage.key, "value": stage.value}
    gains = [weight for head in inputs.values() for op in head.ops for weight in op.weights]
    members = [
        constants(HEADS=stage.heads, KV_HEADS=stage.kv_heads, HEAD_DIM=stage.head_dim),
        constants(
            UNIT_HEADS=tiling.unit_heads,
            SPLITS=tiling.splits,
            PAGE_TILES=tiling.page_tiles,
            RECORD_STRIDE=tiling.record_stride,
        ),
        *_paging(stage.name, "cached tokens", tiling, symbols, workspace),
        f"static constexpr float SCALE = {real(stage.scale)};",
        *optional_real("CAP", stage.cap),
        f"static DEV int window(int layer) {{ return {window}; }}",
        f"{_EITHER_ROLE} keys(Role& c) {{ return {symbols.cache(values=False)}; }}",
        f"{_EITHER_ROLE} values(Role& c) {{ return {symbols.cache(values=True)}; }}",
        f"static DEV auto output({_CONSUMER}) {{ return {symbols.channel(step.output)}; }}",
        *block(
            "static DEV void warm(Loader<K>& c)",
            [f"c.warm({symbols.weight(gain)}, {gain.shape[0] * ELEMENT_BYTES});" for gain in gains],
        ),
    ]
    for name, head in inputs.items():
        opening = f"static DEV void {name}({_CONSUMER}, HeadVector<HEAD_DIM>& head, int row, int index, int position)"
        members += block(opening, _head_input(head, symbols))
    return StepCode(members, "attend", "load_cache")


def _head_input(head: HeadInput, symbols: Symbols) -> list[str]:
    return [
        *(f"auto op{i} = {_head_op(op, symbols)};" for i, op in enumerate(head.ops)),
        f"head.receive(c, {symbols.channel(head.input)}, row, index);",
        *(f"op{i}(head);" for i in range(len(head.ops))),
    ]


def _head_op(op: Op, symbols: Symbols) -> str:
    match op.kind:
        case "rms_norm" if "offset" in op.attrs:
            symbols.headers.add("offset_head_norm.cuh")
            numbers = f"{real(op.attrs['eps'])}, {real(op.attrs['offset'])}"
            return f"OffsetHeadNorm<HEAD_DIM, K::Type>(head, {symbols.weight(op.weights[0])}, {numbers})"
        case "rms_norm":
            symbols.headers.add("head_norm.cuh")
            return f"HeadNorm<HEAD_DIM, K::Type>(head, {symbols.weight(op.weights[0])}, {real(op.attrs['eps'])})"
        case "rope":
            symbols.headers.add("rope.cuh")
            frequencies: Sequence[float] = op.attrs["frequencies"]
            table = symbols.table("GLOBAL_TABLE float", "FREQUENCIES", map(real, frequencies))
            if "tables" in op.attrs:
                numbers = symbols.table("TABLE int", "ROPES", map(str, op.attrs["tables"]))
                table += f" + {numbers}[c.layer()] * (HEAD_DIM / 2)"
            return f"Rope<HEAD_DIM>(head, {table}, {real(op.attrs['scale'])}, position)"
        case "scale":
            return f"HeadScale<HEAD_DIM>{{{real(op.attrs['factor'])}}}"
    raise ValueError(f"{op.kind} is not an op on heads")


def _join(step: JoinStep, symbols: Symbols) -> StepCode:
    symbols.headers.add("join.cuh")
    members = [
        constants(HEADS=step.stage.heads, HEAD_DIM=step.stage.head_dim, SPLITS=step.splits, TEAM_LANES=step.team_lanes),
        f"static DEV auto input({_CONSUMER}) {{ return {symbols.channel(step.input)}; }}",
        f"static DEV auto output({_CONSUMER}) {{ return {symbols.channel(step.stage.output)}; }}",
    ]
    return StepCode(members, "join_splits")


def _paging(name: str, contents: str, tiling: Tiling, symbols: Symbols, workspace: int) -> list[str]:
    return [
        region_constants({region.name: workspace + region.offset for region in tiling.regions}),
        constants(
            LOAD_SITE=symbols.site(f"a free page for {name}"),
            PAGE_SITE=symbols.site(f"a page of {contents} for {name}"),
        ),
    ]
