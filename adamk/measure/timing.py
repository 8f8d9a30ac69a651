"""Times a step that runs again and again with nothing in between."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from time import perf_counter

import torch

Step = Callable[[], object]

_GPU_SAMPLES, _GPU_STEPS_A_SAMPLE, _GPU_WARM_UP = 7, 20, 20
_CPU_SAMPLES = 5
_DISPLACING_BYTES = 256 * 2**20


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
