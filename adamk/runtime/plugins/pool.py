"""An engine's KV pool and a step over it. The pool is addresses alone, so that the engine is free to release it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from adamk.errors import InputError
from adamk.runtime.kv_cache import PagedCache


@dataclass(frozen=True)
class Pool:
    """Two pools are equal when they describe the same memory in the same way."""

    keys: tuple[int, ...]
    """For each layer, the address of the page that the table entry 0 names."""
    values: tuple[int, ...]
    shape: tuple[int, ...]
    """`[pages, kv_heads, page_tokens, head_dim]`. Every table entry is below `pages`; not all need to exist."""
    strides: tuple[int, ...]
    """In elements."""
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, keys: Sequence[Tensor], values: Sequence[Tensor]) -> "Pool":
        """From a `[pages, kv_heads, page_tokens, head_dim]` view for each layer."""
        layouts = {(tuple(view.shape), view.stride(), view.dtype, view.device) for view in (*keys, *values)}
        if len(layouts) != 1:
            raise InputError("The layers' KV caches differ in shape, strides or type, and the kernel takes one layout.")
        return cls(tuple(k.data_ptr() for k in keys), tuple(v.data_ptr() for v in values), *layouts.pop())

    @property
    def page_tokens(self) -> int:
        return self.shape[2]

    def views(self) -> tuple[list[Tensor], list[Tensor]]:
        """The layers' keys, and their values."""
        keys, values = (
            [borrow(address, self.shape, self.strides, self.dtype, self.device) for address in addresses]
            for addresses in (self.keys, self.values)
        )
        return keys, values


@dataclass(frozen=True)
class Step:
    """One token for each row. All is int32 on the pool's device, and read there, so a CUDA graph can replay it."""

    tokens: Tensor
    lengths: Tensor
    """Counting the token being decoded; 0 in an idle row, which touches no page."""
    key_tables: Tensor
    """`[rows, pages of a row]`, in any row stride."""
    value_tables: Tensor

    @property
    def rows(self) -> int:
        return len(self.tokens)


def borrow(
    address: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A tensor over memory that it neither owns nor keeps alive."""
    elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    with torch.inference_mode(False):
        tensor = torch.empty(0, dtype=dtype, device=device)  # Its device has an index, which the storage needs too.
        storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, elements * dtype.itemsize)
        return tensor.set_(storage, 0, tuple(shape), tuple(strides))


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
