"""Drafts from a smaller model, queued on the device ahead of the step that verifies them.

Its KV cache has its target's page numbers, and is filled only when a sequence is drafted for. It draws with the
request's own seed and settings, so where the two models nearly agree they draw the same token.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adamk.graph.heads import DraftHead
from adamk.runtime.device.streams import upload
from adamk.runtime.runner import ModelRunner, OwnKernel, StepInputs
from adamk.runtime.serving.rounds import Round, newest_position
from adamk.runtime.serving.sampler import NEVER
from adamk.scheduling.rows import Row
from adamk.scheduling.sequences import SequenceState
from adamk.scheduling.speculation import FIRST_ROWS, ON_DEVICE


class DraftModel:
    """A smaller model or a draft head."""

    head: DraftHead | None = None

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self._device = runner, runner.cache.device
        self._kernels = [kernel for kernel in runner.kernels.values() if isinstance(kernel, OwnKernel)]

    def draft(self, round_: Round) -> Tensor:
        """The tokens of `round_.counts`, end to end. It never waits for the device."""
        raise NotImplementedError

    def follow(self, round_: Round, chosen: Tensor, lasts: Tensor) -> None:
        """Call once a round that it drafted for is queued, with each row's draw and each sequence's last kept row.

        It can then draft again before that round has landed.
        """
        raise NotImplementedError

    def faults(self) -> list[Tensor]:
        """If one is not 0, `check` raises."""
        return [kernel.fault[None] for kernel in self._kernels]

    def check(self) -> None:
        for kernel in self._kernels:
            self.runner.check(kernel)

    @staticmethod
    def _text(sequence: SequenceState, start: int) -> list[int]:
        """Up to the token before its newest. The host has those, unless the sequence is ahead."""
        prompt, end = sequence.request.prompt, newest_position(sequence)
        return [*prompt[start:], *sequence.tokens[max(start - len(prompt), 0) : end - len(prompt)]]

    @staticmethod
    def _longest_first(round_: Round) -> list[SequenceState]:
        """So the drafts that go on are always a step's first rows."""
        return sorted(round_.counts, key=round_.counts.__getitem__, reverse=True)

    def _drawn(self, round_: Round, owners: Sequence[SequenceState], places: Tensor, logits: Tensor) -> Tensor:
        """From logits over its target's vocabulary."""
        chosen = torch.zeros(len(logits), dtype=torch.int32, device=self._device)
        round_.sampler.sample(owners, places, logits, chosen, tokens := torch.empty_like(chosen))
        return tokens

    def _end_to_end(self, drawn: Tensor, rows: Sequence[SequenceState], counts: dict[SequenceState, int]) -> Tensor:
        """From `[depth, row]`."""
        places = [at * len(rows) + rows.index(each) for each, count in counts.items() for at in range(count)]
        return drawn.flatten()[upload(np.array(places), self._device)]


class SmallerModel(DraftModel):
    """Its first step takes a sequence's last two tokens, as it lacks both after a round in which all were kept."""

    def __init__(self, runner: ModelRunner, seats: int) -> None:
        super().__init__(runner)
        self._last_token = runner.artifact.graph.vocabulary - 1
        self._before = torch.zeros(seats, dtype=torch.int32, device=self._device)
        """By seat, the token before the newest, as the last round left it."""

    def draft(self, round_: Round) -> Tensor:
        runner, counts, sequences = self.runner, round_.counts, self._longest_first(round_)
        rows = round_.firsts(sequences)
        seats, most = round_.layout.owners[rows], round_.sampler.vocabulary - 1
        kernel = runner.queue(self._first_inputs(round_, sequences, rows, seats))
        places = None if round_.is_guessed_greedily else round_.sampler.fork(sequences, seats)
        lengths, tables = round_.inputs.lengths[rows].add_(1), round_.inputs.tables[rows]
        tokens, drawn = torch.zeros_like(lengths), list[Tensor]()
        for depth in range(counts[sequences[0]]):
            live = sum(counts[sequence] > depth for sequence in sequences)
            own = slice(live) if depth else slice(FIRST_ROWS - 1, FIRST_ROWS * live, FIRST_ROWS)
            if depth:
                kernel = runner.kernels[runner.batch_for(live)]
                kernel.step(tokens[own], lengths[own], tables[own], advance=True)
            if places is not None:
                logits = functional.pad(kernel.logits[own], (0, most - self._last_token), value=NEVER).contiguous()
                tokens[:live] = self._drawn(round_, sequences[:live], places[:live], logits)
            elif not depth:
                torch.clamp(kernel.next_tokens[own], min=0, out=tokens)
            drawn.append(tokens.clamp(max=most))
        return self._end_to_end(torch.stack(drawn), sequences, counts)

    def follow(self, round_: Round, chosen: Tensor, lasts: Tensor) -> None:
        self._before[round_.layout.seats] = round_.inputs.tokens[lasts]

    def _first_inputs(
        self, round_: Round, sequences: Sequence[SequenceState], rows: Tensor, seats: Tensor
    ) -> StepInputs:
        before = [ON_DEVICE if it in round_.step.ahead else self._caught_up(it) for it in sequences]
        pairs = zip(sequences, before, strict=True)
        inputs = self.runner.inputs([Row([token, 0], newest_position(it) - 1, it.pages) for it, token in pairs])
        tokens = inputs.tokens.view(-1, FIRST_ROWS)
        tokens[:, 1] = round_.inputs.tokens[rows]
        if round_.leads is not None:
            assert inputs.tree
            tokens[:, 0] = torch.where(tokens[:, 0] == ON_DEVICE, self._before[seats], tokens[:, 0])
            leads = round_.leads[rows][:, None]
            for counted in (inputs.lengths, inputs.tree.slots):
                counted.view(-1, FIRST_ROWS).add_(leads)
        tokens.clamp_(max=self._last_token)
        return inputs

    def _caught_up(self, sequence: SequenceState) -> int:
        """Gives the token before the newest. Those before it that the cache lacks go through prefill now."""
        start = min(sequence.drafted, newest_position(sequence) - 1)
        *lacking, before = (min(token, self._last_token) for token in self._text(sequence, start))
        if lacking:
            self.runner.fill(Row(lacking, start, sequence.pages, following=FIRST_ROWS))
        return before
