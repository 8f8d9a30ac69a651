"""The steps of `adamk tune`, on any `Card`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from random import Random

from adamk.compiler import Progress
from adamk.compiler.driver import open_target
from adamk.compiler.pass_runner import Runner
from adamk.compiler.target import graph_digest
from adamk.config.cards import SMEM_BYTES, best_code_path
from adamk.errors import CheckError, DoesNotFitError
from adamk.graph import Graph
from adamk.graph.cost import cache_bytes, weight_bytes
from adamk.ir.layout import Layouts
from adamk.ir.opgraph import OpGraph
from adamk.passes.fuse import fuse
from adamk.passes.plan.packing import with_packable
from adamk.passes.search import Search
from adamk.passes.search.costs import Costs, Timings, costs_for
from adamk.passes.smem import solve
from adamk.spec import Deployment, GpuSpec, PrefillRates, Target, TunedVariant, Tuning
from adamk.tune.fit import Calibration, fit
from adamk.tune.lab import Lab, Trial
from adamk.tune.measurements import PROBES, Measurement, Probe, Survey
from adamk.tune.prefill import fit_rates
from adamk.tune.refine import Outcome, refine
from adamk.tune.workers import Candidate, Space

_RIVALS, _NEIGHBOURS = 2, 4
"""Measured beside each decoder's best schedule: those with another layout, and those with one decision changed."""
_BEAM_WIDTH = 2
"""The schedules need only be plausible."""
_SLOWEST = 1.3
"""No search turns on how much slower than this a neighbour is."""
_FAINTEST = 0.005
"""A predicted difference below this share drowns in the noise."""


@dataclass(frozen=True)
class Subject:
    """A deployment, taken through its own pipeline as far as the search."""

    graph: Graph
    layouts: Layouts
    target: Target
    beam_width: int


def open_subject(deployment: Deployment, progress: Progress) -> Subject:
    checkpoint, target = open_target(deployment, progress)
    runner = Runner(deployment, checkpoint, target, None, progress)
    graph = runner.value(OpGraph).graph
    needed = weight_bytes(graph) + cache_bytes(graph, max(target.batch_sizes), target.max_context, target.page_tokens)
    if needed > target.gpu.memory_bytes:
        raise DoesNotFitError(
            f"The weights and the KV cache need {needed / 2**30:.1f} GiB, and {target.gpu.product} has "
            f"{target.gpu.memory_bytes / 2**30:.1f} GiB. `adamk plan` says what would fit."
        )
    search = next((pass_ for pass_ in runner.passes if isinstance(pass_, Search)), Search())
    return Subject(graph, runner.value(Layouts), target, search.beam_width)


def calibrate(
    lab: Lab, gpu: GpuSpec, progress: Progress, keep: Callable[[Survey], None], probes: Sequence[Probe] = PROBES
) -> Calibration:
    """`keep` gets the raw measurements before the fit, and also those of a survey that is cut short."""
    progress.begin("benchmarks")
    gpu, read_gb_s, earlier = _whole_card(gpu), round(lab.card.read_gb_s(), 1), len(lab.discards)
    measurements: list[Measurement] = []
    try:
        for measurement in survey(lab, gpu, probes):
            measurements.append(measurement)
    finally:
        taken = Survey(gpu, read_gb_s, tuple(measurements))
        if measurements:
            keep(taken)
    progress.end(f"{len(measurements)} measurements of {len(probes)} decoders; memory reads at {read_gb_s:,.0f} GB/s")
    if (failed := len(lab.discards) - earlier) > len(measurements):
        raise CheckError(
            f"{failed} of the calibration's kernels failed their checks, too many to trust the rest. "
            f"The last failure: {lab.discards[-1].reason}"
        )
    progress.begin("fit")
    calibration = fit(taken, lab.pool)
    progress.end(f"median error {calibration.median_error:.1%}, worst {calibration.worst_error:.1%}")
    return calibration


def calibrate_prefill(lab: Lab, deployments: Sequence[Deployment], context: int, progress: Progress) -> PrefillRates:
    progress.begin("prefill")
    passes = [each for deployment in deployments for each in lab.card.time_prefill(deployment, context)]
    rates, worst = fit_rates(passes)
    progress.end(f"{len(passes)} passes of {', '.join(it.model.name for it in deployments)}; worst error {worst:.1%}")
    return rates


def tune(
    lab: Lab, subject: Subject, timings: Mapping[str, float] | None, budget: int, progress: Progress
) -> tuple[Tuning, list[Outcome]]:
    """Without `timings`, the card's shipped calibration is used."""
    target, gpu = subject.target, subject.target.gpu
    costs = costs_for(gpu) if timings is None else Costs(gpu, Timings(**timings))
    outcomes = refine(lab, Space(subject.layouts, target, costs, subject.beam_width), budget, progress)
    record = Tuning(
        gpu=gpu.name,
        compute_capability=gpu.compute_capability,
        sms=gpu.sms,
        smem_bytes=gpu.smem_bytes,
        bandwidth_gb_s=gpu.bandwidth_gb_s,
        code_path=gpu.code_path,
        graph=graph_digest(subject.graph),
        dtype=target.dtype,
        batch_sizes=target.batch_sizes,
        max_context=target.max_context,
        page_tokens=target.page_tokens,
        budget=budget,
        timings={name: float(value) for name, value in asdict(costs.timings).items()},
        variants=tuple(map(_variant, outcomes)),
        pin=target.pin,
    )
    return record, outcomes


def _variant(outcome: Outcome) -> TunedVariant:
    best = outcome.best
    assert best.measured_ms is not None
    return TunedVariant(outcome.batch, outcome.context, best.choices, best.measured_ms, best.predicted_ms)


def _whole_card(gpu: GpuSpec) -> GpuSpec:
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
    target = Target(gpu, probe.shape.dtype, (probe.batch,), probe.context)
    return with_packable(fuse(probe.shape.graph()), replace(target, packing="lossless")) if probe.lossless else target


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
