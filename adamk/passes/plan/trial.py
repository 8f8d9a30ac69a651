"""Whether a changed deployment would pass, found quickly enough to ask many times."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from adamk.artifact.plan import Latency
from adamk.errors import DoesNotFitError, InputError
from adamk.ir.choices import Pins
from adamk.ir.stages import Stages
from adamk.passes.plan.estimates import latency_of, limit_ms, memory_of
from adamk.passes.search.costs import costs_for, shipped_timings
from adamk.passes.search.searcher import Searcher
from adamk.passes.search.space import Space
from adamk.passes.smem import solve
from adamk.spec import SloSpec, Target

_NEAR = 0.8
"""The share of a seed's time that a search is hoped to reach at best."""


@dataclass(frozen=True)
class Trial:
    """For targets without a tuning record."""

    stages: Stages
    slo: SloSpec

    def could_pass(self, target: Target) -> bool:
        """If its kernel ran at the limit."""
        graph = self.stages.graph
        step_ms = limit_ms(graph, target.gpu, target.batch_sizes[-1], target.max_context)
        return memory_of(graph, target).fits and not self._latency(target, step_ms).missed

    def passes(self, target: Target) -> bool:
        """True is certain. False may be wrong for a target that a whole search would only just bring within the SLO."""
        step_ms = self._slowest_ms(target) if self.could_pass(target) else None
        return step_ms is not None and not self._latency(target, step_ms).missed

    def passes_when_searched(self, target: Target) -> bool:
        """As `passes`, but a near miss gets the whole search."""
        seed_ms = self._slowest_ms(target) if self.could_pass(target) else None
        if seed_ms is None or self._latency(target, seed_ms * _NEAR).missed:
            return False
        if not self._latency(target, seed_ms).missed:
            return True
        largest = replace(target, batch_sizes=target.batch_sizes[-1:])
        searcher = Searcher(solve(self.stages, largest), largest, costs_for(target.gpu))
        best = searcher.ranked(target.batch_sizes[-1], target.max_context)[0]
        return not self._latency(target, best.predicted_ms).missed

    def _slowest_ms(self, target: Target) -> float | None:
        """The best of some of the search's seeds. The search scores them all, so its winner is no slower."""
        pins, costs = Pins(target.pin), costs_for(target.gpu)
        largest = replace(target, batch_sizes=target.batch_sizes[-1:])  # a smaller batch fits wherever this one does
        for page_bytes, warps in product(pins.values("page_bytes"), pins.values("consumer_warps")):
            narrow = replace(largest, pin={**target.pin, "page_bytes": page_bytes, "consumer_warps": warps})
            with suppress(DoesNotFitError, InputError):
                space = Space(solve(self.stages, narrow), narrow, costs, target.batch_sizes[-1], target.max_context)
                if times := [space.simulation(seed).predict_ms(costs) for seed in space.seeds()]:
                    return round(min(times), 6)
        return None

    def _latency(self, target: Target, step_ms: float) -> Latency:
        calibrated = target.gpu.count == 1 and shipped_timings(target.gpu) is not None
        return latency_of(self.stages.graph, target, self.slo, step_ms, calibrated)
