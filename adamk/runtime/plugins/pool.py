"""An engine's KV pool and a step over it. The pool is addresses alone, so that the engine is free to release it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from adamk.errors import InputError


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
