"""PyTorch's default type, which a caller may have changed. An engine does so while it loads its model."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def in_float32() -> Iterator[None]:
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
