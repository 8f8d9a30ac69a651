"""How long a reply is likely to be. Most end well before their `max_tokens`."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from math import exp, inf, sqrt

from adamk.scheduling.sequences import SequenceState

_KEPT, _ENOUGH = 256, 32
"""How many of the latest replies count, and how many it takes to trust them: the short ones end first."""


class Replies:
    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=_KEPT)
        self._sorted: list[float] = []

    def note(self, tokens: int, complete: bool) -> None:
        """One that `max_tokens` has cut short might have gone on for ever."""
        self._latest.append(tokens if complete else inf)
        self._sorted = sorted(self._latest)

    def likely(self, sequence: SequenceState, share: float = 0.9) -> int:
        """The tokens still to come, if it outlasts that share of the replies that were longer than it is now."""
        lengths, request = self._sorted, sequence.request
        first = bisect_right(lengths, sequence.launched)
        rank = first + int(share * (len(lengths) - first))
        length = lengths[rank] if rank < len(lengths) >= _ENOUGH and _may_stop(sequence) else inf
        return int(min(length, request.max_tokens)) - sequence.launched

    def endings(self, sequences: Sequence[SequenceState]) -> list[int]:
        """For each, tokens still to come. Which will end first is not known, but rarely do so many take longer."""
        # About the 99th percentile of each order statistic, as a share of the distribution.
        count = len(sequences)
        shares = (1 - exp(-(rank + 2.3 * sqrt(rank) + 1.3) / (count - (rank - 1) / 2)) for rank in range(1, count + 1))
        return list(map(self.likely, sequences, shares))

    def fewest(self, sequence: SequenceState) -> int:
        """The tokens still to come, by the shortest of those replies."""
        lengths, request = self._sorted, sequence.request
        if not _may_stop(sequence):
            return request.max_tokens - sequence.launched
        first = bisect_right(lengths, sequence.launched)
        if len(lengths) - first < _ENOUGH or request.tree or request.matcher or request.search:
            return 1
        return int(min(lengths[first], request.max_tokens)) - sequence.launched


def _may_stop(sequence: SequenceState) -> bool:
    return bool(sequence.request.end_tokens or sequence.request.tree)
