"""The struct for kernels/ops/gated_delta.cuh and delta_replay.cuh."""

from bisect import bisect_left
from math import prod

from adamk.graph import Op
from adamk.graph.ops.recurrent import LENGTH_EPS, Mamba2, Recurrent
from adamk.ir.schedule import Phase, RecurPhase
from adamk.passes.codegen.phase_code import CONSUMER, EITHER_ROLE, PhaseCode, paging
from adamk.passes.codegen.symbols import Symbols, block, constants, optional_real
from adamk.spec import MOST_ROWS


def delta_constants(op: Op) -> list[str]:
    """For kernels/ops/delta_rule.cuh."""
    heads, key_heads, key_dim, value_dim = Recurrent.sizes(op)
    shape = [
        constants(HEADS=heads, KEY_HEADS=key_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim),
        constants(TAPS=op.weights[0].shape[-1], MAMBA=int(op.is_a(Mamba2))),
    ]
    if op.is_a(Mamba2):
        return shape
    return [
        *shape,
        *optional_real("EPSILON", op.attrs["eps"]),
        *optional_real("LENGTH_EPSILON", LENGTH_EPS),
        *optional_real("QUERY_SCALE", key_dim**-0.5),
    ]


def has_journal(phase: Phase) -> bool:
    return isinstance(phase, RecurPhase) and phase.tiling.chain_rows > 1


def _journal(phase: RecurPhase, symbols: Symbols) -> list[str]:
    symbols.headers.add("ops/delta_replay.cuh")
    stage, entry_bytes = phase.stage, phase.stage.state.entry_bytes
    layers = [layer for layer, its in enumerate(symbols.layer_blocks) if stage.runs_in(its)]
    numbers = [bisect_left(layers, layer) for layer in range(len(symbols.layer_blocks))]
    offset = symbols.allocate_once(f"journal of {stage.name}", len(layers) * symbols.batch * entry_bytes)
    return [
        constants(JOURNAL=offset, ENTRY_BYTES=entry_bytes, OWN_LAYERS=len(layers)),
        f"static DEV int own_layer(int number) {{ return {symbols.table(layers)}[number]; }}",
        f"static DEV int layer_number(int layer) {{ return {symbols.table(numbers)}[layer]; }}",
    ]


def recur(phase: RecurPhase, symbols: Symbols, workspace: int) -> PhaseCode:
    symbols.headers.add("ops/gated_delta.cuh")
    stage, op, tiling = phase.stage, phase.stage.op, phase.tiling
    links = zip((*op.definition.inputs, "output"), (*stage.inputs, stage.output), strict=True)
    weights = zip(op.definition.weights, op.weights, strict=True)
    members = [
        *delta_constants(op),
        constants(FRAME_GROUPS=tiling.frame_groups, CHAIN_ROWS=tiling.chain_rows, MOST_ROWS=MOST_ROWS),
        *(_journal(phase, symbols) if has_journal(phase) else ()),
        *paging(stage.name, "recurrent state", tiling, symbols, workspace),
        f"{EITHER_ROLE} states(Role& c) {{ return {symbols.cache(values=False)}; }}",
        "template <class Role> static DEV int seat(Role& c, int row) "
        "{ return c.length(row) ? read_only<int>(c.args.seats + row * 4) : 0; }",
        *(f"static DEV auto {name}({CONSUMER}) {{ return {symbols.channel(link)}; }}" for name, link in links),
        *(f"static DEV u64 {name}({CONSUMER}) {{ return {symbols.weight(weight)}; }}" for name, weight in weights),
        *block(
            "static DEV void warm(Loader<K>& c)",
            [f"c.warm({symbols.weight(it)}, {prod(it.shape) * 4});" for it in op.weights],
        ),
    ]
    return PhaseCode(members, "gated_delta", "load_matrices")
