"""Runs measured schedules through the simulator. These jobs run in worker processes, which need no SciPy for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from typing import cast

from adamk.passes.fuse import fuse
from adamk.passes.search.costs import Costs, Timings
from adamk.passes.search.searcher import Searcher
from adamk.passes.search.simulate import Simulation
from adamk.passes.smem import solve
from adamk.spec import GpuSpec
from adamk.tune.measurements import Measurement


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
