"""What a pass of prefill has to do, by the routes that the runtime takes for its size."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, hypot, inf, sqrt
from typing import NamedTuple

from adamk.graph import Graph, Op, cost
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.ops import Attention, ExpertProduct, LatentAttention, Product, Recurrent, Route
from adamk.graph.ops.latent import LatentSizes
from adamk.scheduling.memory.workspace import unpacked_copies, workspace_in
from adamk.scheduling.prefill_routes import (
    FEW_TOKENS,
    MATRIX_TILE,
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
    scanned_rows,
)
from adamk.scheduling.rows import CHUNK_TOKENS, LONG_CHUNK_TOKENS
from adamk.spec import MOST_ROWS, GpuSpec, PrefillRates

_LINK_SHARE = 0.5
"""Assumed: the share of a link's rate that prefill's collectives reach."""
_ROUTE_KERNELS = 20
"""PyTorch takes so many small ones to choose the experts, sort the choices and add up the results."""
_PIECE_KERNELS = 5
"""As long as the host takes to expand a piece of a row's latents, attend to it and join the result."""
_FEW_ROWS, _TILE = 32, 128
"""The rows of a block in the helper's product of few tokens, and of a tile in any other."""
_SORTING_PASSES, _SUMMING_PASSES = 4, 12
"""Measured on an H100, in times that the bandwidth moves them: PyTorch's sorting of a grouped product's inputs and
results, and its weighted sum of the experts' parts."""
_USUAL_COLUMNS = 128
"""Of the head for which attention's shares hold."""
_JOINING_BYTES = 18
"""A number of a piece's result is widened, and then added to the result so far."""
_SCORE_BYTES = 16
"""A score is written in float32 and read twice, and its weight is written and read in 16 bits."""


class _Matrix(NamedTuple):
    """All that bears on the time of a product."""

    experts: int
    """0 for a dense matrix."""
    rows: int
    columns: int
    beside: int
    """The rows of all the matrices with its input, which share the card."""
    stored: int
    """Its bytes."""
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
    latent: LatentSizes | None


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
    experts: float | None = None
    """How many a layer's tokens were seen to choose. Without that, routing is taken to be uniform."""

    def limit_ms(self, tokens: int) -> float:
        """At the datasheet's rates."""
        computing = cost.prefill_flops(self.graph, tokens) / self._flops_a_ms
        return max(self._active_bytes / self._bytes_a_ms, computing, tokens * self._link_ms)

    def padded_ms(self, tokens: int, rates: PrefillRates) -> float:
        """All of a pass but attention, which goes by its rows."""
        products = sum(count * self._product_ms(kind, tokens, rates) for kind, count in self._matrices.items())
        each = self._moved_bytes / self._bytes_a_ms + self._link_ms / _LINK_SHARE
        fixed_us = rates.pass_us + len(self.graph.routed_layers) * rates.route_us
        return products + tokens * each + (fixed_us + tokens * self._scanned / rates.scans_a_us) / 1e3

    def host_ms(self, spans: Sequence[Span], tokens: int, rates: PrefillRates) -> float:
        """To queue a pass that no CUDA graph holds, which the device may have to wait for."""
        form = self._route(spans, tokens)[1]
        if form in self._routes.graphed(tokens) and self._ranks == 1:
            return 0
        pieces = sum(1 - (-it[0] // self._routes.workspace.tokens) for it in spans if self._routes.expands(it, form))
        attending = 2 * len(form.pieces) + _PIECE_KERNELS * pieces
        return (self._kernels + attending * self._layers.total()) * rates.launch_us / 1e3

    def attention_ms(self, spans: Sequence[Span], tokens: int, rates: PrefillRates) -> float:
        """`tokens` are the pass's, with its padding."""
        total, (sharing, form) = 0.0, self._route(spans, tokens)
        for kind, layers in self._layers.items():
            keys = self._routes.keys(spans, sharing, kind.window)
            gathering = 4 * keys * kind.kv_heads * kind.head_dim * ELEMENT_BYTES / self._bytes_a_ms
            if kind.scored:
                long = [span for span in spans if self._routes.expands(span, form)]
                scoring = self._scored_ms(kind, [span for span in spans if span not in long], tokens, form, rates)
                total += layers * (gathering + scoring + sum(self._expanded_ms(kind, span, rates) for span in long))
            else:
                total += layers * (gathering + self._library_ms(kind, spans, form, rates))
        return total

    def _route(self, spans: Sequence[Span], tokens: int) -> tuple[Sharing, Form]:
        """No two rows are taken to share a prefix."""
        sharing = self._routes.sharing(1, spans[0][1] - spans[0][0], spans[0][0])
        return sharing, self._routes.form(spans, sharing, tokens)

    def _library_ms(self, kind: _Layers, spans: Sequence[Span], form: Form, rates: PrefillRates) -> float:
        (start, end), shared = spans[0], sum(form.pieces)
        flash = _for_head(rates.attention_share, rates.attention_columns, kind.head_dim)
        if kind.window or not (shared or form.lone):
            return self._blocks_ms(kind, spans) / flash
        queries = self._routes.cudnn_queries(end - start)
        cudnn = _for_head(rates.cudnn_share, rates.cudnn_columns, kind.head_dim)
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
        return self._waves_ms(kind, keys, longest) + self._waves_ms(kind, 0, spread) / 2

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

    def _expanded_ms(self, kind: _Layers, span: Span, rates: PrefillRates) -> float:
        """A row's latents are expanded in pieces, and each piece's result joins the others' in float32."""
        assert kind.latent
        (start, end), (heads, rank, _, plain, value) = span, kind.latent
        expanding = 2 * start * heads * (plain + value) * rank / self._flops_a_ms / rates.tensor_share
        joined = -(-start // self._routes.workspace.tokens) * (end - start) * _JOINING_BYTES
        moving = heads * value * (2 * end * ELEMENT_BYTES + joined) / self._bytes_a_ms
        kind, piece = kind._replace(head_dim=value), self._routes.workspace.tokens
        if not self._routes.expanded_queries(end - start):
            return expanding + moving + self._library_ms(kind, [span], Form(), rates)
        flash, rest = _for_head(rates.attention_share, rates.attention_columns, value), start % piece
        by_flash = self._waves_ms(kind, -(-(end - start) // RUN_TOKENS) * rest, rest) / flash
        form = Form(lone=True, pieces=(piece,) * (start // piece))
        return expanding + moving + by_flash + self._library_ms(kind, [span], form, rates)

    def _product_ms(self, kind: _Matrix, tokens: int, rates: PrefillRates) -> float:
        tokens, byte_ms = tokens if kind.in_layers else 1, 1 / (self._bytes_a_ms * rates.stream_share)
        weights, fused = kind.rows * kind.columns * (kind.experts or 1), self._is_fused(kind, tokens)
        row_ms, plain, op_ms = 2 * weights / self._flops_a_ms, weights * ELEMENT_BYTES, rates.op_us / 1e3
        reading = (kind.stored if fused else plain) * byte_ms
        if kind.experts:
            read = (self.experts or cost.expected_experts(self.graph, tokens) or 0) / kind.experts
            choices = tokens * self._top
            if fused:  # Unpacking in registers takes as long as a few more tokens.
                rows = choices / kind.experts + read * FEW_TOKENS[0] * kind.packed
                return hypot(read * reading, rows * row_ms / rates.expert_share)
            # Starting an expert and its half-empty last tile cost one more tile.
            rows = choices / kind.experts + read * _TILE
            sorting = _SORTING_PASSES * choices * (kind.rows + kind.columns) * ELEMENT_BYTES / self._bytes_a_ms
            return hypot(read * reading, rows * row_ms / rates.grouped_share) + sorting
        if fused and tokens <= FEW_TOKENS[-1]:
            rows, spread = FEW_TOKENS[tokens > FEW_TOKENS[0]] + FEW_TOKENS[0], self.gpu.sms * _FEW_ROWS / kind.beside
            computing = rows * row_ms / rates.fused_share * (max(spread, 1) + spread)
            return hypot(reading, computing) + op_ms * kind.rows / kind.beside
        unpacked = kind.packed and not (kind.copied or fused)  # Such matrices take turns in one buffer.
        wave = self.gpu.sms * _TILE / (kind.rows if unpacked else kind.beside)
        rows = tokens + rates.tail_share * wave * min(tokens, MATRIX_TILE[0] if fused else _TILE)
        long = max(tokens - CHUNK_TOKENS, 0) / tokens
        slowness = 1 / rates.expert_share if fused else (1 - long) / rates.tensor_share + long / rates.long_share
        unpacking = unpacked * ((kind.stored + rates.unpack_share * plain) * byte_ms + op_ms)
        return unpacking + _overlapped(reading, rows * row_ms * slowness) + op_ms

    def _is_fused(self, kind: _Matrix, tokens: int) -> bool:
        if kind.experts:
            return fuses_experts(tokens * self._top, kind.experts, self._is_grouped(kind))
        return kind.packed and fuses_matrix(tokens, kind.rows, kind.copied)

    def _is_grouped(self, kind: _Matrix) -> bool:
        return (kind.copied or not kind.packed) and groups_experts(self.gpu.compute_capability, self.graph.dtype)

    @cached_property
    def _matrices(self) -> Counter[_Matrix]:
        graph, found, beside = self.graph, Counter[_Matrix](), Counter[tuple[object, ...]]()
        formats, copies, sizes = graph.formats(), unpacked_copies(graph, self.unpacked_bytes), cost.tensor_bytes(graph)
        ops = [(op, layer, True) for op, layer in graph.layer_ops()] + [(op, 0, False) for op in graph.epilogue]
        products = [it for it in ops if it[0].is_a(Product, LatentAttention)]
        for op, layer, in_layers in products:
            beside[op.inputs, layer, in_layers] += op.weights[0].shape[-2]
        for op, layer, in_layers in products:
            name, shape = op.weights[0].in_layer(layer), op.weights[0].shape
            sides = shape[0] * op.is_a(ExpertProduct), shape[-2], shape[-1], beside[op.inputs, layer, in_layers]
            found[_Matrix(*sides, sizes[name], name in formats, name in copies, in_layers)] += 1
        return found

    @cached_property
    def _layers(self) -> Counter[_Layers]:
        def kind(op: Op, layer: int) -> _Layers:
            state, latent = self.graph.states[layer], LatentAttention.sizes(op) if op.is_a(LatentAttention) else None
            size = latent.rank + latent.turned if latent else state.head_dim
            return _Layers(op.attrs["heads"], state.heads, size, self._routes.windows[layer], is_scored(op), latent)

        return Counter(kind(op, layer) for op, layer in self.graph.layer_ops() if op.is_a(Attention))

    @cached_property
    def _kernels(self) -> int:
        """The products, two helpers in a layer, and more for attention, recurrence and routing."""
        ops = [op for op, _ in self.graph.layer_ops()]
        mixers = sum(op.is_a(Attention, Recurrent) + op.is_a(LatentAttention) for op in ops)
        routes, scored = sum(op.is_a(Route) for op in ops), sum(n for kind, n in self._layers.items() if kind.scored)
        plain = sum(op.is_a(Product) for op in ops) + 2 * self.graph.layers
        return plain + 3 * mixers + 4 * scored + _ROUTE_KERNELS * routes

    @cached_property
    def _moved_bytes(self) -> int:
        """For one token, the helpers read what the products give. Experts' parts are added in float32."""
        ops = (op for op, _ in self.graph.layer_ops() if op.is_a(Product))
        return (
            sum(op.width * (_SUMMING_PASSES * self._top if op.kind == "expert_sum" else 2) for op in ops)
            * ELEMENT_BYTES
        )

    @cached_property
    def _scanned(self) -> float:
        """The numbers of the recurrent matrices that the busiest SM takes a token of one sequence through."""
        shapes = ((*state.matrices, scanned_rows(state.matrices[1])) for state in self.graph.recurrences.values())
        return sum(ceil(heads * rows / own / self.gpu.sms) * own * columns for heads, rows, columns, own in shapes)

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
    def _ranks(self) -> int:
        return self.graph.ranks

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


def _overlapped(reading_ms: float, computing_ms: float) -> float:
    """The longer of the two, and a fifth more where they are equal."""
    return sqrt(hypot(reading_ms**2, computing_ms**2))


def _for_head(share: float, softmax_columns: float, columns: int) -> float:
    """The softmax takes as long in any head, so a narrow one reaches less of the tensor cores' rate."""
    return share * (1 + softmax_columns / _USUAL_COLUMNS) / (1 + softmax_columns / columns)


def _pairs(tokens: int, window: int) -> int:
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) // 2 + (tokens - seen) * seen
