"""What a pass of prefill has to do, by the routes that the runtime takes for its size."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import hypot, inf, prod
from typing import NamedTuple

from adamk.graph import Graph, cost
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.ops import ExpertProduct, Product, Recurrent, Route
from adamk.scheduling.memory.workspace import unpacked_copies, workspace_in
from adamk.scheduling.prefill_routes import (
    FEW_TOKENS,
    RUN_TOKENS,
    AttentionRoutes,
    Form,
    Sharing,
    Span,
    fuses_experts,
    fuses_matrix,
    gains_by_cudnn,
    groups_experts,
    is_scored,
)
from adamk.scheduling.rows import LONG_CHUNK_TOKENS
from adamk.spec import MOST_ROWS, GpuSpec, PrefillRates

_LINK_SHARE = 0.5
"""Assumed: the share of a link's rate that prefill's collectives reach."""
_ROUTE_KERNELS = 8
"""PyTorch takes 20 small ones to choose the experts, sort the choices and add up the results. They count as so many."""
_SOFTMAX_COLUMNS = 88
"""In cuDNN a narrower head takes as long as one of so many columns, since the softmax then bounds it."""
_SCORE_BYTES = 16
"""A score is written in float32 and read twice, and its weight is written and read in 16 bits."""


class _Matrices(NamedTuple):
    """The kind of those that take one route."""

    experts: int
    """0 for a dense matrix."""
    packed: bool
    copied: bool
    in_layers: bool
    """The head meets only each row's last token."""


class _Layers(NamedTuple):
    """The kind of those that attend alike."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int
    scored: bool


@dataclass(frozen=True)
class PrefillWork:
    """Times are in milliseconds. `graph` is one rank's."""

    graph: Graph
    gpu: GpuSpec
    unpacked_bytes: int = 0
    """As in the plan's memory."""
    max_context: int = 1 << 20
    pass_tokens: int = LONG_CHUNK_TOKENS
    rows: int = MOST_ROWS
    room_bytes: float = inf
    """These three are the most that a pass has."""

    def limit_ms(self, tokens: int) -> float:
        """At the datasheet's rates."""
        computing = cost.prefill_flops(self.graph, tokens) / self._flops_a_ms
        return max(self._active_bytes / self._bytes_a_ms, computing, tokens * self._link_ms)

    def padded_ms(self, tokens: int, rates: PrefillRates) -> float:
        """All of a pass but attention, which goes by its rows."""
        products = sum(self._products_ms(kind, *sizes, tokens, rates) for kind, sizes in self._matrices.items())
        each = self._moved_bytes / self._bytes_a_ms + self._link_ms / _LINK_SHARE
        fixed_us = rates.pass_us + self._kernels * rates.op_us
        return products + tokens * each + (fixed_us + tokens * self._scanned / rates.scans_a_us) / 1e3

    def host_ms(self, spans: Sequence[Span], tokens: int, rates: PrefillRates) -> float:
        """To queue a pass that no CUDA graph holds, which the device may have to wait for."""
        waits = (it.experts and not (self._is_grouped(it) or self._is_fused(it, tokens)) for it in self._matrices)
        graphed = self.graph.ranks == 1 and self._route(spans, tokens)[1] in self._routes.graphed(tokens)
        return 0 if graphed and not any(waits) else self._kernels * rates.launch_us / 1e3

    def attention_ms(self, spans: Sequence[Span], tokens: int, rates: PrefillRates) -> float:
        """`tokens` are the pass's, with its padding."""
        total, (sharing, form) = 0.0, self._route(spans, tokens)
        for kind, layers in self._layers.items():
            keys = self._routes.keys(spans, sharing, kind.window)
            gathering = 4 * keys * kind.kv_heads * kind.head_dim * ELEMENT_BYTES / self._bytes_a_ms
            if kind.scored:
                total += layers * (gathering + self._scored_ms(kind, spans, tokens, form, rates))
            else:
                total += layers * (gathering + self._library_ms(kind, spans, form, rates))
        return total

    def _route(self, spans: Sequence[Span], tokens: int) -> tuple[Sharing, Form]:
        """No two rows are taken to share a prefix."""
        sharing = self._routes.sharing(1, spans[0][1] - spans[0][0], spans[0][0])
        return sharing, self._routes.form(spans, sharing, tokens)

    def _library_ms(self, kind: _Layers, spans: Sequence[Span], form: Form, rates: PrefillRates) -> float:
        (start, end), shared, flash = spans[0], sum(form.pieces), rates.attention_share
        if kind.window or not (shared or form.lone):
            return self._blocks_ms(kind, spans) / flash
        queries = self._routes.cudnn_queries(end - start)
        cudnn = rates.cudnn_share * min(kind.head_dim / _SOFTMAX_COLUMNS, 1)
        pieces = self._waves_ms(kind, queries // RUN_TOKENS * shared, shared) / cudnn
        if form.lone:
            return pieces + self._blocks_ms(kind, [(0, queries)]) / cudnn
        return pieces + self._blocks_ms(kind, [(start - shared, end - shared), *spans[1:]]) / flash

    def _blocks_ms(self, kind: _Layers, spans: Sequence[Span]) -> float:
        """A block takes a run of one head's queries. Under a mask the longest start last, and end after the others."""
        reach = kind.window + RUN_TOKENS if kind.window else max(end for _, end in spans) + RUN_TOKENS
        keys = longest = spread = 0
        for start, end in spans:
            runs = -(-(end - start) // RUN_TOKENS)
            growing = min(max((reach - start) // RUN_TOKENS, 0), runs)
            keys += growing * start + RUN_TOKENS * growing * (growing + 1) // 2 + (runs - growing) * reach
            last = min(start + runs * RUN_TOKENS, reach)
            longest, spread = max(longest, last), max(spread, last - min(start + RUN_TOKENS, reach))
        return self._waves_ms(kind, keys, longest) + self._waves_ms(kind, 0, spread)

    def _waves_ms(self, kind: _Layers, keys: int, longest: int) -> float:
        """For all of one head's runs to see so many keys together, unless one SM takes longer for the `longest`."""
        return 4 * RUN_TOKENS * kind.head_dim * max(kind.heads * keys, self.gpu.sms * longest) / self._flops_a_ms

    def _scored_ms(self, kind: _Layers, spans: Sequence[Span], tokens: int, form: Form, rates: PrefillRates) -> float:
        """A CUDA graph has one rectangle of scores. Without one, several cover little more than what is in view."""
        if not (scores := kind.heads * tokens * (form.scored_keys or 0)):
            seen = ((end - start) * min(end, (kind.window or end) + end - start) for start, end in spans)
            pairs = (_pairs(end, kind.window) - _pairs(start, kind.window) for start, end in spans)
            scores = min(kind.heads * sum(seen), kind.heads * sum(pairs) + self._routes.workspace.scores // 2)
        score_ms = _SCORE_BYTES / self._bytes_a_ms + 4 * kind.head_dim / self._flops_a_ms
        return scores * score_ms / rates.scored_share

    def _products_ms(self, kind: _Matrices, weights: int, stored: int, tokens: int, rates: PrefillRates) -> float:
        """Reading and arithmetic overlap, but not wholly where they take about as long."""
        tokens, byte_ms = tokens if kind.in_layers else 1, 1 / (self._bytes_a_ms * rates.stream_share)
        row_ms, plain = 2 * weights / self._flops_a_ms, weights * ELEMENT_BYTES
        read, rows, fused_rows = 1.0, float(tokens), float(FEW_TOKENS[0] if tokens <= FEW_TOKENS[0] else tokens)
        if kind.experts:  # Routing is taken to be uniform.
            read = (cost.expected_experts(self.graph, tokens) or 0) / kind.experts
            rows = tokens * self._top / kind.experts
            fused_rows = rows + 8 * read
        if self._is_fused(kind, tokens):
            share = rates.expert_share if kind.experts else rates.fused_share
            return hypot(read * stored * byte_ms, (fused_rows + read * FEW_TOKENS[0] * kind.packed) * row_ms / share)
        unpacking = (stored + plain) * byte_ms * (kind.packed and not kind.copied)
        share = rates.grouped_share if kind.experts else rates.tensor_share
        return read * unpacking + hypot(read * plain * byte_ms, rows * row_ms / share)

    def _is_fused(self, kind: _Matrices, tokens: int) -> bool:
        if kind.experts:
            return fuses_experts(tokens * self._top, kind.experts, self._is_grouped(kind))
        return kind.packed and fuses_matrix(tokens, kind.copied)

    def _is_grouped(self, kind: _Matrices) -> bool:
        return (kind.copied or not kind.packed) and groups_experts(self.gpu.compute_capability, self.graph.dtype)

    @cached_property
    def _matrices(self) -> dict[_Matrices, tuple[int, int]]:
        """How many weights those of each kind have, and their bytes as stored."""
        graph, found = self.graph, defaultdict[_Matrices, tuple[int, int]](lambda: (0, 0))
        formats, copies, sizes = graph.formats(), unpacked_copies(graph, self.unpacked_bytes), cost.tensor_bytes(graph)
        ops = [(op, layer, True) for op, layer in graph.layer_ops()] + [(op, 0, False) for op in graph.epilogue]
        for op, layer, in_layers in ops:
            if op.is_a(Product):
                name, shape = op.weights[0].in_layer(layer), op.weights[0].shape
                kind = _Matrices(shape[0] * op.is_a(ExpertProduct), name in formats, name in copies, in_layers)
                found[kind] = found[kind][0] + prod(shape), found[kind][1] + sizes[name]
        return dict(found)

    @cached_property
    def _layers(self) -> Counter[_Layers]:
        states, windows = self.graph.states, self._routes.windows
        return Counter(
            _Layers(op.attrs["heads"], states[layer].heads, states[layer].head_dim, windows[layer], is_scored(op))
            for op, layer in self.graph.layer_ops()
            if op.kind == "attention"
        )

    @cached_property
    def _kernels(self) -> int:
        """The products, two helpers in a layer, and more for attention, recurrence and routing."""
        ops = [op for op, _ in self.graph.layer_ops()]
        mixers = sum(op.kind == "attention" or op.is_a(Recurrent) for op in ops)
        routes, scored = sum(op.is_a(Route) for op in ops), sum(n for kind, n in self._layers.items() if kind.scored)
        plain = sum(op.is_a(Product) for op in ops) + 2 * self.graph.layers
        return plain + 3 * mixers + 4 * scored + _ROUTE_KERNELS * routes

    @cached_property
    def _moved_bytes(self) -> int:
        """For one token, the helpers read what the products give. Experts' parts are added in float32."""
        ops = (op for op, _ in self.graph.layer_ops() if op.is_a(Product))
        return sum(op.width * (6 * self._top if op.kind == "expert_sum" else 2) for op in ops) * ELEMENT_BYTES

    @cached_property
    def _scanned(self) -> float:
        """The numbers of the recurrent matrices that each SM takes a token through."""
        return sum(prod(state.matrices) for state in self.graph.recurrences.values()) / self.gpu.sms

    @cached_property
    def _link_ms(self) -> float:
        """For one token, a card sends its terms of the others' shares of each sum, and then its own share to them."""
        ranks, columns = self.graph.ranks, sum(op.width for op, _ in self.graph.layer_ops() if op.kind == "all_reduce")
        return 2 * columns * ELEMENT_BYTES * (ranks - 1) / ranks / self.gpu.link_gb_s / 1e6

    @cached_property
    def _routes(self) -> AttentionRoutes:
        sizes = self.rows, self.max_context
        workspace = workspace_in(self.graph, self.pass_tokens, *sizes, self.room_bytes)
        return AttentionRoutes(self.graph, workspace, *sizes, gains_by_cudnn(self.gpu.compute_capability))

    @cached_property
    def _top(self) -> int:
        return int(route.attrs["top"]) if (route := self.graph.route) else 0

    @cached_property
    def _active_bytes(self) -> int:
        return cost.active_bytes(self.graph)

    @cached_property
    def _bytes_a_ms(self) -> float:
        return self.gpu.bandwidth_gb_s * 1e6

    @cached_property
    def _flops_a_ms(self) -> float:
        return self.gpu.tensor_tflops * 1e9


def _pairs(tokens: int, window: int) -> int:
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) // 2 + (tokens - seen) * seen
