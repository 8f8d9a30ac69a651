"""A schedule: everything about one kernel that is decided before it runs."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import ClassVar

from adamk.artifact.kernel import KernelInfo
from adamk.artifact.plan import Candidate, Chains
from adamk.ir.dag import Event
from adamk.ir.layout import AttentionTiling, ProjectionTiling, RecurrenceTiling, Region, ceil_div, extent
from adamk.ir.stages import (
    Attention,
    Embedding,
    Latent,
    Link,
    Normalise,
    Projection,
    Recurrence,
    Reorder,
    Route,
    Section,
    Stages,
)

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
    "full_tiles",
    "batch_splits",
    "lossless",
    "warpgroups",
    "column_splits",
)
"""The fields that tell a projection's tilings apart."""
_UNSAID = (("full_tiles", 0), ("batch_splits", 1), ("lossless", 0), ("warpgroups", 0), ("column_splits", 1))
"""Plans and tuning records leave these out, as those of the first release did."""
_PINS = {"frame_bytes": "page_bytes", "frames": "pages", "prefetch_frames": "prefetch_pages"}
"""Pins and tuning records call a frame a page, as the paper does."""


@dataclass(frozen=True)
class EmbedPhase:
    """An item is a column."""

    stage: Embedding
    bounds: tuple[int, ...]
    """In every kind of phase, SM i has the items from bounds[i] up to bounds[i + 1]."""


@dataclass(frozen=True)
class ReorderPhase:
    """An item is a column of the result, in every batch row."""

    stage: Reorder
    bounds: tuple[int, ...]


@dataclass(frozen=True)
class NormalisePhase:
    """An item is one column in one batch row. An SM reads the whole of each row that it has items of."""

    stage: Normalise
    bounds: tuple[int, ...]


@dataclass(frozen=True)
class RoutePhase:
    """An item is the choice of all rows' experts. Each SM that has work in the experts has one."""

    stage: Route
    bounds: tuple[int, ...]


@dataclass(frozen=True)
class ProjectPhase:
    """An item is an output, in every batch row. Each split of the columns has all the outputs, in turn."""

    stage: Projection
    bounds: tuple[int, ...]
    tiling: ProjectionTiling


@dataclass(frozen=True)
class AttendPhase:
    """An item is a unit: they are numbered by set of batch rows, then KV head, set of query heads and split."""

    stage: Attention
    bounds: tuple[int, ...]
    tiling: AttentionTiling

    @property
    def head_sets(self) -> int:
        return ceil_div(self.stage.group, self.tiling.unit_heads)

    @property
    def output(self) -> Link:
        is_whole = self.tiling.splits == 1 and not self.stage.latent
        return self.stage.output if is_whole else split_records(self.stage, self.tiling.splits)


@dataclass(frozen=True)
class JoinPhase:
    """An item is one column of attention's output in one batch row."""

    stage: Attention
    bounds: tuple[int, ...]
    splits: int
    lane_splits: int = 1
    """The most that one lane reads. More take fewer trips for many items, and longer ones."""

    @property
    def input(self) -> Link:
        return split_records(self.stage, self.splits)

    @property
    def item_lanes(self) -> int:
        """The lanes that work on one item."""
        return 1 << (ceil_div(self.splits, self.lane_splits) - 1).bit_length()


@dataclass(frozen=True)
class HeadProductPhase:
    """A product with a matrix for each head of latent attention. An item is some columns of a head, in all rows."""

    stage: Attention
    bounds: tuple[int, ...]

    @property
    def latent(self) -> Latent:
        assert self.stage.latent
        return self.stage.latent


@dataclass(frozen=True)
class AbsorbPhase(HeadProductPhase):
    """Before attention, it makes the absorbed queries."""

    ITEM_COLUMNS: ClassVar[int] = 16

    @property
    def input(self) -> Link:
        return self.latent.plain_query

    @property
    def output(self) -> Link:
        return self.latent.absorbed


@dataclass(frozen=True)
class ExpandPhase(HeadProductPhase):
    """After attention, it joins the splits and makes the heads' outputs."""

    ITEM_COLUMNS: ClassVar[int] = 8
    splits: int

    @property
    def input(self) -> Link:
        return split_records(self.stage, self.splits)

    @property
    def output(self) -> Link:
        return self.stage.output


@dataclass(frozen=True)
class RecurPhase:
    """An item is one head in one batch row."""

    stage: Recurrence
    bounds: tuple[int, ...]
    tiling: RecurrenceTiling


Phase = (
    EmbedPhase
    | ReorderPhase
    | NormalisePhase
    | RoutePhase
    | ProjectPhase
    | AttendPhase
    | JoinPhase
    | RecurPhase
    | AbsorbPhase
    | ExpandPhase
)
TiledPhase = ProjectPhase | AttendPhase | RecurPhase
"""Those that take frames."""


def split_records(stage: Attention, splits: int) -> Link:
    """For each head and split: the unnormalised sums, the top score and the total weight.

    Latent attention has those two twice, so that it can move all its words in fours.
    """
    name, size = f"{stage.name}.splits", stage.latent.sizes.rank + 4 if stage.latent else stage.head_dim + 2
    return Link(name, name, stage.heads * splits * size, per_layer=True)


def attention_choices(stage: Attention, tiling: AttentionTiling) -> dict[str, int]:
    choices = {"attention_splits": tiling.splits, "attention_heads": tiling.unit_heads}
    choices |= {"attention_rows": tiling.unit_rows} if tiling.takes_trees else {}
    return {name + stage.suffix: value for name, value in choices.items()}


def phase_name(phase: Phase) -> str:
    own = {JoinPhase: "join", AbsorbPhase: "absorb", ExpandPhase: "expand"}.get(type(phase))
    return own + phase.stage.suffix if own else phase.stage.name


def shares(phase: Phase) -> Iterator[int]:
    return map(int.__sub__, phase.bounds[1:], phase.bounds)


def largest_share(phase: Phase) -> int:
    return max(shares(phase))


def written(phase: Phase) -> tuple[Link, ...]:
    match phase:
        case EmbedPhase() | NormalisePhase():
            return phase.stage.epilogue.outputs
        case ProjectPhase():
            outputs = (link for segment in phase.stage.segments for link in segment.epilogue.outputs)
            return (*outputs, *phase.stage.split_sums)
        case AttendPhase() | AbsorbPhase() | ExpandPhase():
            return (phase.output,)
        case JoinPhase() | ReorderPhase() | RecurPhase():
            return (phase.stage.output,)
        case RoutePhase():
            return ()


def read_as_words(phase: Phase) -> tuple[Link, ...]:
    match phase:
        case EmbedPhase():
            return phase.stage.epilogue.inputs
        case NormalisePhase():
            return (phase.stage.input, *phase.stage.epilogue.inputs)
        case ReorderPhase() | RoutePhase():
            return (phase.stage.input,)
        case ProjectPhase():
            side_inputs = (link for segment in phase.stage.segments for link in segment.epilogue.inputs)
            tagged = () if phase.tiling.counted or phase.tiling.direct else (phase.stage.input,)
            return (*side_inputs, *tagged, *phase.stage.split_sums)
        case AttendPhase():
            heads = (head.input for head in (phase.stage.query, phase.stage.key, phase.stage.value))
            return (*heads, *gates_of(phase), *([phase.stage.latent.absorbed] if phase.stage.latent else []))
        case AbsorbPhase() | ExpandPhase():
            return (phase.input,)
        case JoinPhase():
            return (phase.input, *gates_of(phase))
        case RecurPhase():
            return phase.stage.inputs


def gates_of(phase: AttendPhase | JoinPhase) -> tuple[Link, ...]:
    """Attention's gate, in the phase that publishes its output."""
    return (phase.stage.gate,) if phase.stage.gate and written(phase) == (phase.stage.output,) else ()


@dataclass(frozen=True)
class Ring:
    frame_bytes: int
    frames: int
    in_flight: int
    """Frames that an SM may be waiting for at once."""
    loader_warps: int
    consumer_warps: int
    prefetch_frames: int
    """How far past a full ring a warp of its own brings frames into L2; 0 for no such warp."""
    pause_cycles: int
    """How long consumers wait before their first look at tagged words."""
    run_ahead: int
    """0 holds a phase's loads back until its input has arrived."""

    @classmethod
    def of(cls, choices: Mapping[str, int]) -> "Ring":
        pins = {field.name: _PINS.get(field.name, field.name) for field in fields(cls)}
        return cls(**{name: choices[pin] for name, pin in pins.items() if pin in choices})

    @property
    def choices(self) -> dict[str, int]:
        return {_PINS.get(name, name): value for name, value in asdict(self).items()}

    @property
    def warps(self) -> int:
        return self.consumer_warps + self.loader_warps + bool(self.prefetch_frames)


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
    """The ring and the tables. Phases lay their own regions out from `workspace`."""
    phases: tuple[Phase, ...]
    """What the consumer warps do, in order."""
    loads: tuple[int, ...]
    """The phases whose frames the loader warps fetch, in order."""
    pattern: tuple[int, ...] = ()
    """As the graph's."""

    @property
    def layer_blocks(self) -> tuple[int, ...]:
        return self.pattern or (0,) * self.layers

    @property
    def takes_trees(self) -> bool:
        return any(region.name == "tree" for region in self.regions)

    @property
    def shares_tiles(self) -> bool:
        return any(isinstance(phase, AttendPhase) and phase.tiling.unit_rows > 1 for phase in self.phases)

    @property
    def tags_per_launch(self) -> int:
        """Odd, so that a buffer which is written once a launch gets a new tag each time."""
        return (self.layers + 1) | 1

    @property
    def played(self) -> tuple[tuple[int, int], ...]:
        """The blocks that a simulation plays, each with the number of layers that it stands for.

        After the first layer the ring is in its steady state, so each block comes once more, the commonest last.
        """
        first, *others = self.layer_blocks
        return (first, 1), *reversed(Counter(others).most_common())

    @property
    def workspace(self) -> int:
        return extent(self.regions)

    @property
    def smem_bytes(self) -> int:
        tiled = (phase for phase in self.phases if isinstance(phase, TiledPhase))
        return self.workspace + max(extent(phase.tiling.regions) for phase in tiled)

    @property
    def choices(self) -> dict[str, int]:
        choices = self.ring.choices | {"arrangement": self.arrangement}
        for phase in self.phases:
            if isinstance(phase, AttendPhase):
                choices |= attention_choices(phase.stage, phase.tiling)
        for phase in self.phases:
            if isinstance(phase, ProjectPhase):
                choices |= {f"{phase.stage.name}.{name}": getattr(phase.tiling, name) for name in TILING_CHOICES}
        return {name: value for name, value in choices.items() if (name.rpartition(".")[2], value) not in _UNSAID}

    @property
    def packed_matrices(self) -> frozenset[str]:
        """Those of which it reads losslessly packed copies, as the graph's ops name them."""
        stages = (phase.stage for phase in self.phases if isinstance(phase, ProjectPhase))
        return frozenset(name for stage in stages if stage.lossless for name in stage.matrices)

    @property
    def packed_buffers(self) -> frozenset[str]:
        """Those that some phase reads behind a counter."""
        return frozenset(s.stage.input.buffer for s in self.phases if isinstance(s, ProjectPhase) and s.tiling.counted)

    def counted_forms(self, buffer: str) -> set[int]:
        """The `warpgroups` of the phases that read it behind a counter. Each wants its own order of values."""
        readers = (s for s in self.phases if isinstance(s, ProjectPhase) and s.stage.input.buffer == buffer)
        return {phase.tiling.warpgroups for phase in readers if phase.tiling.counted}

    @property
    def in_warpgroups(self) -> bool:
        return any(isinstance(phase, ProjectPhase) and phase.tiling.warpgroups for phase in self.phases)

    @property
    def halved_buffers(self) -> frozenset[str]:
        """Those that some phase reads as tagged halves."""
        return frozenset(
            s.stage.input.buffer for s in self.phases if isinstance(s, ProjectPhase) and s.tiling.in_halves
        )

    @property
    def octet_buffers(self) -> frozenset[str]:
        """Those whose 16-bit rows lie in octets, which suits a direct gather for packed weights or full tiles."""
        phases = (phase for phase in self.phases if isinstance(phase, ProjectPhase) and phase.tiling.direct)
        in_octets = (phase.stage for phase in phases if phase.stage.codecs[0].packed or phase.tiling.full_tiles)
        return frozenset(stage.input.buffer for stage in in_octets if stage.sharing(self.batch) > 1)

    def versions(self, buffer: str) -> int:
        """How many a launch writes."""
        links = (link for phase in self.phases for link in written(phase) if link.buffer == buffer)
        return 1 + max(link.version(self.layers - 1) for link in links)

    def section(self, section: Section) -> list[int]:
        return [index for index, phase in enumerate(self.phases) if phase.stage.section == section]

    def unrolled(self, blocks: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Each phase's index as it runs, with its layer, in a model whose layers are these blocks."""
        body = self.section("body")
        yield from ((index, 0) for index in self.section("prologue"))
        for layer, block in enumerate(blocks):
            yield from ((index, layer) for index in body if self.phases[index].stage.runs_in(block))
        yield from ((index, len(blocks)) for index in self.section("epilogue"))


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
    plain: tuple[Winner, ...] = ()
    """For each batch size whose winners read packed copies, the winners that read none."""
    chains: Chains | None = None
    """As in `Plan`."""
    chain_schedule: Schedule | None = None
    """The chain kernel's, for every context."""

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
    """Phases name their stages: the graph has the rest."""
    phases = [
        {"name": phase_name(phase), "section": phase.stage.section, "blocks": phase.stage.blocks}
        | {k: v for k, v in asdict(phase).items() if k != "stage"}
        for phase in schedule.phases
    ]
    return asdict(schedule) | {"phases": phases, "played": schedule.played}


@dataclass(frozen=True)
class Kernels:
    infos: tuple[KernelInfo, ...]
    """One for each batch size, ascending."""
    cubins: Mapping[str, bytes]
    """By `KernelInfo.cubin`."""
    sources: Mapping[str, str]
    """The generated CUDA and the headers that it includes, by path inside the artifact."""
    nvrtc_version: str
    plain: tuple[KernelInfo, ...] = ()
    """As in `Schedules`."""
    chain: KernelInfo | None = None

    @property
    def every(self) -> tuple[KernelInfo, ...]:
        return *self.infos, *self.plain, *filter(None, [self.chain])

    def summary(self) -> str:
        return "; ".join(
            f"batch {info.batch}: {len(self.cubins[info.cubin]) // 1024} KiB cubin, {info.registers} registers"
            for info in self.infos
        ) + (f"; chains of {self.chain.batch}: {self.chain.registers} registers" if self.chain else "")

    def files(self) -> Mapping[str, bytes]:
        return {**self.cubins, **{path: text.encode() for path, text in self.sources.items()}}
