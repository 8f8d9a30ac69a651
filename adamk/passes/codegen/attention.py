"""The structs for kernels/ops/attention.cuh and kernels/ops/join.cuh."""

from adamk.graph import Op
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.ir.schedule import AttendPhase, JoinPhase
from adamk.ir.stages import HeadInput
from adamk.passes.codegen.phase import CONSUMER, EITHER_ROLE, PhaseCode, paging
from adamk.passes.codegen.symbols import Symbols, block, constants, optional_real, real


def attend(phase: AttendPhase, symbols: Symbols, workspace: int) -> PhaseCode:
    symbols.headers.add("ops/attention.cuh")
    stage, tiling = phase.stage, phase.tiling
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
        *paging(stage.name, "cached tokens", tiling, symbols, workspace),
        f"static constexpr float SCALE = {real(stage.scale)};",
        *optional_real("CAP", stage.cap),
        f"static DEV int window(int layer) {{ return {window}; }}",
        f"{EITHER_ROLE} keys(Role& c) {{ return {symbols.cache(values=False)}; }}",
        f"{EITHER_ROLE} values(Role& c) {{ return {symbols.cache(values=True)}; }}",
        f"static DEV auto output({CONSUMER}) {{ return {symbols.channel(phase.output)}; }}",
        *block(
            "static DEV void warm(Loader<K>& c)",
            [f"c.warm({symbols.weight(gain)}, {gain.shape[0] * ELEMENT_BYTES});" for gain in gains],
        ),
    ]
    for name, head in inputs.items():
        opening = f"static DEV void {name}({CONSUMER}, HeadVector<HEAD_DIM>& head, int row, int index, int position)"
        members += block(opening, _head_input(head, symbols))
    return PhaseCode(members, "attend", "load_cache")


def _head_input(head: HeadInput, symbols: Symbols) -> list[str]:
    return [
        *(f"auto op{i} = {_head_op(op, symbols)};" for i, op in enumerate(head.ops)),
        f"head.receive(c, {symbols.channel(head.input)}, row, index);",
        *(f"op{i}(head);" for i in range(len(head.ops))),
    ]


def _head_op(op: Op, symbols: Symbols) -> str:
    arguments = ", ".join(["head", *op.definition.device_arguments(op, symbols)])
    return f"Head{type(op.definition).__name__}<HEAD_DIM, K::Type>({arguments})"


def join(phase: JoinPhase, symbols: Symbols) -> PhaseCode:
    symbols.headers.add("ops/join.cuh")
    members = [
        constants(
            HEADS=phase.stage.heads, HEAD_DIM=phase.stage.head_dim, SPLITS=phase.splits, ITEM_LANES=phase.item_lanes
        ),
        f"static DEV auto input({CONSUMER}) {{ return {symbols.channel(phase.input)}; }}",
        f"static DEV auto output({CONSUMER}) {{ return {symbols.channel(phase.stage.output)}; }}",
    ]
    return PhaseCode(members, "join_splits")
