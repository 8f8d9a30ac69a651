"""What a step is made of: weights, ops on rows, and the loop over layers."""

from collections.abc import Sequence
from math import isfinite
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    ArrayAttr,
    DenseArrayBase,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    TensorType,
    f64,
    i32,
    i64,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from adamk.errors import InputError
from adamk.graph import LAYER, MATRIX_KINDS
from adamk.graph.codecs import WeightFormat
from adamk.ir.dialect.values import ELEMENT_TYPES, require, shape_of, width_of
from adamk.spec import DType

_UNPACKED = "none"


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
            op = use.operation
            is_matrix = isinstance(op, RowOp) and op.kind in MATRIX_KINDS and use.index == op.INPUTS
            require(is_matrix or not formats, f"weight {name} has a format, and only a linear op's matrix may")
            require(self.is_order == (op.name == "adamk.reorder"), "orders, and no other weights, must be i32")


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
        require(sum(op.name == "adamk.attention" for op in block.ops) == 1, "a layer must have exactly one attention")
