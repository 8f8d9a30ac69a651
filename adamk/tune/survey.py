"""Measures the calibration's decoders, each under a spread of schedules."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

from adamk.config.cards import SMEM_BYTES, best_code_path
from adamk.passes.fuse import fuse
from adamk.passes.search.costs import costs_for
from adamk.passes.smem import solve
from adamk.spec import GpuSpec, Target
from adamk.tune.candidates import Candidate, Space
from adamk.tune.lab import Lab, Trial
from adamk.tune.measurements import Measurement
from adamk.tune.shapes import Probe

_RIVALS, _NEIGHBOURS = 2, 4
"""Measured beside each decoder's best schedule: those with another layout, and those with one decision changed."""
_BEAM_WIDTH = 2
"""The schedules need only be plausible."""
_SLOWEST = 1.3
"""No search turns on how much slower than this a neighbour is."""
_FAINTEST = 0.005
"""A predicted difference below this share drowns in the noise."""


def whole_card(gpu: GpuSpec) -> GpuSpec:
    """A calibration is the card's, whatever code path and shared memory one deployment keeps to."""
    return replace(gpu, code_path=best_code_path(gpu.compute_capability), smem_bytes=SMEM_BYTES[gpu.compute_capability])


def survey(lab: Lab, gpu: GpuSpec, probes: Sequence[Probe]) -> Iterator[Measurement]:
    targets = [_target(probe, gpu) for probe in probes]
    searches = [lab.pool.submit(_explore, probe, target) for probe, target in zip(probes, targets, strict=True)]
    layouts, decisions, entries = _Spread(), _Spread(), []
    # In the probes' order, not as they finish, so that every run measures the same schedules.
    for probe, target, search in zip(probes, targets, searches, strict=True):
        graph, (best, rivals, neighbours) = probe.shape.graph(), search.result()
        picked = [best, *layouts.pick(best, rivals, _RIVALS), *decisions.pick(best, neighbours, _NEIGHBOURS)]
        entries.append([lab.enter(Trial(graph, target, each.schedule)) for each in picked])
    for probe, target, own in zip(probes, targets, entries, strict=True):
        for length in probe.lengths:
            for entry in list(own):
                if (ms := lab.measure(entry, length)) is None:
                    own.remove(entry)
                else:
                    yield Measurement(probe.shape, target, entry.trial.schedule.choices, length, ms)


def _target(probe: Probe, gpu: GpuSpec) -> Target:
    if probe.older_path and gpu.code_path == "bulk":
        gpu = replace(gpu, code_path="cp.async", smem_bytes=min(gpu.smem_bytes, SMEM_BYTES["8.9"]))
    return Target(gpu, probe.shape.dtype, (probe.batch,), probe.context)


def _explore(probe: Probe, target: Target) -> tuple[Candidate, list[Candidate], list[Candidate]]:
    """The best schedule, the best with other layouts of shared memory, and the first's neighbours."""
    space = Space(solve(fuse(probe.shape.graph()), target), target, costs_for(target.gpu), _BEAM_WIDTH)
    by_layout: dict[object, Candidate] = {}
    for candidate in space.best(probe.batch, probe.context):
        ring = candidate.schedule.ring
        by_layout.setdefault((ring.frame_bytes, ring.frames, ring.consumer_warps), candidate)
    best, *rivals = by_layout.values()
    return best, rivals, space.neighbours(best)


class _Spread:
    """Picks the candidates whose kind of change, and then whose value, has been measured least so far."""

    def __init__(self) -> None:
        self._kinds: Counter[str] = Counter()
        self._values: Counter[tuple[str, int]] = Counter()
        self._random = Random(0)

    def pick(self, best: Candidate, options: Sequence[Candidate], count: int) -> list[Candidate]:
        def changes(candidate: Candidate) -> set[tuple[str, int]]:
            # A stage that only another arrangement has is no change of its own.
            changed = (item for item in candidate.changes(best).items() if item[0] in best.choices)
            return {(name.rpartition(".")[2], value) for name, value in changed}

        def wear(candidate: Candidate) -> tuple[bool, int, bool, int]:
            kinds, values = min((self._kinds[kind], self._values[kind, value]) for kind, value in changes(candidate))
            ratio = candidate.predicted_ms / best.predicted_ms
            return ratio > _SLOWEST, kinds, abs(ratio - 1) < _FAINTEST, values

        left, picked = [each for each in options if changes(each)], []
        self._random.shuffle(left)
        for _ in range(min(count, len(left))):
            left.sort(key=wear)
            picked.append(left.pop(0))
            self._kinds.update({kind for kind, _ in changes(picked[-1])})
            self._values.update(changes(picked[-1]))
        return picked
