"""Keeps a measured step from magnifying rounding, so that its error speaks of the code and not of its input."""

from collections.abc import Mapping
from math import prod
from random import Random

from torch import Tensor

from adamk.artifact.graph import PACKED_COPY, Graph
from adamk.bench.workload import Workload
from adamk.runtime.batch import Row
from adamk.runtime.interpreter import Interpreter

_DEEP_LAYERS, _DEEP_DEVIATION = 40, 4


def scale_embedding(graph: Graph, random_weights: Mapping[str, Tensor]) -> None:
    """Gives the embedding a deviation of 1, in place.

    A tied one is drawn as small as a head. The first layers then drown it, and any bf16 result is 5% from float32.
    The same happens over 80 layers, or where norms bring every branch up to full size, so there the table is larger
    still. One wrong matrix shows all the same.
    """
    name = graph.prologue[0].weights[0].name
    table = random_weights[name]
    if any(weight.name.removesuffix(PACKED_COPY) == name for op in graph.epilogue for weight in op.weights):
        table *= table.shape[1] ** 0.5 / prod(op.attrs["factor"] for op in graph.prologue if op.kind == "scale")
    added = {name for op in graph.body if op.kind == "add" for name in op.inputs}
    if graph.layers > _DEEP_LAYERS or any(op.kind == "rms_norm" and op.output in added for op in graph.body):
        table *= _DEEP_DEVIATION


def prefill(weights: Mapping[str, Tensor], workload: Workload) -> None:
    """Replaces the random keys and values in view with the model's own, for random tokens.

    A trained model leans on what it cached for its first token. Without that, any bf16 result can be 50% from float32.
    """
    interpreter, random = Interpreter(workload.graph, weights, workload.cache), Random(3)
    for pages in workload.tables.tolist():
        if tokens := random.choices(range(workload.graph.vocabulary), k=workload.context - 1):
            interpreter.forward([Row(tokens, 0, pages)])
