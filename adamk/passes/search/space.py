"""The candidates for one batch size and context: where a search starts, and where it can go from each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from adamk.errors import InputError
from adamk.ir.choices import MOST_FEEDER_WARPS, Pins
from adamk.ir.dag import Node
from adamk.ir.layout import AttentionTiling, Layouts, ProjectionTiling, RecurrenceTiling, Tiling, ceil_div
from adamk.ir.schedule import (
    TILING_CHOICES,
    AbsorbPhase,
    AttendPhase,
    EmbedPhase,
    ExpandPhase,
    JoinPhase,
    NormalisePhase,
    Phase,
    ProjectPhase,
    RecurPhase,
    ReorderPhase,
    Ring,
    RoutePhase,
    Schedule,
    TiledPhase,
    attention_choices,
)
from adamk.ir.stages import (
    Attention,
    Embedding,
    Normalise,
    Projection,
    Recurrence,
    Reorder,
    Route,
    Stage,
    Tiled,
    reads_step_experts,
)
from adamk.passes.search.costs import Costs
from adamk.passes.search.lower import Lowering
from adamk.passes.search.simulate import Simulation
from adamk.spec import Target

SHORTLIST = 4
"""A projection's tilings that are simulated in full. A cheap estimate picks them."""
_USUAL_QUEUE_BYTES = 48 * 1024
_LONGEST_LEAD_BYTES = 144 * 1024
_MOST_PREFETCHED_STAGES = 16
"""A prefetcher adds code to every stage, and that of more stages then outgrows the instruction cache. In traces of
Gemma 4, even the phases that read no weights took twice as long beside one."""
_USUAL_CONSUMER_WARPS = 8
_MOST_LANE_SPLITS = 8
"""Each takes three registers."""
_TREE_WEIGHT = 0.01
"""Where one kernel serves both, a quicker tree may cost a plain batch at most this share of its time."""

QUEUE, ROLES, ARRANGEMENT = "queue", "roles", "arrangement"
"""Decisions. Every other one is a stage's tiling, and goes by the stage's name in brackets."""


class Point(NamedTuple):
    """One candidate."""

    layout: int
    ring: Ring
    arrangement: int
    tilings: tuple[Tiling | None, ...]
    """For each stage of the arrangement."""


class Space:
    def __init__(self, layouts: Layouts, target: Target, costs: Costs, batch: int, context: int) -> None:
        self._layouts, self._arrangements = layouts.by_batch[batch], layouts.stages.arrangements
        self._graph, self._target, self._costs = layouts.stages.graph, target, costs
        self._batch, self._context, self._pins = batch, context, Pins(target.pin)
        self._bulk = target.gpu.code_path == "bulk"
        self._packed = any(any(weight.formats) for op in layouts.stages.graph.body for weight in op.weights)
        self._lossless = layouts.plain is not None
        tilings = (tiling for layout in self._layouts for each in layout.tilings.values() for tiling in each)
        self._swizzles = any(isinstance(tiling, ProjectionTiling) and tiling.warpgroups for tiling in tilings)
        self._usual_loaders = MOST_FEEDER_WARPS - (not self._swizzles or bool(self._pins.get("prefetch_pages")))
        self._phases: dict[tuple[str, Tiling | None], tuple[Phase, ...]] = {}
        self._nodes: dict[tuple[int, int, bool], tuple[Node, ...]] = {}
        self._estimates: dict[tuple[str, int, int], float] = {}

    def decisions(self, point: Point) -> list[str]:
        stages = zip(self._arrangements[point.arrangement], point.tilings, strict=True)
        return [QUEUE, ROLES, *(f"[{stage.name}]" for stage, tiling in stages if tiling), ARRANGEMENT]

    def seeds(self) -> Iterator[Point]:
        """Every layout, with the usual queue and the tilings that look best."""
        pins, arrangement = self._pins, self._pins.get("arrangement") or 0
        # The step's experts want other layouts than each row's, so they have seeds of their own.
        others = filter(self._of_step_experts, range(len(self._arrangements)))
        starts = (arrangement, *others) if pins.get("arrangement") is None else (arrangement,)
        prefetch = pins.get("prefetch_pages") or 0
        loaders = pins.get("loader_warps") or self._usual_loaders
        for index, layout in enumerate(self._layouts):
            in_flight = pins.get("in_flight") or min(
                max(ceil_div(_USUAL_QUEUE_BYTES, layout.frame_bytes), 2), layout.frames
            )
            sizes = (layout.frame_bytes, layout.frames, in_flight, loaders, layout.consumer_warps)
            ring = Ring(*sizes, prefetch, pins.values("pause_cycles")[0], pins.values("run_ahead")[0])
            for start in starts:
                yield from self._arranged(Point(index, ring, start, ()), start)

    def neighbours(self, point: Point, decision: str, measured: bool = False) -> Iterator[Point]:
        """The other answers to one decision. If they will be `measured`, also those that the simulator misjudges."""
        pins, ring = self._pins, point.ring
        if decision == QUEUE:
            rings = [replace(ring, in_flight=count) for count in pins.values("in_flight") if count <= ring.frames]
            # The simulator cannot tell these apart, so the first stays unless `adamk tune` measures a better one.
            rings += [replace(ring, pause_cycles=cycles) for cycles in pins.values("pause_cycles")]
            yield from (point._replace(ring=other) for other in rings)
        elif decision == ROLES:
            for loaders, frames in product(pins.values("loader_warps"), pins.values("prefetch_pages")):
                other = replace(ring, loader_warps=loaders, prefetch_frames=frames)
                possible = loaders + bool(frames) <= MOST_FEEDER_WARPS and self._suits(other, point.arrangement)
                if possible and (measured or not self._misjudged(other)):
                    yield point._replace(ring=other)
        elif decision == ARRANGEMENT:
            for arrangement in range(len(self._arrangements)) if pins.get("arrangement") is None else ():
                yield from self._arranged(point, arrangement)
        for place, stage in enumerate(self._arrangements[point.arrangement]):
            if decision == f"[{stage.name}]":
                for tiling in self._shortlist(stage, point):
                    yield point._replace(tilings=(*point.tilings[:place], tiling, *point.tilings[place + 1 :]))

    def schedule(self, point: Point) -> Schedule:
        stages = zip(self._arrangements[point.arrangement], point.tilings, strict=True)
        phases = with_routes_placed([phase for stage, tiling in stages for phase in self._phases_of(stage, tiling)])
        loads = tuple(index for index, phase in enumerate(phases) if isinstance(phase, TiledPhase))
        regions, sms = self._layouts[point.layout].regions, self._target.gpu.sms
        shape = self._batch, self._context, self._graph.layers, sms
        return Schedule(*shape, point.arrangement, point.ring, regions, phases, loads, self._graph.pattern)

    @property
    def workloads(self) -> Mapping[bool, float]:
        """What a step counts for in a candidate's score, by whether its rows are one sequence's."""
        if self._batch not in self._target.tree_rows:
            return {False: 1}
        return {False: 1, True: _TREE_WEIGHT} if self._batch in self._target.batch_sizes else {True: 1}

    def simulation(self, point: Point, tree: bool = False) -> Simulation:
        lowering = Lowering(self._batch, self._context, point.ring.consumer_warps, self._bulk, tree)
        return Simulation(self.schedule(point), self._context, self._bulk, partial(self._lower, lowering))

    def point(self, choices: Mapping[str, int]) -> Point:
        """The inverse of `Schedule.choices`. A choice that an earlier release lacked takes its field's default."""
        try:
            point = self._find(choices)
            if choices.items() <= self.schedule(point).choices.items() and self._allows(point.ring):
                return point
        except (KeyError, IndexError, StopIteration, TypeError):
            pass
        raise InputError(
            f"No schedule for batch {self._batch} on {self._target.gpu.name} has the choices {dict(choices)}."
        )

    def _of_step_experts(self, arrangement: int) -> bool:
        return reads_step_experts(self._arrangements[arrangement])

    def _suits(self, ring: Ring, arrangement: int) -> bool:
        """A prefetcher may lag behind the routes, so it cannot count the frames of the step's experts."""
        return not (ring.prefetch_frames and self._of_step_experts(arrangement))

    def _misjudged(self, ring: Ring) -> bool:
        """Whether such roles were measured to lose with bulk copies, where the simulator sees a gain. Pins overrule."""
        if not self._bulk:
            return False
        few_loaders = ring.loader_warps < self._usual_loaders and not self._pins.get("loader_warps")
        prefetches = ring.prefetch_frames > 0 and not self._pins.get("prefetch_pages")
        unsuited = self._batch > 1 or self._packed or ring.prefetch_frames * ring.frame_bytes > _LONGEST_LEAD_BYTES
        unsuited |= self._lossless and ring.consumer_warps < _USUAL_CONSUMER_WARPS  # Widening takes all their time.
        unsuited |= len(self._arrangements[0]) > _MOST_PREFETCHED_STAGES
        # Latent attention is three phases, and with a prefetcher its traces showed the same.
        unsuited |= any(isinstance(stage, Attention) and stage.latent for stage in self._arrangements[0])
        in_slabs = self._packed or self._lossless  # Measured for quantised weights; packed copies are loaded alike.
        busy = in_slabs or self._swizzles or False not in self.workloads or ring.prefetch_frames > 0
        return (few_loaders and busy) or (prefetches and unsuited)

    def _find(self, choices: Mapping[str, int]) -> Point:
        ring = Ring.of(choices)
        sizes = [(layout.frame_bytes, layout.frames, layout.consumer_warps) for layout in self._layouts]
        index = next(i for i, size in enumerate(sizes) if size == (ring.frame_bytes, ring.frames, ring.consumer_warps))

        def chosen(stage: Stage, tiling: Tiling) -> bool:
            if isinstance(stage, Attention) and isinstance(tiling, AttentionTiling):
                given = {f"attention_rows{stage.suffix}": AttentionTiling.unit_rows, **choices}
                return attention_choices(stage, tiling).items() <= given.items()
            if isinstance(tiling, RecurrenceTiling):  # A layout has only one.
                return True
            defaults = type(tiling)  # a dataclass keeps them on the class
            return all(
                getattr(tiling, key) == choices.get(f"{stage.name}.{key}", getattr(defaults, key, None))
                for key in TILING_CHOICES
            )

        options = self._layouts[index].tilings
        tilings = [
            next(t for t in options[stage.name] if chosen(stage, t)) if stage.name in options else None
            for stage in self._arrangements[choices["arrangement"]]
        ]
        return Point(index, ring, choices["arrangement"], tuple(tilings))

    def _allows(self, ring: Ring) -> bool:
        Pins(ring.choices)  # refuses a value that no pin could have
        return ring.in_flight <= ring.frames

    def _arranged(self, point: Point, arrangement: int) -> Iterator[Point]:
        """The point in another arrangement, if the layout has room for it. Stages that stay keep their tilings."""
        if arrangement >= len(self._arrangements):
            raise InputError(
                f"search.pin.arrangement is {arrangement}; this model has 0 to {len(self._arrangements) - 1}."
            )
        if not self._suits(point.ring, arrangement):
            return
        kept = {stage.name: t for stage, t in zip(self._arrangements[point.arrangement], point.tilings, strict=False)}
        tilings: list[Tiling | None] = []
        for stage in self._arrangements[arrangement]:
            options = [kept[stage.name]] if stage.name in kept else self._shortlist(stage, point)
            if not options:
                return
            tilings.append(options[0])
        yield point._replace(arrangement=arrangement, tilings=tuple(tilings))

    def _shortlist(self, stage: Stage, point: Point) -> list[Tiling | None]:
        if not isinstance(stage, Tiled):
            return [None]
        options = self._layouts[point.layout].tilings.get(stage.name, ())
        ranked = sorted(options, key=lambda tiling: self._estimate_ns(stage, tiling, point.ring))
        kinds: dict[int, list[Tiling]] = {}
        for tiling in ranked:
            kinds.setdefault(_saving(tiling), []).append(tiling)
        places = SHORTLIST * (3 if isinstance(stage, Attention) and len(kinds) == 1 else 1)
        return [tiling for alike in kinds.values() for tiling in alike[:places]]

    def _estimate_ns(self, stage: Stage, tiling: Tiling, ring: Ring) -> float:
        """The work of the consumers and some of the loaders', as if nothing overlapped and memory were instant."""
        key = (stage.name, id(tiling), ring.frame_bytes)
        if key not in self._estimates:
            usual = replace(ring, in_flight=ceil_div(_USUAL_QUEUE_BYTES, ring.frame_bytes), loader_warps=3)
            only_trees = False not in self.workloads
            lowering = Lowering(self._batch, self._context, ring.consumer_warps, self._bulk, only_trees)
            phases = phases_of(stage, tiling, self._batch, self._target.gpu.sms)
            total, queue_ns = 0.0, self._costs.queue_ns(usual.in_flight * usual.frame_bytes)
            for node, count in Counter(node for phase in phases for node in lowering.nodes(phase)).items():
                if node.kind == "load":
                    costs = self._costs.frame_costs(node, usual)
                    total += count * node.frames * (costs.issue + costs.gap) / 2
                else:
                    copies = node.kind in ("copy", "stream")
                    hidden = copies and isinstance(tiling, ProjectionTiling) and tiling.chunk_buffers
                    total += count * self._costs.busy_ns(node, usual, queue_ns) / (hidden or 1)
            self._estimates[key] = total
        return self._estimates[key]

    def _phases_of(self, stage: Stage, tiling: Tiling | None) -> tuple[Phase, ...]:
        if (stage.name, tiling) not in self._phases:
            self._phases[stage.name, tiling] = phases_of(stage, tiling, self._batch, self._target.gpu.sms)
        return self._phases[stage.name, tiling]

    def _lower(self, lowering: Lowering, phase: Phase) -> tuple[Node, ...]:
        alive = phase.stage if isinstance(phase, RoutePhase) else phase  # `_phases` keeps it so
        key = (id(alive), lowering.warps, lowering.tree)
        if key not in self._nodes:
            self._nodes[key] = lowering.nodes(phase)
        return self._nodes[key]


def _saving(tiling: Tiling) -> int:
    """The estimate cannot weigh fewer bytes against more work, so each way to save some has its own places."""
    if isinstance(tiling, RecurrenceTiling):
        return 0
    if isinstance(tiling, ProjectionTiling):
        return tiling.lossless + 2 * tiling.bulk_inputs + 4 * (tiling.column_splits - 1)
    return tiling.unit_rows


def phases_of(stage: Stage, tiling: Tiling | None, batch: int, sms: int) -> tuple[Phase, ...]:
    if isinstance(stage, Embedding):
        return (EmbedPhase(stage, _spread(stage.op.width, sms)),)
    if isinstance(stage, Reorder):
        return (ReorderPhase(stage, _spread(stage.op.width, sms)),)
    if isinstance(stage, Projection) and isinstance(tiling, ProjectionTiling):
        stage, splits = stage.in_copies if tiling.lossless else stage, tiling.column_splits
        bounds = _in_each_split(stage.outputs, sms, tiling.row_granule, splits)
        return (ProjectPhase(replace(stage, column_splits=splits) if splits > 1 else stage, bounds, tiling),)
    if isinstance(stage, Attention) and isinstance(tiling, AttentionTiling):
        row_sets, head_sets = ceil_div(batch, tiling.unit_rows), ceil_div(stage.group, tiling.unit_heads)
        units = row_sets * stage.kv_heads * head_sets * tiling.splits
        attend = AttendPhase(stage, _spread(units, sms), tiling)
        if latent := stage.latent:
            before = _within_rows(latent.sizes.rank // AbsorbPhase.ITEM_COLUMNS, stage.heads, sms)
            after = _within_rows(latent.sizes.value // ExpandPhase.ITEM_COLUMNS, stage.heads, sms)
            return AbsorbPhase(stage, before), attend, ExpandPhase(stage, after, tiling.splits)
        if tiling.splits == 1:
            return (attend,)
        # Only SMs that attend join. An idle one would poll all through attention, and slow the rest.
        outputs = batch * stage.output.width
        bounds = tuple(outputs * bound // units for bound in attend.bounds)
        return attend, JoinPhase(stage, bounds, tiling.splits, min(tiling.unit_rows, _MOST_LANE_SPLITS))
    if isinstance(stage, Recurrence) and isinstance(tiling, RecurrenceTiling):
        return (RecurPhase(stage, _spread(batch * stage.state.matrices[0], sms), tiling),)
    if isinstance(stage, Normalise):
        return (NormalisePhase(stage, _within_rows(stage.width, batch, sms)),)
    if isinstance(stage, Route):
        return (RoutePhase(stage, _spread(sms, sms)),)
    raise TypeError(f"{type(tiling).__name__} does not tile {stage.name}")


def with_routes_placed(phases: Sequence[Phase]) -> tuple[Phase, ...]:
    """Only SMs with work in the experts route. Nothing would show when another was done with the scores."""
    shares = tuple(phase.bounds for phase in phases if isinstance(phase, ProjectPhase) and phase.stage.experts)
    return tuple(RoutePhase(s.stage, _one_where_busy(shares)) if isinstance(s, RoutePhase) else s for s in phases)


@cache
def _one_where_busy(shares: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    busy = (any(begin < end for begin, end in spans) for spans in zip(*map(pairwise, shares), strict=True))
    return tuple(accumulate(busy, initial=0))


def _within_rows(width: int, batch: int, sms: int) -> tuple[int, ...]:
    """Each SM has a part of one row, or where there are too few, whole rows."""
    if sms < batch:
        return _spread(batch * width, sms, width)
    starts = [row * width + start for row in range(batch) for start in _spread(width, sms // batch)[:-1]]
    return (*starts, *[batch * width] * (sms + 1 - len(starts)))


@cache
def _in_each_split(outputs: int, sms: int, granule: int, splits: int) -> tuple[int, ...]:
    """SMs that are left over get nothing."""
    starts = [split * outputs + at for split in range(splits) for at in _spread(outputs, sms // splits, granule)[:-1]]
    return (*starts, *[splits * outputs] * (sms + 1 - len(starts)))


@cache
def _spread(items: int, sms: int, granule: int = 1) -> tuple[int, ...]:
    granules = ceil_div(items, granule)
    return tuple([min(granules * sm // sms * granule, items) for sm in range(sms + 1)])
