"""For each phase, the struct that tells its op in kernels/ the sizes, the addresses and what is fused into it."""

from adamk.graph import Op
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.ir.schedule import (
    AttendPhase,
    EmbedPhase,
    JoinPhase,
    NormalisePhase,
    Phase,
    ProjectPhase,
    ReorderPhase,
    RoutePhase,
)
from adamk.passes.codegen.attention import attend, join
from adamk.passes.codegen.phase import CONSUMER, PhaseCode, epilogue_lines
from adamk.passes.codegen.projection import project
from adamk.passes.codegen.symbols import Symbols, block, constants, real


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
        case JoinPhase():
            return join(phase, symbols)


def _embed(phase: EmbedPhase, symbols: Symbols) -> PhaseCode:
    symbols.headers.add("ops/embedding.cuh")
    op, epilogue = phase.stage.op, phase.stage.epilogue
    body = ["constexpr bool mine = true;", *epilogue_lines(epilogue, {op.output: "value"}, symbols, lambda _: "0")]
    members = [
        constants(WIDTH=op.width),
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
    known = {op.output: normed(op) for op in stage.norms}
    finish = epilogue_lines(stage.epilogue, known, symbols, lambda i: f"operands.inputs[{i}]")
    finish_parameters = "int row, int column, bool mine, float x, Moments moments, const Fetched& operands"
    members = [
        constants(WIDTH=stage.width, SUMS=workspace),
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
    return PhaseCode(members, "route")
