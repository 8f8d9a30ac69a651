"""Ops on each number apart."""

from typing import ClassVar

from xdsl.dialects.builtin import Float64Type, FloatAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from adamk.ir.dialect.structure import RowOp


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
