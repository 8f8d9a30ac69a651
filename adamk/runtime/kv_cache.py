"""The paged KV cache that prefill and the megakernel share."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from adamk.graph import Graph
from adamk.runtime.recurrent_cache import RecurrentCache
from adamk.runtime.weights.dtypes import cache_dtype, torch_dtype


class Paged(Protocol):
    """A `Row`, or a sequence."""

    @property
    def pages(self) -> Sequence[int]: ...

    @property
    def window_pages(self) -> Sequence[int]: ...


class HeldWindow(NamedTuple):
    tokens: int
    """As `Graph.held_window`."""
    pages: int

    def spread(self, rows: int, width: int) -> Tensor:
        """Tables for a step that is measured. The rows go round the pages, evenly apart."""
        return (torch.arange(rows)[:, None] * self.pages // rows + torch.arange(width)) % self.pages


class PagedCache:
    """`keys` and `values` have a `[pages, kv_heads, page_tokens, head_dim]` tensor for each of `Graph.states`.

    Keys are stored rotated, and a state may say that both are FP8. A sequence's position p lies in its page number
    p // page_tokens. Slots that it has not written may hold anything, NaN included, so no reader may let them count.
    """

    tapped: Sequence[int] = ()
    """The layers whose input is kept for a draft. The number of layers stands for the last one's output."""
    taps: Tensor | None = None
    """Those, as `[page * page_tokens + slot, tap, hidden size]`. One more place at the end takes prefill's padding."""
    recurrent: RecurrentCache | None = None
    """Where some layers keep a recurrent state in place of keys and values."""
    window: HeldWindow | None = None
    """Where the layers within it have fewer pages. A row of a step's tables then has its pages, and then theirs."""
    windowed: frozenset[int] = frozenset()
    """Those layers."""

    def __init__(
        self,
        graph: Graph,
        pages: int,
        page_tokens: int,
        device: torch.device | str,
        dtype: torch.dtype | None = None,
        tapped: Sequence[int] = (),
        seats: int = 1,
        snapshots: int = 0,
        window: HeldWindow | None = None,
    ) -> None:
        self.pages, self.page_tokens, self.device = pages, page_tokens, torch.empty(0, device=device).device
        if graph.recurrences:
            self.recurrent = RecurrentCache(graph, seats, snapshots, device)
        if window:
            self.window = window
            self.windowed = frozenset(layer for layer, it in graph.states.items() if it.is_within(window.tokens))
        shapes = [
            (window.pages if window and layer in self.windowed else pages, state.heads, page_tokens, state.head_dim)
            for layer, state in graph.states.items()
        ]
        stored, counts = cache_dtype(graph, dtype), Counter(shapes)
        self.pools = [torch.zeros((parts, 2, *shape), dtype=stored, device=device) for shape, parts in counts.items()]
        """For each shape, the keys and then the values of the parts that have it."""
        unused = dict(zip(counts, map(iter, self.pools), strict=True))
        pairs = [next(unused[shape]) for shape in shapes]
        self.keys: Sequence[Tensor] = tuple(pair[0] for pair in pairs)
        self.values: Sequence[Tensor] = tuple(pair[1] for pair in pairs)
        if tapped:
            self.tapped = tapped
            places = (pages * page_tokens + 1, len(tapped), graph.prologue[-1].width)
            self.taps = torch.zeros(places, dtype=dtype or torch_dtype(graph.dtype), device=device)

    @classmethod
    def over(cls, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Self:
        """Another engine's pool, in any strides."""
        cache = cls.__new__(cls)
        cache.keys, cache.values = keys, values
        (cache.pages, _, cache.page_tokens, _), cache.device = keys[0].shape, keys[0].device
        return cache

    @property
    def pool(self) -> Tensor:
        """The only one, where all parts have one shape."""
        (pool,) = self.pools
        return pool

    @property
    def table_count(self) -> int:
        """For each row."""
        return 2 if self.window else 1

    def table_of(self, layer: int) -> int:
        return int(layer in self.windowed)

    def pools_of(self, table: int) -> list[Tensor]:
        return [pool for pool in self.pools if (pool.shape[2] < self.pages) == bool(table)]

    def tables(self, row: Paged) -> list[Sequence[int]]:
        if not self.window:
            return [row.pages]
        return [row.pages, row.window_pages or [page % self.window.pages for page in row.pages]]

    def split(self, tables: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """A row of a step's tables, as `Row.pages` and `Row.window_pages`."""
        width = len(tables) // self.table_count
        return tables[:width], tables[width:]

    def keep(self, layer: int, places: Tensor, hidden: Tensor) -> None:
        """A layer's input, if it is tapped. A token's place is `page * page_tokens + slot`, or -1 for padding."""
        if self.taps is not None and layer in self.tapped:
            self.taps[:, self.tapped.index(layer)][places] = hidden

    def fork(self, lengths: Sequence[int], tables: Sequence[range]) -> None:
        """Each row takes that many of the last row's positions, which has the most pages. It leaves `windowed` alone.

        What lies beyond is NaN, so that a stray read or a lost write shows.
        """
        for length, pages in zip(lengths, tables, strict=True):
            slots = torch.arange(len(pages) * self.page_tokens, device=self.device).view(-1, 1, self.page_tokens, 1)
            for pool in (side for whole in self.pools_of(0) for side in whole.flatten(0, 1)):
                pool[pages.start : pages.stop] = torch.where(
                    slots >= length, torch.nan, pool[tables[-1].start :][: len(pages)]
                )


def room_for_cache(device: torch.device) -> tuple[int, int]:
    """The most bytes that a cache can have, and those that nothing else wants. They differ only on a CPU."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
        return free, free
    page_bytes = os.sysconf("SC_PAGE_SIZE")
    return os.sysconf("SC_PHYS_PAGES") * page_bytes, os.sysconf("SC_AVPHYS_PAGES") * page_bytes
