"""Runs an artifact's graph with PyTorch: all of prefill, and the decode steps on a CPU."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from adamk.artifact.graph import CARRIED, Graph, Op
from adamk.errors import DoesNotFitError, InputError
from adamk.runtime.batch import Batch, Row
from adamk.runtime.cache import PagedCache
from adamk.runtime.packing import unpack
from adamk.runtime.twins import TWINS, Site

# All but cuDNN's, which compiles a plan for every new prompt length.
ATTENTION_KERNELS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)


class Interpreter:
    """Computes in the weights' type, which the cache must share. A packed matrix is unpacked for each use."""

    def __init__(self, graph: Graph, weights: Mapping[str, Tensor], cache: PagedCache) -> None:
        if unknown := sorted({op.kind for op, _ in graph.unrolled()} - TWINS.keys()):
            raise InputError(f"The graph has ops that this adamk does not know: {', '.join(unknown)}. Upgrade adamk.")
        self._graph = graph
        self._weights = weights
        self._cache = cache

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """One pass over all the rows' tokens, which join the cache. Gives float32 logits for each row's last token."""
        try:
            with torch.no_grad(), sdpa_kernel(list(ATTENTION_KERNELS)):
                return self._logits(Batch(rows, self._cache))
        except torch.OutOfMemoryError:
            raise DoesNotFitError(
                f"{self._cache.device} ran out of memory on {sum(len(row.tokens) for row in rows):,} prompt tokens. "
                "Free some of its memory, or shorten the prompt."
            ) from None

    def _logits(self, batch: Batch) -> Tensor:
        hidden = self._run(self._graph.prologue, {}, batch)
        for layer in range(self._graph.layers):
            hidden = self._run(self._graph.body, {CARRIED: hidden}, batch, layer)
        return self._run(self._graph.epilogue, {CARRIED: hidden[batch.last]}, batch).float()

    def _run(self, ops: Sequence[Op], values: dict[str, Tensor], batch: Batch, layer: int = 0) -> Tensor:
        last_reader = {name: op for op in ops for name in op.inputs}
        for op in ops:
            operands = [values[name] for name in op.inputs]
            for weight in op.weights:
                tensor, form = self._weights[weight.in_layer(layer)], weight.format_in(layer)
                operands.append(unpack(tensor, form, weight.shape, operands[0].dtype) if form else tensor)
            values[op.output] = TWINS[op.kind](Site(batch, layer, op.attrs, op.width), *operands)
            for name in op.inputs:
                if last_reader[name] is op:  # A long prompt's values are large.
                    values.pop(name, None)
        return values[ops[-1].output]
