"""Copies keys and values between pages, in all layers at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adamk.runtime.kv_cache import PagedCache

_STAGED_BYTES = 64 * 2**20


def copy_pages(cache: PagedCache, sources: Tensor, targets: Tensor, slots: range) -> None:
    """Each target page takes those slots from its source, or from the only one. A page may be both."""
    for pools in (cache.keys, cache.values):
        pages = _stacked(pools)[:, :, :, slots.start : slots.stop]
        layer_bytes = len(sources) * pages[0, 0].numel() * pages.element_size()
        for layers in torch.split(pages, max(_STAGED_BYTES // layer_bytes, 1)):
            layers[:, targets] = layers[:, sources]


def _stacked(pools: Sequence[Tensor]) -> Tensor:
    """A view of them all. They are evenly spaced in one allocation."""
    first, last = pools[0], pools[-1]
    assert first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
    gap = (int(last.storage_offset()) - int(first.storage_offset())) // max(len(pools) - 1, 1)
    return first.as_strided((len(pools), *first.shape), (gap, *first.stride()))
