"""The worker processes' jobs, which need no torch: schedules worth measuring, and simulations of measured ones."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import log
from random import Random
from typing import cast

from adamk.errors import InputError
from adamk.ir.layout import Layouts
from adamk.ir.schedule import Ring, Schedule
from adamk.passes.fuse import fuse
from adamk.passes.search.costs import Costs, Timings
from adamk.passes.search.searcher import Searcher
from adamk.passes.search.simulate import Simulation
from adamk.passes.smem import solve
from adamk.spec import GpuSpec, Target
from adamk.tune.measurements import Measurement

_RANKED, _RINGS, _BLENDS = 40, 80, 100
_BLEND_MARGIN = 1.03
"""Changes that are each predicted to cost less than this are also tried several at a time."""


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    choices: Mapping[str, int]
    predicted_ms: float

    @property
    def key(self) -> tuple[tuple[str, int], ...]:
        return tuple(sorted(self.choices.items()))

    def changes(self, base: "Candidate") -> dict[str, int]:
        return {name: value for name, value in self.choices.items() if base.choices.get(name) != value}


@dataclass(frozen=True)
class Space:
    """A model's schedules on a target, as one cost model sees them."""

    layouts: Layouts
    target: Target
    costs: Costs
    beam_width: int

    def variants(self, batch: int) -> list[list[Candidate]]:
        """For each range of contexts that a build would have: the search's pick, then the best that it scored."""
        searcher = self._searcher()
        return [
            self._scored([winner.schedule, *self._best(searcher, batch, winner.schedule.context)])
            for winner in searcher.variants(batch)
        ]

    def best(self, batch: int, context: int) -> list[Candidate]:
        return self._scored(self._best(self._searcher(), batch, context))

    def neighbours(self, centre: Candidate) -> list[Candidate]:
        return self._scored(self._searcher().neighbours(centre.schedule))

    def around(self, centre: Candidate) -> list[Candidate]:
        """Its neighbours, and blends of them: a small budget can try many changes only several at a time."""
        searcher, schedule, random = self._searcher(), centre.schedule, Random(0)
        near = self._scored(searcher.neighbours(schedule))
        cheap = [each.changes(centre) for each in near if each.predicted_ms < _BLEND_MARGIN * centre.predicted_ms]
        blends = []
        for _ in range(_BLENDS if len(cheap) > 1 else 0):
            choices = dict(centre.choices)
            for change in random.sample(cheap, random.randint(2, min(len(cheap), 4))):
                choices |= change
            with suppress(InputError):  # changes that fit alone may not fit together
                blends.append(searcher.from_choices(schedule.batch, schedule.context, choices))
        return near + self._scored(blends)

    def _searcher(self) -> Searcher:
        return Searcher(self.layouts, self.target, self.costs, beam_width=self.beam_width)

    def _best(self, searcher: Searcher, batch: int, context: int) -> Sequence[Schedule]:
        """The first few, which are near copies, and then the best with each other ring."""
        ranked = [scored.schedule for scored in searcher.ranked(batch, context)]
        first, rings = ranked[:_RANKED], dict[Ring, Schedule]()
        for schedule in ranked:
            rings.setdefault(schedule.ring, schedule)
        return first + [schedule for schedule in rings.values() if schedule not in first][:_RINGS]

    def _scored(self, schedules: Iterable[Schedule]) -> list[Candidate]:
        bulk = self.target.gpu.code_path == "bulk"
        return [
            Candidate(each, each.choices, round(Simulation(each, each.context, bulk).predict_ms(self.costs), 6))
            for each in schedules
        ]


@dataclass(frozen=True)
class Replay:
    gpu: GpuSpec
    simulations: tuple[Simulation, ...]


def lower(measurements: Sequence[Measurement]) -> Replay:
    """They share their shape and target."""
    target = measurements[0].target
    searcher = Searcher(solve(fuse(measurements[0].shape.graph()), target), target, Costs(target.gpu, Timings()))
    batch, bulk = target.batch_sizes[0], target.gpu.code_path == "bulk"
    simulations = (
        Simulation(searcher.from_choices(batch, target.max_context, each.choices), each.length, bulk)
        for each in measurements
    )
    return Replay(target.gpu, tuple(simulations))


def log_predictions(settings: Sequence[Timings], replay: Replay) -> list[list[float]]:
    """[simulations, settings]. A setting is played only if it differs from the first in a timing that is used."""
    first, *others = settings
    costs = [Costs(replay.gpu, timings) for timings in others]
    changes = [{name for name, value in vars(each).items() if value != getattr(first, name)} for each in others]
    table = []
    for simulation in replay.simulations:
        watched = _Watched(first)
        usual = simulation.predict_ms(Costs(replay.gpu, cast(Timings, watched)))
        times = (
            usual if changed.isdisjoint(watched.used) else simulation.predict_ms(each)
            for each, changed in zip(costs, changes, strict=True)
        )
        table.append([log(ms) for ms in (usual, *times)])
    return table


class _Watched:
    """Stands for timings, and notes which are read."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self.used: set[str] = set()

    def __getattr__(self, name: str) -> object:
        self.used.add(name)
        setattr(self, name, value := getattr(self._timings, name))
        return value
