"""Experts as projections: the route's weights move from the sum over experts to the values that go into it."""

from collections.abc import Sequence
from dataclasses import replace

from adamk.artifact.formats import RECORD_COLUMNS
from adamk.artifact.graph import ELEMENTWISE, Op
from adamk.errors import InputError
from adamk.ir.layout import LANES, UNIT_COLUMNS
from adamk.ir.stages import WEIGH, Experts, layer_formats

MOST_EXPERTS = 256
"""An expert's number takes the place of a word's tag."""


def weighed(ops: Sequence[Op], chosen_only: bool) -> tuple[Op, ...]:
    """Unless `chosen_only`, the values between the experts' matrices grow to have a part for every expert."""
    widths: dict[str, int] = {}
    changed = []
    for op in ops:
        if op.kind == "expert_linear":
            count, size, _ = op.weights[0].shape
            widths[op.output] = op.width if chosen_only else count * size
        elif op.kind == "expert_sum" and (source := op.inputs[0]) in widths:
            changed.append(Op(WEIGH, (source,), f"{op.output}.weighed", widths[source]))
            op = replace(op, inputs=(changed[-1].output, *op.inputs[1:]))
        elif op.kind in ELEMENTWISE and widths.keys() >= set(op.inputs):
            widths[op.output] = widths[op.inputs[0]]
        elif op.kind == "expert_sum" or widths.keys() & op.inputs:
            raise InputError(
                f"The kernel has no place for the {op.kind} op that gives `{op.output}`. Only elementwise ops on the "
                "experts' own results may stand between expert_linear and expert_sum."
            )
        changed.append(replace(op, width=widths.get(op.output, op.width)))
    return tuple(changed)


def experts_of(op: Op, route: Op, chosen_only: bool) -> Experts:
    stack = op.weights[0]
    count, rows, columns = stack.shape
    side_by_side = op.kind == "expert_sum"
    if count > MOST_EXPERTS or route.attrs["top"] > LANES:
        raise InputError(
            f"The model chooses {route.attrs['top']} of {count} experts; the kernel takes up to {LANES} of "
            f"{MOST_EXPERTS}."
        )
    if side_by_side and columns % (unit := RECORD_COLUMNS if any(layer_formats(op)) else UNIT_COLUMNS):
        raise InputError(f"Each expert in {stack.name} has {columns} columns; the kernel needs a multiple of {unit}.")
    return Experts(route.output, side_by_side, columns if side_by_side else rows, chosen_only)
