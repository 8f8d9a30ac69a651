"""Times a step that runs again and again, and the reading of the device's memory, which is its limit."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from itertools import pairwise
from statistics import median
from time import perf_counter

import torch

from adamk.passes.codegen.nvrtc import compile_cubin
from adamk.runtime.device.cuda import Function

Step = Callable[[], object]

_GPU_SAMPLES, _GPU_STEPS_A_SAMPLE, _GPU_WARM_UP = 7, 20, 20
_CPU_SAMPLES = 5
_DISPLACING_BYTES = 256 * 2**20
_THREADS, _LOADS, _LOAD_BYTES = 256, 8, 16
_BLOCK_BYTES = _THREADS * _LOADS * _LOAD_BYTES
# Far more than the last cache holds, and on a GPU long enough to hide a launch's ramp and tail.
_GPU_BUFFER_BYTES, _CPU_BUFFER_BYTES = 8 << 30, 256 << 20


def displace_l2(device: torch.device) -> None:
    """Fills a card's L2 with other data.

    On an H100 a small model's step settles at one of several times, up to 5% apart, until something does so.
    """
    if device.type == "cuda":
        torch.zeros(_DISPLACING_BYTES // 4, device=device).sum()


def median_ms(step: Step, device: torch.device) -> float:
    if device.type == "cuda":
        # An event costs the stream a microsecond or two, so several steps share one.
        return median(_on_gpu(step, device, _GPU_SAMPLES, _GPU_STEPS_A_SAMPLE))
    return median(_on_cpu(step, _CPU_SAMPLES))


def brief_ms(step: Step, device: torch.device, total_ms: float) -> float:
    """As `median_ms`, in about `total_ms`, but with at least one step a sample."""
    if device.type != "cuda":
        return median(_on_cpu(step, 1))
    (rough_ms,) = _on_gpu(step, device, 1, 1, warm_up=1)
    steps = max(round(total_ms / (_GPU_SAMPLES + 2) / rough_ms), 1)
    return median(_on_gpu(step, device, _GPU_SAMPLES, steps, warm_up=2 * steps))


def each_ms(step: Step, device: torch.device, steps: int) -> list[float]:
    """Every step's own time, for percentiles."""
    return _on_gpu(step, device, steps, 1) if device.type == "cuda" else _on_cpu(step, steps)


def _on_gpu(step: Step, device: torch.device, samples: int, steps: int, warm_up: int = _GPU_WARM_UP) -> list[float]:
    with torch.cuda.device(device):
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]  # type: ignore[no-untyped-call]
        # The warm-up also fills the queue, so the card never waits for the host between two marks.
        for _ in range(warm_up):
            step()
        marks[0].record()
        for mark in marks[1:]:
            for _ in range(steps):
                step()
            mark.record()
        marks[-1].synchronize()
    return [start.elapsed_time(end) / steps for start, end in pairwise(marks)]


def _on_cpu(step: Step, samples: int) -> list[float]:
    marks = []
    for _ in range(samples + 1):
        step()
        marks.append(perf_counter())
    return [(end - start) * 1e3 for start, end in pairwise(marks)]


@dataclass(frozen=True)
class BaselineTime:
    name: str
    step_ms: float
    error: float


@dataclass(frozen=True)
class Baselines:
    times: tuple[BaselineTime, ...] = ()
    failures: tuple[str, ...] = ()
    """Why the others have no time."""


def read_bytes_per_ms(device: torch.device) -> float:
    if device.type != "cuda":
        data = torch.ones(_CPU_BUFFER_BYTES // 4)
        return data.nbytes / median_ms(data.sum, device)
    major, minor = torch.cuda.get_device_capability(device)
    kernel = Function(compile_reader(f"sm_{major}{minor}"), "read_all", device)
    blocks = min(_GPU_BUFFER_BYTES, torch.cuda.mem_get_info(device)[0] // 2) // _BLOCK_BYTES
    # Random, because zeros cost less power and can be read faster than weights.
    data = torch.randn(blocks * _BLOCK_BYTES // 4, dtype=torch.float32, device=device)
    sink = torch.zeros(1, dtype=torch.int32, device=device)
    return data.nbytes / median_ms(lambda: kernel.launch(blocks, _THREADS, [data.data_ptr(), sink.data_ptr()]), device)


def compile_reader(arch: str) -> bytes:
    source = files("adamk.measure").joinpath("read.cu").read_text(encoding="utf-8")
    return compile_cubin(f"constexpr int LOADS = {_LOADS};\n{source}", {}, arch).cubin
