"""Finds the values of which a rank needs only some columns, by dataflow alone.

A region is the values that are joined by anything but a matrix product. It can be divided if matrices give it and
matrices take it, as with attention or an MLP. The residual stream and a router's scores cannot be.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from adamk.graph import CARRIED, Op
from adamk.graph.op import Invalid
from adamk.graph.ops import Product


@dataclass(frozen=True)
class Share:
    """How a value is divided, as in `Span`."""

    parts: int
    order: str | None = None


def shares_in(body: Sequence[Op], ranks: int) -> dict[str, Share]:
    """By value. A fused matrix's result has none, as each of its slices has its own."""
    shares: dict[str, Share] = {}
    for region in _regions(body):
        ops = [op for op in body if op.output in region]
        closed = CARRIED not in region and body[-1].output not in region and all(op.definition.divisible for op in ops)
        if closed and not any(op.inputs[0] in shares for op in ops):
            shares |= _divided(ops, ranks)
    if any(op.kind == "attention" and op.output not in shares for op in body):
        raise Invalid("attention does not lie between matrices of its own, so its heads cannot be divided")
    return shares


def _regions(body: Sequence[Op]) -> list[set[str]]:
    """In the order of their first values."""
    regions = [{CARRIED}]
    for op in body:
        joined = [] if op.is_a(Product) else [region for region in regions if region & set(op.inputs)]
        if not joined:
            regions.append({op.output})
            continue
        joined[0].update({op.output}, *joined[1:])
        regions = [region for region in regions if region not in joined[1:]]
    return regions


def _divided(ops: Sequence[Op], ranks: int) -> dict[str, Share]:
    """From the region's last op back to its matrices."""
    shares: dict[str, Share] = {}
    fused = {op.inputs[0] for op in ops if op.kind == "slice"}
    any_order = all(op.definition.reach(op) == 1 for op in ops)
    for op in reversed(ops):
        if op.output in fused:
            if op.kind != "linear" or op.output in shares:
                raise Invalid(f"`{op.output}` is sliced, and is not a fused matrix's result that only slices read")
            continue
        share = shares.setdefault(op.output, Share(ranks))
        wanted = [replace(share, parts=parts) for parts in op.definition.input_parts(op, share.parts)]
        if op.kind == "reorder" and any_order:
            wanted = [Share(ranks, op.weights[0].name)]
        elif (reach := op.definition.reach(op)) > 1 and op.width // reach % share.parts:
            raise Invalid(f"the {op.kind} op `{op.output}` reaches over the columns of several cards")
        if not op.is_a(Product) and op.kind != "slice":
            for name, each in zip(op.inputs, wanted, strict=True):
                if shares.setdefault(name, each) != each:
                    raise Invalid(f"the readers of `{name}` need it divided in different ways")
    return shares
