"""Queues the scheduler's work on the device, and never waits for it but in `Flight.wait`.

Each request's newest token stays on the device: in its row while the batch is unchanged, else parked in its slot. So
a step of an unchanged batch uploads nothing, and if all its rows are greedy it is one launch and one small download.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adamk.runtime.decoders import NOT_FINITE, Kernel
from adamk.runtime.device.copies import download, upload, upload_into
from adamk.runtime.eager.batch import Row
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.serving.api import Logprobs
from adamk.runtime.serving.requests import Job
from adamk.runtime.serving.sampler import Sampler, is_greedy
from adamk.runtime.serving.scheduler import Work

_TIMED_STEPS, _TIMED_ROUNDS = 3, 2


@dataclass(frozen=True)
class Flight:
    """Work that has been queued, and where its results will land."""

    work: Work
    done: Any
    tokens: Tensor
    logprobs: Sequence[Tensor] = ()
    """The chosen tokens', then the likeliest tokens' and their ids."""
    kernel: Kernel | None = None

    def wait(self) -> tuple[list[int], list[Logprobs | None]]:
        """A token and its log probabilities for each job. Raises if the device has failed."""
        self.done.synchronize()
        tokens = self.tokens.tolist()
        if self.kernel and NOT_FINITE in tokens:
            self.kernel.check()  # A fault looks the same, and has an error of its own.
        if not self.logprobs:
            return tokens, [None] * len(tokens)
        reports: list[Logprobs | None] = []
        for job, chosen, top, ids in zip(self.work.jobs, *(part.tolist() for part in self.logprobs), strict=True):
            count = job.order.sampling.logprobs
            reports.append(None if count is None else Logprobs(chosen[0], tuple(zip(ids, top, strict=True))[:count]))
        return tokens, reports


@dataclass(frozen=True)
class _Seating:
    """The jobs of a decode step, with views of the buffers that are cut to their rows."""

    jobs: Sequence[Job]
    batch: int
    greedy: bool
    logprobs: int | None
    slots: Tensor
    tokens: Tensor
    lengths: Tensor
    tables: Tensor
    logits: Tensor
    chosen: Tensor


class Executor:
    def __init__(
        self,
        cache: PagedCache,
        kernels: Mapping[int, Kernel],
        prefill: Callable[[Sequence[Row]], Tensor],
        sampler: Sampler,
        slots: int,
        max_context: int,
    ) -> None:
        """`kernels` are by batch size."""
        self.cache = cache
        self.kernels = kernels
        self.steps = dict.fromkeys(sorted(kernels), 0)
        self._prefill = prefill
        self._sampler = sampler
        self._device = cache.device
        self._backend = torch.get_device_module(self._device)
        self._width = -(-max_context // cache.page_tokens)
        self._parked = torch.zeros(slots, dtype=torch.int32, device=self._device)
        self._rows = torch.zeros(slots * (2 + self._width), dtype=torch.int32, device=self._device)
        self._seating: _Seating | None = None

    def launch(self, work: Work) -> Flight:
        return self._launch_prefill(work) if work.rows else self._launch_step(work)

    def step_ms(self, batch: int, context: int) -> float:
        """Times a variant with every row at `context`. It overwrites pages, so call it before any is in use."""
        kernel = self.kernels[batch]
        tokens = torch.zeros(batch, dtype=torch.int32, device=self._device)
        pages = torch.arange(batch * self._width, dtype=torch.int32, device=self._device) % self.cache.pages
        inputs = tokens, tokens + context, pages.view(batch, -1)
        rounds = []
        for _ in range(_TIMED_ROUNDS):
            kernel.check()
            start = time.perf_counter()
            for _ in range(_TIMED_STEPS):
                kernel.step(*inputs)
            kernel.check()
            rounds.append(time.perf_counter() - start)
        return min(rounds) / _TIMED_STEPS * 1000

    def _launch_prefill(self, work: Work) -> Flight:
        jobs = work.jobs
        logits = self._prefill(work.rows)[: len(jobs)]
        self._park()  # now, as a slot that the last step used may be one of these jobs'
        chosen, tokens = torch.zeros((2, len(jobs)), dtype=torch.int32, device=self._device)
        if jobs:
            slots = upload(np.array([job.slot for job in jobs], dtype=np.int32), self._device)
            self._sampler.begin(jobs, slots)
            self._sampler.sample(jobs, slots, logits.contiguous(), chosen, tokens)
            self._parked[slots] = tokens
        return self._flight(work, logits, chosen, _most_logprobs(jobs), None)

    def _launch_step(self, work: Work) -> Flight:
        seating = self._seating
        if seating is None or seating.jobs != work.jobs:
            self._park()
            seating = self._seating = self._seat(work.jobs)
        kernel = self.kernels[seating.batch]
        kernel.step(seating.tokens, seating.lengths, seating.tables, advance=True)
        if not seating.greedy:
            self._sampler.sample(work.jobs, seating.slots, seating.logits, seating.chosen, seating.tokens)
        self.steps[seating.batch] += 1
        return self._flight(work, seating.logits, seating.chosen, seating.logprobs, kernel)

    def _park(self) -> None:
        if self._seating:
            self._parked[self._seating.slots] = self._seating.tokens
            self._seating = None

    def _seat(self, jobs: Sequence[Job]) -> _Seating:
        count = len(jobs)
        rows = np.zeros(count * (2 + self._width), dtype=np.int32)
        rows[:count] = [job.slot for job in jobs]
        rows[count : 2 * count] = [job.length - 1 for job in jobs]
        for table, job in zip(rows[2 * count :].reshape(count, -1), jobs, strict=True):
            table[: len(job.pages)] = job.pages
        upload_into(self._rows, rows)
        slots = self._rows[:count]
        batch = next(size for size in self.steps if size >= count)
        return _Seating(
            jobs=jobs,
            batch=batch,
            greedy=all(is_greedy(job.order) for job in jobs),
            logprobs=_most_logprobs(jobs),
            slots=slots,
            tokens=self._parked.index_select(0, slots),
            lengths=self._rows[count : 2 * count],
            tables=self._rows[2 * count : len(rows)].view(count, -1),
            logits=self.kernels[batch].logits[:count],
            chosen=self.kernels[batch].next_tokens[:count],
        )

    def _flight(self, work: Work, logits: Tensor, chosen: Tensor, top: int | None, kernel: Kernel | None) -> Flight:
        reports = []
        if top is not None:
            logprobs = logits.log_softmax(-1)
            own = logprobs.gather(-1, chosen.clamp(min=0).long()[:, None])
            reports = [download(part) for part in (own, *logprobs.topk(min(max(top, 1), logits.shape[-1])))]
        tokens = download(chosen)
        done = self._backend.Event()
        done.record()
        return Flight(work, done, tokens, reports, kernel)


def _most_logprobs(jobs: Sequence[Job]) -> int | None:
    return max((count for job in jobs if (count := job.order.sampling.logprobs) is not None), default=None)
