"""The quickest way to take some rows through the model: which launches, and whether prefill would be quicker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MOST_CHAINED_STEPS = 2
"""The prompts that go through the kernel are short: each row reads its sequence's whole cache."""
CHAIN_HOST_MS = 0.2
"""Assumed, as `Routes.host_ms`."""

TreeMs = Callable[[int, int, int], float]
"""By the rows of a step with trees, the sequences that those belong to, and the tokens in the longest."""


class Launch(NamedTuple):
    size: int
    """Of the kernel."""
    rows: int


@dataclass(frozen=True)
class Routes:
    sizes: Sequence[int]
    """The rows of the kernels, and then of any wide passes. Ascending."""
    tree_sizes: Sequence[int]
    """Those that take trees."""
    step_ms: Callable[[int, int], float]
    """By a size, and the tokens in the longest row."""
    prefill_ms: float = 0
    """For a pass of a few tokens."""
    budget_ms: float | None = None
    """What the SLO leaves for a step."""
    tree_ms: TreeMs | None = None
    """Without it, a tree is taken to be as slow as a batch that fills its kernel."""
    cached_ms: float = 0
    """What each cached token adds to `prefill_ms`."""
    host_ms: float = 0
    """What the host takes to put a step with chains together. A device that is decoding does not wait for that."""

    @property
    def most_tree_rows(self) -> int:
        return max(self.tree_sizes, default=0)

    def launches(self, plain: int, context: int, trees: Sequence[int] = ()) -> list[Launch]:
        """For trees of so many rows, none of which is split, and then for `plain` rows that see no other."""
        counts: list[int] = []
        for rows in trees:
            if counts and counts[-1] + rows <= self.most_tree_rows:
                counts[-1] += rows
            else:
                counts.append(rows)
        if counts:
            beside = min(plain, self.most_tree_rows - counts[-1])
            counts[-1], plain = counts[-1] + beside, plain - beside
        ways = (self._in_steps_of(size, plain) for size in self.sizes)
        rest = min(ways, key=lambda way: (self._ms(way, context), len(way)))
        return [*(_smallest(self.tree_sizes, rows) for rows in counts), *rest]

    def ms(self, plain: int, context: int, trees: Sequence[int] = ()) -> float:
        return self._ms(self.launches(plain, context, trees), context)

    def chain_room(self, tokens: int, beside: int, context: int, prompts: int = 1, cached: int = 0) -> int:
        """How many of so many tokens a step should take `beside` its other rows. 0 if prefill is quicker.

        They belong to so many `prompts`, which have so many `cached` tokens in all.
        """
        room = self.most_tree_rows - beside
        if not self.prefill_ms or not 0 < tokens <= _MOST_CHAINED_STEPS * room:
            return 0
        chains = [min(room, left) for left in range(tokens, 0, -room)]
        added_ms = sum(self._chains_ms(rows, prompts, beside, context) - self.ms(beside, context) for rows in chains)
        return room if added_ms + self.host_ms * (not beside) < self.prefill_ms + cached * self.cached_ms else 0

    def _chains_ms(self, rows: int, prompts: int, beside: int, context: int) -> float:
        if self.tree_ms and rows > 1:
            return self.tree_ms(rows + beside, min(prompts, rows) + beside, context)
        return self.ms(beside, context, [rows])

    def _in_steps_of(self, size: int, rows: int) -> list[Launch]:
        full, rest = divmod(rows, size)
        return [Launch(size, size)] * full + [_smallest(self.sizes, rest)] * (rest > 0)

    def _ms(self, launches: Sequence[Launch], context: int) -> float:
        return sum(self.step_ms(launch.size, context) for launch in launches)


def _smallest(sizes: Sequence[int], rows: int) -> Launch:
    return Launch(next(size for size in sizes if size >= rows), rows)
