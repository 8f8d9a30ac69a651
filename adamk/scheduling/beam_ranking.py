"""The host's record of a beam search: the tokens of the beams, and the best outputs that have ended.

The rules are those of transformers. Of a step's candidates, twice the width are looked at. Those that end count if they
are among the first `width`, and the first `width` that do not end are the next beams.
"""

from collections.abc import Sequence
from math import inf, isnan
from typing import NamedTuple

from adamk.scheduling.events import Ranked
from adamk.scheduling.parameters import Beam


class Candidate(NamedTuple):
    parent: int
    """The beam that it continues."""
    token: int
    ends: bool
    score: float
    """Minus infinity where there were too few candidates, and NaN where a beam's logits were not finite."""


class Path(NamedTuple):
    tokens: tuple[int, ...]
    score: float


class Ranking:
    def __init__(self, beam: Beam, max_tokens: int, end_tokens: frozenset[int], has_choices: bool) -> None:
        self._beam, self._max_tokens, self._end_tokens, self._has_choices = beam, max_tokens, end_tokens, has_choices
        self.depth = 0
        self.steps = -1
        """After the prompt's."""
        self.beams = [Path((), 0)]
        """Best first, as the device has them."""
        self.best: list[Ranked] = []

    @property
    def is_complete(self) -> bool:
        """No beam is left that could still enter the ranking. A score only falls as its beam grows."""
        if not self.beams:
            return True
        kindest = self._max_tokens if self._beam.length_penalty > 0 else self.depth + 1
        full = len(self.best) == self._beam.width
        return full and self._penalised(self.beams[0].score, kindest) <= self.best[-1].score

    def add(self, depths: Sequence[Sequence[Candidate]]) -> bool:
        """Takes a step's candidates, best first at each depth that it scored. False if its logits were not finite."""
        self.steps += 1
        for candidates in depths:
            if self.is_complete:
                break
            if isnan(candidates[0].score):
                return False
            self._deepen(candidates)
        return True

    def _deepen(self, candidates: Sequence[Candidate]) -> None:
        self.depth += 1
        width, beams = self._beam.width, list[Path]()
        for place, (parent, token, ends, score) in enumerate(candidates):
            if score == -inf:
                break
            if not ends and len(beams) < width:
                beams.append(Path((*self.beams[parent].tokens, token), score))
            elif ends and place < width:
                self.best.append(self._ranked(self.beams[parent].tokens, token, self._penalised(score, self.depth)))
        self.beams = beams
        self.best = sorted(self.best, key=lambda ranked: -ranked.score)[:width]

    def _ranked(self, tokens: tuple[int, ...], last: int, score: float) -> Ranked:
        if last in self._end_tokens:
            return Ranked(tokens, score, "stop", last)
        return Ranked((*tokens, last), score, "stop" if self._has_choices else "length")

    def _penalised(self, score: float, tokens: int) -> float:
        return score / float(tokens**self._beam.length_penalty)
