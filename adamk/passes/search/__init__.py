"""Lowers candidate schedules to DAGs, simulates them, and keeps the fastest for each batch size and context range."""

from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from adamk.errors import InputError
from adamk.ir.layout import Layouts
from adamk.ir.schedule import Schedules, Winner
from adamk.passes.search.chains import chain_kernel
from adamk.passes.search.costs import UNCALIBRATED, Costs, shipped_timings, timings_from
from adamk.passes.search.searcher import BEAM_WIDTH, Searcher
from adamk.spec import Target, TunedVariant

PACKING_GAINS = {8: 1.03, 4: 1.12}
"""By consumer warps: what packed copies must be predicted to gain at some context. On an H200, a predicted gain of 2%
measured as a loss of 7%, and with four warps one of 9% as a loss of 4%."""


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
        costs = Costs(target.gpu, timings or UNCALIBRATED)
        searcher = Searcher(layouts, target, costs, self.beam_width)
        plain = layouts.plain and Searcher(layouts.plain, target, costs, self.beam_width)
        winners: list[Winner] = []
        others: list[Winner] = []
        for batch in target.step_rows:
            tuned = [variant for variant in (tuning.variants if tuning else ()) if variant.batch == batch]
            if plain:
                chosen, unpacked = _with_packing(searcher, plain, batch, tuned, target.packing == "lossless")
                winners, others = winners + chosen, others + unpacked
            else:
                winners += _winners(searcher, batch, tuned)
        calibrated = timings is not None and layouts.stages.graph.ranks == 1
        chains = chain_kernel(layouts.stages, target, costs, winners, self.beam_width)
        return Schedules(layouts.stages, tuple(winners), calibrated, tuple(others), *chains)


def _winners(searcher: Searcher, batch: int, tuned: list[TunedVariant]) -> list[Winner]:
    return [searcher.given(batch, variant.context, variant.choices) for variant in tuned] or searcher.variants(batch)


def _with_packing(
    packing: Searcher, plain: Searcher, batch: int, tuned: list[TunedVariant], forced: bool
) -> tuple[list[Winner], list[Winner]]:
    """The winners, and if those read packed copies, the ones that read none."""
    if tuned and not forced:
        with suppress(InputError):  # A record that was tuned with packing has other frames.
            return _winners(plain, batch, tuned), []
    found = _winners(packing, batch, tuned)
    packs = any(winner.schedule.packed_matrices for winner in found)
    if tuned or forced:
        return found, plain.variants(batch) if packs else []
    others = plain.variants(batch)
    gains = [plain.predicted_ms(others, it.schedule.context) / it.predicted_ms for it in found]
    pays = any(gain >= PACKING_GAINS[it.schedule.ring.consumer_warps] for gain, it in zip(gains, found, strict=True))
    return (found, others) if packs and pays and min(gains) >= 1 else (others, [])
