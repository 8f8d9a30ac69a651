"""Lowers candidate schedules to DAGs, simulates them, and keeps the fastest for each batch size and context range."""

from dataclasses import dataclass
from typing import ClassVar

from adamk.errors import InputError
from adamk.ir.layout import Layouts
from adamk.ir.schedule import Schedules, Winner
from adamk.passes.search.costs import UNCALIBRATED, Costs, shipped_timings, timings_from
from adamk.passes.search.searcher import BEAM_WIDTH, Searcher
from adamk.spec import Target


@dataclass(frozen=True)
class Search:
    name: ClassVar[str] = "search"
    needs: ClassVar[tuple[type, ...]] = (Layouts, Target)
    gives: ClassVar[type] = Schedules

    beam_width: int = BEAM_WIDTH

    def __post_init__(self) -> None:
        if not isinstance(self.beam_width, int) or self.beam_width < 1:
            raise InputError(f"The search's beam_width is {self.beam_width!r}; it must be a whole number, 1 or more.")

    def run(self, layouts: Layouts, target: Target) -> Schedules:
        tuning = target.tuning
        timings = timings_from(tuning.timings) if tuning and tuning.timings else shipped_timings(target.gpu)
        searcher = Searcher(layouts, target, Costs(target.gpu, timings or UNCALIBRATED), self.beam_width)
        winners: list[Winner] = []
        for batch in target.step_rows:
            tuned = [variant for variant in (tuning.variants if tuning else ()) if variant.batch == batch]
            winners += [searcher.given(batch, v.context, v.choices) for v in tuned] or searcher.variants(batch)
        calibrated = timings is not None and layouts.stages.graph.ranks == 1
        return Schedules(layouts.stages, tuple(winners), calibrated)
