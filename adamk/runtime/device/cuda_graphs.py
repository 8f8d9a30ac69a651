"""Records work as CUDA graphs, so that it costs one launch."""

import gc
from collections.abc import Callable, Sequence

import torch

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
