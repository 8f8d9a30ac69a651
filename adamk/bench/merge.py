"""Joins sibling ops, as a hand-tuned PyTorch model does: q, k and v in one product, gate and up in another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from adamk.artifact.graph import Op


@dataclass(frozen=True)
class Columns:
    """Part of the result of a call, which goes by the name of its first op's output."""

    value: str
    start: int = 0
    stop: int | None = None

    def of(self, values: Mapping[str, Tensor]) -> Tensor:
        return values[self.value][:, self.start : self.stop]


@dataclass(frozen=True)
class Call:
    """Ops that run as one. Their results lie side by side."""

    ops: tuple[Op, ...]
    inputs: tuple[Columns, ...]


@dataclass(frozen=True)
class Block:
    calls: tuple[Call, ...]
    result: Columns


def merge_siblings(ops: Sequence[Op]) -> Block:
    """Linear ops join when they share their input and format; norms and ropes, when their inputs lie side by side."""
    produced = {op.output for op in ops}
    places = {name: Columns(name) for op in ops for name in op.inputs if name not in produced}
    calls, waiting = [], list(ops)
    while waiting:
        first = waiting.pop(0)
        call = Call((first,), tuple(places[name] for name in first.inputs))
        for op in list(waiting):
            if op.inputs and op.inputs[0] in places and (wider := _join(call, op, places[op.inputs[0]])):
                call = wider
                waiting.remove(op)
        start = 0
        for op in call.ops:
            places[op.output] = Columns(first.output, start, start + op.width)
            start += op.width
        calls.append(call)
    return Block(tuple(calls), places[ops[-1].output])


def _join(call: Call, op: Op, source: Columns) -> Call | None:
    first = call.ops[0]
    if op.kind != first.kind or op.attrs != first.attrs:
        return None
    held = call.inputs[0]
    if op.kind == "linear":
        alike = source == held and op.weights[0].formats == first.weights[0].formats
        return Call((*call.ops, op), call.inputs) if alike else None
    by_head = op.kind == "rope" or (op.kind == "rms_norm" and op.weights[0].shape == first.weights[0].shape)
    if by_head and (source.value, source.start) == (held.value, held.stop):
        return Call((*call.ops, op), (Columns(held.value, held.start, source.stop),))
    return None
