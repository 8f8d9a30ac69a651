"""Prefill's attention. A helper kernel gathers the keys in view from their pages, and a library's kernel attends.

The start of a prompt that earlier passes have computed needs no mask. Where several rows share it, or cuDNN is quicker
for it, it is attended to apart, and a helper joins the parts. No kernel of PyTorch's takes a soft cap or a head of over
256 columns, so such layers are *scored*: two matrix products, with a helper's softmax between. So is latent
attention, whose absorbed queries all meet one wide key, unless a row has many of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamk.artifact.helpers import (
    FRESH_CONTEXT,
    TILE_TOKENS,
    GatherArguments,
    JoinArguments,
    Launch,
    Tile,
    WeighArguments,
)
from adamk.graph import Graph, Op
from adamk.graph.ops import Attention, LatentAttention
from adamk.runtime.device import library
from adamk.runtime.device.latents import attend_expanded
from adamk.runtime.device.library import Attended
from adamk.runtime.device.megakernel import Launcher
from adamk.runtime.device.streams import Words
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.scheduling.prefill_routes import (
    FEWEST_SHARED,
    GRAPHED_TOKENS,
    RUN_TOKENS,
    SCORED_MULTIPLE,
    AttentionRoutes,
    Form,
    Sharing,
    Span,
    Workspace,
    is_scored,
)
from adamk.scheduling.rows import Row

_LANES, _PIECE_COLUMNS = 32, 8
_GATHER_BLOCKS = 1024

Numbers = NDArray[np.int32]


class _Rectangle(NamedTuple):
    queries: slice
    keys: slice


class _View:
    """Of a pass, in the layers with one window. The shared keys come first, and then each row's own, end to end."""

    def __init__(self, window: int, routes: AttentionRoutes, runs: int, device: torch.device) -> None:
        self.window, self._routes, self._heads, room = window, routes, routes.scored_heads, routes.workspace
        sizes = {"bounds": runs + 1, "starts": runs + 1, "counts": runs, "views": 2 * room.tokens * bool(self._heads)}
        self.words = Words({"count": 1, "sharers": 2, "shared": 2, **sizes, "places": room.keys + room.padding}, device)
        self.rectangles: list[_Rectangle] = []
        self.expanded: list[_Rectangle] = []
        """The rows that no rectangle covers, as their latents are expanded."""

    def describe(
        self, spans: Sequence[Span], places: Sequence[Numbers], sharing: Sharing, tokens: int, form: Form, count: int
    ) -> None:
        """`places` has those of each row's positions. Zeros fill the keys up to `count`."""
        keys, shared = self._routes.keys(spans, sharing, self.window), sharing.keys * (not self.window)
        words, part = self.words.blank(count := max(keys, count))
        part["count"][0], part["places"][keys:], part["bounds"][:] = count, -1, tokens
        if shared:
            part["sharers"][1], part["shared"][1], part["places"][:shared] = sharing.tokens, shared, places[0][:shared]
        views, runs, query, key = part["views"].reshape(-1, 2), [], 0, shared
        step, self.expanded = tokens if form.single else RUN_TOKENS, []
        for (start, end), own, first in zip(
            spans, places, self._routes.firsts(spans, sharing, self.window), strict=True
        ):
            size, earlier = end - start, start - first
            part["places"][key : key + earlier + size] = own[first:]
            runs += [(query + at, key, earlier + min(at + step, size)) for at in range(0, size, step)]
            if self._heads:
                views[query : query + size, 1] = ends = key + earlier + 1 + np.arange(size)
                views[query : query + size, 0] = np.maximum(ends - self.window, key) if self.window else key
            if self._routes.expands((start, end), form):
                self.expanded.append(_Rectangle(slice(query, query + size), slice(key, key + earlier + size)))
            query, key = query + size, key + earlier + size
        runs += [(at, 0, 0) for at in range(query, tokens, step)]
        for name, column in zip(("bounds", "starts", "counts"), zip(*runs, strict=True), strict=False):
            part[name][: len(runs)] = column
        if form.scored_keys is None:
            cuts = [0, *(end for it in self.expanded for end in (it.queries.start, it.queries.stop)), query]
            pairs, gaps = self._routes.workspace.scores // self._heads, zip(cuts[::2], cuts[1::2], strict=True)
            self.rectangles = [it for first, stop in gaps for it in _rectangles(views[:stop], first, pairs)]
        self.words.upload(words)


def _rectangles(views: Numbers, query: int, pairs: int) -> Iterator[_Rectangle]:
    """As few as cover what the queries from this one on see, each with at most so many pairs of a query and a key."""
    while query < len(views):
        first = int(views[query, 0])
        widths = _rounded_up(views[query:, 1].astype(np.int64) - first)
        count = max(int(np.searchsorted(widths * np.arange(1, len(widths) + 1), pairs, "right")), 1)
        yield _Rectangle(slice(query, query + count), slice(first, first + int(widths[count - 1])))
        query += count


def _rounded_up(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    return -(-keys // SCORED_MULTIPLE) * SCORED_MULTIPLE


def _library_heads(op: Op) -> tuple[int, int, int]:
    """The heads that a library is given: those of the queries, those of the keys, and their size."""
    if op.is_a(LatentAttention):
        sizes = LatentAttention.sizes(op)
        return sizes.heads, sizes.heads, sizes.value
    return op.attrs["heads"], op.attrs["kv_heads"], op.attrs["head_dim"]


class GatheredAttention:
    def __init__(
        self,
        graph: Graph,
        cache: PagedCache,
        kernels: Mapping[str, Launcher],
        workspace: Workspace,
        most_rows: int,
        max_context: int,
    ) -> None:
        self._graph, self._cache, self._kernels = graph, cache, kernels
        self._ops = {layer: op for op, layer in graph.layer_ops() if op.is_a(Attention)}
        self._routes = routes = AttentionRoutes(
            graph, workspace, most_rows, max_context, library.has_cudnn(cache.device)
        )
        if routes.cudnn and not self._prepare_cudnn():
            self._routes = routes = replace(routes, has_cudnn=False)
        sizes = routes, self._runs(workspace.tokens), cache.device
        self._views = {window: _View(window, *sizes) for window in set(routes.windows.values())}
        self._tables = {window: cache.table_of(layer) for layer, window in routes.windows.items()}
        widest = max((state.heads * state.head_dim for state in graph.states.values()), default=0)
        self._fresh = self._empty(2, routes.fresh_tokens * widest)
        self._shared_queries = 0

    def forms(self, tokens: int) -> list[Form]:
        """Those that are worth a CUDA graph, from the smallest."""
        return self._routes.graphed(tokens)

    def fitting(self, rows: Sequence[Row]) -> tuple[int, Sharing]:
        """How many of the first rows have room for their keys together, and what those share. One always has."""
        spans, shared = _spans(rows), self._sharings(rows)
        counts = range(len(rows), 1, -1)
        fitting = (n for n in counts if self._routes.most_keys(spans[:n], shared[n]) <= self._routes.workspace.keys)
        return (count := next(fitting, min(len(rows), 1))), shared[count]

    def describe(self, rows: Sequence[Row], sharing: Sharing, tokens: int) -> Form:
        """Uploads what a pass reads that is padded to so many tokens."""
        routes, spans, page_tokens = self._routes, _spans(rows), self._cache.page_tokens
        form, self._shared_queries = routes.form(spans, sharing, tokens), routes.cudnn_queries(sharing.tokens)
        count = routes.most_keys(spans, sharing) + SCORED_MULTIPLE if form.scored_keys is None else form.scored_keys
        slots = np.arange(page_tokens, dtype=np.int32)
        tables = (pages_of(row, self._cache) for row in rows)
        by_table = [(own[..., None] * page_tokens + slots).reshape(len(own), -1) for own in tables]
        for window, view in self._views.items():
            places = [own[self._tables[window], : row.end] for row, own in zip(rows, by_table, strict=True)]
            square = sharing.keys + routes.cudnn_queries(tokens) if form.lone and not view.window else 0
            view.describe(spans, places, sharing, tokens, form, count + square)
        return form

    def context(self, form: Form) -> dict[str, int]:
        """What it adds to that of the launches."""
        return {name: it.data_ptr() * form.fresh for name, it in zip(FRESH_CONTEXT, self._fresh, strict=True)}

    def attend(self, launch: Launch, operands: Sequence[Tensor], layer: int, form: Form) -> Tensor:
        """The storage of the queries must hold those of the largest pass."""
        op, view = self._ops[layer], self._views[self._routes.windows[layer]]
        if op.is_a(LatentAttention):
            return self._attend_latents(launch, op, operands, layer, view, form)
        q, words, scale = operands[0].view(-1, op.attrs["heads"], op.attrs["head_dim"]), view.words, op.attrs["scale"]
        sinks, (k, v) = operands[1].data_ptr() if operands[1:] else 0, self._gather(launch, layer, view, form)
        if is_scored(op):
            return self._score(launch, q, k, v, sinks, view, form).flatten(1)

        def padded(queries: int) -> Tensor:
            return q.as_strided((queries, *q.shape[1:]), q.stride())

        if form.lone and not view.window:
            keys = slice(first := sum(form.pieces), first + (queries := self._routes.cudnn_queries(len(q))))
            own = library.by_cudnn(padded(queries), k[keys], v[keys], scale, masked=True)
        else:
            runs, run_tokens = (1, len(q)) if form.single else (self._runs(len(q)), RUN_TOKENS)
            bounds = words["bounds"][: runs + 1], words["starts"][: runs + 1], words["counts"][:runs]
            own = library.causal(q, k, v, bounds, run_tokens, scale, view.window)
        join = partial(self._join, launch, len(q), words["sharers"])
        if form.shares and not view.window:
            own, sinks = join(own, library.one_run(q, k, v, words["sharers"], words["shared"], scale), sinks), 0
        for first, stop in pairwise(accumulate(() if view.window else form.pieces, initial=0)):
            piece = library.by_cudnn(padded(self._shared_queries), k[first:stop], v[first:stop], scale)
            own, sinks = join(own, piece, sinks), 0
        return (join(own, None, sinks) if sinks else own).result[: len(q)].flatten(1)

    def _attend_latents(
        self, launch: Launch, op: Op, operands: Sequence[Tensor], layer: int, view: _View, form: Form
    ) -> Tensor:
        (q, plain_q, expansion), sizes = operands, LatentAttention.sizes(op)
        k, v = (self._empty(len(view.words["places"]), 1, size) for size in (sizes.rank + sizes.turned, sizes.rank))
        self._gather_into(k, v, launch, layer, view)
        if view.expanded and not view.rectangles:
            result = q.new_zeros((len(q), op.width))
        else:
            means = self._score(launch, LatentAttention.absorbed(op, q, plain_q, expansion), k, v, 0, view, form)
            result = LatentAttention.expanded(op, means, expansion)
        for queries, keys in view.expanded:
            given = q[queries], plain_q[queries], expansion, k[keys, 0]
            padded = self._routes.expanded_queries(queries.stop - queries.start)
            result[queries] = attend_expanded(op, *given, self._routes.workspace.tokens, padded)
        return result

    def _gather(self, launch: Launch, layer: int, view: _View, form: Form) -> tuple[Tensor, Tensor]:
        state = self._graph.states[layer]
        if form.fresh:
            fresh = self._fresh[:, : self._routes.fresh_tokens * state.heads * state.head_dim]
            k, v = fresh.view(2, -1, state.heads, state.head_dim)
            return k, v
        k, v = self._empty(2, len(view.words["places"]), state.heads, state.head_dim)
        self._gather_into(k, v, launch, layer, view)
        return k, v

    def _gather_into(self, k: Tensor, v: Tensor, launch: Launch, layer: int, view: _View) -> None:
        part = self._graph.cache_part(layer)
        blocks = min(-(-k.numel() // (_PIECE_COLUMNS * launch.threads)), _GATHER_BLOCKS)
        tensors = self._cache.keys[part], self._cache.values[part], view.words["places"], view.words["count"], k, v
        arguments = GatherArguments._make((*(it.data_ptr() for it in tensors), layer, blocks))
        self._kernels[launch.entry].launch(blocks, launch.threads, arguments)

    def _join(
        self, launch: Launch, tokens: int, sharers: Tensor, own: Attended, shared: Attended | None, sinks: int
    ) -> Attended:
        sums, (_, heads, columns) = torch.empty_like(own.sums), own.result.shape
        parts = [(it.result.data_ptr(), it.sums.data_ptr(), it.sums.stride(0)) for it in (own, shared) if it]
        parts += [(0, 0, 0)] * (shared is None)
        arguments = JoinArguments._make((*chain(*parts), sharers[1:].data_ptr(), sinks, sums.data_ptr(), tokens))
        blocks = -(-tokens * heads * columns // (_PIECE_COLUMNS * launch.threads))
        self._kernels[launch.second_entry].launch(blocks, launch.threads, arguments)
        return Attended(own.result, sums)

    def _score(self, launch: Launch, q: Tensor, k: Tensor, v: Tensor, sinks: int, view: _View, form: Form) -> Tensor:
        q = q.view(len(q), k.shape[1], -1, k.shape[2])
        whole = [_Rectangle(slice(0, len(q)), slice(0, form.scored_keys))]
        result = (q.new_empty if form.scored_keys else q.new_zeros)((*q.shape[:3], v.shape[2]))
        for queries, keys in whole if form.scored_keys else view.rectangles:
            by_head = q[queries].transpose(0, 1)
            products = library.products_in_float32(by_head.flatten(1, 2), k[keys].permute(1, 2, 0))
            weights = torch.empty_like(products, dtype=q.dtype)
            addresses = (it.data_ptr() for it in (products, weights, view.words["views"][2 * queries.start :]))
            arguments = WeighArguments._make((*addresses, sinks, by_head.shape[1], products.shape[2], keys.start))
            self._kernels[launch.second_entry].launch(products.shape[:2].numel(), launch.threads, arguments)
            result[queries] = torch.bmm(weights, v[keys].transpose(0, 1)).view(*by_head.shape[:3], -1).transpose(0, 1)
        return result

    def _runs(self, tokens: int) -> int:
        """Each row may end in a part of one, and so may the padding."""
        return tokens // RUN_TOKENS + min(self._routes.rows, tokens) + 1

    def _sharings(self, rows: Sequence[Row]) -> list[Sharing]:
        """By the count of first rows, those of them that leave the most pairs of a query and a key unmasked."""
        found, page_tokens, keys = [Sharing()], self._cache.page_tokens, rows[0].start if rows else 0
        first = np.array(rows[0].pages[: -(-keys // page_tokens)] if rows[1:] and keys >= FEWEST_SHARED else ())
        for count, (row, tokens) in enumerate(zip(rows, accumulate(len(it.tokens) for it in rows), strict=True), 1):
            pages = -(-(keys := min(keys, row.start)) // page_tokens)
            if count > 1 and keys >= FEWEST_SHARED and len(other := np.flatnonzero(first[:pages] != row.pages[:pages])):
                keys = int(other[0]) * page_tokens
            own = self._routes.sharing(count, tokens, keys) if keys >= FEWEST_SHARED else Sharing()
            found.append(max(found[-1], own, key=lambda it: it.tokens * it.keys))
        return found

    def _prepare_cudnn(self) -> bool:
        shapes = self._routes.cudnn_shapes()
        queries, keys = (max(shape[side] for shape in shapes) for side in (0, 1))
        whole = (op for layer, op in self._ops.items() if not self._routes.windows[layer])
        return all(
            library.prepare_cudnn(self._empty(queries, heads, size), self._empty(keys, kv_heads, size), shapes)
            for heads, kv_heads, size in set(map(_library_heads, whole))
        )

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch_dtype(self._graph.dtype), device=self._cache.device)


class StoredAttention:
    """The helpers of release 0.1.0 gather nothing. They have a kernel that reads the pages, by `Tile`s."""

    def __init__(
        self,
        graph: Graph,
        cache: PagedCache,
        kernels: Mapping[str, Launcher],
        workspace: Workspace,
        most_rows: int,
        max_context: int,
        threads: int,
    ) -> None:
        self._graph, self._cache, self._kernels, self._most_rows = graph, cache, kernels, most_rows
        self._block_tiles = threads // _LANES
        tiles = self._groups(workspace.tokens) * self._block_tiles * len(Tile._fields)
        self._words = Words({"tiles": tiles, "tables": most_rows * -(-max_context // cache.page_tokens)}, cache.device)

    def forms(self, tokens: int) -> list[Form]:
        return [Form()] * (tokens <= GRAPHED_TOKENS)

    def fitting(self, rows: Sequence[Row]) -> tuple[int, Sharing]:
        return len(rows), Sharing()

    def describe(self, rows: Sequence[Row], sharing: Sharing, tokens: int) -> Form:
        tables, tiles = [pages_of(row, self._cache)[0] for row in rows], list[Tile]()
        words, part = self._words.blank(sum(map(len, tables)))
        queries, pages = (accumulate(sizes, initial=0) for sizes in ((len(it.tokens) for it in rows), map(len, tables)))
        for row, table, (first, stop), page in zip(rows, tables, pairwise(queries), pages, strict=False):
            part["tables"][page : page + len(table)] = table
            for at in range(first, stop, TILE_TOKENS):
                tiles.append(Tile(at, min(TILE_TOKENS, stop - at), row.start + at - first, page))
        # Later tiles see more keys, so they start first.
        part["tiles"][: len(tiles) * len(Tile._fields)] = [field for tile in reversed(tiles) for field in tile]
        self._words.upload(words)
        return Form()

    def context(self, form: Form) -> dict[str, int]:
        return {}

    def attend(self, launch: Launch, operands: Sequence[Tensor], layer: int, form: Form) -> Tensor:
        # It leaves padding unwritten. Routed, stale values would change the experts' rounding.
        result = (torch.zeros_like if self._graph.route else torch.empty_like)(operands[0])
        context = self._words.addresses | layer_context(self._graph, self._cache, layer)
        arguments = [*(it.data_ptr() for it in (*operands, result)), *map(context.__getitem__, launch.context)]
        self._kernels[launch.entry].launch(launch.blocks * self._groups(len(result)), launch.threads, arguments)
        return result

    def _groups(self, tokens: int) -> int:
        """Each row may end in a part of a tile."""
        return -(-(tokens // TILE_TOKENS + self._most_rows) // self._block_tiles)


def _spans(rows: Sequence[Row]) -> list[Span]:
    return [(row.start, row.end) for row in rows]


def pages_of(row: Row, cache: PagedCache) -> Numbers:
    """`[tables, pages]`, up to its end."""
    return np.array([pages[: -(-row.end // cache.page_tokens)] for pages in cache.tables(row)], dtype=np.int32)


def layer_context(graph: Graph, cache: PagedCache, layer: int) -> dict[str, int]:
    """What a `Launch` may name of a layer."""
    context = {"layer": layer}
    if state := graph.states.get(layer):
        pools = (pool[graph.cache_part(layer)].data_ptr() for pool in (cache.keys, cache.values))
        context |= dict(zip(("keys", "values"), pools, strict=True), window=state.window)
    if cache.recurrent and layer in cache.recurrent.states:
        context["states"] = cache.recurrent.states[layer].data_ptr()
    return context
