"""Plays a schedule frame by frame: the loaders, the prefetcher, the memory stream, the consumers and their ring."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from adamk.ir.dag import RING, Event, Node, dependencies, frame_reuse
from adamk.ir.schedule import Phase, Schedule, phase_name
from adamk.passes.search.costs import KIB, Costs, FrameCosts
from adamk.passes.search.lower import Lowering


@dataclass(frozen=True)
class Run:
    """One phase as it runs."""

    phase: int
    layer: int
    nodes: tuple[Node, ...]


class Simulation:
    def __init__(
        self, schedule: Schedule, context: int, bulk: bool, lower: Callable[[Phase], tuple[Node, ...]] | None = None
    ) -> None:
        """`lower` lets a caller reuse the nodes of phases that it has seen."""
        lower = lower or Lowering(schedule.batch, context, schedule.ring.consumer_warps, bulk).nodes
        nodes = [lower(phase) for phase in schedule.phases]
        self.schedule = schedule
        blocks, self._layers = zip(*schedule.played, strict=True)
        self.runs = [Run(index, layer, nodes[index]) for index, layer in schedule.unrolled(blocks)]
        body = [nodes[index] for index in schedule.section("body") if schedule.phases[index].stage.runs_in(blocks[-1])]
        self.in_flight_bytes = _in_flight_bytes(body, schedule.ring.in_flight)

    def predict_ms(self, costs: Costs) -> float:
        return (costs.timings.launch + sum(self.phase_ns(costs))) / 1e6

    def phase_ns(self, costs: Costs) -> list[float]:
        """What each of the schedule's phases adds to a launch, over all layers."""
        player, totals, before = Player(self, costs), [0.0] * len(self.schedule.phases), 0.0
        for run in self.runs:
            end = player.play(run.nodes)[-1][1]
            in_loop = self.schedule.phases[run.phase].stage.section == "body"
            totals[run.phase] += (end - before) * (self._layers[run.layer] if in_loop else 1)
            before = end
        return totals


def _in_flight_bytes(layer: Sequence[tuple[Node, ...]], in_flight: int) -> float:
    """A narrow model leaves large frames half empty, and asks for about two phases' frames at most."""
    loads = [node for nodes in layer for node in nodes if node.kind == "load"]
    size, frames = sum(load.size_bytes for load in loads), sum(load.frames for load in loads)
    loading_phases = sum(any(node.frames for node in nodes) for nodes in layer)
    return size * min(in_flight / frames, 2 / loading_phases)


class Player:
    """A node starts when its role is free, what it reads is written, and what it writes is no longer read."""

    def __init__(self, simulation: Simulation, costs: Costs) -> None:
        ring = self._ring = simulation.schedule.ring
        self._costs, self._packed = costs, simulation.schedule.packed_buffers
        self._written: dict[str, float] = {RING: 0.0}
        self._busy: dict[Node, float] = {}
        self._frame_costs: dict[Node, FrameCosts] = {}
        self._consumers = self._stream = 0.0
        self._queue_ns = costs.queue_ns(simulation.in_flight_bytes)
        self._issues = [0.0] * max(ring.prefetch_frames, 1)
        self._arrivals = [0.0] * ring.in_flight
        self._releases = [0.0] * ring.frames

    def play(self, nodes: Sequence[Node]) -> list[tuple[float, float]]:
        """Plays one phase, and gives each node's start and end in nanoseconds."""
        times, load, held_back = [], 0, not self._ring.run_ahead
        stalls = True
        for index, node in enumerate(nodes):
            if node.kind == "load":  # played together with the node that drains it
                load = index
                times.append((0.0, 0.0))
                continue
            # The consumers are the only readers, so waiting for them covers every write after a read.
            start = self._latest(node.reads)
            end = start + self.busy_ns(node)
            if node.frames:
                if node.lossless and stalls:
                    self._stream, stalls = self._stream + self._costs.timings.widen_phase, False
                earliest, held_back = start if held_back else 0.0, False
                for name in nodes[load].reads:
                    earliest = max(earliest, self._written[name])
                times[load], end = self._stream_frames(nodes[load], node, earliest, start)
            elif node.kind in ("gather", "copy", "fetch", "stream"):
                self._stream += node.size_bytes / KIB * self._costs.timings.crowding_kib
            if node.kind not in ("copy", "stream", "handover"):
                self._consumers = end
            elif node.kind == "handover" and not self._packed.isdisjoint(node.writes):
                self._consumers += self._costs.timings.announce
            for name in node.writes:
                self._written[name] = end
            times.append((start, end))
        return times

    def busy_ns(self, node: Node) -> float:
        if node not in self._busy:
            self._busy[node] = self._costs.busy_ns(node, self._ring, self._queue_ns)
        return self._busy[node]

    def _latest(self, names: Iterable[str]) -> float:
        latest = self._consumers
        for name in names:
            if self._written[name] > latest:
                latest = self._written[name]
        return latest

    def _stream_frames(
        self, load: Node, reader: Node, earliest: float, now: float
    ) -> tuple[tuple[float, float], float]:
        """The load's start and end, and when consumers that are ready at `now` have drained it."""
        if load not in self._frame_costs:
            self._frame_costs[load] = self._costs.frame_costs(load, self._ring)
        timings = self._costs.timings
        issue, receive, gap, paced_gap = self._frame_costs[load]
        miss, hit = timings.memory_latency + receive, timings.cache_latency + receive
        drain, hold = self._busy[reader] / load.frames, 0.0
        if reader.kind == "scan":
            hold, reread = timings.scan_hold, reader.other_bytes / KIB * timings.reread_kib
            gap, paced_gap = gap + reread / load.frames, paced_gap + reread / load.frames
        issues, arrivals, releases = self._issues, self._arrivals, self._releases
        frames, in_flight, ahead = self._ring.frames, self._ring.in_flight, self._ring.prefetch_frames
        issued, arrival, stream = max(issues[-1], earliest), arrivals[-1], self._stream
        # The time that a store and a load spend behind the queue is not idle time for the stream.
        if (stall := now - releases[-1] - 2 * self._queue_ns) > 0:
            cover = (frames + ahead * timings.prefetch_cover_share) * gap
            stream += timings.leak_share * stall * stall / (stall + cover)
        # The search spends its time here, and a comparison is several times quicker than a call of max().
        for _ in range(load.frames):
            issued += issue
            if (free := releases[-frames] + issue) > issued:
                issued = free
            asked = issued + miss if issued + miss > stream + gap else stream + gap
            if ahead:
                prefetched = max(stream + paced_gap, issues[-ahead] + miss, earliest + miss)
                asked = prefetched if prefetched < asked else asked
            stream = asked
            if (turn := arrivals[-in_flight]) > issued:
                issued = turn
            arrival += receive
            if stream > arrival:
                arrival = stream
            if issued + hit > arrival:
                arrival = issued + hit
            now = (now if now > arrival else arrival) + drain
            issues.append(issued)
            arrivals.append(arrival)
            releases.append(now + hold)
        self._stream = stream
        return (issues[-load.frames], arrival), now


def timeline(simulation: Simulation, costs: Costs) -> tuple[Event, ...]:
    schedule = simulation.schedule
    player = Player(simulation, costs)
    owners = [run for run in simulation.runs for _ in run.nodes]
    nodes = [node for run in simulation.runs for node in run.nodes]
    times = [span for run in simulation.runs for span in player.play(run.nodes)]
    edges, reuse = dependencies(nodes), frame_reuse(nodes, schedule.ring.frames)
    drains = [player.busy_ns(node) / node.frames if node.frames and node.kind != "load" else 0 for node in nodes]
    critical = _critical_path(nodes, times, edges, reuse, drains)
    return tuple(
        Event(
            kind=node.kind,
            phase=phase_name(schedule.phases[run.phase]),
            layer=run.layer,
            start_ns=round(times[index][0]),
            end_ns=round(times[index][1]),
            frames=node.frames,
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
            if nodes[i].kind == "load" and end <= times[i][1] + 1.5 * drains[index]:  # it waited for its last frame
                return i
        others = [i for i in edges[index] if nodes[i].kind != "load"]
        others += previous(index, ("load", "copy", "stream", "handover"), False)
        return max(others, key=lambda i: times[i][1], default=None)

    path: set[int] = set()
    at: int | None = len(nodes) - 1
    while at is not None:
        path.add(at)
        at = cause(at)
    return path
