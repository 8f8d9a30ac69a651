"""Queues the scheduler's steps on the device, and waits for it only in `PendingStep.wait` and for masked drafts.

Each sequence's newest token stays on the device: in its row while the batch is unchanged, else parked in its seat. So
a step of an unchanged batch uploads nothing, and if all its rows are greedy it is one launch and one small download.

A round of speculation is queued whole: any draft model's steps, the step that verifies, and the choice of the rows that
are kept. It too leaves all that the next step needs in the seats.

A mixed step has the rows of beam searches or the chains of short prompts beside those of decoding sequences. Its inputs
are put together on the device, and may take several launches.

Every kind of step is a pass of the model and then a draw. Masks are made between the two, while the pass runs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import isnan
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from adamk.artifact.kernel import NOT_FINITE
from adamk.runtime.device.streams import download, upload, upload_into
from adamk.runtime.runner import Kernel, ModelRunner, StepInputs
from adamk.runtime.serving.api import Logprobs
from adamk.runtime.serving.beam.frontier import Frontier, candidates_of
from adamk.runtime.serving.draft_model import DraftModel
from adamk.runtime.serving.launcher import Launcher, Scored
from adamk.runtime.serving.logprobs import PendingLogprobs
from adamk.runtime.serving.masks import Masker
from adamk.runtime.serving.rounds import Round, Seats
from adamk.runtime.serving.sampler import Sampler, is_greedy
from adamk.scheduling.rows import Row
from adamk.scheduling.sequences import SequenceState
from adamk.scheduling.speculation import ON_DEVICE
from adamk.scheduling.steps import Step

_Found = Mapping[SequenceState, Sequence[Tensor]]
"""For each beam search, what `Frontier.advance` gave."""


@dataclass(frozen=True)
class PendingStep:
    """A step that has been queued, and where its results will land."""

    step: Step
    done: Any
    tokens: Tensor
    """One for each row. In a round, each sequence's count of kept tokens follows, and then its `draft`'s faults."""
    logprobs: PendingLogprobs | None = None
    kernels: Sequence[Kernel] = ()
    found: _Found = field(default_factory=dict)
    draft: DraftModel | None = None
    prompt_logprobs: PendingLogprobs | None = None

    def wait(self) -> tuple[list[int], list[Logprobs | None]]:
        """A token and its log probabilities for each row. Raises if the device has failed."""
        self.done.synchronize()
        tokens = self.tokens.tolist()
        if count := len(self.step.drafts):
            rows = len(self.step.owners)
            tokens, after = tokens[:rows], tokens[rows:]
            self.step.kept.extend(after[:count])
            if self.draft and any(after[count:]):
                self.draft.check()
        self.step.candidates.update((search, list(map(candidates_of, own))) for search, own in self.found.items())
        if NOT_FINITE in tokens or any(isnan(own[0][0].score) for own in self.step.candidates.values()):
            for kernel in self.kernels:
                kernel.check()  # A fault looks the same, and has an error of its own.
        if self.prompt_logprobs and self.step.scoring:
            counts = [self.step.scoring.request.sampling.prompt_logprobs] * len(self.prompt_logprobs.chosen)
            self.step.prompt_logprobs.extend(filter(None, self.prompt_logprobs.read(counts)))
        if not self.logprobs:
            return tokens, [None] * len(tokens)
        return tokens, self.logprobs.read([sequence.request.sampling.logprobs for sequence in self.step.owners])


_Pass = tuple[Tensor, Callable[[Tensor], PendingStep]]
"""The logits that a queued pass will give, and what queues the rest of its step, drawing from those or from a copy."""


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
    def __init__(
        self, runner: ModelRunner, launcher: Launcher, score: Callable[[Row], Tensor], draft: DraftModel | None = None
    ) -> None:
        """`score` is as in `PromptScorer`."""
        seats, self._device, self._width = runner.capacity.rows, runner.cache.device, runner.table_width
        self.runner = runner
        self.draft = draft
        self.launcher = launcher
        self.steps = dict.fromkeys(launcher.kernels, 0)
        """How many decode steps each batch size has run."""
        self.depth = 2 if self._device.type == "cuda" else 1
        """The most steps worth having in flight. On a CPU, a launch does the work itself."""
        vocabulary, forks = runner.artifact.graph.vocabulary, max(runner.tree_rows, default=0)
        self._sampler = Sampler(seats, vocabulary, self._device, runner.helpers, forks)
        self._masker = Masker(max(seats, forks), vocabulary, self._device)
        self._backend = torch.get_device_module(self._device)
        self._seated = Seats(seats, self._sampler, self._device)
        self._parked = self._seated.newest
        self._rows = torch.zeros(seats * (2 + self._width), dtype=torch.int32, device=self._device)
        self._seating: _Seating | None = None
        self._score = score
        self._frontiers: WeakKeyDictionary[SequenceState, Frontier] = WeakKeyDictionary()

    def launch(self, step: Step) -> PendingStep:
        """For a step without grammars."""
        logits, draw = self._launch_pass(step)
        return draw(logits)

    def launch_masked(self, step: Step) -> Callable[[], PendingStep]:
        """Queues the pass, and gives what queues the draw. Call that once all earlier steps have landed, and before
        the next launch."""
        logits, draw = self._launch_pass(step)
        return lambda: draw(self._masker.masked(step, logits))

    def _launch_pass(self, step: Step) -> _Pass:
        if step.rows:
            return self._launch_prefill(step)
        if step.chains or step.searches:
            return self._launch_mixed(step)
        return self._launch_round(step) if step.drafts else self._launch_decode(step)

    def _launch_prefill(self, step: Step) -> _Pass:
        sequences = step.sequences
        if step.scoring:
            logits, scores = self._scored(step.scoring, step.rows[0])
        else:
            logits, scores = self.runner.prefill.forward(step.rows), None
        logits = logits[: len(sequences)]
        self._park()  # now, as a seat that the last step used may be one of these sequences'
        if any(sequence.replayed for sequence in sequences):
            logits = logits.clone()  # Its beams go through prefill too.
        chosen, tokens = torch.zeros((2, len(sequences)), dtype=torch.int32, device=self._device)
        found = self._begin_searches(sequences, Scored(logits, chosen))

        def draw(allowed: Tensor) -> PendingStep:
            if len(found) < len(sequences):
                seats = self._sampler.begin(sequences)
                self._sampler.sample(sequences, seats, allowed.contiguous(), chosen, tokens)
                self._parked[seats] = tokens
            pending = self._pending(step, logits, chosen, _most_logprobs(sequences), found=found)
            return replace(pending, prompt_logprobs=scores)

        return logits, draw

    def _scored(self, sequence: SequenceState, row: Row) -> tuple[Tensor, PendingLogprobs]:
        """The logits of the row's last token, and the log probabilities of the prompt's tokens after its first."""
        logits, following = self._score(row), sequence.context[row.start + 1 : row.end + 1]
        tokens, top = (
            upload(np.array(following, dtype=np.int64), self._device),
            sequence.request.sampling.prompt_logprobs,
        )
        return logits[-1:], PendingLogprobs.of(logits[: len(following)], tokens, top or 0)

    def _launch_mixed(self, step: Step) -> _Pass:
        sequences, ending = step.sequences, sum(not row.following for row in step.chains)
        decoding, starting = sequences[: len(sequences) - ending], sequences[len(sequences) - ending :]
        self._park()
        parts = [self._frontiers[search].inputs() for search in step.searches]
        parts += [self._newest_tokens(decoding, step)] if decoding else []
        parts += [self.runner.inputs(step.chains)] if step.chains else []
        context = max([*(it.length - 1 for it in (*sequences, *step.searches)), *(row.end for row in step.chains)])
        scored, sizes = self.launcher.queue(parts, context)
        for size in sizes:
            self.steps[size] += 1
        found = {it: self._frontiers[it].advance(*own) for it, own in zip(step.searches, scored, strict=False)}

        drawing = scored[len(step.searches) :] or [Scored(*(tensor[:0] for tensor in scored[0]))]
        if step.chains:
            last = upload(np.cumsum([len(row.tokens) for row in step.chains])[:ending] - 1, self._device)
            drawing[-1] = Scored(*(tensor[last] for tensor in drawing[-1]))
            found |= self._begin_searches(starting, drawing[-1])
        logits, chosen = map(torch.cat, zip(*drawing, strict=True))

        def draw(allowed: Tensor) -> PendingStep:
            if any(not sequence.ranking for sequence in sequences):
                if starting:
                    self._sampler.begin(starting)
                seats, tokens = self._seats(sequences), torch.empty_like(chosen)
                self._sampler.sample(sequences, seats, allowed, chosen, tokens)
                self._parked[seats] = tokens
            kernels = [self.launcher.kernels[size] for size in dict.fromkeys(sizes)]
            return self._pending(step, logits, chosen, _most_logprobs(sequences), kernels, found)

        return logits, draw

    def _newest_tokens(self, sequences: Sequence[SequenceState], step: Step) -> StepInputs:
        inputs = self.runner.inputs([it.row_at(it.length - 2, [0]) for it in sequences])
        self._seated.add_leads(inputs.lengths, step)
        return inputs._replace(tokens=self._parked[self._seats(sequences)])

    def _seats(self, sequences: Sequence[SequenceState]) -> Tensor:
        return upload(np.array([sequence.seat for sequence in sequences], dtype=np.int32), self._device)

    def _begin_searches(self, sequences: Sequence[SequenceState], prompts: Scored) -> dict[SequenceState, list[Tensor]]:
        """For those of `sequences` that are beam searches. `prompts` has a row for each of them all."""
        found = {}
        for row, sequence in enumerate(sequences):
            if ranking := sequence.ranking:
                request = sequence.request
                nodes = self._sampler.nodes_of(request.tree) if request.tree else None
                tables = self.runner.cache.tables(sequence)
                frontier = Frontier(request, tables, nodes, self.runner, sequence.seat)
                self._frontiers[sequence] = frontier
                if sequence.replayed:
                    found[sequence] = frontier.advance(frontier.replay(ranking.beams))
                else:
                    found[sequence] = frontier.advance(*(tensor[row : row + 1] for tensor in prompts))
        return found

    def _launch_decode(self, step: Step) -> _Pass:
        seating = self._seating
        if seating is None or seating.sequences != step.sequences or seating.pages != _pages(step.sequences):
            self._park()
            seating = self._seating = self._seat(step.sequences)
            self._seated.add_leads(seating.lengths, step)
        kernel = self.runner.kernels[seating.batch]
        seats = seating.seats if self.runner.cache.recurrent else None
        kernel.step(seating.tokens, seating.lengths, seating.tables, advance=True, seats=seats)
        self.steps[seating.batch] += 1
        return seating.logits, partial(self._draw_seated, step, seating, kernel)

    def _draw_seated(self, step: Step, seating: _Seating, kernel: Kernel, allowed: Tensor) -> PendingStep:
        if not seating.greedy:
            self._sampler.sample(step.sequences, seating.seats, allowed, seating.chosen, seating.tokens)
        return self._pending(step, seating.logits, seating.chosen, seating.logprobs, [kernel])

    def _launch_round(self, step: Step) -> _Pass:
        self._park()
        owners, head = step.owners, self.draft and self.draft.head
        round_, arrived = Round(step, self.runner, self._seated, head.mask_token if head else 0), None
        if draft := self.draft if round_.counts else None:
            round_.take(guesses := draft.draft(round_))
            if any(sequence.request.matcher for sequence in round_.counts):
                guesses, arrived = download(guesses), self._backend.Event()
                arrived.record()
        kernel = self.runner.queue(round_.inputs, batch := self.runner.batch_for(len(owners), tree=True))
        logits, chosen = kernel.logits[: len(owners)], kernel.next_tokens[: len(owners)]
        self.steps[batch] += 1
        if arrived:  # The masks need the drafts. The device goes on to verify them meanwhile.
            arrived.synchronize()
            tokens = iter(guesses.tolist())
            for own in step.drafts:
                own[:] = [next(tokens) if token == ON_DEVICE else token for token in own]

        def draw(allowed: Tensor) -> PendingStep:
            if forked := not _kernel_decides(step.sequences):
                self._sampler.sample(owners, round_.fork(), allowed, chosen, torch.empty_like(chosen))
            lasts, kept = round_.accept(chosen, forked)
            kernel.replay(lasts)
            after = [kept.int(), *(draft.faults() if draft else ())]
            pending = self._pending(step, logits, chosen, _most_logprobs(step.sequences), [kernel], after=after)
            if draft:
                draft.follow(round_, chosen, lasts)
            return replace(pending, draft=draft)

        return logits, draw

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
            self.runner.write_tables(sequence, table)
        upload_into(self._rows, rows)
        seats = self._rows[:count]
        batch = self.runner.batch_for(count)
        return _Seating(
            sequences=sequences,
            pages=_pages(sequences),
            batch=batch,
            greedy=_kernel_decides(sequences),
            logprobs=_most_logprobs(sequences),
            seats=seats,
            tokens=self._parked.index_select(0, seats),
            lengths=self._rows[count : 2 * count],
            tables=self._rows[2 * count : len(rows)].view(count, -1),
            logits=self.runner.kernels[batch].logits[:count],
            chosen=self.runner.kernels[batch].next_tokens[:count],
        )

    def _pending(
        self,
        step: Step,
        logits: Tensor,
        chosen: Tensor,
        top: int | None,
        kernels: Sequence[Kernel] = (),
        found: _Found | None = None,
        after: Sequence[Tensor] = (),
    ) -> PendingStep:
        reports = None if top is None else PendingLogprobs.of(logits, chosen, top)
        tokens = download(torch.cat([chosen, *after]) if after else chosen)
        found = {search: list(map(download, own)) for search, own in (found or {}).items()}
        done = self._backend.Event()
        done.record()
        return PendingStep(step, done, tokens, reports, kernels, found)


def _kernel_decides(sequences: Sequence[SequenceState]) -> bool:
    return all(is_greedy(sequence.request) and not sequence.request.matcher for sequence in sequences)


def _pages(sequences: Sequence[SequenceState]) -> int:
    return sum(len(sequence.pages) for sequence in sequences)


def _most_logprobs(sequences: Sequence[SequenceState]) -> int | None:
    return max(
        (count for sequence in sequences if (count := sequence.request.sampling.logprobs) is not None), default=None
    )
