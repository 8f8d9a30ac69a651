"""A fused matrix, such as one for q, k and v, as the matrices that it is made of. No weight is moved."""

from collections.abc import Sequence
from dataclasses import replace

from adamk.artifact.formats import SLAB_ROWS
from adamk.artifact.graph import Op
from adamk.errors import InputError
from adamk.ir.stages import layer_formats


def without_slices(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Where only slices read a linear op, each becomes a linear op on the rows that its attrs name."""
    readers = {op.output: {other.kind for other in ops if op.output in other.inputs} for op in ops}
    fused = {op.output: op for op in ops if op.kind == "linear" and readers[op.output] == {"slice"}}

    def own_rows(op: Op) -> Op:
        if op.kind != "slice" or not (linear := fused.get(op.inputs[0])):
            return op
        if any(layer_formats(linear)) and any(rows % SLAB_ROWS for rows in op.attrs.values()):
            raise InputError(f"{linear.weights[0].name} is packed, so its parts need multiples of {SLAB_ROWS} rows.")
        return replace(linear, output=op.output, width=op.width, attrs=op.attrs)

    return tuple(own_rows(op) for op in ops if op.output not in fused)
