"""One step in float32, and distances from it. Weights are widened an op at a time, so it needs little more memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from adamk.graph import CARRIED, Op, Weight
from adamk.graph.codecs import INDICES
from adamk.graph.codecs.packing import dequantise
from adamk.graph.ops import Attention, ExpertProduct, Positional, Recurrent
from adamk.measure.dense import apply, by_position
from adamk.measure.products import ExactStack
from adamk.measure.workload import Workload
from adamk.runtime.eager.near_ties import followed

MAX_ERROR = 0.04
"""A time counts only if the logits were nearer than this to float32, by relative L2."""


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps no more of an operand than fp16 does, which would make a reference no better than what it judges."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    matmul.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32 = True


def distance(result: Tensor, expected: Tensor) -> float:
    """Relative L2. NaN when either holds one, so compare it in a way that NaN fails."""
    wide = expected.double()
    return float((result.to(wide) - wide).norm() / wide.norm())


def same_bits(one: Tensor, other: Tensor) -> bool:
    """For float32. Unlike `==`, it tells 0 from -0, and finds a NaN equal to itself."""
    return torch.equal(one.view(torch.int32), other.view(torch.int32))


def float32_logits(weights: Mapping[str, Tensor], workload: Workload) -> Tensor:
    """[batch, vocabulary]. Leaves the workload's cache as it is. Its choices of experts must nearly tie with these."""
    graph = workload.graph

    def operands(op: Op, layer: int) -> Sequence[Any]:
        if op.is_a(Positional):
            return by_position(op, workload.context - 1, workload.device, layer)
        if op.is_a(Attention):
            return [tensor.float() for tensor in workload.in_view(layer)] + [widened(it, layer) for it in op.weights]
        if op.is_a(Recurrent):
            return [*(widened(weight, layer) for weight in op.weights), *workload.recurrent_state(layer)]
        if op.kind == "embedding" or op.definition.codec is INDICES:
            return [weights[op.weights[0].in_layer(layer)]]
        if op.is_a(ExpertProduct):
            stack, *bias = op.weights
            exact = ExactStack(weights[stack.in_layer(layer)], stack.format_in(layer), stack.shape)
            return [exact, *(widened(it, layer) for it in bias)]
        return [widened(weight, layer) for weight in op.weights]

    def widened(weight: Weight, layer: int) -> Tensor:
        stored, form = weights[weight.in_layer(layer)], weight.format_in(layer)
        return dequantise(stored, form, weight.shape, torch.float32) if form else stored.float()

    def run(ops: Sequence[Op], carried: Tensor, layer: int = 0) -> Tensor:
        values = {CARRIED: carried}
        for op in ops:
            inputs = [values[name] for name in op.inputs] or [workload.tokens]
            own = operands(op, layer)
            if op.kind == "route" and workload.choices is not None:
                (scoring,) = (it for it in ops if it.output in op.inputs)
                x, router = values[scoring.inputs[0]], operands(scoring, layer)[0]
                biases = own if "scale" in op.attrs else ()
                own = [*own, followed(workload.choices[layer], x, router, inputs[0], layer, *biases)]
            if op.kind == "attention" and (fp8 := graph.states[layer].fp8):
                inputs[1:] = (side.rounded(new) for side, new in zip(fp8, inputs[1:], strict=True))
            values[op.output] = apply(op, inputs, own).float()
            del own  # before the next op's weights are widened
        return values[ops[-1].output]

    with torch.no_grad(), without_tf32():
        hidden = run(graph.prologue, workload.tokens)
        for layer in range(graph.layers):
            hidden = run(graph.layer(layer), hidden, layer)
        return run(graph.epilogue, hidden)
