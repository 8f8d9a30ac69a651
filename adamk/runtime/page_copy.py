"""Copies keys and values between pages, in many layers at once."""

import torch
from torch import Tensor

from adamk.runtime.kv_cache import PagedCache
from adamk.spec import PAGE_COPY_BYTES

_WIDEST = torch.complex128
"""PyTorch's indexing moves one element for each thread, whatever its size. A head is a multiple of these 16 bytes."""


def copy_pages(cache: PagedCache, sources: Tensor, targets: Tensor, slots: range, table: int = 0) -> None:
    """Each target page takes those slots from its source, or from the only one. A page may be both.

    `table` says which of a row's tables they are from.
    """
    for pool in cache.pools_of(table):
        pages = pool.view(_WIDEST).flatten(0, 1)[..., slots.start : slots.stop, :]
        layer_bytes = len(sources) * pages[0, 0].numel() * pages.element_size()
        for layers in torch.split(pages, max(PAGE_COPY_BYTES // layer_bytes, 1)):
            layers[:, targets] = layers[:, sources]
