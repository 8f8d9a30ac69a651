"""Routing, and products with the chosen experts."""

from typing import ClassVar

from xdsl.dialects.builtin import I64, IntegerAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, prop_def
from xdsl.utils.exceptions import VerifyException

from adamk.ir.dialect.structure import LoopOp, RowOp
from adamk.ir.dialect.values import require, shape_of, width_of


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
