"""The steps of `adamk tune`, on any `Card`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

from adamk.compiler import Progress
from adamk.compiler.driver import open_target
from adamk.compiler.runner import Runner
from adamk.compiler.target import graph_digest
from adamk.errors import CheckError, DoesNotFitError
from adamk.graph import Graph
from adamk.graph.cost import cache_bytes, weight_bytes
from adamk.ir.layout import Layouts
from adamk.ir.opgraph import OpGraph
from adamk.passes.search import Search
from adamk.passes.search.costs import Costs, Timings, costs_for
from adamk.spec import Deployment, GpuSpec, Target, TunedVariant, Tuning
from adamk.tune.candidates import Space
from adamk.tune.fit import Calibration, fit
from adamk.tune.lab import Lab
from adamk.tune.measurements import Measurement, Survey
from adamk.tune.refine import Outcome, refine
from adamk.tune.shapes import PROBES, Probe
from adamk.tune.survey import survey, whole_card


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
    search = next((step for step in runner.passes if isinstance(step, Search)), Search())
    return Subject(graph, runner.value(Layouts), target, search.beam_width)


def calibrate(
    lab: Lab, gpu: GpuSpec, progress: Progress, keep: Callable[[Survey], None], probes: Sequence[Probe] = PROBES
) -> Calibration:
    """`keep` gets the raw measurements before the fit, and also those of a survey that is cut short."""
    progress.begin("benchmarks")
    gpu, read_gb_s, earlier = whole_card(gpu), round(lab.card.read_gb_s(), 1), len(lab.discards)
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
