"""For each step, the struct that tells its op in kernels/ the sizes, the addresses and what is fused into it."""

from adamk.artifact.cost import ELEMENT_BYTES
from adamk.artifact.graph import Op
from adamk.ir.schedule import AttendStep, EmbedStep, JoinStep, NormaliseStep, ProjectStep, ReorderStep, RouteStep, Step
from adamk.passes.codegen.attention import attend, join
from adamk.passes.codegen.projection import project
from adamk.passes.codegen.step_code import CONSUMER, StepCode, epilogue_lines
from adamk.passes.codegen.symbols import Symbols, block, constants, real


def step_code(step: Step, symbols: Symbols, workspace: int) -> StepCode:
    match step:
        case EmbedStep():
            return _embed(step, symbols)
        case ReorderStep():
            return _reorder(step, symbols)
        case NormaliseStep():
            return _normalise(step, symbols, workspace)
        case RouteStep():
            return _route(step, symbols)
        case ProjectStep():
            return project(step, symbols, workspace)
        case AttendStep():
            return attend(step, symbols, workspace)
        case JoinStep():
            return join(step, symbols)


def _embed(step: EmbedStep, symbols: Symbols) -> StepCode:
    symbols.headers.add("embedding.cuh")
    op, epilogue = step.stage.op, step.stage.epilogue
    body = ["constexpr bool mine = true;", *epilogue_lines(epilogue, {op.output: "value"}, symbols, lambda _: "0")]
    members = [
        constants(WIDTH=op.width),
        f"static DEV u64 table({CONSUMER}) {{ return {symbols.weight(op.weights[0])}; }}",
        *block(f"static DEV void finish({CONSUMER}, int row, int column, float value)", body),
    ]
    return StepCode(members, "embed")


def _reorder(step: ReorderStep, symbols: Symbols) -> StepCode:
    symbols.headers.add("reorder.cuh")
    members = [
        constants(WIDTH=step.stage.op.width),
        f"static DEV u64 order({CONSUMER}) {{ return {symbols.weight(step.stage.op.weights[0])}; }}",
        f"static DEV auto input({CONSUMER}) {{ return {symbols.channel(step.stage.input)}; }}",
        f"static DEV auto output({CONSUMER}) {{ return {symbols.channel(step.stage.output)}; }}",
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
    finish = epilogue_lines(stage.epilogue, known, symbols, lambda i: f"operands.inputs[{i}]")
    finish_parameters = "int row, int column, bool mine, float x, Moments moments, const Fetched& operands"
    members = [
        constants(WIDTH=stage.width, SUMS=workspace),
        f"struct Fetched {{ u16 weights[{len(weights)}]; u32 inputs[{max(len(inputs), 1)}]; }};",
        f"static DEV auto input({CONSUMER}) {{ return {symbols.channel(stage.input)}; }}",
        *block(f"static DEV void fetch({CONSUMER}, int row, int column, Fetched& operands)", fetch),
        *block(f"static DEV void finish({CONSUMER}, {finish_parameters})", finish),
    ]
    return StepCode(members, "normalise")


def _route(step: RouteStep, symbols: Symbols) -> StepCode:
    symbols.headers.add("route.cuh")
    members = [
        constants(EXPERTS=step.stage.input.width, NORMALISE=step.stage.op.attrs["normalise"]),
        f"static DEV auto input({CONSUMER}) {{ return {symbols.channel(step.stage.input)}; }}",
    ]
    return StepCode(members, "route")
