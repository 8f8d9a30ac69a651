"""An artifact as one HTML page, which loads nothing and runs no script."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from adamk.artifact.artifact import Artifact
from adamk.artifact.plan import Variant
from adamk.errors import InputError
from adamk.view import wording
from adamk.view.critical_path import CAUSES, Spending, consumer_path, critical_path, spending
from adamk.view.memory_map import memory_map, peak_bars
from adamk.view.schedules import Schedule, read_schedules
from adamk.view.svg import WIDTH, Figure
from adamk.view.timeline import Layer, measured_layer, node_timeline, predicted_layer, sm_timeline
from adamk.view.trace import PhaseTimes, Trace, phase_times


@dataclass(frozen=True)
class _Measured:
    trace: Trace
    layer: Layer
    sm_timeline: Figure
    phases: list[PhaseTimes]


@dataclass(frozen=True)
class _View:
    """All that the page shows of one variant."""

    anchor: str
    contexts: str
    variant: Variant
    schedule: Schedule
    memory_map: Figure
    peak_bars: Figure
    layer: Layer
    sm_timeline: Figure
    node_timeline: Figure
    spending: list[Spending]
    consumer_spending: list[Spending]
    measured: _Measured | None


def render_page(artifact: Artifact, traces: Sequence[Trace] = ()) -> bytes:
    """The same artifact and traces give the same bytes."""
    traced = {trace.subject.schedule_digest: trace for trace in traces}
    if len(traced) < len(traces):
        raise InputError("Two of the traces are of the same variant. Give --trace once for each variant.")
    schedules = {(s.batch, s.context): (s, traced.get(digest)) for digest, s in read_schedules(artifact).items()}
    views = []
    for variant in artifact.plan.variants:
        if (variant.batch, variant.context) not in schedules:
            raise InputError(
                f"{artifact.path} has no schedule for batch {variant.batch} and context {variant.context}, so there "
                "is nothing to draw. Build it again with this version of adamk and its default passes."
            )
        views.append(_view(artifact, variant, *schedules[variant.batch, variant.context]))
    # Without a trace, the variant that the SLO is judged on.
    opened = [view.anchor for view in views if view.measured] or [view.anchor for view in views[-1:]]
    page = environment().get_template("page.html").render(artifact=artifact, views=views, opened=opened)
    return page.encode(errors="replace")


def _view(artifact: Artifact, variant: Variant, schedule: Schedule, trace: Trace | None) -> _View:
    layer, capacity, measured = predicted_layer(schedule), artifact.gpu.smem_bytes, None
    span_ns = layer.span_ns
    if trace:
        real = measured_layer(trace)
        span_ns = max(span_ns, real.span_ns)
        measured = _Measured(trace, real, sm_timeline(real, span_ns, "measured"), phase_times(trace, schedule))
    return _View(
        anchor=f"batch{variant.batch}-context{variant.context}",
        contexts=wording.contexts(artifact.plan, variant),
        variant=variant,
        schedule=schedule,
        memory_map=memory_map(schedule, capacity),
        peak_bars=peak_bars(wording.smem_peaks(variant), capacity),
        layer=layer,
        sm_timeline=sm_timeline(layer, span_ns, "predicted"),
        node_timeline=node_timeline(schedule, layer, critical_path(schedule)),
        spending=spending(schedule, critical_path(schedule), variant.predicted_ms),
        consumer_spending=spending(schedule, consumer_path(schedule), variant.predicted_ms),
        measured=measured,
    )


def environment() -> Environment:
    pages = Environment(
        loader=PackageLoader("adamk.view"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    units = {"size": wording.size, "milliseconds": wording.milliseconds, "microseconds": wording.microseconds}
    pages.filters.update(units, percent=lambda share, digits=1: f"{share:.{digits}%}")
    pages.globals.update(wording=wording, WIDTH=WIDTH, CAUSES=CAUSES)
    return pages
