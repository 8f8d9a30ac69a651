"""Draws a layer against time: on every SM, and node by node on the busiest."""

from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median

from adamk.view.critical_path import Link, cause_of
from adamk.view.schedules import Node, Schedule
from adamk.view.svg import LEFT, Figure, Label, Scale, Shape, rectangle, spread_out
from adamk.view.trace import PARTS, Trace
from adamk.view.wording import microseconds, short

_TOP, _SMS_HEIGHT, _LANE = 32, 200, 24
_LANES = ("loader warps", "consumer warps", "between SMs")
_LANE_OF = {"load": 0, "copy": 2, "handover": 2}
_WORK = ("product", "scan", "join")


@dataclass(frozen=True)
class Layer:
    number: int
    phases: tuple[str, ...]
    times_ns: tuple[tuple[float, ...], ...]
    """For each SM, when each part of each phase begins and when the last ends."""

    @property
    def start_ns(self) -> float:
        return min(times[0] for times in self.times_ns)

    @property
    def span_ns(self) -> float:
        return max(times[-1] for times in self.times_ns) - self.start_ns

    @property
    def duration_ns(self) -> float:
        """On the median SM."""
        return median(times[-1] - times[0] for times in self.times_ns)


def sm_timeline(layer: Layer, span_ns: float, basis: str) -> Figure:
    """A row for each SM. `span_ns` lets two figures share a scale, and `basis` says how the times were found."""
    figure = Figure(f"Layer {layer.number} on each SM, {basis}")
    scale, sms = Scale(layer.start_ns, span_ns), len(layer.times_ns)
    row = min(max(_SMS_HEIGHT // sms, 2), 16)
    for index in range(len(layer.phases) * len(PARTS)):
        phase, part = layer.phases[index // len(PARTS)], PARTS[index % len(PARTS)]
        spans = [(round(scale.x(t[index]), 1), round(scale.x(t[index + 1]), 1)) for t in layer.times_ns]
        outline, y = "", _TOP
        for (left, right), alike in groupby(spans):
            height = row * len(list(alike))
            outline += rectangle(left, right, y, height) if right > left else ""
            y += height
        typical = microseconds(median(times[index + 1] - times[index] for times in layer.times_ns))
        figure.shapes.append(Shape(outline, f"rows {part}", f"{phase}, {part}: {typical} {basis} on the median SM"))
    for sm in sorted({0, sms // 2, sms - 1}):
        figure.name(_TOP + row * (sm + 0.5), f"SM {sm}")
    _name_phases(figure, layer, scale)
    figure.axis(scale, _TOP + row * sms + 4, 1e3, f"µs, {basis}")
    return figure


def node_timeline(schedule: Schedule, layer: Layer, path: list[Link]) -> Figure:
    figure = Figure(f"Layer {layer.number} on the busiest SM, node by node, predicted")
    scale = Scale(layer.start_ns, layer.span_ns)
    lanes: list[list[Link]] = [[] for _ in _LANES]
    for index, node in enumerate(schedule.timeline):
        links = lanes[_LANE_OF.get(node.kind, 1)]
        # Loads are in flight together. Each is drawn from the end of the one before.
        links.append(Link(index, max(node.start_ns, links[-1].end_ns if links else 0), node.end_ns))
    for lane, (name, links) in enumerate(zip((*_LANES, "critical path"), (*lanes, path), strict=True)):
        figure.name(_lane_top(lane) + _LANE / 2, name)
        for link in _joined(schedule, links):
            node, left, right = schedule.timeline[link.index], scale.x(link.start_ns), scale.x(link.end_ns)
            if right - left >= 0.05:
                tip = f"{node.phase}, {node.kind}: {microseconds(link.end_ns - link.start_ns)} predicted"
                style = cause_of(node.kind).style + (" thin" if right - left < 8 else "")
                texts = f"{node.kind} {short(node.phase)}", node.kind
                figure.box(left, right, _lane_top(lane), _LANE, style, tip, *texts)
    _name_phases(figure, layer, scale)
    figure.axis(scale, _lane_top(len(_LANES) + 1), 1e3, "µs, predicted")
    return figure


def _joined(schedule: Schedule, links: list[Link]) -> list[Link]:
    """Nodes of one phase and kind that follow each other without a gap, as one."""
    joined: list[Link] = []
    for link in links:
        node, last = schedule.timeline[link.index], joined[-1] if joined else None
        before = schedule.timeline[last.index] if last else node
        if last and last.end_ns >= link.start_ns and (before.phase, before.kind) == (node.phase, node.kind):
            joined[-1] = Link(last.index, last.start_ns, link.end_ns)
        else:
            joined.append(link)
    return joined


def _lane_top(lane: int) -> int:
    return _TOP + lane * (_LANE + 5)


def _name_phases(figure: Figure, layer: Layer, scale: Scale) -> None:
    marks = range(0, len(layer.phases) * len(PARTS) + 1, len(PARTS))
    edges = [scale.x(median(times[mark] for times in layer.times_ns)) for mark in marks]
    spans = list(pairwise([LEFT, *edges[1:]]))
    names, middles = [short(phase) for phase in layer.phases], [(left + right) / 2 for left, right in spans]
    for name, (left, right), middle, x in zip(names, spans, middles, spread_out(names, middles), strict=True):
        bracket = f"M{left:.1f} {_TOP - 2}v-3H{right:.1f}v3"
        figure.shapes.append(Shape(f"{bracket}M{middle:.1f} {_TOP - 5}L{x:.1f} 15", "rule"))
        figure.labels.append(Label(x, 7, name, "", "middle"))


def predicted_layer(schedule: Schedule) -> Layer:
    """The simulator plays only the busiest SM. Another works for its share of that time, and then waits for longer."""
    number = schedule.steady_layer
    inside = [i for i, node in enumerate(schedule.timeline) if schedule.layer_of(node) == number]
    body = [phase for phase in schedule.phases if any(schedule.timeline[i].phase == phase.name for i in inside)]
    entered = max((n.end_ns for n in schedule.timeline[: inside[0]] if n.on_consumers), default=0)
    lines = [[entered] for _ in range(schedule.sms)]
    for phase in body:
        ready, summed, done = _marks([schedule.timeline[i] for i in inside if schedule.timeline[i].phase == phase.name])
        most = max(phase.shares)
        for line, share in zip(lines, phase.shares, strict=True):
            worked = ready + (summed - ready) * share / most
            line += (ready, worked, worked + done - summed) if share else [line[-1]] * len(PARTS)
    left = max(line[-1] for line in lines)
    for line in lines:  # an SM that leaves this layer early left the one before as early
        line[0] -= left - line[-1]
    return Layer(number, tuple(phase.name for phase in body), tuple(map(tuple, lines)))


def _marks(nodes: list[Node]) -> tuple[float, float, float]:
    """When the busiest SM has a phase's input, has its sums, and leaves it."""
    own = [node for node in nodes if node.on_consumers]
    work = [node for node in own if node.kind in _WORK] or own
    return work[0].start_ns, work[-1].end_ns, own[-1].end_ns


def measured_layer(trace: Trace) -> Layer:
    """The layer whose time is the median."""
    numbers = sorted({run.layer for run in trace.runs if run.layer is not None})
    layers = sorted((_cut(trace, number) for number in numbers), key=lambda layer: layer.duration_ns)
    return layers[len(layers) // 2]


def _cut(trace: Trace, number: int) -> Layer:
    inside = [index for index, run in enumerate(trace.runs) if run.layer == number]
    marks = slice(len(PARTS) * inside[0], len(PARTS) * (inside[-1] + 1) + 1)
    return Layer(number, tuple(trace.runs[i].phase for i in inside), tuple(times[marks] for times in trace.times_ns))
