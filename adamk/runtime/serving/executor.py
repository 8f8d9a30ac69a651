"""Queues the scheduler's steps on the device, and never waits for it but in `PendingStep.wait`.

Each sequence's newest token stays on the device: in its row while the batch is unchanged, else parked in its seat. So
a step of an unchanged batch uploads nothing, and if all its rows are greedy it is one launch and one small download.

A round of speculation is queued whole: any draft model's steps, and then the step that verifies. Every row draws the
token that plain decoding would draw there, and the scheduler keeps those that the draft foresaw. Rejected rows lie past
the sequence's length, and are never read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adamk.runtime.device.megakernel import NOT_FINITE
from adamk.runtime.device.streams import download, upload, upload_into
from adamk.runtime.eager.batch import Row
from adamk.runtime.runner import Kernel, ModelRunner
from adamk.runtime.serving.api import Logprobs
from adamk.runtime.serving.draft_model import DraftModel
from adamk.runtime.serving.sampler import Sampler, is_greedy
from adamk.runtime.serving.scheduler import Step
from adamk.runtime.serving.sequences import SequenceState
from adamk.runtime.serving.speculation import ON_DEVICE


@dataclass(frozen=True)
class _Drafted:
    """What a draft model's steps will leave on the host."""

    model: DraftModel
    tokens: Tensor
    faults: Tensor

    def fill(self, drafts: Sequence[list[int]]) -> None:
        if self.faults.any():
            self.model.check()
        tokens = iter(self.tokens.tolist())
        for draft in drafts:
            draft[:] = [next(tokens) if token == ON_DEVICE else token for token in draft]


@dataclass(frozen=True)
class PendingStep:
    """A step that has been queued, and where its results will land."""

    step: Step
    done: Any
    tokens: Tensor
    logprobs: Sequence[Tensor] = ()
    """The chosen tokens', then the likeliest tokens' and their ids."""
    kernel: Kernel | None = None
    drafted: _Drafted | None = None

    def wait(self) -> tuple[list[int], list[Logprobs | None]]:
        """A token and its log probabilities for each row. Raises if the device has failed."""
        self.done.synchronize()
        if self.drafted:
            self.drafted.fill(self.step.drafts)
        tokens = self.tokens.tolist()
        if self.kernel and NOT_FINITE in tokens:
            self.kernel.check()  # A fault looks the same, and has an error of its own.
        if not self.logprobs:
            return tokens, [None] * len(tokens)
        reports: list[Logprobs | None] = []
        for sequence, chosen, top, ids in zip(
            self.step.owners, *(part.tolist() for part in self.logprobs), strict=True
        ):
            count = sequence.request.sampling.logprobs
            reports.append(None if count is None else Logprobs(chosen[0], tuple(zip(ids, top, strict=True))[:count]))
        return tokens, reports


@dataclass(frozen=True)
class _Seating:
    """The sequences of a decode step, with views of the buffers that are cut to their rows."""

    sequences: Sequence[SequenceState]
    pages: int
    batch: int
    greedy: bool
    logprobs: int | None
    seats: Tensor
    tokens: Tensor
    lengths: Tensor
    tables: Tensor
    logits: Tensor
    chosen: Tensor


class Executor:
    def __init__(self, runner: ModelRunner, draft: DraftModel | None = None) -> None:
        seats, self._device, self._width = runner.capacity.rows, runner.cache.device, runner.row_pages
        self.runner = runner
        self.draft = draft
        self.steps = dict.fromkeys(runner.kernels, 0)
        """How many decode steps each batch size has run."""
        self.depth = 2 if self._device.type == "cuda" else 1
        """The most steps worth having in flight. On a CPU, a launch does the work itself."""
        self._sampler = Sampler(
            max([seats, *runner.tree_rows]), runner.artifact.graph.vocabulary, self._device, runner.helpers
        )
        self._backend = torch.get_device_module(self._device)
        self._parked = torch.zeros(seats, dtype=torch.int32, device=self._device)
        self._rows = torch.zeros(seats * (2 + self._width), dtype=torch.int32, device=self._device)
        self._seating: _Seating | None = None
        self._after_round = False

    def launch(self, step: Step) -> PendingStep:
        if step.rows:
            return self._launch_prefill(step)
        return self._launch_round(step) if step.drafts else self._launch_decode(step)

    def _launch_prefill(self, step: Step) -> PendingStep:
        sequences = step.sequences
        logits = self.runner.prefill.forward(step.rows)[: len(sequences)]
        self._park()  # now, as a seat that the last step used may be one of these sequences'
        chosen, tokens = torch.zeros((2, len(sequences)), dtype=torch.int32, device=self._device)
        if sequences:
            seats = self._sampler.begin(sequences)
            self._sampler.sample(sequences, seats, logits.contiguous(), chosen, tokens)
            self._parked[seats] = tokens
        return self._pending(step, logits, chosen, _most_logprobs(sequences), None)

    def _launch_decode(self, step: Step) -> PendingStep:
        seating = self._seating
        if seating is None or seating.sequences != step.sequences or seating.pages != _pages(step.sequences):
            self._park()
            self._restore_seats(step.sequences)
            seating = self._seating = self._seat(step.sequences)
        kernel = self.runner.kernels[seating.batch]
        kernel.step(seating.tokens, seating.lengths, seating.tables, advance=True)
        if not seating.greedy:
            self._sampler.sample(step.sequences, seating.seats, seating.logits, seating.chosen, seating.tokens)
        self.steps[seating.batch] += 1
        return self._pending(step, seating.logits, seating.chosen, seating.logprobs, kernel)

    def _launch_round(self, step: Step) -> PendingStep:
        self._seating, self._after_round, owners = None, True, step.owners
        chains = zip(step.sequences, step.drafts, strict=True)
        rows = [Row([sequence.tokens[-1], *draft], sequence.length - 2, sequence.pages) for sequence, draft in chains]
        counts = {it: len(draft) for it, draft in zip(step.sequences, step.drafts, strict=True) if ON_DEVICE in draft}
        tokens = self.draft.draft(counts) if self.draft and counts else None  # first, so that the device has work
        inputs, batch, drafted = self.runner.inputs(rows), self.runner.batch_for(len(owners), tree=True), None
        if tokens is not None:
            places = np.flatnonzero([token == ON_DEVICE for row in rows for token in row.tokens])
            inputs.tokens[upload(places, self._device)] = tokens.clamp_(max=self.runner.artifact.graph.vocabulary - 1)
        kernel = self.runner.queue(inputs, batch)
        logits, chosen = kernel.logits[: len(owners)], kernel.next_tokens[: len(owners)]
        if not all(is_greedy(sequence.request) for sequence in step.sequences):
            seats = self._sampler.begin(step.sequences, step.drafts, inputs.tokens)
            self._sampler.sample(owners, seats, logits, chosen, torch.empty_like(chosen))
        if self.draft and tokens is not None:
            drafted = _Drafted(self.draft, download(tokens), download(self.draft.faults()))
        self.steps[batch] += 1
        return replace(self._pending(step, logits, chosen, _most_logprobs(step.sequences), kernel), drafted=drafted)

    def _restore_seats(self, sequences: Sequence[SequenceState]) -> None:
        """A round leaves them out of date. A sequence with a token still on the device has been prefilled since."""
        if self._after_round and (known := [it for it in sequences if it.launched == len(it.tokens) + 1]):
            newest = np.array([sequence.tokens[-1] for sequence in known], dtype=np.int32)
            self._parked[self._sampler.begin(known)] = upload(newest, self._device)
        self._after_round = False

    def _park(self) -> None:
        if self._seating:
            self._parked[self._seating.seats] = self._seating.tokens
            self._seating = None

    def _seat(self, sequences: Sequence[SequenceState]) -> _Seating:
        count = len(sequences)
        rows = np.zeros(count * (2 + self._width), dtype=np.int32)
        rows[:count] = [sequence.seat for sequence in sequences]
        rows[count : 2 * count] = [sequence.length - 1 for sequence in sequences]
        for table, sequence in zip(rows[2 * count :].reshape(count, -1), sequences, strict=True):
            table[: len(sequence.pages)] = sequence.pages
        upload_into(self._rows, rows)
        seats = self._rows[:count]
        batch = self.runner.batch_for(count)
        return _Seating(
            sequences=sequences,
            pages=_pages(sequences),
            batch=batch,
            greedy=all(is_greedy(sequence.request) for sequence in sequences),
            logprobs=_most_logprobs(sequences),
            seats=seats,
            tokens=self._parked.index_select(0, seats),
            lengths=self._rows[count : 2 * count],
            tables=self._rows[2 * count : len(rows)].view(count, -1),
            logits=self.runner.kernels[batch].logits[:count],
            chosen=self.runner.kernels[batch].next_tokens[:count],
        )

    def _pending(
        self, step: Step, logits: Tensor, chosen: Tensor, top: int | None, kernel: Kernel | None
    ) -> PendingStep:
        reports = []
        if top is not None:
            logprobs = logits.log_softmax(-1)
            own = logprobs.gather(-1, chosen.clamp(min=0).long()[:, None])
            reports = [download(part) for part in (own, *logprobs.topk(min(max(top, 1), logits.shape[-1])))]
        tokens = download(chosen)
        done = self._backend.Event()
        done.record()
        return PendingStep(step, done, tokens, reports, kernel)


def _pages(sequences: Sequence[SequenceState]) -> int:
    return sum(len(sequence.pages) for sequence in sequences)


def _most_logprobs(sequences: Sequence[SequenceState]) -> int | None:
    return max(
        (count for sequence in sequences if (count := sequence.request.sampling.logprobs) is not None), default=None
    )
