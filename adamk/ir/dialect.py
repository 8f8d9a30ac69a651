"""The `adamk` MLIR dialect: a decode step over rows of tokens. adamk/artifact/graph.py says what each op computes.

A step is a module of prologue ops, one `adamk.loop`, epilogue ops and an `adamk.yield` of the logits. Values have the
type `tensor<?xWIDTHxDTYPE>`. Weights are the results of `adamk.weight`, and follow an op's inputs among its operands.
"""

from collections.abc import Sequence
from math import isfinite
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    ArrayAttr,
    DenseArrayBase,
    Float64Type,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    TensorType,
    bf16,
    f16,
    f64,
    i32,
    i64,
)
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from adamk.artifact.formats import WeightFormat
from adamk.artifact.graph import LAYER
from adamk.errors import InputError
from adamk.spec import DType

ELEMENT_TYPES: dict[DType, Attribute] = {"fp16": f16, "bf16": bf16}
_UNPACKED = "none"


def row_type(width: int, dtype: DType) -> TensorType:
    return TensorType(ELEMENT_TYPES[dtype], [DYNAMIC_INDEX, width])


def shape_of(value: SSAValue) -> tuple[int, ...]:
    assert isinstance(value.type, TensorType)
    return value.type.get_shape()


def width_of(value: SSAValue) -> int:
    shape = shape_of(value)
    require(len(shape) == 2 and shape[0] == DYNAMIC_INDEX and shape[1] > 0, f"{value.type} is not tensor<?xWIDTH>")
    return shape[1]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise VerifyException(message)


@irdl_op_definition
class WeightOp(IRDLOperation):
    """A tensor of the checkpoint. Inside the loop, `{layer}` in its name stands for the layer's index.

    A packed matrix has the type of its unpacked values. Its `formats` are one for all layers, or one for each.
    """

    name = "adamk.weight"
    tensor = prop_def(StringAttr)
    formats = opt_prop_def(ArrayAttr[StringAttr])
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @classmethod
    def of(cls, tensor: str, shape: Sequence[int], dtype: DType, formats: Sequence[WeightFormat | None] = ()) -> Self:
        properties: dict[str, Attribute] = {"tensor": StringAttr(tensor)}
        if formats:
            properties["formats"] = ArrayAttr(StringAttr(str(form or _UNPACKED)) for form in formats)
        return cls.create(properties=properties, result_types=[TensorType(ELEMENT_TYPES[dtype], shape)])

    @classmethod
    def order(cls, tensor: str, shape: Sequence[int]) -> Self:
        """The weight of an `adamk.reorder`."""
        return cls.create(properties={"tensor": StringAttr(tensor)}, result_types=[TensorType(i32, shape)])

    @property
    def weight_formats(self) -> tuple[WeightFormat | None, ...]:
        return tuple(None if it.data == _UNPACKED else WeightFormat.parse(it.data) for it in self.formats or ())

    @property
    def is_order(self) -> bool:
        return bool(self.result.type.element_type == i32)

    def verify_(self) -> None:
        name = self.tensor.data
        require(name.isascii(), f"the name {name} must be ASCII")  # xDSL reads other strings back as bytes.
        require(all(size > 0 for size in shape_of(self.result)), f"weight {name} needs a fixed shape")
        require(LAYER not in name or isinstance(self.parent_op(), LoopOp), f"weight {name} is outside the loop")
        try:
            formats = self.weight_formats
        except InputError as error:
            raise VerifyException(str(error)) from None
        layers = loop.layers.value.data if isinstance(loop := self.parent_op(), LoopOp) else 1
        require(len(formats) in (0, 1, layers), f"weight {name} needs one format, or one for each layer")
        for use in self.result.uses:
            is_matrix = isinstance(use.operation, LinearOp | ExpertOp) and use.index == use.operation.INPUTS
            require(is_matrix or not formats, f"weight {name} has a format, and only a linear op's matrix may")
            require(self.is_order == isinstance(use.operation, ReorderOp), "orders, and no other weights, must be i32")


class RowOp(IRDLOperation):
    """An op that gives one row for each token."""

    INPUTS: ClassVar[int] = 1
    """How many operands are rows. The rest are weights."""
    ATTRS: ClassVar[dict[str, type]] = {}
    """The type of each number in `Op.attrs`. Those in `LISTS` are tuples of it."""
    LISTS: ClassVar[tuple[str, ...]] = ()
    OPTIONAL: ClassVar[tuple[str, ...]] = ()

    label = opt_prop_def(StringAttr)
    """The result's name in the graph. SSA names would not survive other MLIR tools."""
    result = result_def(TensorType)
    # Appending to the cache is no reason to keep an attention whose result nobody reads.
    traits = traits_def(Pure())

    @classmethod
    def of(cls, *operands: SSAValue, width: int | None = None, label: str | None = None, **attrs: Any) -> Self:
        """Builds the op from plain numbers. The result is as wide as the first operand unless `width` is given."""
        first = operands[0].type
        assert isinstance(first, TensorType)
        result = first if width is None else TensorType(first.element_type, [DYNAMIC_INDEX, width])
        properties: dict[str, Attribute] = {} if label is None else {"label": StringAttr(label)}
        complete = {*attrs, *cls.OPTIONAL} == cls.ATTRS.keys()
        require(complete, f"{cls.name} takes {list(cls.ATTRS)}, not {list(attrs)}")
        for key, number in cls.ATTRS.items():
            if key not in attrs:
                continue
            value = attrs[key]
            if key in cls.LISTS:
                array = DenseArrayBase.from_list
                properties[key] = array(i64, value) if number is int else array(f64, value)
            else:
                properties[key] = IntegerAttr(value, i64) if number is int else FloatAttr(float(value), f64)
        return cls.create(operands=operands, properties=properties, result_types=[result])

    @property
    def kind(self) -> str:
        return self.name.removeprefix("adamk.")

    @property
    def attrs(self) -> dict[str, Any]:
        values = {key: it for key in self.ATTRS if (it := getattr(self, key)) is not None}
        return {key: tuple(it.get_values()) if key in self.LISTS else it.value.data for key, it in values.items()}

    def verify_(self) -> None:
        require(self.label is None or self.label.data.isascii(), "the label must be ASCII")
        for weight in self.operands[self.INPUTS :]:
            require(isinstance(weight.owner, WeightOp), "a weight must be the result of adamk.weight")
        for key, value in self.attrs.items():
            require(all(map(isfinite, value if key in self.LISTS else [value])), f"{key} must be finite")
        self.verify_shapes(width_of(self.result), *map(width_of, self.operands[: self.INPUTS]))

    def verify_shapes(self, width: int, *inputs: int) -> None:
        require(all(each == width for each in inputs), f"inputs of width {list(inputs)} cannot give width {width}")


@irdl_op_definition
class EmbeddingOp(RowOp):
    name = "adamk.embedding"
    INPUTS: ClassVar[int] = 0
    table = operand_def(TensorType)

    def verify_shapes(self, width: int, *inputs: int) -> None:
        require(shape_of(self.table)[1:] == (width,), f"the table must be [vocabulary, {width}]")


@irdl_op_definition
class RmsNormOp(RowOp):
    name = "adamk.rms_norm"
    ATTRS: ClassVar[dict[str, type]] = {"eps": float, "offset": float}
    OPTIONAL: ClassVar[tuple[str, ...]] = ("offset",)
    x = operand_def(TensorType)
    gain = operand_def(TensorType)
    eps = prop_def(FloatAttr[Float64Type])
    offset = opt_prop_def(FloatAttr[Float64Type])

    def verify_shapes(self, width: int, *inputs: int) -> None:
        super().verify_shapes(width, *inputs)
        gain = shape_of(self.gain)
        require(len(gain) == 1 and width % gain[0] == 0, f"a gain of shape {list(gain)} does not divide width {width}")
        require(self.eps.value.data >= 0, "eps must not be negative")


@irdl_op_definition
class LayerNormOp(RowOp):
    name = "adamk.layer_norm"
    ATTRS: ClassVar[dict[str, type]] = {"eps": float}
    x = operand_def(TensorType)
    gain = operand_def(TensorType)
    bias = opt_operand_def(TensorType)
    eps = prop_def(FloatAttr[Float64Type])

    def verify_shapes(self, width: int, *inputs: int) -> None:
        super().verify_shapes(width, *inputs)
        require(all(shape_of(it) == (width,) for it in self.operands[1:]), f"the gain and the bias must be [{width}]")
        require(self.eps.value.data >= 0, "eps must not be negative")


@irdl_op_definition
class SliceOp(RowOp):
    name = "adamk.slice"
    ATTRS: ClassVar[dict[str, type]] = {"start": int, "run": int, "stride": int}
    x = operand_def(TensorType)
    start = prop_def(IntegerAttr[I64])
    run = prop_def(IntegerAttr[I64])
    stride = prop_def(IntegerAttr[I64])

    def verify_shapes(self, width: int, *inputs: int) -> None:
        start, run, stride = (it.value.data for it in (self.start, self.run, self.stride))
        require(0 < run <= stride and width % run == 0, f"runs of {run}, {stride} apart, cannot give width {width}")
        inside = 0 <= start <= inputs[0] - run - (width // run - 1) * stride
        require(inside, f"the slice reaches outside its input of width {inputs[0]}")


@irdl_op_definition
class LinearOp(RowOp):
    name = "adamk.linear"
    x = operand_def(TensorType)
    weight = operand_def(TensorType)
    bias = opt_operand_def(TensorType)

    def verify_shapes(self, width: int, *inputs: int) -> None:
        require(shape_of(self.weight) == (width, *inputs), f"the weight must be {[width, *inputs]}")
        require(self.bias is None or shape_of(self.bias) == (width,), f"the bias must be [{width}]")


@irdl_op_definition
class RopeOp(RowOp):
    name = "adamk.rope"
    ATTRS: ClassVar[dict[str, type]] = {"head_dim": int, "frequencies": float, "scale": float, "tables": int}
    LISTS: ClassVar[tuple[str, ...]] = ("frequencies", "tables")
    OPTIONAL: ClassVar[tuple[str, ...]] = ("tables",)
    x = operand_def(TensorType)
    head_dim = prop_def(IntegerAttr[I64])
    frequencies = prop_def(DenseArrayBase[Float64Type])
    scale = prop_def(FloatAttr[Float64Type])
    tables = opt_prop_def(DenseArrayBase[I64])

    def verify_shapes(self, width: int, *inputs: int) -> None:
        super().verify_shapes(width, *inputs)
        head_dim = self.head_dim.value.data
        require(head_dim > 0 and width % head_dim == 0, f"head_dim {head_dim} does not divide width {width}")
        tables = (0,) if self.tables is None else self.tables.get_values()
        if self.tables is not None:
            layers = loop.layers.value.data if isinstance(loop := self.parent_op(), LoopOp) else None
            require(len(tables) == layers and min(tables) >= 0, "tables must have a number from 0 for each layer")
        complete = 2 * len(self.frequencies) == head_dim * (max(tables) + 1)
        require(complete, "there must be one frequency for each two columns of a head")


@irdl_op_definition
class AttentionOp(RowOp):
    name = "adamk.attention"
    INPUTS: ClassVar[int] = 3
    ATTRS: ClassVar[dict[str, type]] = {
        "heads": int, "kv_heads": int, "head_dim": int, "scale": float, "windows": int, "cap": float,
    }  # fmt: skip
    OPTIONAL: ClassVar[tuple[str, ...]] = ("cap",)
    LISTS: ClassVar[tuple[str, ...]] = ("windows",)
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    heads = prop_def(IntegerAttr[I64])
    kv_heads = prop_def(IntegerAttr[I64])
    head_dim = prop_def(IntegerAttr[I64])
    scale = prop_def(FloatAttr[Float64Type])
    windows = prop_def(DenseArrayBase[I64])
    cap = opt_prop_def(FloatAttr[Float64Type])

    def verify_shapes(self, width: int, *inputs: int) -> None:
        heads, kv_heads, head_dim = (it.value.data for it in (self.heads, self.kv_heads, self.head_dim))
        require(min(heads, kv_heads, head_dim) > 0, "heads, kv_heads and head_dim must be positive")
        require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads evenly")
        wanted = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim, heads * head_dim]
        require([*inputs, width] == wanted, f"q, k, v and the result must have widths {wanted}")
        loop = self.parent_op()
        windows = self.windows.get_values()
        if not isinstance(loop, LoopOp):
            raise VerifyException("attention must be inside the loop, as the cache has one part for each layer")
        require(len(windows) == loop.layers.value.data, "windows must have an entry for each layer")
        require(all(window >= 0 for window in windows), "a window must not be negative")
        require(self.cap is None or self.cap.value.data > 0, "cap must be positive")


@irdl_op_definition
class SiluOp(RowOp):
    name = "adamk.silu"
    x = operand_def(TensorType)


@irdl_op_definition
class GeluOp(RowOp):
    name = "adamk.gelu"
    x = operand_def(TensorType)


@irdl_op_definition
class GeluTanhOp(RowOp):
    name = "adamk.gelu_tanh"
    x = operand_def(TensorType)


@irdl_op_definition
class TanhOp(RowOp):
    name = "adamk.tanh"
    x = operand_def(TensorType)


@irdl_op_definition
class AddOp(RowOp):
    name = "adamk.add"
    INPUTS: ClassVar[int] = 2
    a = operand_def(TensorType)
    b = operand_def(TensorType)


@irdl_op_definition
class MulOp(RowOp):
    name = "adamk.mul"
    INPUTS: ClassVar[int] = 2
    a = operand_def(TensorType)
    b = operand_def(TensorType)


@irdl_op_definition
class ScaleOp(RowOp):
    name = "adamk.scale"
    ATTRS: ClassVar[dict[str, type]] = {"factor": float}
    x = operand_def(TensorType)
    factor = prop_def(FloatAttr[Float64Type])


@irdl_op_definition
class ReorderOp(RowOp):
    name = "adamk.reorder"
    x = operand_def(TensorType)
    order = operand_def(TensorType)

    def verify_shapes(self, width: int, *inputs: int) -> None:
        super().verify_shapes(width, *inputs)
        require(shape_of(self.order) == (width,), f"the order must be [{width}]")


@irdl_op_definition
class RouteOp(RowOp):
    name = "adamk.route"
    ATTRS: ClassVar[dict[str, type]] = {"top": int, "normalise": int}
    scores = operand_def(TensorType)
    top = prop_def(IntegerAttr[I64])
    normalise = prop_def(IntegerAttr[I64])

    def verify_shapes(self, width: int, *inputs: int) -> None:
        top, loop = self.top.value.data, self.parent_op()
        require(0 < top <= inputs[0], f"{top} of {inputs[0]} experts cannot be chosen")
        require(width == 2 * top, f"the result must have width {2 * top}: each expert's number, and its weight")
        require(self.normalise.value.data in (0, 1), "normalise must be 0 or 1")
        alone = isinstance(loop, LoopOp) and sum(isinstance(op, RouteOp) for op in loop.body.block.ops) == 1
        require(alone, "a route must be inside the loop, and the layer's only one")
        for use in self.result.uses:
            require(isinstance(use.operation, ExpertOp) and use.index == 1, "only experts may read a route")


class ExpertOp(RowOp):
    INPUTS: ClassVar[int] = 2
    x = operand_def(TensorType)
    route = operand_def(TensorType)
    stack = operand_def(TensorType)

    def sizes(self) -> tuple[int, int, int]:
        """The experts that are chosen, and the rows and columns of each one's matrix."""
        if not isinstance(route := self.route.owner, RouteOp):
            raise VerifyException("the second input must be the result of adamk.route")
        experts, shape = width_of(route.scores), shape_of(self.stack)
        require(len(shape) == 3 and shape[0] == experts, f"the stack must be [{experts}, out, in]")
        return route.top.value.data, shape[1], shape[2]


@irdl_op_definition
class ExpertLinearOp(ExpertOp):
    name = "adamk.expert_linear"

    def verify_shapes(self, width: int, *inputs: int) -> None:
        top, rows, columns = self.sizes()
        require((inputs[0], width) == (columns, top * rows), f"x and the result need widths {[columns, top * rows]}")


@irdl_op_definition
class ExpertSumOp(ExpertOp):
    name = "adamk.expert_sum"

    def verify_shapes(self, width: int, *inputs: int) -> None:
        top, rows, columns = self.sizes()
        require((inputs[0], width) == (top * columns, rows), f"x and the result need widths {[top * columns, rows]}")


@irdl_op_definition
class AllReduceOp(RowOp):
    name = "adamk.all_reduce"
    ATTRS: ClassVar[dict[str, type]] = {"ranks": int}
    x = operand_def(TensorType)
    ranks = prop_def(IntegerAttr[I64])

    def verify_shapes(self, width: int, *inputs: int) -> None:
        super().verify_shapes(width, *inputs)
        require(self.ranks.value.data > 1, "there must be two ranks or more")


@irdl_op_definition
class AllGatherOp(RowOp):
    name = "adamk.all_gather"
    ATTRS: ClassVar[dict[str, type]] = {"ranks": int}
    x = operand_def(TensorType)
    ranks = prop_def(IntegerAttr[I64])

    def verify_shapes(self, width: int, *inputs: int) -> None:
        ranks = self.ranks.value.data
        require(ranks > 1, "there must be two ranks or more")
        require(width == ranks * inputs[0], f"{ranks} inputs of width {inputs[0]} cannot give width {width}")


@irdl_op_definition
class YieldOp(IRDLOperation):
    """Ends the loop's body with the next layer's input, and the module with the logits."""

    name = "adamk.yield"
    value = operand_def(TensorType)
    traits = traits_def(IsTerminator())


@irdl_op_definition
class LoopOp(IRDLOperation):
    """Runs its body once for each layer, handing one value from each to the next."""

    name = "adamk.loop"
    hidden = operand_def(TensorType)
    layers = prop_def(IntegerAttr[I64])
    body = region_def("single_block")
    result = result_def(TensorType)
    traits = traits_def(IsolatedFromAbove())

    def verify_(self) -> None:
        block = self.body.block
        require(self.layers.value.data > 0, "the loop needs at least one layer")
        if not isinstance(block.last_op, YieldOp):
            raise VerifyException("the loop's body must end in adamk.yield")
        carried = (self.hidden, block.last_op.value, self.result)
        require(
            all(block.arg_types == (value.type,) for value in carried),
            "the loop's operand, its one argument, what it yields and its result must have one type",
        )
        require(sum(isinstance(op, AttentionOp) for op in block.ops) == 1, "a layer must have exactly one attention")


ROW_OPS: dict[str, type[RowOp]] = {
    op.name.removeprefix("adamk."): op
    for op in (
        EmbeddingOp, RmsNormOp, LayerNormOp, LinearOp, SliceOp, RopeOp, AttentionOp, SiluOp, GeluOp, GeluTanhOp, TanhOp,
        AddOp, MulOp, ScaleOp, ReorderOp, RouteOp, ExpertLinearOp, ExpertSumOp, AllReduceOp, AllGatherOp,
    )
}  # fmt: skip
"""By `Op.kind`."""

ADAMK = Dialect("adamk", [*ROW_OPS.values(), WeightOp, LoopOp, YieldOp])
