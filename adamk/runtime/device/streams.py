"""Queues work without waiting for the device: copies to and from the host, and CUDA graphs."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WARM_BYTES = [1 << power for power in range(2, 19)]
_WARM_COPIES = 8


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return _staged(values, device).to(device, non_blocking=True, copy=True)


def upload_into(target: Tensor, values: NDArray[Any]) -> None:
    """Fills the start of a flat tensor."""
    target[: len(values)].copy_(_staged(values, target.device), non_blocking=True)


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
