"""What fusion does to slices, experts and the ops between ranks before they fit a projection."""

from collections.abc import Sequence
from dataclasses import replace

from adamk.errors import InputError, listed
from adamk.graph import Graph, Op, Weight
from adamk.graph.codecs import RECORD_COLUMNS, SLAB_ROWS
from adamk.graph.ops import Collective, Elementwise, Norm, Product
from adamk.ir.layout import COPY_COLUMNS, UNIT_COLUMNS
from adamk.ir.stages import WEIGH, Experts, Projection, Reading, Stage, is_packed

_WHOLE_ROW_BITS = 16384
"""Sixteen such rows fill the largest frame."""


def expert_unit(stack: Weight) -> int:
    """What an `expert_sum`'s columns must be a multiple of. They may end inside a record if a tile holds whole rows."""
    whole_rows = all(form and form.bits * stack.shape[-1] <= _WHOLE_ROW_BITS for form in stack.formats)
    return RECORD_COLUMNS if any(stack.formats) and not whole_rows else UNIT_COLUMNS


def check_sizes(graph: Graph) -> None:
    """Refuses all that the kernel does not take at once."""
    found = []
    for op in (*graph.prologue, *graph.body, *graph.epilogue):
        found.append(op.definition.beyond_kernel(op))
        if op.is_a(Product) or (op.is_a(Norm) and op.definition.reach(op) == op.width):
            weight, unit = op.weights[0], COPY_COLUMNS
            if op.kind == "expert_sum":
                unit = expert_unit(weight)
            if (columns := weight.shape[-1]) % unit:
                each = "each expert in " * (op.kind == "expert_sum")
                found.append(f"{each}{weight.name} has {columns} columns; the kernel needs a multiple of {unit}")
    if obstacles := list(dict.fromkeys(filter(None, found))):
        raise InputError(f"The model cannot be compiled: {listed(obstacles)}")


def without_slices(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Where only slices read a linear op, each becomes a linear op on the rows that its attrs name."""
    readers = {op.output: {other.kind for other in ops if op.output in other.inputs} for op in ops}
    fused = {op.output: op for op in ops if op.kind == "linear" and readers[op.output] == {"slice"}}

    def own_rows(op: Op) -> Op:
        if op.kind != "slice" or not (linear := fused.get(op.inputs[0])):
            return op
        if is_packed(linear) and any(rows % SLAB_ROWS for rows in op.attrs.values()):
            raise InputError(f"{linear.weights[0].name} is packed, so its parts need multiples of {SLAB_ROWS} rows.")
        return replace(linear, output=op.output, width=op.width, attrs=op.attrs)

    return tuple(own_rows(op) for op in ops if op.output not in fused)


def scales_put_off(ops: Sequence[Op]) -> tuple[Op, ...]:
    """A scale between a norm and a matrix goes after the matrix, so that the norm needs no stage of its own."""
    ops = list(ops)
    for norm, scale, linear in zip(ops, ops[1:], ops[2:], strict=False):
        chain = (norm.kind, scale.kind, linear.kind) == ("rms_norm", "scale", "linear") and not linear.weights[1:]
        readers = [[op for op in ops if it.output in op.inputs] for it in (norm, scale)]
        if chain and readers == [[scale], [linear]]:
            place, unscaled = ops.index(scale), f"{linear.output}.unscaled"
            ops[place] = replace(linear, inputs=scale.inputs, output=unscaled)
            ops[place + 1] = replace(scale, inputs=(unscaled,), output=linear.output, width=linear.width)
    return tuple(ops)


def weighed(ops: Sequence[Op], reading: Reading) -> tuple[Op, ...]:
    """Where all experts are read, the values between their matrices grow to have a part for each."""
    widths: dict[str, int] = {}
    changed = []
    for op in ops:
        if op.kind == "expert_linear":
            count, size, _ = op.weights[0].shape
            widths[op.output] = count * size if reading == "all" else op.width
        elif op.kind == "expert_sum" and (source := op.inputs[0]) in widths:
            changed.append(Op(WEIGH, (source,), f"{op.output}.weighed", widths[source]))
            op = replace(op, inputs=(changed[-1].output, *op.inputs[1:]))
        elif op.is_a(Elementwise) and widths.keys() >= set(op.inputs):
            widths[op.output] = widths[op.inputs[0]]
        elif op.kind == "expert_sum" or widths.keys() & op.inputs:
            raise InputError(
                f"The kernel has no place for the {op.kind} op that gives `{op.output}`. Only elementwise ops on the "
                "experts' own results may stand between expert_linear and expert_sum."
            )
        changed.append(replace(op, width=widths.get(op.output, op.width)))
    return tuple(changed)


def experts_of(op: Op, route: Op, reading: Reading) -> Experts:
    stack = op.weights[0]
    count, rows, columns = stack.shape
    side_by_side = op.kind == "expert_sum"
    return Experts(route.output, side_by_side, columns if side_by_side else rows, reading, count, route.attrs["top"])


def check_collectives(graph: Graph, stages: Sequence[Stage]) -> None:
    ops = [op for op in (*graph.prologue, *graph.body, *graph.epilogue) if op.is_a(Collective)]
    for op in ops:
        if op.attrs["ranks"] != graph.ranks:
            raise InputError(f"`{op.output}` is over {op.attrs['ranks']} ranks, and another op over {graph.ranks}.")
        if op.kind == "all_gather" and op is not graph.epilogue[-1]:
            raise InputError(f"`{op.output}` is an all_gather, and the kernel gathers only the logits.")
    # An all-reduce is what tells a rank that its peers are done with their last step's results.
    first, *others = ({op.output for op in block if op.kind == "all_reduce"} for block in graph.blocks)
    if ops and (not first or any(other != first for other in others)):
        raise InputError("The kernel needs an all_reduce in each layer of a sharded graph, and the same ones in all.")
    for segment in (segment for stage in stages if isinstance(stage, Projection) for segment in stage.segments):
        if len(sums := [op.output for op in segment.epilogue.ops if op.kind == "all_reduce"]) > 1:
            raise InputError(f"`{sums[0]}` and `{sums[1]}` follow one linear op, which has room for one all_reduce.")
