"""What the device tells the host about steps, with no Python between them and no waiting."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adamk.artifact.helpers import LEDGER_THREADS, STOPPED, LedgerArguments
from adamk.runtime.helpers import Helpers
from adamk.runtime.plugins.pool import borrow

_KERNEL_STEPS, _ENGINE_STEPS, _FAULT, _SOUND, _LOWEST_BY_ROW = range(5)


@dataclass(frozen=True)
class Share:
    """Steps that have run, the engine's warm-up included."""

    kernel_steps: int
    engine_steps: int

    def __str__(self) -> str:
        steps = self.kernel_steps + self.engine_steps
        return f"{self.kernel_steps:,} of {steps:,} steps ({self.kernel_steps / max(steps, 1):.1%})"


class Ledger:
    """Words in pinned host memory, which the device writes as part of each step, and so of each CUDA graph.

    Reading them calls no CUDA: it is safe during a capture, and still works once a failed assertion has ended the
    context. A helper kernel writes a megakernel step's words in one launch; without `helpers`, PyTorch takes four.
    """

    def __init__(self, device: torch.device, rows: int, helpers: Helpers | None = None) -> None:
        self._on_gpu = device.type == "cuda"
        self._helper = helpers.load(helpers.info.ledger, 0) if helpers and helpers.info.ledger else None
        with torch.inference_mode(False):
            self._steps = torch.zeros((), dtype=torch.int64, device=device)
            counts = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=self._on_gpu)
            status = torch.zeros(2 + rows, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu)
        status[1] = 1
        words = [*counts, status[0], status[1], status[2:]]
        self._host = [word.numpy() for word in words]
        # With unified addressing, the device reaches pinned memory at the host's address.
        self._device = [borrow(word.data_ptr(), word.shape, word.stride(), word.dtype, device) for word in words]

    def count_engine_step(self) -> None:
        self._device[_ENGINE_STEPS].add_(1)

    def count_kernel_step(self, fault: Tensor, next_tokens: Tensor, finite: bool) -> None:
        """On a GPU, nothing runs that is queued behind a fault, or behind logits that should be `finite` and are not.

        The kernel gives the token -1 for either.
        """
        if self._helper:
            arguments = LedgerArguments(
                fault=fault.data_ptr(),
                next_tokens=next_tokens.data_ptr(),
                rows=len(next_tokens),
                finite=finite,
                steps=self._steps.data_ptr(),
                host_steps=self._device[_KERNEL_STEPS].data_ptr(),
                host_fault=self._device[_FAULT].data_ptr(),
                host_sound=self._device[_SOUND].data_ptr(),
                host_lowest=self._device[_LOWEST_BY_ROW].data_ptr(),
            )
            self._helper.launch(1, LEDGER_THREADS, arguments)
            return
        self._device[_KERNEL_STEPS].add_(1)
        torch.add(fault, 0, out=self._device[_FAULT])  # A kernel, which a graph starts sooner than a copy.
        if finite:
            lowest = next_tokens[0] if len(next_tokens) == 1 else next_tokens.amin()
            sound = torch.bitwise_not(lowest, out=self._device[_SOUND])  # Only -1 gives 0.
        else:
            lowest = self._device[_LOWEST_BY_ROW][: len(next_tokens)]
            torch.minimum(lowest, next_tokens, out=lowest)
            sound = fault == 0
        if self._on_gpu:
            torch._assert_async(sound, STOPPED)

    def take_not_finite(self) -> bool:
        """Whether a step has let such logits pass since the last call."""
        if seen := bool(self._host[_LOWEST_BY_ROW].any()):
            self._host[_LOWEST_BY_ROW].fill(0)
        return seen

    @property
    def share(self) -> Share:
        return Share(int(self._host[_KERNEL_STEPS]), int(self._host[_ENGINE_STEPS]))

    @property
    def fault(self) -> int:
        return int(self._host[_FAULT])

    @property
    def failed(self) -> bool:
        return self.fault != 0 or not self._host[_SOUND]
