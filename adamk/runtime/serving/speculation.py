"""Decides which drafted tokens a step verifies, if any."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import inf

from adamk.runtime.serving.lookup import Lookup
from adamk.runtime.serving.sequences import SequenceState

ROUND_MS = 0.2
"""How long the device waits for the host between two rounds. Plain steps are queued ahead, and cost no such wait."""
_LEAST_CHANCE = 0.05
"""A less likely token is not worth its row, even a spare one: in a mixture, each row reads its own experts."""


@dataclass(frozen=True)
class Speculation:
    sizes: Sequence[int]
    """The rows of the kernels that verify drafts, ascending."""
    step_ms: Callable[[int, int], float]
    """By the rows of a step, and the tokens in the longest."""
    tokens: int | None = None
    """Drafts this many for each sequence, where it has a draft and the step has rows, whatever that costs."""
    budget_ms: float | None = None
    """What the SLO leaves for a step. A sequence without a draft waits for the whole round."""

    def drafts(self, sequences: Sequence[SequenceState], room: Sequence[int]) -> list[list[int]]:
        """For each sequence at most its `room` of tokens, or no list at all if a plain step is better."""
        spare = self.sizes[-1] - len(sequences)
        if spare <= 0:
            return []
        guesses = [
            list(islice(self._likely(sequence), min(most, self.tokens or spare)))
            for sequence, most in zip(sequences, room, strict=True)
        ]
        # Each token's chance counts those before it, so the likeliest of all make up the starts of the drafts.
        ranked = sorted((-chance, at, owner) for owner, own in enumerate(guesses) for at, (_, chance) in enumerate(own))
        count = spare if self.tokens or not ranked else self._best_count(sequences, [-each[0] for each in ranked])
        taken = Counter(owner for *_, owner in ranked[:count])
        return [[token for token, _ in own[: taken[owner]]] for owner, own in enumerate(guesses)] if taken else []

    def _best_count(self, sequences: Sequence[SequenceState], chances: Sequence[float]) -> int:
        """The number of drafted tokens that gives the most tokens a second."""
        rows, longest = len(sequences), max(sequence.length for sequence in sequences)
        best, count = rows / self.step_ms(rows, longest), 0
        for size in (size for size in self.sizes if size > rows):
            round_ms = self.step_ms(size, longest) + ROUND_MS
            rate = (rows + sum(chances[: size - rows])) / round_ms
            if rate > best and round_ms <= (self.budget_ms or inf):
                best, count = rate, size - rows
        return count

    def _likely(self, sequence: SequenceState) -> Iterator[tuple[int, float]]:
        """Tokens, each with the chance that all up to it are right. None ends the output: no row need follow that."""
        chance = 1.0
        for token, own in _forced(sequence) if sequence.request.tree else _looked_up(sequence):
            chance *= own
            if token in sequence.request.end_tokens or (chance < _LEAST_CHANCE and not self.tokens):
                return
            yield token, chance


def _looked_up(sequence: SequenceState) -> Iterator[tuple[int, float]]:
    sequence.lookup = sequence.lookup or Lookup(sequence.request.prompt, sequence.request.max_tokens)
    sequence.lookup.follow(sequence.tokens)
    return sequence.lookup.guesses()


def _forced(sequence: SequenceState) -> Iterator[tuple[int, float]]:
    """Where the allowed outputs leave no choice, the draft is certain."""
    assert sequence.request.tree
    return ((token, 1.0) for token in sequence.request.tree.forced(sequence.node))
