"""Joins sibling ops and their weights, as a hand-tuned PyTorch model does: q, k and v, and gate and up."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from adamk.graph import Graph, Op
from adamk.graph.ops import ExpertProduct
from adamk.measure.products import CodeStack, DenseStack, Matrix, Operand, has_int4, joined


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
class JoinedRun:
    calls: tuple[Call, ...]
    result: Columns


def merge_siblings(ops: Sequence[Op]) -> JoinedRun:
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
    return JoinedRun(tuple(calls), places[ops[-1].output])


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


class Joiner:
    """Joined weights are copies, and the model should not be held twice.

    So `weights` is pointed at the rows of a joined 16-bit matrix. With `consume`, a packed one is taken out of it.
    """

    def __init__(self, graph: Graph, weights: MutableMapping[str, Tensor], tokens: int, consume: bool = False) -> None:
        self._weights, self._tokens, self._consume = weights, tokens, consume
        # Casting an fp16 model's values around each int4 product would cost the baseline a launch.
        self.dtype = torch.bfloat16 if has_int4(graph) else weights[graph.prologue[0].weights[0].name].dtype

    def operands(self, call: Call, layer: int) -> Sequence[Operand]:
        ops = call.ops

        def stored(op: Op, index: int = 0) -> Tensor:
            tensor = self._weights[op.weights[index].in_layer(layer)]
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        if ops[0].kind == "linear":
            matrix = self._matrix(ops, layer)
            biases = {op.output: stored(op, 1) for op in ops if len(op.weights) > 1}
            if not biases:
                return [matrix]
            sample = next(iter(biases.values()))
            return [matrix, torch.cat([biases.get(op.output, sample.new_zeros(op.width)) for op in ops])]
        if ops[0].is_a(ExpertProduct):  # Gate and up stay apart: there may be no room for a copy of either.
            stack, bias = ops[0].weights[0], [stored(ops[0], 1)] if ops[0].weights[1:] else []
            if not (form := stack.format_in(layer)):
                return [DenseStack(stored(ops[0])), *bias]
            take = self._weights.pop if self._consume else self._weights.__getitem__
            return [CodeStack.of(take(stack.in_layer(layer)), form, stack.shape), *bias]
        if ops[0].kind == "rms_norm" and len(ops) > 1:
            return [torch.cat([stored(op).expand(op.width // op.weights[0].shape[0], -1) for op in ops])]
        return [stored(ops[0], index) for index in range(len(ops[0].weights))]

    def _matrix(self, ops: Sequence[Op], layer: int) -> Matrix:
        names, weights = [op.weights[0].in_layer(layer) for op in ops], self._weights
        if form := ops[0].weights[0].format_in(layer):
            take = weights.pop if self._consume else weights.__getitem__
            parts = [(take(name), op.weights[0].shape) for name, op in zip(names, ops, strict=True)]
            return joined(parts, form, self._tokens, self.dtype)
        if len(ops) == 1:
            return weights[names[0]].to(self.dtype)
        matrix = torch.cat([weights[name] for name in names])
        weights.update(zip(names, torch.split(matrix, [op.width for op in ops]), strict=True))
        return matrix.to(self.dtype)
