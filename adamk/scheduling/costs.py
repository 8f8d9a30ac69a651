"""What a decode step and a pass of prefill are predicted to take. A plan and a server go by the same figures."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import hypot, prod
from typing import NamedTuple

from adamk.artifact.helpers import activation_bytes, attention_bytes
from adamk.graph import Graph, cost
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.scheduling.rows import CHUNK_TOKENS, LONG_CHUNK_TOKENS, buckets_up_to
from adamk.spec import MOST_ROWS, GpuSpec, PrefillRates

_LINK_SHARE = 0.5
"""Assumed: the share of a link's rate that prefill's collectives reach."""
_SCANNED_A_MS = 2e7
"""Assumed, from the scan's instructions: the numbers of a recurrent matrix that an SM takes a token through."""

Span = tuple[int, int]
"""The positions of one sequence that a pass takes: the first, and the one after the last."""


@dataclass(frozen=True)
class PrefillWork:
    """What prefill has to do, in milliseconds at the datasheet's rates. `graph` is one rank's."""

    graph: Graph
    gpu: GpuSpec
    unpacked_bytes: int = 0
    """As in the plan's memory."""

    @cached_property
    def ops(self) -> int:
        return len(list(self.graph.layer_ops()))

    @cached_property
    def token_ms(self) -> float:
        """The matrix products of one token."""
        return cost.prefill_flops(self.graph, 1) / self.gpu.tensor_tflops / 1e9 - self.attention_ms([(0, 1)])

    @cached_property
    def scan_ms(self) -> float:
        """For one token to pass through the recurrent matrices, which does not use the tensor cores."""
        numbers = sum(prod(state.matrices) for state in self.graph.recurrences.values())
        return numbers / (self.gpu.sms * _SCANNED_A_MS)

    @cached_property
    def link_ms(self) -> float:
        """For one token, a card sends its terms of the others' shares of each sum, and then its own share to them."""
        ranks, columns = self.graph.ranks, sum(op.width for op, _ in self.graph.layer_ops() if op.kind == "all_reduce")
        return 2 * columns * ELEMENT_BYTES * (ranks - 1) / ranks / self.gpu.link_gb_s / 1e6

    def attention_ms(self, spans: Sequence[Span]) -> float:
        return sum(
            pair_ms * (_pairs(end, window) - _pairs(start, window))
            for window, pair_ms in self._pair_ms.items()
            for start, end in spans
        )

    def reading_ms(self, tokens: int) -> tuple[float, float]:
        """To unpack every packed matrix into 16 bits, and for the products to read the matrices."""
        (packed, unpacked), bytes_a_ms = self._packed_bytes, self.gpu.bandwidth_gb_s * 1e6
        experts = cost.expected_experts(self.graph, tokens)  # A prompt meets more of them than a token does.
        streamed = cost.step_bytes(self.graph, 1, 0, experts) if experts else self._active_bytes
        return (packed + unpacked) / bytes_a_ms, (max(streamed, packed) - packed + unpacked) / bytes_a_ms

    def limit_ms(self, tokens: int) -> float:
        computing = tokens * self.token_ms + self.attention_ms([(0, tokens)])
        return max(self._active_bytes / self.gpu.bandwidth_gb_s / 1e6, computing, tokens * self.link_ms)

    @cached_property
    def _active_bytes(self) -> int:
        return cost.active_bytes(self.graph)

    @cached_property
    def _packed_bytes(self) -> tuple[int, int]:
        """As they are, and in 16 bits."""
        shapes, formats = self.graph.tensors(), self.graph.formats()
        packed = sum(form.size_bytes(*shapes[name]) for name, form in formats.items())
        return packed, sum(prod(shapes[name]) for name in formats) * ELEMENT_BYTES

    @cached_property
    def _pair_ms(self) -> dict[int, float]:
        """By the window: for a token to see one token, in all the layers that have that window."""
        flops = Counter[int]()
        for op, layer in self.graph.layer_ops():
            if state := op.definition.state(op, layer):
                flops[state.window] += op.definition.flops(op, layer, 1, 1)
        return {window: count / self.gpu.tensor_tflops / 1e9 for window, count in flops.items()}


def _pairs(tokens: int, window: int) -> int:
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) // 2 + (tokens - seen) * seen


def long_chunk(graph: Graph, max_context: int, spare_bytes: int) -> int:
    """The most tokens of one prompt in a pass while nothing decodes. Such a pass may take half of the spare memory."""
    tokens = min(LONG_CHUNK_TOKENS, max_context)
    needed = activation_bytes(graph, tokens) + attention_bytes(graph, tokens, MOST_ROWS, max_context)
    return max(tokens, CHUNK_TOKENS) if 2 * needed <= spare_bytes else CHUNK_TOKENS


class PrefillCost:
    def __init__(
        self, work: PrefillWork, rates: PrefillRates, chunk_tokens: int = CHUNK_TOKENS, long_tokens: int = 0
    ) -> None:
        """One prompt takes up to `long_tokens` in a pass while nothing decodes."""
        self.work = work
        self.chunk_tokens = chunk_tokens
        self.long_tokens = max(long_tokens, chunk_tokens)
        self.rates = rates
        self._buckets = buckets_up_to(self.long_tokens)
        self._padded: dict[int, float] = {}

    def pass_ms(self, spans: Sequence[Span]) -> float:
        """They must fit one chunk together."""
        bucket = self._buckets[bisect_left(self._buckets, sum(end - start for start, end in spans))]
        if bucket not in self._padded:
            self._padded[bucket] = self._padded_ms(bucket)
        return self._padded[bucket] + self.work.attention_ms(spans) / self.rates.attention_share

    def prompt_ms(self, start: int, end: int) -> float:
        """Alone, in whole chunks."""
        chunk = self.long_tokens
        return sum(self.pass_ms([(at, min(at + chunk, end))]) for at in range(start, end, chunk))

    def _padded_ms(self, tokens: int) -> float:
        work, rates = self.work, self.rates
        unpacking, reading = (ms / rates.stream_share for ms in work.reading_ms(tokens))
        # Reading and arithmetic overlap, but not wholly where they take about as long.
        products = hypot(reading, tokens * work.token_ms / rates.tensor_share)
        others = work.ops * rates.op_us / 1e3 + unpacking + tokens * (work.link_ms / _LINK_SHARE + work.scan_ms)
        return max(products + others, work.ops * rates.launch_us / 1e3 if work.graph.route else 0)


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
