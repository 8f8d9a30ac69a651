"""A schedule: everything about one kernel that is decided before it runs."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from adamk.artifact.plan import Candidate
from adamk.ir.dag import Event
from adamk.ir.layout import AttentionTiling, ProjectionTiling, Region, ceil_div, extent
from adamk.ir.stages import Attention, Embedding, Link, Normalise, Projection, Reorder, Route, Section, Stages

PREFETCH_SHARE = 0.9
"""The prefetcher's pace, as a share of the datasheet's bandwidth: a little under what a card really reads."""
TILING_CHOICES = (
    "tile_rows",
    "tile_columns",
    "chunk_columns",
    "block_outputs",
    "row_granule",
    "chunk_buffers",
    "digits",
    "direct",
)
"""The fields that tell a projection's tilings apart."""


@dataclass(frozen=True)
class EmbedStep:
    """An item is a column."""

    stage: Embedding
    bounds: tuple[int, ...]
    """In every kind of step, SM i has the items from bounds[i] up to bounds[i + 1]."""


@dataclass(frozen=True)
class ReorderStep:
    """An item is a column of the result, in every batch row."""

    stage: Reorder
    bounds: tuple[int, ...]


@dataclass(frozen=True)
class NormaliseStep:
    """An item is one column in one batch row. An SM reads the whole of each row that it has items of."""

    stage: Normalise
    bounds: tuple[int, ...]


@dataclass(frozen=True)
class RouteStep:
    """An item is the choice of all rows' experts. Each SM that has work in the experts has one."""

    stage: Route
    bounds: tuple[int, ...]


@dataclass(frozen=True)
class ProjectStep:
    """An item is an output, in every batch row."""

    stage: Projection
    bounds: tuple[int, ...]
    tiling: ProjectionTiling


@dataclass(frozen=True)
class AttendStep:
    """An item is a unit: they are numbered by batch row, then KV head, team of query heads and split."""

    stage: Attention
    bounds: tuple[int, ...]
    tiling: AttentionTiling

    @property
    def teams(self) -> int:
        return ceil_div(self.stage.group, self.tiling.unit_heads)

    @property
    def output(self) -> Link:
        return self.stage.output if self.tiling.splits == 1 else split_records(self.stage, self.tiling.splits)


@dataclass(frozen=True)
class JoinStep:
    """An item is one column of attention's output in one batch row."""

    stage: Attention
    bounds: tuple[int, ...]
    splits: int

    @property
    def input(self) -> Link:
        return split_records(self.stage, self.splits)

    @property
    def team_lanes(self) -> int:
        """The lanes that work on one item."""
        return 1 << (self.splits - 1).bit_length()


Step = EmbedStep | ReorderStep | NormaliseStep | RouteStep | ProjectStep | AttendStep | JoinStep


def split_records(stage: Attention, splits: int) -> Link:
    """For each head and split: the unnormalised sums, the top score and the total weight."""
    name = f"{stage.output.value}.splits"
    return Link(name, name, stage.heads * splits * (stage.head_dim + 2), per_layer=True)


def step_name(step: Step) -> str:
    return "join" if isinstance(step, JoinStep) else step.stage.name


def largest_share(step: Step) -> int:
    return max(map(int.__sub__, step.bounds[1:], step.bounds))


def written(step: Step) -> tuple[Link, ...]:
    match step:
        case EmbedStep() | NormaliseStep():
            return step.stage.epilogue.outputs
        case ProjectStep():
            return tuple(link for segment in step.stage.segments for link in segment.epilogue.outputs)
        case AttendStep():
            return (step.output,)
        case JoinStep() | ReorderStep():
            return (step.stage.output,)
        case RouteStep():
            return ()


def read_as_words(step: Step) -> tuple[Link, ...]:
    match step:
        case EmbedStep():
            return step.stage.epilogue.inputs
        case NormaliseStep():
            return (step.stage.input, *step.stage.epilogue.inputs)
        case ReorderStep() | RouteStep():
            return (step.stage.input,)
        case ProjectStep():
            side_inputs = (link for segment in step.stage.segments for link in segment.epilogue.inputs)
            return (*side_inputs, *(() if step.tiling.counted or step.tiling.direct else (step.stage.input,)))
        case AttendStep():
            return tuple(head.input for head in (step.stage.query, step.stage.key, step.stage.value))
        case JoinStep():
            return (step.input,)


@dataclass(frozen=True)
class Ring:
    page_bytes: int
    pages: int
    in_flight: int
    """Pages that an SM may be waiting for at once."""
    loader_warps: int
    consumer_warps: int
    prefetch_pages: int
    """How far past a full ring a warp of its own brings pages into L2; 0 for no such warp."""
    pause_cycles: int
    """How long consumers wait before their first look at tagged words."""
    run_ahead: int
    """0 holds a step's loads back until its input has arrived."""

    @property
    def warps(self) -> int:
        return self.consumer_warps + self.loader_warps + bool(self.prefetch_pages)


@dataclass(frozen=True)
class Schedule:
    batch: int
    context: int
    """It serves launches whose longest row has at most this many tokens."""
    layers: int
    sms: int
    arrangement: int
    ring: Ring
    regions: tuple[Region, ...]
    """The ring and the tables. Steps lay their own regions out from `workspace`."""
    steps: tuple[Step, ...]
    """What the consumer warps do, in order."""
    loads: tuple[int, ...]
    """The steps whose pages the loader warps fetch, in order."""

    @property
    def workspace(self) -> int:
        return extent(self.regions)

    @property
    def smem_bytes(self) -> int:
        tiled = (step for step in self.steps if isinstance(step, ProjectStep | AttendStep))
        return self.workspace + max(extent(step.tiling.regions) for step in tiled)

    @property
    def choices(self) -> dict[str, int]:
        choices = asdict(self.ring) | {"arrangement": self.arrangement}
        for step in self.steps:
            if isinstance(step, AttendStep):
                choices |= {"attention_splits": step.tiling.splits, "attention_heads": step.tiling.unit_heads}
        for step in self.steps:
            if isinstance(step, ProjectStep):
                choices |= {f"{step.stage.name}.{name}": getattr(step.tiling, name) for name in TILING_CHOICES}
        return choices

    @property
    def packed_buffers(self) -> frozenset[str]:
        """Those that some step reads behind a counter."""
        return frozenset(s.stage.input.buffer for s in self.steps if isinstance(s, ProjectStep) and s.tiling.counted)

    @property
    def halved_buffers(self) -> frozenset[str]:
        """Those that some step reads as tagged halves."""
        return frozenset(s.stage.input.buffer for s in self.steps if isinstance(s, ProjectStep) and s.tiling.in_halves)

    @property
    def paired_buffers(self) -> frozenset[str]:
        """Those whose 16-bit rows lie in pairs, which suits a direct gather for packed weights."""
        steps = (step for step in self.steps if isinstance(step, ProjectStep) and step.tiling.direct)
        return frozenset(s.stage.input.buffer for s in steps if s.stage.formats[0] and s.stage.sharing(self.batch) > 1)

    def versions(self, buffer: str) -> int:
        """How many a launch writes."""
        links = (link for step in self.steps for link in written(step) if link.buffer == buffer)
        return 1 + max(link.version(self.layers - 1) for link in links)

    def section(self, section: Section) -> list[int]:
        return [index for index, step in enumerate(self.steps) if step.stage.section == section]

    def unrolled(self, layers: int) -> Iterator[tuple[int, int]]:
        """Each step's index as it runs, with its layer, in a model cut to `layers` layers."""
        yield from ((index, 0) for index in self.section("prologue"))
        yield from ((index, layer) for layer in range(layers) for index in self.section("body"))
        yield from ((index, layers) for index in self.section("epilogue"))


@dataclass(frozen=True)
class Winner:
    """What the search found for one batch size and range of contexts."""

    schedule: Schedule
    predicted_ms: float
    dag_mlir: str
    timeline: tuple[Event, ...]
    candidates_scored: int
    runners_up: tuple[Candidate, ...]


@dataclass(frozen=True)
class Schedules:
    stages: Stages
    winners: tuple[Winner, ...]
    """By batch size, then context."""
    calibrated: bool

    def summary(self) -> str:
        return f"kept {len(self.winners)} of {sum(winner.candidates_scored for winner in self.winners):,} candidates"

    def files(self) -> Mapping[str, bytes]:
        files = {}
        for winner in self.winners:
            stem = f"batch{winner.schedule.batch}-context{winner.schedule.context}"
            timeline = {"timeline": [asdict(event) for event in winner.timeline]}
            files[f"{stem}.json"] = (json.dumps(_to_json(winner.schedule) | timeline) + "\n").encode()
            files[f"{stem}.mlir"] = winner.dag_mlir.encode()
        return files


@dataclass(frozen=True)
class Proven:
    """Schedules that passed the check. Code generation takes no others."""

    schedules: Schedules
    tasks: int

    def summary(self) -> str:
        return f"no deadlock and no hazard in {self.tasks:,} tasks"

    def files(self) -> Mapping[str, bytes]:
        return self.schedules.files()


def _to_json(schedule: Schedule) -> dict[str, object]:
    """Steps name their stages: the graph has the rest."""
    steps = [
        {"name": step_name(step), "section": step.stage.section}
        | {k: v for k, v in asdict(step).items() if k != "stage"}
        for step in schedule.steps
    ]
    return asdict(schedule) | {"steps": steps}
