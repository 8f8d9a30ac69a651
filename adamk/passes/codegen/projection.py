"""The struct for kernels/ops/projection.cuh."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from adamk.graph import Op
from adamk.graph.codecs import ELEMENT_BYTES, Codec
from adamk.graph.codecs.codec import Tiles
from adamk.ir.layout import ProjectionTiling
from adamk.ir.schedule import ProjectPhase
from adamk.ir.stages import WEIGH, Projection, Segment
from adamk.passes.codegen.phase_code import CONSUMER, EITHER_ROLE, PhaseCode, epilogue_lines, paging, side_column
from adamk.passes.codegen.symbols import Symbols, block, constants, optional_real, real

_WARPGROUP_TILES = Tiles("WarpgroupTiles", "product/warpgroup_product.cuh")


def project(phase: ProjectPhase, symbols: Symbols, workspace: int) -> PhaseCode:
    stage, tiling = phase.stage, phase.tiling
    kind = "direct" if tiling.direct else "counted" if tiling.counted else "tagged"
    kind = "expert" if stage.sums_step_experts else "bulk" if tiling.bulk_inputs else kind
    kind = "fragment" if tiling.warpgroups else kind
    header, consume, load = _functions(stage)
    symbols.headers |= {header, f"product/{kind}_gather.cuh"}
    kind = "subnormal" if tiling.subnormals else kind  # Its product's header has that gather.
    source = f"one_row({symbols.channel(stage.input)}, c.turn)" if stage.row_by_row else symbols.channel(stage.input)
    source = f"later_columns({source}, c.turn * COLUMNS)" if stage.split_sums else source
    members = [
        constants(BATCH=stage.sharing(symbols.batch), COLUMNS=stage.columns, MATRIX_COLUMNS=stage.matrix_columns),
        constants(PARTS=stage.parts, NORMED=stage.norm is not None),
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
        *[constants(BATCH_SPLITS=tiling.batch_splits)] * (tiling.batch_splits > 1),
        *_tiles(stage.codecs[0], tiling.tile_columns, tiling, symbols),
        *paging(stage.name, "weights", tiling, symbols, workspace),
        f"using Fetched = {_operands(stage, symbols)};",
        f"template <class S> using Gather = {kind.capitalize()}Gather<S, K>;",
        f"static DEV auto input({CONSUMER}) {{ return {source}; }}",
        *_norm(stage.norm, symbols),
        *_addresses(stage, symbols),
        *_epilogues(stage, symbols),
    ]
    rarer = tuple(
        _tiles(*each, tiling, symbols) for each in zip(stage.codecs[1:], tiling.rarer_tile_columns, strict=True)
    )
    places = [stage.codecs.index(codec) for codec in stage.layer_codecs]
    selector = symbols.table(places) + "[c.layer()]" if rarer else ""
    if stage.experts and stage.shared_by_routes:
        members.append(constants(EXPERT_OUTPUTS=stage.experts.size, GRANULE=tiling.row_granule))
    for link in stage.split_sums:
        members.append(constants(COLUMN_SPLITS=stage.column_splits, OUTPUTS=stage.outputs))
        members.append(f"static DEV auto split_sums({CONSUMER}) {{ return {symbols.channel(link)}; }}")
    return PhaseCode(members, consume, load, rarer, selector)


def _functions(stage: Projection) -> tuple[str, str, str]:
    """A header, and its functions for the consumers and for the loaders."""
    if stage.sums_step_experts:
        return "ops/step_experts.cuh", "project", "load_expert_sum"
    if stage.shared_by_routes:
        return "ops/step_experts.cuh", "project_step_experts", "load_step_experts"
    if stage.row_by_row:
        return "ops/experts.cuh", "project_experts", "load_experts"
    if stage.split_sums:
        return "ops/split_columns.cuh", "project_split", "load_split"
    return "ops/projection.cuh", "project", "load_weights"


def _mixes_biases(stage: Projection) -> bool:
    return bool(stage.experts and stage.experts.side_by_side) and any(op.weights[1:] for op in stage.products)


def _operands(stage: Projection, symbols: Symbols) -> str:
    if not _mixes_biases(stage):
        return f"Operands<PARTS, {stage.side_inputs}>"
    symbols.headers.add("ops/expert_bias.cuh")
    return f"MixedOperands<K, PARTS, {stage.side_inputs}, BATCH == 1>"


def _fetch_bias(stage: Projection, part: int, op: Op, symbols: Symbols) -> str:
    bias, place, experts = symbols.weight(op.weights[1]), _matrix_row(op), stage.experts
    if _mixes_biases(stage):
        return f"operands.fetch_biases({part}, row, {bias} + column * {ELEMENT_BYTES}, {op.width * ELEMENT_BYTES});"
    if experts and experts.reading != "all":
        chosen = f"(Routes<K>::word(row, (u32)column / {experts.size}) & Routes<K>::EXPERT_MASK)"
        place = f"({chosen if stage.row_by_row else 'c.turn'} * {experts.size} + (u32)column % {experts.size})"
    return f"operands.biases[{part}] = read_only<u16>({bias} + {place} * {ELEMENT_BYTES});"


def _addresses(stage: Projection, symbols: Symbols) -> list[str]:
    """What the loaders call."""
    opening, experts = "template <class Tiles> static DEV u64", stage.experts

    def expert(place: str) -> str:
        return f"Routes<K>::expert(c, c.turn, {place})" if stage.row_by_row else place

    def weight_row(segment: Segment) -> list[str]:
        matrix = _by_part([symbols.weight(op.weights[0], stage.lossless) for op in segment.parts])
        rows = [_matrix_row(op) for op in segment.parts]
        row = rows[0] if len(set(rows)) == 1 else f"({_by_part(rows)})"
        if experts and stage.of_step_experts:
            row = f"(c.turn * {segment.width if experts.side_by_side else experts.size} + column)"
        elif experts and stage.row_by_row and not experts.side_by_side:
            row = f"({expert(f'(u32)column / {experts.size}')} * {experts.size} + (u32)column % {experts.size})"
        elif stage.row_by_row and stage.matrix_columns == stage.columns:
            row = f"({expert('0')} * {segment.width} + column)"
        left = " + c.turn * Tiles::bytes(COLUMNS)" * bool(stage.split_sums)
        return [f"return ({matrix}) + (u64)({row} / Tiles::PIECE_ROWS) * Tiles::bytes(MATRIX_COLUMNS){left};"]

    lines = block(f"{opening} weight_row(Loader<K>& c, int part, int output)", _by_segment(stage, weight_row))
    if stage.matrix_columns < stage.columns:
        pieces = f"ceil_div({stage.segments[0].width}, Tiles::PIECE_ROWS)"
        offset = f"return (u64){expert('place')} * {pieces} * Tiles::bytes(MATRIX_COLUMNS);"
        lines += block(f"{opening} matrix_offset(Loader<K>& c, int place)", [offset])
    return lines


def _epilogues(stage: Projection, symbols: Symbols) -> list[str]:
    """What the consumers call for each output: before the product, then to send an all-reduce's term, and last."""

    def fetch(segment: Segment) -> list[str]:
        lines = [_fetch_bias(stage, i, op, symbols) for i, op in enumerate(segment.parts) if op.weights[1:]]
        for i, link in enumerate(segment.epilogue.inputs):
            lines.append(f"operands.inputs[{i}] = {symbols.channel(link)}.peek(row, {side_column(link)});")
        return lines

    def lines_of(segment: Segment, sending: bool) -> list[str]:
        bias = " + operands.bias({}, row)" if _mixes_biases(stage) else " + widen<K::Type>(operands.biases[{}])"
        sums = {op.output: f"sums[{i}]" + bias.format(i) * len(op.weights[1:]) for i, op in enumerate(segment.parts)}
        epilogue = segment.epilogue
        if sending:
            if not (last := epilogue.op("all_reduce")):
                return []
            epilogue = replace(epilogue, ops=epilogue.ops[: epilogue.ops.index(last) + 1], outputs=(), logits=None)
        special = partial(_special, stage, symbols, sending)
        return epilogue_lines(epilogue, sums, symbols, lambda i: f"operands.inputs[{i}]", special)

    def function(name: str, parameters: str, emit: Callable[[Segment], list[str]]) -> list[str]:
        body = [*["row = c.turn;"] * stage.row_by_row, *_by_segment(stage, emit)]
        if body and stage.shared_by_routes:
            chosen = ["int choice = StepExperts<K>::choice_of(row, c.turn);", "if (choice < 0) return;"]
            body = [*chosen, "output += choice * EXPERT_OUTPUTS;", *body]
        return block(f"static DEV void {name}({CONSUMER}, int row, int output, {parameters})", body)

    results = "bool mine, const float (&sums)[PARTS], const Fetched& operands"
    lines = function("fetch", "Fetched& operands", fetch)
    if any(segment.epilogue.op("all_reduce") for segment in stage.segments):
        lines += [constants(SENDS=1), *function("send", results, partial(lines_of, sending=True))]
    return [*lines, *function("finish", results, partial(lines_of, sending=False))]


def _special(stage: Projection, symbols: Symbols, sending: bool, op: Op, operand: str) -> str:
    if op.kind == "all_reduce":
        exchange = symbols.all_reduce(op, stage.section)
        return f"{exchange}.send(c, row, column, mine, {operand})" if sending else f"{exchange}.sum(c, row, column)"
    if op.kind == WEIGH and stage.experts:
        place = f"(u32)column / {stage.experts.size}"
        if stage.experts.reading != "all":
            return f"Routes<K>::weight(row, {place}) * {operand}"
        return f"Routes<K>::weighed(row, {place}, {operand})"
    return operand  # An all-gather happens as the logit is stored.


def _by_part(expressions: Sequence[str]) -> str:
    return "".join(f"part == {i} ? {each} : " for i, each in enumerate(expressions[:-1])) + expressions[-1]


def _matrix_row(linear: Op) -> str:
    """The row that gives `column`. It is another where the op has only a slice of its matrix."""
    if not linear.attrs:
        return "column"
    start, run, stride = (linear.attrs[name] for name in ("start", "run", "stride"))
    return f"({start} + column)" if run == stride else f"({start} + column / {run} * {stride} + column % {run})"


def _tiles(codec: Codec, columns: int, tiling: ProjectionTiling, symbols: Symbols) -> list[str]:
    ways = bool(tiling.digits), bool(tiling.full_tiles), bool(tiling.subnormals)
    tiles = _WARPGROUP_TILES if tiling.warpgroups else codec.tiles(*ways)
    symbols.headers.add(tiles.header)
    if tiles.declaration and tiles.declaration not in symbols.declarations:
        symbols.declarations.append(tiles.declaration)
    return [f"using Tiles = {tiles.type};", constants(TILE_COLUMNS=columns)]


def _norm(norm: Op | None, symbols: Symbols) -> list[str]:
    if norm is None:
        return []
    return [
        f"static constexpr float EPSILON = {real(norm.attrs['eps'])};",
        *optional_real("GAIN_OFFSET", norm.attrs.get("offset")),
        f"{EITHER_ROLE} gain(Role& c) {{ return {symbols.weight(norm.weights[0])}; }}",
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
