"""Between a `Graph`, a module of the `adamk` dialect and its text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import StringIO
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import AnyFloat, Builtin, IntegerAttr, ModuleOp, TensorType, i64
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError, VerifyException

from adamk.errors import InputError
from adamk.graph import CARRIED, Graph, Op, Weight
from adamk.ir.dialect import ADAMK, ELEMENT_TYPES, ROW_OPS, LoopOp, RowOp, WeightOp, YieldOp, require, shape_of
from adamk.spec import DType


@contextmanager
def _refusing(where: str = "") -> Iterator[None]:
    try:
        yield
    except (DiagnosticException, ParseError) as error:
        raise InputError(f"The op graph is not valid{where}: {error}") from error


def parse(text: str) -> ModuleOp:
    context = Context()
    context.load_dialect(Builtin)
    context.load_dialect(ADAMK)
    with _refusing():
        return Parser(context, text, "graph.mlir").parse_module()


class _Printer(Printer):
    def print_float(self, value: float, type: AnyFloat) -> None:
        """The shortest exact digits. xDSL prints some numbers in hexadecimal, which it cannot read back in an array."""
        digits, e, exponent = repr(value).partition("e")
        self.print_string(f"{digits}{'' if '.' in digits else '.0'}{e}{exponent}")


def show(module: ModuleOp) -> str:
    """The generic form, which MLIR's own tools parse without knowing the dialect."""
    text = StringIO()
    _Printer(text, print_generic_format=True).print_op(module)
    return text.getvalue() + "\n"


def to_module(graph: Graph) -> ModuleOp:
    names = [CARRIED, *(op.output for op in (*graph.prologue, *graph.body, *graph.epilogue))]
    with _refusing():
        require(graph.dtype in ELEMENT_TYPES, f"its dtype is {graph.dtype}, not fp16 or bf16")
        for name in names:
            require(names.count(name) == 1, f"two values are called {name}")
        top = Block()
        hidden = _write(top, graph.prologue, {}, graph.dtype)
        body = Block(arg_types=[hidden.type])
        body.add_op(YieldOp.create(operands=[_write(body, graph.body, {CARRIED: body.args[0]}, graph.dtype)]))
        loop = LoopOp.create(
            operands=[hidden],
            properties={"layers": IntegerAttr(graph.layers, i64)},
            regions=[Region(body)],
            result_types=[hidden.type],
        )
        body.args[0].name_hint, loop.result.name_hint = CARRIED, "layers"
        top.add_op(loop)
        top.add_op(YieldOp.create(operands=[_write(top, graph.epilogue, {CARRIED: loop.result}, graph.dtype)]))
    return ModuleOp(Region(top))


def _write(block: Block, ops: Sequence[Op], values: dict[str, SSAValue], dtype: DType) -> SSAValue:
    require(bool(ops), "the prologue, the body and the epilogue each need an op")
    for op in ops:
        require(op.kind in ROW_OPS, f"{op.output} is of unknown kind {op.kind}; the kinds are {', '.join(ROW_OPS)}")
        definition = ROW_OPS[op.kind]
        require(len(op.inputs) == definition.INPUTS, f"{op.output} must have {definition.INPUTS} inputs")
        require(bool(op.inputs or op.weights), f"{op.output} has no weight")
        for name in op.inputs:
            require(name in values, f"{op.output} reads {name}, which no earlier op of its run gives")
        weights = [
            WeightOp.order(it.name, it.shape)
            if op.kind == "reorder"
            else WeightOp.of(it.name, it.shape, dtype, it.formats)
            for it in op.weights
        ]
        operands = [values[name] for name in op.inputs] + [weight.result for weight in weights]
        made = definition.of(*operands, width=op.width, label=op.output, **op.attrs)
        # xDSL numbers repeated hints with a suffix of digits, so a hint must not end in one.
        made.result.name_hint = re.sub(r"[^A-Za-z0-9_.]|^[0-9]|[0-9]$", "_", op.output) or None
        block.add_ops([*weights, made])
        values[op.output] = made.result
    return values[ops[-1].output]


def to_graph(module: ModuleOp) -> Graph:
    """Verifies the module. An op without a label, or with one that is taken, gets a new name."""
    _verify(module)
    with _refusing():
        *ops, end = module.ops
        loops = [op for op in module.walk() if isinstance(op, LoopOp)]
        require(len(loops) == 1, "there must be exactly one adamk.loop")
        (loop,) = loops
        require(isinstance(end, YieldOp), "the module must end in adamk.yield")
        *body, last = loop.body.block.ops
        split, taken = ops.index(loop), {CARRIED}
        graph = Graph(
            _dtype(module),
            loop.layers.value.data,
            _read("prologue", ops[:split], {}, loop.hidden, taken),
            _read("body", body, {loop.body.block.args[0]: CARRIED}, last.operands[0], taken),
            _read("epilogue", ops[split + 1 :], {loop.result: CARRIED}, end.operands[0], taken),
        )
        require(all(op.inputs for op in (*graph.body, *graph.epilogue)), "an embedding must be in the prologue")
        shapes, formats = graph.tensors(), graph.formats()
        for op, layer in graph.unrolled():
            for weight in op.weights:
                require(shapes[weight.in_layer(layer)] == weight.shape, f"weight {weight.name} has two shapes")
                same = formats.get(weight.in_layer(layer)) == weight.format_in(layer)
                require(same, f"weight {weight.name} has two formats")
    return graph


def _verify(module: ModuleOp) -> None:
    # Op by op, so that the message names the one at fault: verifying the module would print all of it.
    for op in module.walk(region_first=True):
        with _refusing(f" at {op.name} {op.properties.get('label', '')}".rstrip()):
            require(op is module or type(op) in ADAMK.operations, "it is not an op of the adamk dialect")
            try:
                op.verify(verify_nested_ops=False)
            except DiagnosticException as error:
                raise VerifyException(str(error).partition("\n")[0]) from error
    with _refusing():
        require(bool(module.ops), "it is empty")


def _dtype(module: ModuleOp) -> DType:
    ops = (op for op in module.walk() if not (isinstance(op, WeightOp) and op.is_order))
    found = {it.type.element_type for op in ops for it in op.results if isinstance(it.type, TensorType)}
    for dtype, element in ELEMENT_TYPES.items():
        if found == {element}:
            return dtype
    raise VerifyException("all values must be f16, or all bf16")


def _read(
    run: str, ops: Iterable[Operation], names: dict[SSAValue, str], result: SSAValue, taken: set[str]
) -> tuple[Op, ...]:
    rows = [op for op in ops if isinstance(op, RowOp)]
    require(bool(rows) and rows[-1].result is result, f"the {run}'s last op must give its result")
    read = []
    for op in rows:
        stem = op.kind if op.label is None else op.label.data
        name = next(name for n in count(1) if (name := stem if n == 1 else f"{stem}.{n}") not in taken)
        inputs = op.operands[: op.INPUTS]
        require(all(value in names for value in inputs), f"{name} reads a value that no earlier op of the {run} gives")
        weights = tuple(
            Weight(value.owner.tensor.data, shape_of(value), value.owner.weight_formats)
            for value in op.operands[op.INPUTS :]
            if isinstance(value.owner, WeightOp)
        )
        read.append(Op(op.kind, tuple(names[it] for it in inputs), name, shape_of(op.result)[1], weights, op.attrs))
        names[op.result] = name
        taken.add(name)
    return tuple(read)
