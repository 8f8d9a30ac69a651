"""Norms."""

from typing import ClassVar

from xdsl.dialects.builtin import Float64Type, FloatAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def, prop_def

from adamk.ir.dialect.structure import RowOp
from adamk.ir.dialect.values import require, shape_of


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
