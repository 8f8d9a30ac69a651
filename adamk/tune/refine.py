"""Spends a budget of measurements on each variant, in rounds whose kernels compile side by side."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from statistics import median

from adamk.compiler import Progress
from adamk.errors import CheckError
from adamk.tune.lab import Entry, Lab, Trial
from adamk.tune.optimise import suggest
from adamk.tune.workers import Candidate, Space

_SMALLEST_ROUND, _LARGEST_ROUND = 5, 15
_FINALISTS, _FINAL_TURNS = 3, 3


@dataclass(frozen=True)
class Timed:
    choices: Mapping[str, int]
    predicted_ms: float
    measured_ms: float | None
    """None if it was discarded."""


@dataclass(frozen=True)
class Outcome:
    batch: int
    context: int
    pick: Timed
    """The search's own."""
    best: Timed
    candidates: tuple[Timed, ...]
    """All that passed their checks, in the order of their first measurement."""


def refine(lab: Lab, space: Space, budget: int, progress: Progress) -> list[Outcome]:
    progress.begin("search")
    batches = lab.pool.map(space.variants, space.target.batch_sizes)
    contests = [_Contest(lab, space, candidates) for variants in batches for candidates in variants]
    progress.end(f"variants: {len(contests)}")
    left = budget
    while left:
        progress.begin("measure")
        count = min(left, max(_SMALLEST_ROUND, min(ceil(left / 2), _LARGEST_ROUND)))
        left -= count
        moved = [contest for contest in contests if contest.has_new_leader()]
        for contest, more in zip(moved, lab.pool.map(space.around, [each.leader for each in moved]), strict=True):
            contest.widen(more)
        rounds = [contest.enter(count) for contest in contests]
        for contest, indices in zip(contests, rounds, strict=True):
            contest.measure(indices)
        progress.end(f"{sum(map(len, rounds))} candidates")
        if not any(rounds):
            break
    progress.begin("confirm")
    outcomes = [contest.settle() for contest in contests]
    progress.end("timed the search's picks and the fastest again")
    return outcomes


class _Contest:
    """One variant's candidates, of which the first is the search's pick."""

    def __init__(self, lab: Lab, space: Space, candidates: Iterable[Candidate]) -> None:
        self._lab, self._space = lab, space
        self._candidates = list({each.key: each for each in candidates}.values())
        self._entries: dict[int, Entry] = {}
        self._times: dict[int, float | None] = {}
        self._widened: list[Candidate] = []

    @property
    def leader(self) -> Candidate:
        return self._candidates[next(iter(self._ranking()), 0)]

    def has_new_leader(self) -> bool:
        return self.leader not in self._widened

    def widen(self, around_leader: Iterable[Candidate]) -> None:
        self._widened.append(self.leader)
        self._candidates = list({each.key: each for each in (*self._candidates, *around_leader)}.values())

    def enter(self, count: int) -> list[int]:
        candidates, graph = self._candidates, self._space.layouts.stages.graph
        choices, predicted = [each.choices for each in candidates], [each.predicted_ms for each in candidates]
        indices = suggest(choices, predicted, self._times, count)
        for index in indices:
            self._entries[index] = self._lab.enter(Trial(graph, self._space.target, candidates[index].schedule))
        return indices

    def measure(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._times[index] = self._time(index)

    def settle(self) -> Outcome:
        """The least of many noisy times flatters its candidate, so the finalists are timed afresh, by turns."""
        finalists: list[int] = []
        while not finalists and (ranking := self._ranking()):
            finalists = [index for index in ranking if index == 0 or index in ranking[:_FINALISTS]]
            turns: dict[int, list[float]] = {index: [] for index in finalists}
            for index in finalists * _FINAL_TURNS:
                if index not in finalists:
                    continue
                if (ms := self._time(index)) is None:
                    finalists.remove(index)
                else:
                    turns[index].append(ms)
            self._times |= {index: median(times) if index in finalists else None for index, times in turns.items()}
        schedule = self._candidates[0].schedule
        if not finalists:
            raise CheckError(
                f"No candidate for batch {schedule.batch} and context {schedule.context} passed its checks. "
                f"The last failure: {self._lab.discards[-1].reason}"
            )
        best = next(index for index in self._ranking() if index in finalists)
        passed = tuple(self._timed(index) for index, ms in self._times.items() if ms is not None)
        return Outcome(schedule.batch, schedule.context, self._timed(0), self._timed(best), passed)

    def _time(self, index: int) -> float | None:
        return self._lab.measure(self._entries[index], self._candidates[index].schedule.context)

    def _ranking(self) -> list[int]:
        return [index for _, index in sorted((ms, index) for index, ms in self._times.items() if ms is not None)]

    def _timed(self, index: int) -> Timed:
        return Timed(self._candidates[index].choices, self._candidates[index].predicted_ms, self._times[index])
