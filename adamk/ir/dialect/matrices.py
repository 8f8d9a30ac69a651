"""The embedding, matrix products, and the ops that pick a product's columns."""

from typing import ClassVar

from xdsl.dialects.builtin import I64, IntegerAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def

from adamk.ir.dialect.structure import RowOp
from adamk.ir.dialect.values import require, shape_of


@irdl_op_definition
class EmbeddingOp(RowOp):
    name = "adamk.embedding"
    INPUTS: ClassVar[int] = 0
    table = operand_def(TensorType)

    def verify_shapes(self, width: int, *inputs: int) -> None:
        require(shape_of(self.table)[1:] == (width,), f"the table must be [vocabulary, {width}]")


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
class ReorderOp(RowOp):
    name = "adamk.reorder"
    x = operand_def(TensorType)
    order = operand_def(TensorType)

    def verify_shapes(self, width: int, *inputs: int) -> None:
        super().verify_shapes(width, *inputs)
        require(shape_of(self.order) == (width,), f"the order must be [{width}]")
