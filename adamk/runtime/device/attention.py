"""Prefill's attention. A helper kernel gathers the keys in view from their pages, and a library's kernel attends.

The start of a prompt that earlier passes have computed needs no mask. Where several rows share it, or cuDNN is quicker
for it, it is attended to apart, and a helper joins the parts. No kernel of PyTorch's takes a soft cap or a head of over
256 columns, so such layers are *scored*: two matrix products, with a helper's softmax between.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamk.artifact.helpers import (
    CUDNN_PIECES,
    CUDNN_QUERIES,
    FRESH_CONTEXT,
    MOST_SCORES,
    RUN_TOKENS,
    SCORED_MULTIPLE,
    SHORT_KEYS,
    SHORT_TOKENS,
    TILE_TOKENS,
    GatherArguments,
    JoinArguments,
    Launch,
    Tile,
    WeighArguments,
    cudnn_pieces,
    gathered_tokens,
    is_scored,
    keys_worth_cudnn,
    uses_cudnn,
)
from adamk.graph import Graph
from adamk.runtime.device import library
from adamk.runtime.device.library import Attended
from adamk.runtime.device.megakernel import Launcher
from adamk.runtime.device.streams import Words
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.scheduling.rows import GRAPHED_TOKENS, Row

_LANES, _PIECE_COLUMNS = 32, 8
_GATHER_BLOCKS = 1024
_FEWEST_SHARED = 1024
"""Fewer keys are quicker gathered for each row than attended to apart."""

Numbers = NDArray[np.int32]


class Form(NamedTuple):
    """What a CUDA graph fixes of attention, beside the number of tokens."""

    single: bool = False
    """The pass has one row, which FlashAttention takes as one run. Blocks of idle runs would crowd the others together
    on fewer SMs. The padding then gets no result, which a mixture cannot have: routed, it would change the rounding."""
    fresh: bool = False
    """That row starts its prompt, so the heads' kernel has written all the keys, and nothing is gathered."""
    lone: bool = False
    """Past any shared keys, the one row sees only its own tokens. cuDNN's mask can say that."""
    shares: bool = False
    """FlashAttention takes the shared keys."""
    pieces: tuple[int, ...] = ()
    """Or cuDNN takes them, in pieces of these sizes."""
    scored_keys: int | None = 0
    """How many every query is multiplied with. With None, the rows decide that."""


class _Sharing(NamedTuple):
    """The first rows of a pass see the same first keys."""

    rows: int = 0
    tokens: int = 0
    keys: int = 0
    by_cudnn: bool = False


class _Rectangle(NamedTuple):
    queries: slice
    keys: slice


class _View:
    """Of a pass, in the layers with one window. The shared keys come first, and then each row's own, end to end."""

    def __init__(self, window: int, heads: int, tokens: int, runs: int, keys: int, device: torch.device) -> None:
        """`heads` are the most in a scored layer."""
        self.window, self._heads = window, heads
        sizes = {"bounds": runs + 1, "starts": runs + 1, "counts": runs, "views": 2 * tokens * bool(heads)}
        self.words = Words({"count": 1, "sharers": 2, "shared": 2, **sizes, "places": keys}, device)
        self.rectangles: list[_Rectangle] = []

    def keys(self, rows: Sequence[Row], sharing: _Sharing) -> int:
        return sum(row.end for row in rows) - sum(self._firsts(rows, sharing)) + sharing.keys * (not self.window)

    def describe(
        self, rows: Sequence[Row], places: Sequence[Numbers], sharing: _Sharing, tokens: int, form: Form, count: int
    ) -> None:
        """`places` has those of each row's positions. Zeros fill the keys up to `count`."""
        keys, shared = self.keys(rows, sharing), sharing.keys * (not self.window)
        words, part = self.words.blank(count := max(keys, count))
        part["count"][0], part["places"][keys:], part["bounds"][:] = count, -1, tokens
        if shared:
            part["sharers"][1], part["shared"][1], part["places"][:shared] = sharing.tokens, shared, places[0][:shared]
        views, runs, query, key = part["views"].reshape(-1, 2), [], 0, shared
        step = tokens if form.single else RUN_TOKENS
        for row, own, first in zip(rows, places, self._firsts(rows, sharing), strict=True):
            size, earlier = len(row.tokens), row.start - first
            part["places"][key : key + earlier + size] = own[first:]
            runs += [(query + at, key, earlier + min(at + step, size)) for at in range(0, size, step)]
            if self._heads:
                views[query : query + size, 1] = ends = key + earlier + 1 + np.arange(size)
                views[query : query + size, 0] = np.maximum(ends - self.window, key) if self.window else key
            query, key = query + size, key + earlier + size
        runs += [(at, 0, 0) for at in range(query, tokens, step)]
        for name, column in zip(("bounds", "starts", "counts"), zip(*runs, strict=True), strict=False):
            part[name][: len(runs)] = column
        self.rectangles = list(_rectangles(views[:query], self._heads)) if form.scored_keys is None else []
        self.words.upload(words)

    def _firsts(self, rows: Sequence[Row], sharing: _Sharing) -> list[int]:
        """The position of the first of each row's own keys."""
        if self.window:
            return [max(row.start + 1 - self.window, 0) for row in rows]
        return [sharing.keys * (index < sharing.rows) for index in range(len(rows))]


def _rectangles(views: Numbers, heads: int) -> Iterator[_Rectangle]:
    """As few as cover what the queries see, with at most `MOST_SCORES` in each."""
    query = 0
    while query < len(views):
        first = int(views[query, 0])
        widths = _rounded_up(views[query:, 1].astype(np.int64) - first)
        count = max(int(np.searchsorted(widths * np.arange(1, len(widths) + 1), MOST_SCORES // heads, "right")), 1)
        yield _Rectangle(slice(query, query + count), slice(first, first + int(widths[count - 1])))
        query += count


def _rounded_up(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    return -(-keys // SCORED_MULTIPLE) * SCORED_MULTIPLE


class GatheredAttention:
    def __init__(
        self,
        graph: Graph,
        cache: PagedCache,
        kernels: Mapping[str, Launcher],
        most_tokens: int,
        most_rows: int,
        max_context: int,
    ) -> None:
        self._graph, self._cache, self._kernels = graph, cache, kernels
        self._most_tokens, self._most_rows = most_tokens, most_rows
        self._ops = {layer: op for op, layer in graph.layer_ops() if op.kind == "attention"}
        self._scored_heads = max((op.attrs["heads"] for op in self._ops.values() if is_scored(op)), default=0)
        self._capacity = gathered_tokens(graph, most_tokens, most_rows, max_context)
        self._padding = CUDNN_QUERIES if uses_cudnn(most_tokens) else SCORED_MULTIPLE
        sizes = self._scored_heads, most_tokens, self._runs(most_tokens), self._capacity + self._padding, cache.device
        # A window that holds the whole context hides nothing.
        self._windows = {layer: it.window * (it.window < max_context) for layer, it in graph.states.items()}
        self._views = {window: _View(window, *sizes) for window in set(self._windows.values())}
        self._tables = {window: cache.table_of(layer) for layer, window in self._windows.items()}
        whole = 0 in self._views and not self._scored_heads
        self._can_share = whole and most_rows > 1 and max_context > _FEWEST_SHARED
        self._cudnn = whole and uses_cudnn(most_tokens) and self._prepare_cudnn(max_context)
        self._fewest_pieces = keys_worth_cudnn(graph)
        self._has_single = not (self._scored_heads or graph.route)
        self._fresh_tokens = min(most_tokens, SHORT_TOKENS) if self._has_single and not graph.caches_fp8 else 0
        widest = max((state.heads * state.head_dim for state in graph.states.values()), default=0)
        self._fresh = self._empty(2, self._fresh_tokens * widest)
        self._shared_queries = 0

    def forms(self, tokens: int) -> list[Form]:
        """Those that are worth a CUDA graph, from the smallest."""
        if not self._scored_heads:
            wanted = {
                Form(single=True, fresh=True): tokens <= self._fresh_tokens,
                Form(single=True): self._has_single,
                Form(): self._most_rows > 1 or not self._has_single,
                Form(single=self._has_single, lone=True): self._cudnn and uses_cudnn(tokens),
                Form(shares=True): self._can_share,
            }
            return [form for form in wanted if wanted[form]]
        counts = {tokens, max(min(SHORT_KEYS, self._capacity), tokens) if tokens <= SHORT_TOKENS else tokens}
        padded = sorted({-(-keys // SCORED_MULTIPLE) * SCORED_MULTIPLE for keys in counts})
        return [Form(scored_keys=keys) for keys in padded if self._scored_heads * tokens * keys <= MOST_SCORES]

    def fitting(self, rows: Sequence[Row]) -> int:
        """How many of the first rows have room for their keys together. One always has."""
        if sum(row.end for row in rows) <= self._capacity:
            return len(rows)
        return next(n for n in range(len(rows), 0, -1) if n == 1 or self._keys(rows[:n]) <= self._capacity)

    def describe(self, rows: Sequence[Row], tokens: int) -> Form:
        """Uploads what a pass reads that is padded to so many tokens."""
        sharing, page_tokens = self._sharing(rows), self._cache.page_tokens
        form, self._shared_queries = self._form(rows, sharing, tokens), self._cudnn_queries(sharing.tokens)
        count = self._keys(rows) + SCORED_MULTIPLE if form.scored_keys is None else form.scored_keys
        slots = np.arange(page_tokens, dtype=np.int32)
        tables = (pages_of(row, self._cache) for row in rows)
        by_table = [(own[..., None] * page_tokens + slots).reshape(len(own), -1) for own in tables]
        for window, view in self._views.items():
            places = [own[self._tables[window], : row.end] for row, own in zip(rows, by_table, strict=True)]
            square = sharing.keys + self._cudnn_queries(tokens) if form.lone and not view.window else 0
            view.describe(rows, places, sharing, tokens, form, count + square)
        return form

    def context(self, form: Form) -> dict[str, int]:
        """What it adds to that of the launches."""
        return {name: it.data_ptr() * form.fresh for name, it in zip(FRESH_CONTEXT, self._fresh, strict=True)}

    def attend(self, launch: Launch, operands: Sequence[Tensor], layer: int, form: Form) -> Tensor:
        """The storage of the queries must hold those of the largest pass."""
        op, view = self._ops[layer], self._views[self._windows[layer]]
        q, words, scale = operands[0].view(-1, op.attrs["heads"], op.attrs["head_dim"]), view.words, op.attrs["scale"]
        sinks, (k, v) = operands[1].data_ptr() if operands[1:] else 0, self._gather(launch, layer, view, form)
        if is_scored(op):
            return self._score(launch, q, k, v, sinks, view, form).flatten(1)

        def padded(queries: int) -> Tensor:
            return q.as_strided((queries, *q.shape[1:]), q.stride())

        if form.lone and not view.window:
            keys = slice(first := sum(form.pieces), first + (queries := self._cudnn_queries(len(q))))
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

    def _gather(self, launch: Launch, layer: int, view: _View, form: Form) -> tuple[Tensor, Tensor]:
        state, part = self._graph.states[layer], self._graph.cache_part(layer)
        if form.fresh:
            fresh = self._fresh[:, : self._fresh_tokens * state.heads * state.head_dim]
            k, v = fresh.view(2, -1, state.heads, state.head_dim)
            return k, v
        k, v = self._empty(2, self._capacity + self._padding, state.heads, state.head_dim)
        blocks = min(-(-k.numel() // (_PIECE_COLUMNS * launch.threads)), _GATHER_BLOCKS)
        tensors = self._cache.keys[part], self._cache.values[part], view.words["places"], view.words["count"], k, v
        arguments = GatherArguments._make((*(it.data_ptr() for it in tensors), layer, blocks))
        self._kernels[launch.entry].launch(blocks, launch.threads, arguments)
        return k, v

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
        result = torch.empty_like(q) if form.scored_keys else torch.zeros_like(q)
        for queries, keys in whole if form.scored_keys else view.rectangles:
            by_head = q[queries].transpose(0, 1)
            products = library.products_in_float32(by_head.flatten(1, 2), k[keys].permute(1, 2, 0))
            weights = torch.empty_like(products, dtype=q.dtype)
            addresses = (it.data_ptr() for it in (products, weights, view.words["views"][2 * queries.start :]))
            arguments = WeighArguments._make((*addresses, sinks, by_head.shape[1], products.shape[2], keys.start))
            self._kernels[launch.second_entry].launch(products.shape[:2].numel(), launch.threads, arguments)
            result[queries] = torch.bmm(weights, v[keys].transpose(0, 1)).view(by_head.shape).transpose(0, 1)
        return result

    def _runs(self, tokens: int) -> int:
        """Each row may end in a part of one, and so may the padding."""
        return tokens // RUN_TOKENS + min(self._most_rows, tokens) + 1

    def _keys(self, rows: Sequence[Row]) -> int:
        sharing = self._sharing(rows)
        return max((view.keys(rows, sharing) for view in self._views.values()), default=0)

    def _form(self, rows: Sequence[Row], sharing: _Sharing, tokens: int) -> Form:
        if self._scored_heads:
            keys = self._keys(rows)
            return next((it for it in self.forms(tokens) if keys <= (it.scored_keys or 0)), Form(scored_keys=None))
        single = self._has_single and len(rows) == 1
        if single and tokens <= self._fresh_tokens and not rows[0].start:
            return Form(single=True, fresh=True)
        lone = self._cudnn and len(rows) == 1 and uses_cudnn(len(rows[0].tokens)) and rows[0].start == sharing.keys
        pieces = cudnn_pieces(sharing.keys) if sharing.by_cudnn else ()
        return Form(single=single, lone=lone, shares=sharing.keys > sum(pieces), pieces=pieces)

    def _sharing(self, rows: Sequence[Row]) -> _Sharing:
        """Whichever first rows leave the most pairs of a query and a key unmasked."""
        found, page_tokens = [_Sharing()], self._cache.page_tokens
        if not (rows and rows[0].start >= _FEWEST_SHARED and (self._can_share or self._cudnn)):
            return found[0]
        first, keys = pages_of(rows[0], self._cache)[0], rows[0].start
        for count, (row, tokens) in enumerate(zip(rows, accumulate(len(it.tokens) for it in rows), strict=True), 1):
            pages = -(-(keys := min(keys, row.start)) // page_tokens)
            if count > 1 and len(differing := np.flatnonzero(pages_of(row, self._cache)[0, :pages] != first[:pages])):
                keys = int(differing[0]) * page_tokens
            if keys < _FEWEST_SHARED:
                break
            worthwhile = uses_cudnn(tokens) and (tokens > GRAPHED_TOKENS or keys >= self._fewest_pieces)
            if self._cudnn and worthwhile and (pieces := cudnn_pieces(keys)):
                found.append(_Sharing(count, tokens, sum(pieces), True))
            elif self._can_share and count > 1:
                found.append(_Sharing(count, tokens, keys))
        return max(found, key=lambda it: it.tokens * it.keys)

    def _cudnn_queries(self, tokens: int) -> int:
        return min(-(-tokens // CUDNN_QUERIES) * CUDNN_QUERIES, self._most_tokens)

    def _prepare_cudnn(self, max_context: int) -> bool:
        if not library.gains_by_cudnn(self._cache.device):
            return False
        counts = sorted({self._cudnn_queries(tokens) for tokens in range(1, self._most_tokens + 1)})
        pieces = [keys for keys in CUDNN_PIECES if keys < max_context]
        shapes = [(queries, keys, False) for queries in counts for keys in pieces] + [(it, it, True) for it in counts]
        whole = (op.attrs for layer, op in self._ops.items() if not self._windows[layer])
        most_keys = max(keys for _, keys, _ in shapes)
        return all(
            library.prepare_cudnn(self._empty(counts[-1], heads, size), self._empty(most_keys, kv_heads, size), shapes)
            for heads, kv_heads, size in {(it["heads"], it["kv_heads"], it["head_dim"]) for it in whole}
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
        most_tokens: int,
        most_rows: int,
        max_context: int,
        threads: int,
    ) -> None:
        self._graph, self._cache, self._kernels, self._most_rows = graph, cache, kernels, most_rows
        self._block_tiles = threads // _LANES
        tiles = self._groups(most_tokens) * self._block_tiles * len(Tile._fields)
        self._words = Words({"tiles": tiles, "tables": most_rows * -(-max_context // cache.page_tokens)}, cache.device)

    def forms(self, tokens: int) -> list[Form]:
        return [Form()]

    def fitting(self, rows: Sequence[Row]) -> int:
        return len(rows)

    def describe(self, rows: Sequence[Row], tokens: int) -> Form:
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
