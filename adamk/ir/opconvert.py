"""Between a `Graph`, a module of the `adamk` dialect and its text."""

import re
from collections.abc import Iterable, Sequence
from io import StringIO
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AnyFloat,
    ArrayAttr,
    Builtin,
    DenseArrayBase,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    TensorType,
    bf16,
    f16,
    f32,
    i32,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError

from adamk.graph import CARRIED, Graph, Op, Weight
from adamk.graph.codecs import FLOAT32, INDICES, Codec, WeightFormat
from adamk.graph.op import Invalid, require
from adamk.graph.validation import refusing, validate
from adamk.ir.dialect import ADAMK, ROW_OPS, LoopOp, RowOp, WeightOp, YieldOp
from adamk.spec import DType

_ELEMENT_TYPES: dict[DType, Attribute] = {"fp16": f16, "bf16": bf16}
_OWN_TYPES: dict[Codec, Attribute] = {INDICES: i32, FLOAT32: f32}
_UNPACKED = "none"


def parse(text: str) -> ModuleOp:
    context = Context()
    context.load_dialect(Builtin)
    context.load_dialect(ADAMK)
    with refusing():
        try:
            return Parser(context, text, "graph.mlir").parse_module()
        except (DiagnosticException, ParseError) as error:
            raise Invalid(str(error)) from error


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
    validate(graph)
    top, regions = Block(), []
    hidden = _write(top, graph.prologue, {}, graph.dtype)
    for ops in graph.blocks:
        block = Block(arg_types=[hidden.type])
        block.args[0].name_hint = CARRIED
        block.add_op(YieldOp.create(operands=[_write(block, ops, {CARRIED: block.args[0]}, graph.dtype)]))
        regions.append(Region(block))
    properties: dict[str, Attribute] = {"layers": IntegerAttr(graph.layers, i64)}
    if graph.pattern:
        properties["pattern"] = DenseArrayBase.from_list(i64, graph.pattern)
    loop = LoopOp.create(operands=[hidden], properties=properties, regions=regions, result_types=[hidden.type])
    loop.result.name_hint = "layers"
    top.add_op(loop)
    top.add_op(YieldOp.create(operands=[_write(top, graph.epilogue, {CARRIED: loop.result}, graph.dtype)]))
    return ModuleOp(Region(top))


def _write(block: Block, ops: Sequence[Op], values: dict[str, SSAValue], dtype: DType) -> SSAValue:
    for op in ops:
        element = _OWN_TYPES.get(op.definition.codec, _ELEMENT_TYPES[dtype])
        weights = [_weight_op(weight, element) for weight in op.weights]
        operands = [values[name] for name in op.inputs] + [weight.result for weight in weights]
        made = ROW_OPS[op.kind].of(*operands, width=op.width, label=op.output, **op.attrs)
        # xDSL numbers repeated hints with a suffix of digits, so a hint must not end in one.
        made.result.name_hint = re.sub(r"[^A-Za-z0-9_.]|^[0-9]|[0-9]$", "_", op.output) or None
        block.add_ops([*weights, made])
        values[op.output] = made.result
    return values[ops[-1].output]


def _weight_op(weight: Weight, element: Attribute) -> WeightOp:
    properties: dict[str, Attribute] = {"tensor": StringAttr(weight.name)}
    if weight.formats:
        properties["formats"] = ArrayAttr(StringAttr(str(form or _UNPACKED)) for form in weight.formats)
    return WeightOp.create(properties=properties, result_types=[TensorType(element, weight.shape)])


def to_graph(module: ModuleOp) -> Graph:
    """Verifies the module. An op without a label, or with one that is taken, gets a new name."""
    _verify(module)
    with refusing():
        loops = [op for op in module.walk() if isinstance(op, LoopOp)]
        require(len(loops) == 1, "there must be exactly one adamk.loop")
        (loop,), (*ops, end) = loops, module.ops
        split, taken = ops.index(loop), {CARRIED}
        prologue = _read("prologue", ops[:split], {}, loop.hidden, taken)
        blocks = [_read_block(region.block, loop, set(taken)) for region in loop.blocks]
        taken |= {op.output for block in blocks for op in block}
        epilogue = _read("epilogue", ops[split + 1 :], {loop.result: CARRIED}, _yielded(end), taken)
        pattern = tuple(loop.pattern.get_values()) if loop.pattern is not None else ()
        graph = Graph(_dtype(module), loop.layers.value.data, prologue, (), epilogue, pattern).with_blocks(blocks)
    validate(graph)
    return graph


def _verify(module: ModuleOp) -> None:
    # Op by op, so that the message names the one at fault: verifying the module would print all of it.
    for op in module.walk(region_first=True):
        with refusing(f" at {op.name} {op.properties.get('label', '')}".rstrip()):
            require(op is module or type(op) in ADAMK.operations, "it is not an op of the adamk dialect")
            try:
                op.verify(verify_nested_ops=False)
            except DiagnosticException as error:
                raise Invalid(str(error).partition("\n")[0]) from error


def _dtype(module: ModuleOp) -> DType:
    found = set()
    for op in module.walk():
        own = _OWN_TYPES.get(op.definition().codec) if isinstance(op, RowOp) else None
        for value in op.operands:
            element, wanted = _type(value).element_type, own if isinstance(value.owner, WeightOp) else None
            require((wanted == i32) == (element == i32), "orders, and no other values, must be i32")
            require(wanted != f32 or element == f32, "a router's bias must be f32")
            found |= set() if wanted else {element}
    for dtype, element in _ELEMENT_TYPES.items():
        if found == {element}:
            return dtype
    raise Invalid("all values must be f16, or all bf16")


def _read_block(block: Block, loop: LoopOp, taken: set[str]) -> tuple[Op, ...]:
    require(
        block.arg_types == (loop.hidden.type,) == (loop.result.type,), "the loop and its blocks must carry one type"
    )
    return _read("body", block.ops, {block.args[0]: CARRIED}, _yielded(block.last_op), taken)


def _yielded(last: Operation | None) -> SSAValue:
    if not isinstance(last, YieldOp):
        raise Invalid("the module and each block must end in adamk.yield")
    return last.value


def _read(
    run: str, ops: Iterable[Operation], names: dict[SSAValue, str], result: SSAValue, taken: set[str]
) -> tuple[Op, ...]:
    rows = [op for op in ops if isinstance(op, RowOp)]
    require(bool(rows) and rows[-1].result is result, f"the {run}'s last op must give its result")
    read = []
    for op in rows:
        kind, count_in = op.definition().kind, len(op.definition().inputs)
        stem = kind if op.label is None else op.label.data
        name = next(name for n in count(1) if (name := stem if n == 1 else f"{stem}.{n}") not in taken)
        inputs, shape = op.operands[:count_in], _type(op.result).get_shape()
        require(all(value in names for value in inputs), f"{name} reads a value that no earlier op of the {run} gives")
        require(len(shape) == 2 and shape[0] == DYNAMIC_INDEX, f"{op.result.type} is not tensor<?xWIDTH>")
        weights = tuple(map(_weight, op.operands[count_in:]))
        read.append(Op(kind, tuple(names[it] for it in inputs), name, shape[1], weights, op.attrs))
        names[op.result] = name
        taken.add(name)
    return tuple(read)


def _weight(value: SSAValue) -> Weight:
    if not isinstance(op := value.owner, WeightOp):
        raise Invalid("a weight must be the result of adamk.weight")
    formats = tuple(None if it.data == _UNPACKED else WeightFormat.parse(it.data) for it in op.formats or ())
    return Weight(op.tensor.data, _type(value).get_shape(), formats)


def _type(value: SSAValue) -> TensorType:
    assert isinstance(value.type, TensorType)
    return value.type
