"""A simulation in full: every node with its times and edges, and the path that sets the step's time."""

from collections.abc import Sequence

from adamk.ir.dag import Event, Node, dependencies, page_reuse
from adamk.ir.schedule import step_name
from adamk.passes.search.costs import Costs
from adamk.passes.search.simulate import Player, Simulation


def timeline(simulation: Simulation, costs: Costs) -> tuple[Event, ...]:
    schedule = simulation.schedule
    player = Player(simulation, costs)
    owners = [run for run in simulation.runs for _ in run.nodes]
    nodes = [node for run in simulation.runs for node in run.nodes]
    times = [span for run in simulation.runs for span in player.play(run.nodes)]
    edges, reuse = dependencies(nodes), page_reuse(nodes, schedule.ring.pages)
    drains = [player.busy_ns(node) / node.pages if node.pages and node.kind != "load" else 0 for node in nodes]
    critical = _critical_path(nodes, times, edges, reuse, drains)
    return tuple(
        Event(
            kind=node.kind,
            step=step_name(schedule.steps[run.step]),
            layer=run.layer,
            start_ns=round(times[index][0]),
            end_ns=round(times[index][1]),
            pages=node.pages,
            size_bytes=node.size_bytes,
            reads=node.reads,
            writes=node.writes,
            after=(*edges[index], *([reuse[index]] if index in reuse else [])),
            critical=index in critical,
        )
        for index, (run, node) in enumerate(zip(owners, nodes, strict=True))
    )


def _critical_path(
    nodes: Sequence[Node],
    times: Sequence[tuple[float, float]],
    edges: Sequence[tuple[int, ...]],
    reuse: dict[int, int],
    drains: Sequence[float],
) -> set[int]:
    """From the last node back, each time to what it waited for longest."""

    def previous(index: int, kinds: tuple[str, ...], among: bool) -> list[int]:
        return next(([i] for i in range(index - 1, -1, -1) if (nodes[i].kind in kinds) == among), [])

    def cause(index: int) -> int | None:
        start, end = times[index]
        if nodes[index].kind == "load":
            routes = [i for i in edges[index] if nodes[i].kind == "route"]
            if routes and all(times[i][1] < times[routes[0]][1] for i in previous(index, ("load",), True)):
                return routes[0]
            streaming = [i for i in previous(index, ("load",), True) if times[i][1] >= start]
            return streaming[0] if streaming else reuse.get(index)
        for i in edges[index]:
            if nodes[i].kind == "load" and end <= times[i][1] + 1.5 * drains[index]:  # it waited for its last page
                return i
        others = [i for i in edges[index] if nodes[i].kind != "load"]
        others += previous(index, ("load", "copy", "handover"), False)
        return max(others, key=lambda i: times[i][1], default=None)

    path: set[int] = set()
    at: int | None = len(nodes) - 1
    while at is not None:
        path.add(at)
        at = cause(at)
    return path
