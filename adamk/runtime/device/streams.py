"""Queues work without waiting for the device: copies to and from the host, and CUDA graphs."""

import gc
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WARM_BYTES = [1 << power for power in range(2, 19)]
_WARM_COPIES = 8
_ALIGNED_WORDS = 4


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return _staged(values, device).to(device, non_blocking=True, copy=True)


def upload_into(target: Tensor, values: NDArray[Any]) -> None:
    """Fills the start of a flat tensor."""
    target[: len(values)].copy_(_staged(values, target.device), non_blocking=True)


class Words:
    """Named runs of int32 at fixed addresses on the device, which one copy fills."""

    def __init__(self, sizes: Mapping[str, int], device: torch.device) -> None:
        starts = list(accumulate((-(-size // _ALIGNED_WORDS) * _ALIGNED_WORDS for size in sizes.values()), initial=0))
        self._parts = {name: slice(at, at + size) for (name, size), at in zip(sizes.items(), starts, strict=False)}
        self._last = starts[-2]
        self.all = torch.zeros(starts[-1], dtype=torch.int32, device=device)
        self._tensors = {name: self.all[part] for name, part in self._parts.items()}
        self.addresses = {name: tensor.data_ptr() for name, tensor in self._tensors.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def blank(self, last_words: int | None = None) -> tuple[NDArray[np.int32], dict[str, NDArray[np.int32]]]:
        """Zeros on the host, whole and by their runs. The last run may be cut short."""
        words = np.zeros(len(self.all) if last_words is None else self._last + last_words, dtype=np.int32)
        return words, {name: words[part] for name, part in self._parts.items()}

    def upload(self, words: NDArray[np.int32]) -> None:
        upload_into(self.all, words)


def download(tensor: Tensor) -> Tensor:
    """Read the result only after an event that was recorded later."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def reserve_staging(device: torch.device) -> None:
    """Pinning takes about a millisecond. PyTorch keeps pinned blocks, by powers of two, so pin some ahead."""
    _ = [_staged(np.empty(size, np.uint8), device) for size in _WARM_BYTES for _ in range(_WARM_COPIES)]


def _staged(values: NDArray[Any], device: torch.device) -> Tensor:
    # PyTorch does not hand a pinned block out again before the copies from it have run.
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


Run = Callable[[], None]


def captured(runs: Sequence[Run], device: torch.device) -> list[Run]:
    """The graphs share their temporary memory: give the largest first, and have each leave its result outside it."""
    stream, pool = torch.get_device_module(device).Stream(device), torch.cuda.graph_pool_handle()
    replays: list[Run] = []
    collecting = gc.isenabled()
    gc.disable()  # A collection could unload a kernel or free a graph, which would spoil the capture.
    try:
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            for run in runs:
                run()  # cuBLAS loads its kernels and allocates on first use, which it cannot do under capture.
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
                replays.append(graph.replay)
    finally:
        if collecting:
            gc.enable()
    for replay in replays:
        replay()  # The first one uploads the graph.
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return replays
