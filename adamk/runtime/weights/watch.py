"""Notices when code gets the means to write to a tensor, whichever way it takes.

A tensor's version misses `tensor.data.copy_`, and reading the values takes longer than a step. But PyTorch can mark a
storage as copy-on-write, and clears that mark before it gives anyone a writable address: an op that changes it, a
collective, `data_ptr`, DLPack or an IPC handle. A marked storage that has no clone is not copied, and stays in place.
"""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_PIECE_WORDS = 1 << 22


class Watch:
    """It only reads the host's memory. A storage must not have two watches that are renewed at different times."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)
        self._distinct = list({tensor.untyped_storage(): tensor for tensor in self.tensors.values()}.values())
        self.renew()

    def touched(self) -> list[str]:
        """Those that may have changed since `renew`. That includes any whose memory another process can reach."""
        if all(map(_is_marked, self._distinct)):  # An engine asks before every step.
            return []
        return [name for name, tensor in self.tensors.items() if not _is_marked(tensor)]

    def renew(self) -> None:
        for name in self.touched():
            with suppress(RuntimeError):  # It is shared, or PyTorch does not own it.
                torch._lazy_clone(self.tensors[name].data)


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of their bits, on their one device. A change to any bits or to their order shows, but for a chance of 2^-32."""
    if not tensors:
        return {}
    words = {name: _words(tensor) for name, tensor in tensors.items()}
    device, count = next(iter(words.values())).device, min(max(map(len, words.values())), _PIECE_WORDS)
    factors = _scrambled(torch.arange(1, count + 1, device=device))
    return {
        name: torch.stack([(piece * factors[: len(piece)]).sum() for piece in torch.split(own, _PIECE_WORDS)])
        for name, own in words.items()
    }


def _words(tensor: Tensor) -> Tensor:
    data = tensor.data.reshape(-1).contiguous().view(torch.uint8)
    return data if len(data) % 4 or data.storage_offset() % 4 or not len(data) else data.view(torch.int32)


def _scrambled(numbers: Tensor) -> Tensor:
    """Odd 64-bit numbers with no linear pattern."""
    for _ in range(3):
        numbers = numbers * 0x2545F4914F6CDD1D
        numbers ^= numbers >> 29
    return numbers | 1
