"""Widens experts whose inner columns do not divide among the ranks, as gpt-oss's 2,880 do not.

The added columns of the last matrix are zeros, so it does not matter what the added rows of the others give.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from adamk.graph import Op, Weight
from adamk.graph.codecs import RECORD_COLUMNS
from adamk.graph.ops import Elementwise
from adamk.ir.layout import UNIT_COLUMNS, round_up
from adamk.passes.fuse.rewrites import expert_unit

_MOST_GROWTH = 1.25


def with_padded_experts(block: Sequence[Op], ranks: int) -> tuple[Op, ...]:
    """Experts that would grow too much stay as they are, and are refused when they are cut."""
    ops = {op.output: op for op in block}
    for last in (op for op in block if op.kind == "expert_sum"):
        stack, *bias = last.weights
        columns, inner = stack.shape[-1], _made_for(last, ops)
        padded = round_up(columns, ranks * UNIT_COLUMNS)
        if expert_unit(_with_columns(stack, padded // ranks)) == RECORD_COLUMNS:
            padded = round_up(columns, ranks * RECORD_COLUMNS)
        if not inner or columns % UNIT_COLUMNS or not columns < padded <= _MOST_GROWTH * columns:
            continue
        # An integer code need not stand for 0, so added columns get groups of their own, with a scale of 0.
        forms = (
            it if not it or it.floating else replace(it, group=gcd(it.group, UNIT_COLUMNS)) for it in stack.formats
        )
        ops[last.output] = replace(last, weights=(replace(_with_columns(stack, padded), formats=tuple(forms)), *bias))
        for op in inner:
            weights = tuple(replace(it, shape=(it.shape[0], padded, *it.shape[2:])) for it in op.weights)
            ops[op.output] = replace(op, width=op.width // columns * padded, weights=weights)
    return tuple(ops.values())


def _with_columns(stack: Weight, columns: int) -> Weight:
    return replace(stack, shape=(*stack.shape[:-1], columns))


def _made_for(last: Op, ops: dict[str, Op]) -> list[Op]:
    """The ops from the experts' first matrices to their last. Empty unless those between are all elementwise."""
    names, found = [last.inputs[0]], {}
    for name in names:
        if not (op := ops.get(name)) or not (op.kind == "expert_linear" or (op.is_a(Elementwise) and not op.weights)):
            return []
        found[name] = op
        names += op.inputs * op.is_a(Elementwise)
    return list(found.values())
