"""Drafts from a smaller model, queued on the device ahead of the step that verifies them.

Its KV cache has its target's page numbers, and is filled only when a sequence is drafted for. It draws with the
request's own seed and settings, so where the two models nearly agree they draw the same token.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from adamk.graph.heads import DraftHead
from adamk.runtime.device.streams import upload
from adamk.runtime.runner import ModelRunner, OwnKernel
from adamk.runtime.serving.sampler import Sampler, is_greedy
from adamk.scheduling.rows import Row
from adamk.scheduling.sequences import SequenceState
from adamk.scheduling.speculation import FIRST_ROWS


class DraftModel:
    """A smaller model or a draft head."""

    head: DraftHead | None = None

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self._device = runner, runner.cache.device
        self._kernels = [kernel for kernel in runner.kernels.values() if isinstance(kernel, OwnKernel)]

    def draft(self, counts: dict[SequenceState, int]) -> Tensor:
        """That many tokens for each sequence, end to end. It never waits for the device."""
        raise NotImplementedError

    def follow(self, rows: Sequence[Row]) -> None:
        """Call once the step that verifies its drafts is queued, with those sequences' rows."""

    def faults(self) -> Tensor:
        """If one is not 0, `check` raises."""
        return torch.stack([kernel.fault for kernel in self._kernels])

    def check(self) -> None:
        for kernel in self._kernels:
            self.runner.check(kernel)

    @staticmethod
    def _text(sequence: SequenceState, start: int) -> list[int]:
        prompt = sequence.request.prompt
        return [*prompt[start:], *sequence.tokens[max(start - len(prompt), 0) :]]

    def _end_to_end(self, drawn: Tensor, rows: Sequence[SequenceState], counts: dict[SequenceState, int]) -> Tensor:
        """From `[depth, row]`."""
        places = [at * len(rows) + rows.index(each) for each, count in counts.items() for at in range(count)]
        return drawn.flatten()[upload(np.array(places), self._device)]


class SmallerModel(DraftModel):
    def __init__(self, runner: ModelRunner, seats: int) -> None:
        super().__init__(runner)
        self._vocabulary = runner.artifact.graph.vocabulary
        self._sampler = Sampler(seats, self._vocabulary, self._device, runner.helpers)

    def draft(self, counts: dict[SequenceState, int]) -> Tensor:
        sequences = sorted(counts, key=counts.__getitem__, reverse=True)  # so that those which go on are the first rows
        runner, greedy = self.runner, all(is_greedy(sequence.request) for sequence in sequences)
        rows = [self._caught_up(sequence) for sequence in sequences]
        kernel = runner.queue(runner.inputs(rows))
        last = upload(np.cumsum([len(row.tokens) for row in rows]) - 1, self._device)
        tokens, lengths, tables, *_ = runner.inputs([Row([0], row.end, row.pages) for row in rows])
        if greedy:
            torch.clamp(kernel.next_tokens[last], min=0, out=tokens)
        else:
            seats = self._sampler.begin(sequences)
            self._sampler.sample(sequences, seats, kernel.logits[last], kernel.next_tokens[last], tokens)
        drawn = [tokens.clone()]
        for depth in range(1, counts[sequences[0]]):
            live = sum(counts[sequence] > depth for sequence in sequences)
            kernel = runner.kernels[runner.batch_for(live)]
            kernel.step(tokens[:live], lengths[:live], tables[:live], advance=True)
            if not greedy:
                self._sampler.sample(
                    sequences[:live], seats[:live], kernel.logits[:live], kernel.next_tokens[:live], tokens[:live]
                )
            drawn.append(tokens.clone())
        return self._end_to_end(torch.stack(drawn), sequences, counts)

    def _caught_up(self, sequence: SequenceState) -> Row:
        """The tokens that its cache lacks. All but the last few go through prefill now."""
        start = sequence.drafted
        tokens = [min(token, self._vocabulary - 1) for token in self._text(sequence, start)]
        if len(tokens) <= FIRST_ROWS:
            return Row(tokens, start, sequence.pages)
        self.runner.fill(Row(tokens[:-1], start, sequence.pages, following=1))
        return Row(tokens[-1:], start + len(tokens) - 1, sequence.pages)
