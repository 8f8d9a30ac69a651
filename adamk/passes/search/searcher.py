"""Finds the fastest schedules for a deployment, as far as the simulator can tell."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from adamk.artifact.plan import Candidate
from adamk.errors import InputError
from adamk.ir.choices import Pins
from adamk.ir.dag_dialect import dag_mlir
from adamk.ir.layout import Layouts
from adamk.ir.schedule import Schedule, Winner, phase_name
from adamk.passes.search.costs import Costs
from adamk.passes.search.simulate import Simulation, timeline
from adamk.passes.search.space import QUEUE, ROLES, Point, Space
from adamk.spec import Target

BEAM_WIDTH = 4
RUNNERS_UP = 8
_MAIN_CHOICES = (
    "page_bytes", "pages", "in_flight", "prefetch_pages", "loader_warps", "consumer_warps", "attention_splits",
    "arrangement",
)  # fmt: skip
RANGE_ENDS = (2048, 512, 128)
"""Where a range of contexts may end, below `max_context`."""
RANGE_GAIN = 1.015
"""What a shorter range's own schedule must gain, to be worth its code and its compile time."""


@dataclass(frozen=True)
class Scored:
    predicted_ms: float
    schedule: Schedule


class Searcher:
    def __init__(self, layouts: Layouts, target: Target, costs: Costs, beam_width: int = BEAM_WIDTH) -> None:
        self._layouts, self._target, self._costs, self._width = layouts, target, costs, beam_width
        self._spaces: dict[tuple[int, int], Space] = {}

    def ranked(self, batch: int, context: int) -> list[Scored]:
        """Every candidate that the search scored, best first."""
        space = self._space(batch, context)
        return [Scored(ms, space.schedule(point)) for point, ms in self._search(space, space.seeds()).items()]

    def variants(self, batch: int) -> list[Winner]:
        """A winner for each range of contexts, shortest first. Each search starts from the best of the next longer."""
        space = self._space(batch, self._target.max_context)
        scores = self._search(space, space.seeds())
        winners, longer = [self._winner(space, scores)], next(iter(scores))
        for context in (end for end in RANGE_ENDS if 2 * end <= self._target.max_context):
            space = self._space(batch, context)
            scores = self._search(space, [longer], width=1)
            best = next(iter(scores))
            if scores[longer] > RANGE_GAIN * scores[best]:
                winners.insert(0, self._winner(space, scores))
                longer = best
        return winners

    def for_trees(self, rows: int) -> tuple[Schedule, float, float, float]:
        """One schedule for every context. Its times follow: for a chain that fills it, a batch, and a new prompt."""
        space = self._space(rows, self._target.max_context)
        best = next(iter(self._search(space, space.seeds())))
        schedule = space.schedule(best)
        prompt_ms = Simulation(schedule, rows, self._target.gpu.code_path == "bulk").predict_ms(self._costs)
        return schedule, self._ms(space, best, tree=True), self._ms(space, best), round(prompt_ms, 6)

    def predicted_ms(self, winners: Iterable[Winner], context: int) -> float:
        """Of the one of its own `variants` that serves this context."""
        schedule = next(winner.schedule for winner in winners if winner.schedule.context >= context)
        return Simulation(schedule, context, self._target.gpu.code_path == "bulk").predict_ms(self._costs)

    def from_choices(self, batch: int, context: int, choices: Mapping[str, int]) -> Schedule:
        space = self._space(batch, context)
        return space.schedule(space.point(choices))

    def given(self, batch: int, context: int, choices: Mapping[str, int]) -> Winner:
        """A winner that was not searched for, but measured."""
        space = self._space(batch, context)
        point = space.point(choices)
        return self._winner(space, {point: self._score(space, point)})

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        """The schedules that differ in one decision, for measuring."""
        space = self._space(schedule.batch, schedule.context)
        point = space.point(schedule.choices)
        others = (
            other for decision in space.decisions(point) for other in space.neighbours(point, decision, measured=True)
        )
        return [space.schedule(other) for other in dict.fromkeys(others) if other != point]

    def _space(self, batch: int, context: int) -> Space:
        if (batch, context) not in self._spaces:
            self._spaces[batch, context] = Space(self._layouts, self._target, self._costs, batch, context)
        return self._spaces[batch, context]

    def _score(self, space: Space, point: Point) -> float:
        return round(sum(weight * self._ms(space, point, tree) for tree, weight in space.workloads.items()), 6)

    def _ms(self, space: Space, point: Point, tree: bool = False) -> float:
        """Plans give the time of a plain batch, which is the most that as many rows can take."""
        return round(space.simulation(point, tree).predict_ms(self._costs), 6)

    def _search(self, space: Space, seeds: Iterable[Point], width: int | None = None) -> dict[Point, float]:
        scores = beam_search(space, seeds, lambda point: self._score(space, point), width or self._width)
        if not scores:
            raise InputError(f"No layout has room for the stages of {Pins(self._target.pin)}. Change or drop a pin.")
        return scores

    def _winner(self, space: Space, scores: Mapping[Point, float]) -> Winner:
        best, *losers = scores
        simulation = space.simulation(best)
        events = timeline(simulation, self._costs)
        # The best loser for each other answer to a main choice; first the nearest on each choice.
        rivals: dict[tuple[str, int], Point] = {}
        chosen = simulation.schedule.choices
        for loser in losers:
            choices = space.schedule(loser).choices
            for name in _MAIN_CHOICES:
                if choices.get(name) != chosen.get(name):
                    rivals.setdefault((name, choices[name]), loser)
        nearest = {name: loser for (name, _), loser in reversed(rivals.items())}
        shown = list(dict.fromkeys((*nearest.values(), *rivals.values())))[:RUNNERS_UP]
        runners_up = tuple(
            Candidate(space.schedule(loser).choices, self._ms(space, loser), self._lost_on(space, loser, best))
            for loser in sorted(shown, key=scores.__getitem__)
        )
        return Winner(simulation.schedule, self._ms(space, best), dag_mlir(events), events, len(scores), runners_up)

    def _lost_on(self, space: Space, loser: Point, best: Point) -> str:
        tree = False not in space.workloads
        unit = "a step of one tree" if tree else "a token"
        theirs, ours = (
            dict(zip(map(phase_name, simulation.schedule.phases), simulation.phase_ns(self._costs), strict=True))
            for simulation in (space.simulation(loser, tree), space.simulation(best, tree))
        )
        name = max(theirs, key=lambda phase: theirs[phase] - ours.get(phase, 0))
        if (extra_us := (theirs[name] - ours.get(name, 0)) / 1e3) < 0.05:
            return "It ties, and was found later."
        if name not in ours:
            return f"It has a phase more, {name}, which takes {extra_us:.1f} µs {unit}."
        return f"It loses most in {name}: {extra_us:.1f} µs {unit}."


def beam_search(
    space: Space, seeds: Iterable[Point], score: Callable[[Point], float], width: int
) -> dict[Point, float]:
    """Every candidate that was scored, best first."""
    scores: dict[Point, float] = {}

    def best(points: Iterable[Point]) -> list[Point]:
        """The best of `width` layouts, and of each frame size: those that differ only in depth are near copies."""
        champions: dict[int, tuple[float, Point]] = {}
        for point in points:
            if (value := scores.get(point)) is None:
                value = scores[point] = score(point)
            if point.layout not in champions or value < champions[point.layout][0]:
                champions[point.layout] = value, point
        ranked = [point for _, point in sorted(champions.values(), key=lambda entry: entry[0])]
        leaders = {point.ring.frame_bytes: point for point in reversed(ranked)}.values()
        return [point for place, point in enumerate(ranked) if place < width or point in leaders]

    beam = best(seeds)
    for decision in (*space.decisions(beam[0]), QUEUE, ROLES) if beam else ():
        beam = best(other for point in beam for other in (point, *space.neighbours(point, decision)))
    return dict(sorted(scores.items(), key=lambda entry: entry[1]))
