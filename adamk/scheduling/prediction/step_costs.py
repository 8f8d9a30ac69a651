"""What a decode step and a pass of prefill are predicted to take. A plan and a server go by the same figures."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from adamk.graph import Graph, cost
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.scheduling.prefill_routes import Span
from adamk.scheduling.rows import CHUNK_TOKENS, buckets_up_to
from adamk.spec import GpuSpec, PrefillRates

_HANDLED_TOKENS = 4096
"""Checking and copying so many of a prompt's tokens takes the engine as long as all its other work for a request."""
_KNOWN_PASSES = 8192
"""A busy server asks about the same passes for every request that it gets."""


class PrefillCost:
    def __init__(
        self, work: PrefillWork, rates: PrefillRates, chunk_tokens: int = CHUNK_TOKENS, long_tokens: int = 0
    ) -> None:
        """One prompt takes up to `long_tokens` in a pass while nothing decodes."""
        self.work = work
        self.chunk_tokens = chunk_tokens
        self.long_tokens = max(long_tokens, chunk_tokens)
        self.rates = rates
        self.buckets = buckets_up_to(self.long_tokens)
        self._padded: dict[int, float] = {}
        self._known: dict[tuple[Span, ...], float] = {}

    def pass_ms(self, spans: Sequence[Span]) -> float:
        """They must fit one chunk together. Any thread may ask."""
        if (ms := self._known.get(key := tuple(spans))) is None:
            if len(self._known) >= _KNOWN_PASSES:
                self._known.clear()
            ms = self._known[key] = self._predicted_ms(spans)
        return ms

    def host_ms(self, spans: Sequence[Span]) -> float:
        """To queue the pass. It is 0 for one that a CUDA graph holds."""
        return self.work.host_ms(spans, self._bucket(spans), self.rates)

    def prompt_ms(self, start: int, end: int) -> float:
        """Alone, in whole chunks."""
        chunk = self.long_tokens
        return sum(self.pass_ms([(at, min(at + chunk, end))]) for at in range(start, end, chunk))

    def first_token_ms(self, tokens: int, step_ms: float = inf) -> float:
        """Of a lone prompt, with the engine's own work around its passes, or around a quicker step that takes it."""
        return min(self.prompt_ms(0, tokens), step_ms + self.rates.pass_us / 1e3) + self.engine_ms(tokens)

    def engine_ms(self, tokens: int) -> float:
        return self.rates.request_us / 1e3 * (1 + tokens / _HANDLED_TOKENS)

    def _bucket(self, spans: Sequence[Span]) -> int:
        return self.buckets[bisect_left(self.buckets, sum(end - start for start, end in spans))]

    def _predicted_ms(self, spans: Sequence[Span]) -> float:
        if (bucket := self._bucket(spans)) not in self._padded:
            self._padded[bucket] = self.work.padded_ms(bucket, self.rates)
        device_ms = self._padded[bucket] + self.work.attention_ms(spans, bucket, self.rates)
        return max(device_ms, self.work.host_ms(spans, bucket, self.rates))


class KernelTime(NamedTuple):
    """A step with every row of the batch at that context."""

    batch: int
    context: int
    ms: float


class StepCost:
    def __init__(self, graph: Graph, gpu: GpuSpec, kernels: Iterable[KernelTime]) -> None:
        self._token_ms = defaultdict[int, float](float)  # By the window: to read a token in all the layers with it.
        for state in graph.states.values():
            self._token_ms[state.window] += state.token_bytes / gpu.bandwidth_gb_s / 1e6
        self._row_ms = cost.recurrent_bytes(graph) / gpu.bandwidth_gb_s / 1e6
        self._uncached = [it._replace(ms=max(it.ms - self._cache_ms(it.batch, it.context), 0)) for it in kernels]
        self._most_rows = max(kernel.batch for kernel in self._uncached)
        self._longest = max(kernel.context for kernel in self._uncached)

    def ms(self, rows: int, context: int) -> float:
        """A kernel's time, less that of reading the tokens which these rows lack. Too many rows take several steps."""
        batch, reach = min(rows, self._most_rows), min(context, self._longest)
        uncached = min(it.ms for it in self._uncached if it.batch >= batch and it.context >= reach)
        return -(-rows // self._most_rows) * uncached + self._cache_ms(rows, context)

    def _cache_ms(self, rows: int, context: int) -> float:
        cached = sum(ms * min(context, window or context) for window, ms in self._token_ms.items())
        return rows * (cached + self._row_ms)
