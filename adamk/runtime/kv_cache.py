"""The paged KV cache that prefill and the megakernel share."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from adamk.graph import Graph
from adamk.runtime.recurrent_cache import RecurrentCache
from adamk.runtime.weights.dtypes import cache_dtype, torch_dtype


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
    ) -> None:
        self.pages, self.page_tokens, self.device = pages, page_tokens, torch.empty(0, device=device).device
        if graph.recurrences:
            self.recurrent = RecurrentCache(graph, seats, snapshots, device)
        stored, counts = cache_dtype(graph, dtype), Counter(graph.cache_shapes)
        self.pools = [
            torch.zeros((parts, 2, pages, heads, page_tokens, head_dim), dtype=stored, device=device)
            for (heads, head_dim), parts in counts.items()
        ]
        """For each shape, the keys and then the values of the parts that have it."""
        unused = dict(zip(counts, map(iter, self.pools), strict=True))
        pairs = [next(unused[shape]) for shape in graph.cache_shapes]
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

    def keep(self, layer: int, places: Tensor, hidden: Tensor) -> None:
        """A layer's input, if it is tapped. A token's place is `page * page_tokens + slot`, or -1 for padding."""
        if self.taps is not None and layer in self.tapped:
            self.taps[:, self.tapped.index(layer)][places] = hidden

    def fork(self, lengths: Sequence[int], tables: Sequence[range]) -> None:
        """Each row takes that many of the last row's positions, which has the most pages.

        What lies beyond is NaN, so that a stray read or a lost write shows.
        """
        for length, pages in zip(lengths, tables, strict=True):
            slots = torch.arange(len(pages) * self.page_tokens, device=self.device).view(-1, 1, self.page_tokens, 1)
            for pool in (*self.keys, *self.values):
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
