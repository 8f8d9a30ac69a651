"""Moves a row's keys and values between an engine's pool and a cache of adamk's own. It waits for the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from adamk.runtime.cache import PagedCache
from adamk.runtime.plugins.pool import Pool, Step


class RowPages:
    """The pages that hold one row of a step, up to and with the token being decoded."""

    def __init__(self, pool: Pool, step: Step, row: int) -> None:
        self.row = row
        self.length = int(step.lengths[row])
        self.count = -(-self.length // pool.page_tokens)
        self.key_pages, self.value_pages = (t[row, : self.count].long() for t in (step.key_tables, step.value_tables))
        self._page_tokens = pool.page_tokens
        self._keys, self._values = pool.views()

    def parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Every layer's keys and then every layer's values, each with the row's pages in it."""
        yield from ((view, self.key_pages) for view in self._keys)
        yield from ((view, self.value_pages) for view in self._values)

    @property
    def new_slot(self) -> int:
        """Where the token being decoded lies in the last page."""
        return (self.length - 1) % self._page_tokens

    def last_pages(self) -> Tensor:
        """A copy: `[2, layers, kv_heads, page_tokens, head_dim]`."""
        flat = torch.cat([view[pages[-1:]] for view, pages in self.parts()]).contiguous()
        return flat.view(2, -1, *flat.shape[1:])

    def set_last_pages(self, content: Tensor) -> None:
        for (view, pages), page in zip(self.parts(), content.flatten(0, 1), strict=True):
            view[pages[-1:]] = page[None]

    def copy_to(self, cache: PagedCache, first: int) -> None:
        for (view, pages), own in zip(self.parts(), (*cache.keys, *cache.values), strict=True):
            own[first : first + self.count] = view[pages]

    def take_new_token(self, cache: PagedCache, first: int) -> None:
        for (view, pages), own in zip(self.parts(), (*cache.keys, *cache.values), strict=True):
            view[int(pages[-1]), :, self.new_slot] = own[first + self.count - 1, :, self.new_slot]


def live_rows(pool: Pool, step: Step) -> list[RowPages]:
    return [RowPages(pool, step, row) for row, length in enumerate(step.lengths.tolist()) if length]
