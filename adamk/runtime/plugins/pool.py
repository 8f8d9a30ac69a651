"""An engine's KV pool and a step over it. The pool is addresses alone, so that the engine is free to release it."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from adamk.errors import InputError
from adamk.runtime.device.megakernel import Tree
from adamk.runtime.kv_cache import PagedCache

if TYPE_CHECKING:
    from adamk.runtime.plugins.states import RowStates

Layout = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Pool:
    """Two pools are equal when they describe the same memory in the same way."""

    keys: tuple[int, ...]
    """For each layer, the address of the page that the table entry 0 names. A model without attention has none."""
    values: tuple[int, ...]
    shape: tuple[int, ...]
    """`[pages, kv_heads, page_tokens, head_dim]`. Every table entry is below `pages`; not all need to exist."""
    strides: tuple[int, ...]
    """In elements."""
    dtype: torch.dtype
    device: torch.device
    uneven: tuple[Layout, ...] = ()
    """Each layer's shape and strides, if their heads differ. Those above are then the first layer's."""

    @classmethod
    def of(cls, keys: Sequence[Tensor], values: Sequence[Tensor]) -> "Pool":
        """From a `[pages, kv_heads, page_tokens, head_dim]` view for each layer."""
        views, layouts = (*keys, *values), tuple((tuple(view.shape), view.stride()) for view in keys)
        kinds = {(len(view), view.shape[2], view.dtype, view.device) for view in views}
        if len(kinds) != 1 or len({(it.shape, it.stride()) for it in views}) != len(dict(layouts)):
            raise InputError("The layers' KV caches differ in pages, strides or type, and the kernel takes one layout.")
        addresses = tuple(k.data_ptr() for k in keys), tuple(v.data_ptr() for v in values)
        return cls(*addresses, *layouts[0], keys[0].dtype, keys[0].device, layouts * (len(set(layouts)) > 1))

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """For each layer."""
        return self.uneven or ((self.shape, self.strides),) * len(self.keys)

    @property
    def page_tokens(self) -> int:
        return self.shape[2]

    def starts_with(self, other: "Pool") -> bool:
        """Whether the other is the same memory in the same layout, with no more pages."""

        def cut(layout: Layout) -> Layout:
            return (min(layout[0][0], other.shape[0]), *layout[0][1:]), layout[1]

        return other == replace(self, shape=cut((self.shape, self.strides))[0], uneven=tuple(map(cut, self.uneven)))

    def views(self) -> tuple[list[Tensor], list[Tensor]]:
        """The layers' keys, and their values."""
        keys, values = (
            [borrow(at, *layout, self.dtype, self.device) for at, layout in zip(addresses, self.layouts, strict=True)]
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
    tree: Tree | None = None
    """Only chains: a sequence's rows follow each other, and each sees all before it."""
    states: "RowStates | None" = None
    """A hybrid's."""

    @property
    def rows(self) -> int:
        return len(self.tokens)

    def launch(self, kernel: Any) -> None:
        with self.states.host.staged(self.states) if self.states else nullcontext():
            kernel.step(self.tokens, self.lengths, self.key_tables, value_tables=self.value_tables, tree=self.tree)


def chains_of(tokens: Tensor, ends: Tensor, lengths: Tensor, key_tables: Tensor, value_tables: Tensor) -> Step:
    """A step in which sequence i has the tokens from `ends[i - 1]` up to `ends[i]`. Any after the last end are idle.

    `lengths` and the tables have a row for each sequence, and the lengths count all its new tokens. Nothing is read on
    the host, so a CUDA graph can replay this with other ends.
    """
    rows = torch.arange(len(tokens), device=tokens.device)
    ends = ends.long()
    sequences = torch.searchsorted(ends, rows, right=True).clamp_(max=len(ends) - 1)
    following = ends[sequences] - rows - 1
    live = following >= 0
    firsts = torch.searchsorted(sequences, sequences)
    own_lengths = (lengths[sequences] - following) * live
    ancestors = ((1 << rows) - (1 << firsts)) * live
    keys = key_tables[sequences]
    values = keys if value_tables is key_tables else value_tables[sequences]
    return Step(tokens, own_lengths.int(), keys, values, Tree(ancestors, (own_lengths - 1).clamp_(min=0).int()))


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
    """The pages that hold one sequence of a step, up to and with the token of `row`, its last."""

    def __init__(self, pool: Pool, step: Step, row: int, new: int) -> None:
        self.row = row
        self.rows = slice(row + 1 - new, row + 1)
        """All that are the sequence's."""
        self.length = int(step.lengths[row])
        self.start = self.length - new
        self.count = -(-self.length // pool.page_tokens)
        self.key_pages, self.value_pages = (t[row, : self.count].long() for t in (step.key_tables, step.value_tables))
        self.first_written, slot = divmod(self.start, pool.page_tokens)
        self.new_slots = slice(slot, slot + new)
        """Where the new tokens lie in `last_pages`."""
        self._page_tokens, self._states = pool.page_tokens, step.states
        self._keys, self._values = pool.views()

    def parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Every layer's keys and then every layer's values, each with the row's pages in it."""
        yield from ((view, self.key_pages) for view in self._keys)
        yield from ((view, self.value_pages) for view in self._values)

    def last_pages(self) -> Tensor:
        """A copy of those that the new tokens go to, end to end: `[2, tokens, columns of all layers and heads]`."""
        if not self._keys:
            return torch.empty((2, self._page_tokens, 0))
        copies = (view[pages[self.first_written :]].transpose(1, 2) for view, pages in self.parts())
        return torch.stack(torch.cat([it.flatten(2) for it in copies], -1).flatten(0, 1).chunk(2, -1))

    def set_last_pages(self, content: Tensor) -> None:
        widths = [view.shape[1] * view.shape[3] for view in self._keys]
        columns = (part for side in content for part in side.split_with_sizes(widths, -1))
        for (view, pages), part in zip(self.parts(), columns, strict=True):
            _, heads, tokens, size = view.shape
            view[pages[self.first_written :]] = part.view(-1, tokens, heads, size).transpose(1, 2)

    def state(self) -> Tensor:
        """As `RowStates.read`. Without recurrent state, it is empty."""
        return self._states.read(self.row) if self._states else torch.empty(0)

    def set_state(self, content: Tensor) -> None:
        if self._states:
            self._states.write(self.row, content)

    def give_state(self, cache: PagedCache, seat: int) -> None:
        if recurrent := cache.recurrent:
            for layer, state in zip(recurrent.states, self.state(), strict=True):
                recurrent.store(layer, recurrent.place(seat, self.start), state)

    def take_state(self, cache: PagedCache, seat: int, position: int) -> None:
        if recurrent := cache.recurrent:
            self.set_state(torch.stack([it[recurrent.place(seat, position)] for it in recurrent.states.values()]))

    def copy_to(self, cache: PagedCache, first: int) -> None:
        for (view, pages), own in zip(self.parts(), (*cache.keys, *cache.values), strict=True):
            own[first : first + self.count] = view[pages]

    def take_new_tokens(self, cache: PagedCache, first: int) -> None:
        positions = torch.arange(self.start, self.length, device=self.key_pages.device)
        places, slots = positions // self._page_tokens, positions % self._page_tokens
        for (view, pages), own in zip(self.parts(), (*cache.keys, *cache.values), strict=True):
            view[pages[places], :, slots] = own[first + places, :, slots].to(view.dtype)


def live_rows(pool: Pool, step: Step) -> list[RowPages]:
    """One for each sequence."""
    before = [mask.bit_count() for mask in step.tree.ancestors.tolist()] if step.tree else [0] * step.rows
    rows = enumerate(zip(step.lengths.tolist(), before, [*before[1:], 0], strict=True))
    return [RowPages(pool, step, row, seen + 1) for row, (length, seen, goes_on) in rows if length and not goes_on]
