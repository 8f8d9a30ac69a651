"""A round of speculation on the device: its rows, and which of them are kept.

Every row draws the token that plain decoding would draw there, and counts if the draft foresaw all that was drawn
before it. The device works that out itself, and leaves each sequence's newest token, its sampler's state and the number
of kept tokens in its seat. So the next step can be queued before the host knows any of them. Rejected rows lie past the
sequence's length, and are never read.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamk.runtime.device.streams import upload
from adamk.runtime.runner import ModelRunner
from adamk.runtime.serving.masks import UNMASKED
from adamk.runtime.serving.sampler import Sampler, is_greedy
from adamk.scheduling.sequences import SequenceState
from adamk.scheduling.speculation import ON_DEVICE
from adamk.scheduling.steps import Step

_NO_SEAT = -1
"""In `Seats.kept`, a last place that stays 0."""
_LAYOUTS = 8


class Chain(NamedTuple):
    """A sequence's rows: its newest token, and then its draft."""

    seat: int
    rows: int
    is_modelled: bool
    is_ahead: bool
    """As in `Step.ahead`."""


class Layout(NamedTuple):
    """A round's indices, as int64 on the device. They are the same from round to round while its chains are."""

    seats: Tensor
    firsts: Tensor
    chains: Tensor
    """Those three are by sequence. The last has all its rows, and repeats the last of them to fill the width."""
    rows: Tensor
    owners: Tensor
    depths: Tensor
    lasts: Tensor
    leads: Tensor
    blocks: Tensor
    """By row: its number, its seat, its place in its chain, that chain's last row, its place in `Seats.kept`, and a bit
    for each other row of its chain."""
    guesses: Tensor
    """The rows whose tokens a draft model gives."""

    @classmethod
    def of(cls, chains: Sequence[Chain], device: torch.device) -> "Layout":
        seats, sizes, modelled, ahead = (np.array(column, np.int64) for column in zip(*chains, strict=True))
        firsts, rows, own = np.cumsum(sizes) - sizes, np.arange(sizes.sum()), np.repeat(range(len(chains)), sizes)
        depths, lasts = rows - firsts[own], firsts + sizes - 1
        grid = np.minimum(firsts[:, None] + np.arange(sizes.max()), lasts[:, None])
        bits = np.int64(1) << rows
        by_row = rows, seats[own], depths, lasts[own], np.where(ahead, seats, _NO_SEAT)[own]
        blocks, guesses = np.bitwise_or.reduceat(bits, firsts)[own] ^ bits, np.flatnonzero(depths * modelled[own])
        arrays: list[NDArray[np.int64]] = [seats, firsts, grid, *by_row, blocks, guesses]
        parts = torch.split(upload(np.concatenate(arrays, axis=None), device), [array.size for array in arrays])
        return cls(*(part.view(array.shape) for part, array in zip(parts, arrays, strict=True)))


class Seats:
    """What a step leaves on the device for the next."""

    def __init__(self, count: int, sampler: Sampler, device: torch.device) -> None:
        self.sampler = sampler
        self.newest = torch.zeros(count, dtype=torch.int32, device=device)
        self.kept = torch.zeros(count + 1, dtype=torch.int64, device=device)
        """The drafted tokens that a seat's last round kept."""
        self.layout = lru_cache(_LAYOUTS)(partial(Layout.of, device=device))

    def add_leads(self, lengths: Tensor, step: Step) -> None:
        """To the host's lengths of the step's first sequences: the tokens that only the device knows of."""
        if step.ahead:
            places = [it.seat if it in step.ahead else _NO_SEAT for it in step.sequences[: len(lengths)]]
            lengths.add_(self.kept[upload(np.array(places), self.kept.device)])


class Round:
    """Making it queues the inputs of the step that verifies. A draft model's tokens are `filler` until `take`."""

    def __init__(self, step: Step, runner: ModelRunner, seats: Seats, filler: int) -> None:
        self.step, self.sampler, self._seats = step, seats.sampler, seats
        drafts = dict(zip(step.sequences, step.drafts, strict=True))
        self.counts = {sequence: len(draft) for sequence, draft in drafts.items() if ON_DEVICE in draft}
        """The tokens that a draft model is to give."""
        rows = []
        for sequence, draft in drafts.items():
            tokens = [sequence.tokens[-1] if sequence.tokens else 0, *draft]
            tokens = [filler if token == ON_DEVICE else token for token in tokens]
            rows.append(sequence.row_at(newest_position(sequence), tokens))
        self.inputs = inputs = runner.inputs(rows)
        assert inputs.tree
        self.positions = inputs.tree.slots
        self.leads: Tensor | None = None
        """For each row, how far it lies beyond where the host has it."""
        if step.ahead:
            self.leads = seats.kept[self.layout.leads]
            inputs.lengths.add_(self.leads)
            self.positions.add_(self.leads)
        if any(sequence.launched > len(sequence.tokens) + 1 for sequence in drafts):
            inputs.tokens[self.layout.firsts] = seats.newest[self.layout.seats]

    @cached_property
    def layout(self) -> Layout:
        drafts = zip(self.step.sequences, self.step.drafts, strict=True)
        return self._seats.layout(
            tuple(Chain(it.seat, 1 + len(draft), it in self.counts, it in self.step.ahead) for it, draft in drafts)
        )

    @property
    def is_guessed_greedily(self) -> bool:
        return all(is_greedy(sequence.request) for sequence in self.counts)

    def firsts(self, sequences: Sequence[SequenceState]) -> Tensor:
        """The rows of their newest tokens."""
        owners = self.step.owners
        return upload(np.array([owners.index(sequence) for sequence in sequences]), self.positions.device)

    def take(self, guesses: Tensor) -> None:
        """A draft model's tokens, end to end."""
        self.inputs.tokens[self.layout.guesses] = guesses

    def fork(self) -> Tensor:
        """A place in the sampler for each row, as if the tokens up to it had been drawn."""
        step, layout = self.step, self.layout
        places = self.sampler.fork(step.sequences, layout.owners)
        self.sampler.skip(step.sequences, step.drafts, layout.depths, self.inputs.tokens)
        return places

    def accept(self, chosen: Tensor, forked: bool) -> tuple[Tensor, Tensor]:
        """Moves each sequence on. Gives its last row that counts, and the number of drafted tokens that it keeps."""
        layout, seats = self.layout, self._seats
        wrong = chosen != self.inputs.tokens.roll(-1)
        if any(UNMASKED in draft for draft in self.step.drafts):
            following = [token for draft in self.step.drafts for token in (*draft, 0)]
            wrong |= upload(np.array(following) == UNMASKED, wrong.device)
        lasts = torch.where(wrong, layout.rows, layout.lasts)[layout.chains].amin(1)
        seats.kept[layout.seats] = kept = lasts - layout.firsts
        seats.newest[layout.seats] = chosen[lasts].clamp_(min=0)
        if forked:
            self.sampler.join(self.step.sequences, layout.seats, lasts)
        return lasts, kept


def newest_position(sequence: SequenceState) -> int:
    """In a step that has been planned. One that is ahead lies further on."""
    return sequence.length - 2
