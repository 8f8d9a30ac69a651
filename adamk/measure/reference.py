"""One step in float32. Weights are unpacked or widened an op at a time, so it needs little more memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamk.graph import CARRIED, Op, Weight
from adamk.graph.codecs import INDICES
from adamk.graph.codecs.packing import dequantise
from adamk.graph.ops import ExpertProduct
from adamk.measure.dense import apply, rotation
from adamk.measure.precision import without_tf32
from adamk.measure.products import ExactStack
from adamk.measure.workload import Workload
from adamk.runtime.eager.near_ties import followed


def float32_logits(weights: Mapping[str, Tensor], workload: Workload) -> Tensor:
    """[batch, vocabulary]. Leaves the workload's cache as it is. Its choices of experts must nearly tie with these."""
    graph = workload.graph

    def operands(op: Op, layer: int) -> Sequence[Any]:
        if op.kind == "rope":
            return rotation(op, workload.context - 1, workload.device, layer)
        if op.kind == "attention":
            return [tensor.float() for tensor in workload.in_view(layer)]
        if op.kind == "embedding" or op.definition.codec is INDICES:
            return [weights[op.weights[0].in_layer(layer)]]
        if op.is_a(ExpertProduct):
            return [ExactStack(weights[it.in_layer(layer)], it.format_in(layer), it.shape) for it in op.weights]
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
                own = [followed(workload.choices[layer], x, router, inputs[0], layer)]
            values[op.output] = apply(op, inputs, own).float()
            del own  # before the next op's weights are widened
        return values[ops[-1].output]

    with torch.no_grad(), without_tf32():
        hidden = run(graph.prologue, workload.tokens)
        for layer in range(graph.layers):
            hidden = run(graph.layer(layer), hidden, layer)
        return run(graph.epilogue, hidden)
