"""Where a step's predicted time goes: the chain of nodes that the next one had to wait for."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from adamk.view.schedules import Node, Schedule


@dataclass(frozen=True)
class Cause:
    name: str
    style: str
    kinds: tuple[str, ...]

    @property
    def key(self) -> tuple[str, str]:
        """An entry in a figure's key."""
        kinds = ", ".join(self.kinds)
        return self.style, f"{self.name} ({kinds})" if len(self.kinds) > 1 else self.name


CAUSES = (
    Cause("loads", "frame", ("load",)),
    Cause("products", "work", ("product", "scan")),
    Cause("inputs", "input", ("gather", "fetch", "stream", "hold", "count", "copy", "norm", "lookup")),
    Cause("reductions", "finish", ("reduce", "merge", "join", "route")),
    Cause("hand-overs", "wait", ("handover", "exchange")),
    Cause("launch", "table", ()),
)


def cause_of(kind: str) -> Cause:
    return next((cause for cause in CAUSES if kind in cause.kinds), CAUSES[-1])


@dataclass(frozen=True)
class Link:
    """The time that one node of the timeline adds to the path. A product may start before its load has ended."""

    index: int
    start_ns: float
    end_ns: float


@dataclass(frozen=True)
class Spending:
    phase: str
    runs: int
    by_cause_ns: tuple[float, ...]
    """Over all its runs, in the order of CAUSES."""

    @property
    def total_ns(self) -> float:
        return sum(self.by_cause_ns)


def critical_path(schedule: Schedule) -> list[Link]:
    return _chain((node.end_ns, index) for index, node in enumerate(schedule.timeline) if node.critical)


def consumer_path(schedule: Schedule) -> list[Link]:
    """What the consumer warps do or wait for. Memory often hides it from the critical path."""
    busy = [(node.start_ns, node.end_ns) for node in schedule.timeline if node.on_consumers]

    def holds_up(node: Node) -> bool:
        begun = bisect_left(busy, (node.end_ns,))
        return node.kind != "load" and (not begun or busy[begun - 1][1] < node.end_ns)

    return _chain((node.end_ns, i) for i, node in enumerate(schedule.timeline) if node.on_consumers or holds_up(node))


def _chain(ends: Iterable[tuple[float, int]]) -> list[Link]:
    links, now = [], 0.0
    for end_ns, index in sorted(ends):
        links.append(Link(index, now, end_ns))
        now = end_ns
    return links


def spending(schedule: Schedule, path: list[Link], predicted_ms: float) -> list[Spending]:
    """By phase, and then the rest of the prediction. A layer of the timeline counts for all that it stands for."""
    timeline = schedule.timeline
    spent: dict[tuple[str, Cause], float] = defaultdict(float)
    for link in path:
        spent[timeline[link.index].phase, cause_of(timeline[link.index].kind)] += link.end_ns - link.start_ns
    for layer in range(schedule.steady_layer + 1):
        inside = [index for index, node in enumerate(timeline) if schedule.layer_of(node) == layer]
        start_ns, end_ns = timeline[inside[0] - 1].end_ns if inside[0] else 0, timeline[inside[-1]].end_ns
        for link in path:
            node = timeline[link.index]
            # Where what follows runs ahead into that layer, the next layer's first phase does in the others.
            phase = timeline[inside[0]].phase if link.index > inside[-1] else node.phase
            repeated_ns = max(min(link.end_ns, end_ns) - max(link.start_ns, start_ns), 0)
            spent[phase, cause_of(node.kind)] += (schedule.stands_for(layer) - 1) * repeated_ns
    counts = Counter(run.phase for run in schedule.runs())
    runs = {phase.name: counts[phase.name] for phase in schedule.phases}
    rows = [Spending(name, count, tuple(spent[name, cause] for cause in CAUSES)) for name, count in runs.items()]
    rest = max(predicted_ms * 1e6 - sum(row.total_ns for row in rows), 0)
    return [*rows, Spending("launch", 1, (*[0.0] * (len(CAUSES) - 1), rest))]
