"""The `adamk` MLIR dialect. Its ops on rows are derived from the definitions: `rms_norm` becomes `RmsNormOp`.

A step is a module of prologue ops, one `adamk.loop`, epilogue ops and an `adamk.yield` of the logits. Values have the
type `tensor<?xWIDTHxDTYPE>`. Weights are the results of `adamk.weight`, and follow an op's inputs among its operands.
"""

from typing import Any, Self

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
    f64,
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
    result_def,
    traits_def,
    var_region_def,
)
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure

from adamk.errors import InputError
from adamk.graph.op import OPS, Attr, Definition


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


@irdl_op_definition
class YieldOp(IRDLOperation):
    """Ends a block with the next layer's input, and the module with the logits."""

    name = "adamk.yield"
    value = operand_def(TensorType)
    traits = traits_def(IsTerminator())


@irdl_op_definition
class LoopOp(IRDLOperation):
    """Runs one of its blocks for each layer, handing one value from each to the next."""

    name = "adamk.loop"
    hidden = operand_def(TensorType)
    layers = prop_def(IntegerAttr[I64])
    pattern = opt_prop_def(DenseArrayBase[I64])
    blocks = var_region_def("single_block")
    result = result_def(TensorType)
    traits = traits_def(IsolatedFromAbove())


class RowOp(IRDLOperation):
    """An op that gives one row for each token."""

    label = opt_prop_def(StringAttr)
    """The result's name in the graph. SSA names would not survive other MLIR tools."""
    result = result_def(TensorType)
    # Appending to the cache is no reason to keep an attention whose result nobody reads.
    traits = traits_def(Pure())

    @classmethod
    def definition(cls) -> Definition:
        return OPS[cls.name.removeprefix("adamk.")]

    @classmethod
    def of(cls, *operands: SSAValue, width: int | None = None, label: str | None = None, **attrs: Any) -> Self:
        """Builds the op from plain numbers. The result is as wide as the first operand unless `width` is given."""
        first, known = operands[0].type, {attr.name: attr for attr in cls.definition().attrs}
        assert isinstance(first, TensorType)
        if not attrs.keys() <= known.keys():
            raise InputError(f"{cls.name} takes {list(known)}, not {list(attrs)}.")
        result = first if width is None else TensorType(first.element_type, [DYNAMIC_INDEX, width])
        properties: dict[str, Attribute] = {} if label is None else {"label": StringAttr(label)}
        properties |= {name: _property(attr, attrs[name]) for name, attr in known.items() if name in attrs}
        return cls.create(operands=operands, properties=properties, result_types=[result])

    @property
    def attrs(self) -> dict[str, Any]:
        given = ((attr, it) for attr in self.definition().attrs if (it := getattr(self, attr.name)) is not None)
        return {attr.name: it.value.data if attr.count == "one" else tuple(it.get_values()) for attr, it in given}


def _property(attr: Attr, value: Any) -> Attribute:
    if attr.count == "one":
        return IntegerAttr(value, i64) if attr.type is int else FloatAttr(float(value), f64)
    return DenseArrayBase.from_list(i64, value) if attr.type is int else DenseArrayBase.from_list(f64, value)


def _derived(definition: Definition) -> type[RowOp]:
    members: dict[str, Any] = {"name": f"adamk.{definition.kind}", "__module__": __name__}
    for operand in (*definition.inputs, *definition.weights):
        members[operand.removesuffix("?")] = (opt_operand_def if operand.endswith("?") else operand_def)(TensorType)
    for attr in definition.attrs:
        one, many = _PROPERTY_TYPES[attr.type]
        members[attr.name] = (opt_prop_def if attr.optional else prop_def)(one if attr.count == "one" else many)
    return irdl_op_definition(type(f"{type(definition).__name__}Op", (RowOp,), members))


_PROPERTY_TYPES: dict[type, tuple[Any, Any]] = {
    int: (IntegerAttr[I64], DenseArrayBase[I64]),
    float: (FloatAttr[Float64Type], DenseArrayBase[Float64Type]),
}
ROW_OPS = {kind: _derived(definition) for kind, definition in OPS.items()}
globals().update({op.__name__: op for op in ROW_OPS.values()})
ADAMK = Dialect("adamk", [*ROW_OPS.values(), WeightOp, LoopOp, YieldOp])
