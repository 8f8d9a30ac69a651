"""Drafts from a request's own text: where its last tokens came before, what followed them may follow again."""

from collections.abc import Iterator, Sequence

import numpy as np

from adamk.scheduling.acceptance import Acceptance

_PRIOR = (0.0, 0.2, 0.35, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8)
"""How often a match of each length goes on, before the request has shown otherwise. Longer ones count as the last."""
_LONGEST = len(_PRIOR) - 1


class Lookup:
    """Every token shows whether the match would have predicted it, drafted or not. So learning costs no step.

    It knows one request only: what it learnt from another would show in the timing.
    """

    def __init__(self, prompt: Sequence[int], max_tokens: int) -> None:
        self._text = np.empty(len(prompt) + max_tokens, np.int32)
        self._text[: len(prompt)] = prompt
        self._start = self._length = len(prompt)
        self._next = self._matched = 0  # where the earlier text goes on, and how many tokens before that agree
        self._by_length = list(map(Acceptance, _PRIOR))
        self._search()

    def follow(self, tokens: Sequence[int]) -> None:
        """`tokens` are all the new ones so far."""
        for token in tokens[self._length - self._start :]:
            matched = self._matched
            hit = bool(matched and self._text[self._next] == token)
            self._by_length[matched].note(hit)
            self._text[self._length] = token
            self._length += 1
            if hit:
                self._next, self._matched = self._next + 1, min(matched + 1, _LONGEST)
            else:
                self._search()

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Tokens without end, each with the chance that it is right if those before it are."""
        matched, ahead = self._matched, 0
        while matched:
            # A match that reaches the end of the text repeats itself.
            token = int(self._text[self._next + ahead % (self._length - self._next)])
            yield token, self._by_length[matched].chance
            matched, ahead = min(matched + 1, _LONGEST), ahead + 1

    def _search(self) -> None:
        """The latest of the longest matches."""
        text, self._matched = self._text[: self._length], 0
        ends = np.flatnonzero(text[:-1] == text[-1])
        while len(ends):
            self._next, self._matched = int(ends[-1]) + 1, self._matched + 1
            if self._matched == _LONGEST:
                break
            ends = ends[(ends >= self._matched) & (text[ends - self._matched] == text[-1 - self._matched])]
