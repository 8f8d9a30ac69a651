"""The cards that a sharded artifact runs on, and each one's view of the others' memory, by CUDA IPC."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import permutations

import torch
from cuda.bindings import driver
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.errors import CheckError, UnavailableError
from adamk.runtime.device import host
from adamk.runtime.device.cuda import call

_HANDLE_BYTES = 64


def select_cards(artifact: Artifact, name: str) -> list[torch.device]:
    """The card that `name` stands for, and those that follow it."""
    first, count, shown = host.select_device(name).index, artifact.gpu.count, torch.cuda.device_count()
    if first + count > shown:
        raise UnavailableError(
            f"The artifact runs on {count} GPUs, cuda:{first} to cuda:{first + count - 1}, and this host shows "
            f"{shown}. Check CUDA_VISIBLE_DEVICES and the container's GPUs, or build with a smaller gpu.count."
        )
    cards = [torch.device("cuda", index) for index in range(first, first + count)]
    for card in cards:
        host.check_card(artifact, host.describe(card))
    for one, other in permutations(cards, 2):
        if not torch.cuda.can_device_access_peer(one, other):
            raise CheckError(
                f"{one} has no peer access to {other}, and the kernel writes into the other cards' memory. "
                "`nvidia-smi topo -p2p w` shows the cards that have it; choose them with CUDA_VISIBLE_DEVICES."
            )
    return cards


@dataclass(frozen=True)
class Exported:
    """A tensor, for other processes. PyTorch cuts tensors from larger allocations, and only those have handles."""

    handle: bytes
    offset: int


def export(tensor: Tensor) -> Exported:
    """The tensor must outlive every process's mapping of it."""
    with _in_context(tensor.device):
        try:
            base, _ = call(driver.cuMemGetAddressRange, tensor.data_ptr())
            (handle,) = call(driver.cuIpcGetMemHandle, base)
        except CheckError as error:
            raise CheckError(
                f"The memory of {tensor.device} cannot be shared with the other ranks. {error} It takes PyTorch's own "
                "allocator: drop expandable_segments and cudaMallocAsync from PYTORCH_CUDA_ALLOC_CONF."
            ) from None
    return Exported(ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), tensor.data_ptr() - int(base))


class PeerMemory:
    """Other processes' tensors, mapped for kernels on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bases: dict[bytes, int] = {}

    def address(self, tensor: Exported) -> int:
        if tensor.handle not in self._bases:
            handle = driver.CUipcMemHandle()
            ctypes.memmove(handle.getPtr(), tensor.handle, _HANDLE_BYTES)
            flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            with _in_context(self._device):
                self._bases[tensor.handle] = int(call(driver.cuIpcOpenMemHandle, handle, int(flags))[0])
        return self._bases[tensor.handle] + tensor.offset

    def close(self) -> None:
        """Waits for the device's work, which may write there."""
        with _in_context(self._device):
            while self._bases:
                call(driver.cuIpcCloseMemHandle, self._bases.popitem()[1])


@contextmanager
def _in_context(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # makes PyTorch's context current on this thread
        yield
