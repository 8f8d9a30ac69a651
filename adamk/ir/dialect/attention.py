"""Rope and attention."""

from typing import ClassVar

from xdsl.dialects.builtin import I64, DenseArrayBase, Float64Type, FloatAttr, IntegerAttr, TensorType
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def
from xdsl.utils.exceptions import VerifyException

from adamk.ir.dialect.structure import LoopOp, RowOp
from adamk.ir.dialect.values import require


@irdl_op_definition
class RopeOp(RowOp):
    name = "adamk.rope"
    ATTRS: ClassVar[dict[str, type]] = {
        "head_dim": int, "frequencies": float, "scale": float, "tables": int, "long_frequencies": float,
        "short_context": int,
    }  # fmt: skip
    LISTS: ClassVar[tuple[str, ...]] = ("frequencies", "tables", "long_frequencies")
    OPTIONAL: ClassVar[tuple[str, ...]] = ("tables", "long_frequencies", "short_context")
    x = operand_def(TensorType)
    head_dim = prop_def(IntegerAttr[I64])
    frequencies = prop_def(DenseArrayBase[Float64Type])
    scale = prop_def(FloatAttr[Float64Type])
    tables = opt_prop_def(DenseArrayBase[I64])
    long_frequencies = opt_prop_def(DenseArrayBase[Float64Type])
    short_context = opt_prop_def(IntegerAttr[I64])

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
        long = 0 if self.long_frequencies is None else len(self.long_frequencies)
        wanted = 0 if self.short_context is None else len(self.frequencies)
        require(long == wanted, "short_context and a long frequency for each frequency go together")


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
