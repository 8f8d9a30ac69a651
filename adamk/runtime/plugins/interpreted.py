"""On a CPU, the artifact's graph takes the megakernel's place, over the same weights and the same pool."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from adamk.artifact.kernel import BAD_LENGTH, BAD_TOKEN, KernelInfo
from adamk.graph import Graph
from adamk.runtime.decoders import NOT_FINITE, greedy
from adamk.runtime.device.megakernel import check_inputs
from adamk.runtime.eager.batch import Row
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.plugins.pool import Pool, Step, live_rows


class InterpretedKernel:
    """Keeps a `Megakernel`'s contract, and computes in the pool's type."""

    def __init__(self, info: KernelInfo, graph: Graph, weights: Mapping[str, Tensor], pool: Pool) -> None:
        self._info, self._graph, self._weights, self._pool = info, graph, weights, pool
        self.logits = torch.zeros((info.batch, graph.vocabulary), dtype=torch.float32)
        self.next_tokens = torch.zeros(info.batch, dtype=torch.int32)
        self.fault = torch.zeros((), dtype=torch.int32)

    def step(
        self, tokens: Tensor, lengths: Tensor, tables: Tensor, advance: bool = False, value_tables: Tensor | None = None
    ) -> None:
        assert not advance, "an engine chooses its own tokens"
        check_inputs(self._info, self._pool.device, tokens, lengths, tables)
        longest = min(self._info.max_context, tables.shape[1] * self._info.page_tokens)
        if ((lengths < 0) | (lengths > longest)).any():
            self.fault.fill_(BAD_LENGTH)
        elif (((tokens < 0) | (tokens >= self._graph.vocabulary)) & (lengths > 0)).any():
            self.fault.fill_(BAD_TOKEN)
        if self.fault:
            self.next_tokens.fill_(NOT_FINITE)
            return
        step = Step(tokens, lengths, tables, tables if value_tables is None else value_tables)
        self.logits[: step.rows] = interpret(self._graph, self._weights, self._pool, step)
        self.next_tokens.copy_(torch.tensor(greedy(self.logits)))

    def explain(self, word: int) -> str:
        return f"The kernel refused its input: a {'length' if word == BAD_LENGTH else 'token'} is out of range."


def interpret(graph: Graph, weights: Mapping[str, Tensor], pool: Pool, step: Step, float32: bool = False) -> Tensor:
    """Runs the step with PyTorch, and writes its keys and values to the pool. An idle row's logits are zeros."""
    logits = torch.zeros((step.rows, graph.vocabulary), dtype=torch.float32, device=pool.device)
    if not (live := live_rows(pool, step)):
        return logits
    *firsts, pages = accumulate((row.count for row in live), initial=0)
    cache = PagedCache(graph, pages, pool.page_tokens, pool.device, torch.float32 if float32 else pool.dtype)
    rows = []
    for row, first in zip(live, firsts, strict=True):
        row.copy_to(cache, first)
        rows.append(Row([int(step.tokens[row.row])], row.length - 1, range(first, first + row.count)))
    logits[[row.row for row in live]] = Interpreter(graph, _Widened(weights) if float32 else weights, cache).forward(
        rows
    )
    for row, first in zip(live, firsts, strict=True):
        row.take_new_token(cache, first)
    return logits


class _Widened(Mapping[str, Tensor]):
    """Float32 copies, each for as long as its op runs."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Tensor:
        weight = self._weights[name]
        return weight.float() if weight.is_floating_point() else weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
