"""What the device tells the host about steps, with no Python between them and no waiting."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adamk.artifact.helpers import COUNTER_THREADS, STOPPED, CounterArguments
from adamk.runtime.device.helper_kernels import Helpers
from adamk.runtime.plugins.pool import borrow

_KERNEL_STEPS, _ENGINE_STEPS, _FAULT = range(3)


@dataclass(frozen=True)
class Share:
    """Steps that have run, the engine's warm-up included."""

    kernel_steps: int
    engine_steps: int

    def since(self, earlier: "Share") -> "Share":
        return Share(self.kernel_steps - earlier.kernel_steps, self.engine_steps - earlier.engine_steps)

    def __str__(self) -> str:
        steps = self.kernel_steps + self.engine_steps
        return f"{self.kernel_steps:,} of {steps:,} steps ({self.kernel_steps / max(steps, 1):.1%})"


class StepCounters:
    """Words in pinned host memory, which the device writes as part of each step, and so of each CUDA graph.

    Reading them calls no CUDA: it is safe during a capture, and still works once a failed assertion has ended the
    context. A helper kernel writes a megakernel step's words in one launch; without `helpers`, PyTorch takes three.
    """

    def __init__(self, device: torch.device, helpers: Helpers | None = None) -> None:
        self.device = device
        self._on_gpu = device.type == "cuda"
        self._helper = helpers.load(helpers.info.counters, 0) if helpers and helpers.info.counters else None
        with torch.inference_mode(False):
            self._steps = torch.zeros((), dtype=torch.int64, device=device)
            counts = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=self._on_gpu)
            fault = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu)
        words = [*counts, *fault]
        self._host = [word.numpy() for word in words]
        # With unified addressing, the device reaches pinned memory at the host's address.
        self._device = [borrow(word.data_ptr(), word.shape, word.stride(), word.dtype, device) for word in words]

    def count_engine_step(self) -> None:
        self._device[_ENGINE_STEPS].add_(1)

    def count_kernel_step(self, fault: Tensor) -> None:
        """On a GPU, nothing runs that is queued behind a fault."""
        if self._helper:
            arguments = CounterArguments(*[0] * len(CounterArguments._fields))._replace(
                fault=fault.data_ptr(),
                steps=self._steps.data_ptr(),
                host_steps=self._device[_KERNEL_STEPS].data_ptr(),
                host_fault=self._device[_FAULT].data_ptr(),
            )
            self._helper.launch(1, COUNTER_THREADS, arguments)
            return
        self._device[_KERNEL_STEPS].add_(1)
        torch.add(fault, 0, out=self._device[_FAULT])  # A kernel, which a graph starts sooner than a copy.
        if self._on_gpu:
            torch._assert_async(fault == 0, STOPPED)

    @property
    def share(self) -> Share:
        return Share(int(self._host[_KERNEL_STEPS]), int(self._host[_ENGINE_STEPS]))

    @property
    def fault(self) -> int:
        return int(self._host[_FAULT])
