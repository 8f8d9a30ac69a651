"""Ops across the ranks of a sharded graph."""

from typing import ClassVar

from xdsl.dialects.builtin import I64, IntegerAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from adamk.ir.dialect.structure import RowOp
from adamk.ir.dialect.values import require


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
