"""The `adamk` MLIR dialect: a decode step over rows of tokens. adamk/graph/blocks.py says what each op computes.

A step is a module of prologue ops, one `adamk.loop`, epilogue ops and an `adamk.yield` of the logits. Values have the
type `tensor<?xWIDTHxDTYPE>`. Weights are the results of `adamk.weight`, and follow an op's inputs among its operands.
"""

from xdsl.ir import Dialect

from adamk.ir.dialect.attention import AttentionOp, RopeOp
from adamk.ir.dialect.collectives import AllGatherOp, AllReduceOp
from adamk.ir.dialect.elementwise import AddOp, GeluOp, GeluTanhOp, MulOp, ScaleOp, SiluOp, TanhOp
from adamk.ir.dialect.experts import ExpertLinearOp, ExpertOp, ExpertSumOp, RouteOp
from adamk.ir.dialect.matrices import EmbeddingOp, LinearOp, ReorderOp, SliceOp
from adamk.ir.dialect.norms import LayerNormOp, RmsNormOp
from adamk.ir.dialect.structure import LoopOp, RowOp, WeightOp, YieldOp
from adamk.ir.dialect.values import ELEMENT_TYPES, require, row_type, shape_of, width_of

__all__ = [
    "ADAMK", "ELEMENT_TYPES", "ROW_OPS", "AddOp", "AllGatherOp", "AllReduceOp", "AttentionOp", "EmbeddingOp",
    "ExpertLinearOp", "ExpertOp", "ExpertSumOp", "GeluOp", "GeluTanhOp", "LayerNormOp", "LinearOp", "LoopOp", "MulOp",
    "ReorderOp", "RmsNormOp", "RopeOp", "RouteOp", "RowOp", "ScaleOp", "SiluOp", "SliceOp", "TanhOp", "WeightOp",
    "YieldOp", "require", "row_type", "shape_of", "width_of",
]  # fmt: skip

ROW_OPS: dict[str, type[RowOp]] = {
    op.name.removeprefix("adamk."): op
    for op in (
        EmbeddingOp, RmsNormOp, LayerNormOp, LinearOp, SliceOp, RopeOp, AttentionOp, SiluOp, GeluOp, GeluTanhOp, TanhOp,
        AddOp, MulOp, ScaleOp, ReorderOp, RouteOp, ExpertLinearOp, ExpertSumOp, AllReduceOp, AllGatherOp,
    )
}  # fmt: skip
"""By `Op.kind`."""

ADAMK = Dialect("adamk", [*ROW_OPS.values(), WeightOp, LoopOp, YieldOp])
