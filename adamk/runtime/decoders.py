"""Decode steps: by the megakernel on a GPU, by the interpreter on a CPU."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from adamk.artifact.kernel import KernelInfo
from adamk.errors import CheckError
from adamk.runtime.eager.batch import Row

NOT_FINITE = -1
"""Stands in for the token where a logit is NaN or infinite."""


class Prefill(Protocol):
    """An `Interpreter`, or a team of ranks that each have one."""

    def forward(self, rows: Sequence[Row]) -> Tensor: ...

    def expert_choices(self) -> Tensor: ...


class Decoder(Protocol):
    """Each row holds one token. Rows may differ in length, and the caller keeps them within their pages."""

    def step(self, rows: Sequence[Row]) -> Tensor:
        """One step's float32 logits, `[rows, vocabulary]`."""

    def run(self, rows: Sequence[Row], steps: int) -> Iterator[list[int]]:
        """Greedy steps, each giving a token for every row. The caller may leave at any step, and must at NOT_FINITE."""


class Kernel(Protocol):
    """What decoding needs of a `Megakernel`."""

    @property
    def logits(self) -> Tensor: ...

    @property
    def next_tokens(self) -> Tensor: ...

    def step(self, tokens: Tensor, lengths: Tensor, tables: Tensor, advance: bool = False) -> None: ...

    def check(self) -> None: ...

    def reset(self) -> None: ...


def greedy(logits: Tensor) -> list[int]:
    return torch.where(logits.isfinite().all(-1), logits.argmax(-1), NOT_FINITE).tolist()


class InterpretedDecoder:
    def __init__(self, interpreter: Prefill) -> None:
        self._interpreter = interpreter

    def step(self, rows: Sequence[Row]) -> Tensor:
        return self._interpreter.forward(rows)

    def run(self, rows: Sequence[Row], steps: int) -> Iterator[list[int]]:
        for _ in range(steps):
            tokens = greedy(self.step(rows))
            yield tokens
            rows = [Row([token], row.end, row.pages) for row, token in zip(rows, tokens, strict=True)]


class KernelDecoder:
    def __init__(
        self, variants: Sequence[KernelInfo], bind: Callable[[KernelInfo], Kernel], device: torch.device
    ) -> None:
        self._kernels = [(info, bind(info)) for info in sorted(variants, key=lambda v: (v.batch, v.max_context))]
        self._device = device

    def step(self, rows: Sequence[Row]) -> Tensor:
        kernel, inputs = self._prepare(rows, 1)
        kernel.step(*inputs)
        _check(kernel)
        return kernel.logits[: len(rows)].clone()

    def run(self, rows: Sequence[Row], steps: int) -> Iterator[list[int]]:
        """Keeps one step queued behind the one that it waits for, so the GPU never waits for the host."""
        kernel, inputs = self._prepare(rows, steps)
        backend = torch.get_device_module(self._device)
        landed = torch.empty((2, len(rows)), dtype=torch.int32, pin_memory=self._device.type == "cuda")
        events = [backend.Event(), backend.Event()]

        def queue(step: int) -> None:
            if step < steps:
                kernel.step(*inputs, advance=True)
                landed[step % 2].copy_(kernel.next_tokens[: len(rows)], non_blocking=True)
                events[step % 2].record(backend.current_stream(self._device))

        queue(0)
        for step in range(steps):
            queue(step + 1)
            events[step % 2].synchronize()
            tokens = landed[step % 2].tolist()
            if NOT_FINITE in tokens:
                _check(kernel)  # A fault looks the same, and has an error of its own.
            yield tokens

    def _prepare(self, rows: Sequence[Row], steps: int) -> tuple[Kernel, tuple[Tensor, Tensor, Tensor]]:
        """The smallest variant that holds the rows to their last step, and its tokens, lengths and tables."""
        longest = max(row.start for row in rows) + steps
        info, kernel = next(
            (info, kernel) for info, kernel in self._kernels if info.batch >= len(rows) and info.max_context >= longest
        )
        width = -(-info.max_context // info.page_tokens)
        tokens, lengths, tables = (
            torch.tensor(values, dtype=torch.int32, device=self._device)
            for values in (
                [row.tokens[0] for row in rows],
                [row.end for row in rows],
                [[*row.pages, *[0] * width][:width] for row in rows],
            )
        )
        return kernel, (tokens, lengths, tables)


def _check(kernel: Kernel) -> None:
    try:
        kernel.check()
    except CheckError:
        kernel.reset()  # A fault would otherwise fail every later request, too.
        raise
