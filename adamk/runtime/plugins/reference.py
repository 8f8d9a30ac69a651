"""A step over an engine's pool in PyTorch, through a copy of its rows, as a reference for the kernel and the engine."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from adamk.graph import Graph
from adamk.runtime.eager.batch import Row
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.plugins.pool import Pool, Step, live_rows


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
