"""The graph's ops fused into stages. Within a stage an SM works alone; between stages SMs hand values over."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal

from adamk.graph import Graph, Op, Weight
from adamk.graph.codecs import DENSE, ELEMENT_BYTES, LOSSLESS, RECORD_COLUMNS, Codec
from adamk.graph.op import RecurrentState
from adamk.graph.ops.latent import LatentSizes

Section = Literal["prologue", "body", "epilogue"]
SECTIONS: tuple[Section, ...] = ("prologue", "body", "epilogue")
WEIGH = "weigh"
"""The kind of an op that fusion adds to an epilogue: an expert's result times the weight that the route gave it."""


@dataclass(frozen=True)
class Link:
    """One end of a hand-over: a version of a buffer in global memory."""

    value: str
    buffer: str
    width: int
    per_layer: bool
    offset: int = 0

    def version(self, layer: int) -> int:
        return self.per_layer * layer + self.offset


@dataclass(frozen=True)
class Epilogue:
    """Elementwise ops on the values that a thread has just worked out. Collectives count as such."""

    ops: tuple[Op, ...]
    inputs: tuple[Link, ...]
    """What the ops read from earlier stages, such as the residual."""
    outputs: tuple[Link, ...]
    logits: str | None = None
    """The value that is the step's result, if it is one of these."""

    def op(self, kind: str) -> Op | None:
        return next((op for op in self.ops if op.kind == kind), None)


@dataclass(frozen=True)
class _Stage:
    name: str
    """Unique in its graph."""
    section: Section
    blocks: tuple[int, ...] = field(default=(), kw_only=True)
    """Those that have it, unless all do."""

    @property
    def suffix(self) -> str:
        """What tells its name from that of another block's stage."""
        return f" of block {self.blocks[0]}" if self.blocks and self.blocks[0] else ""

    def runs_in(self, block: int) -> bool:
        return not self.blocks or block in self.blocks


@dataclass(frozen=True)
class Embedding(_Stage):
    op: Op
    epilogue: Epilogue


@dataclass(frozen=True)
class Reorder(_Stage):
    op: Op
    input: Link
    output: Link


@dataclass(frozen=True)
class Normalise(_Stage):
    """Norms of one value that no projection can take into its gather, with the elementwise ops after them."""

    input: Link
    norms: tuple[Op, ...]
    epilogue: Epilogue

    @property
    def width(self) -> int:
        return self.input.width


@dataclass(frozen=True)
class Route(_Stage):
    """Its result stays in the shared memory of each SM that needs it."""

    op: Op
    input: Link

    @property
    def top(self) -> int:
        return int(self.op.attrs["top"])


Reading = Literal["row", "all", "step"]
"""Which experts a projection reads: each row's own in turn, all that there are, or once each those of any row."""


@dataclass(frozen=True)
class Experts:
    """How a projection's stacks of experts act as one matrix each.

    Those of `expert_linear` ops lie end to end, and their results are weighed. Those of `expert_sum` lie side by side.
    """

    route: str
    side_by_side: bool
    size: int
    """The rows, or if side by side the columns, of one expert."""
    reading: Reading
    count: int
    top: int

    def expected(self, batch: int) -> int:
        """How many different ones a step's rows choose, if routing is uniform."""
        return round(self.count * (1 - Fraction(self.count - self.top, self.count) ** batch))


def layer_codecs(linear: Op) -> tuple[Codec, ...]:
    """One for each layer, or just one if they are all the same."""
    codecs = tuple(form or DENSE for form in linear.weights[0].formats or (None,))
    return codecs if len(set(codecs)) > 1 else codecs[:1]


def is_packed(linear: Op) -> bool:
    """In any layer."""
    return any(linear.weights[0].formats)


@dataclass(frozen=True)
class Segment:
    """Linear ops of one width whose results meet in one epilogue.

    One with the attrs of a `slice` has only those rows of its matrix.
    """

    parts: tuple[Op, ...]
    epilogue: Epilogue

    @property
    def width(self) -> int:
        return self.parts[0].width


@dataclass(frozen=True)
class Projection(_Stage):
    """Segments that share an input and a format, and have equally many parts. Their outputs are numbered end to end."""

    input: Link
    norm: Op | None
    segments: tuple[Segment, ...]
    experts: Experts | None = None
    lossless: bool = False
    """Whether it reads packed copies of its 16-bit matrices. A tiling chooses that; fusion never does."""
    column_splits: int = 1
    """The parts that its columns are cut into, each with its own SMs. A tiling chooses that too."""

    @property
    def columns(self) -> int:
        """Those of one split. Where the step's experts are added up, those of one."""
        return self.experts.size if self.experts and self.sums_step_experts else self.input.width // self.column_splits

    @property
    def matrix_columns(self) -> int:
        """A run of columns that lie together in memory. No tile crosses its end."""
        return self.experts.size if self.experts and self.experts.side_by_side else self.input.width

    @property
    def row_by_row(self) -> bool:
        return self.experts is not None and self.experts.reading == "row"

    @property
    def of_step_experts(self) -> bool:
        return self.experts is not None and self.experts.reading == "step"

    @property
    def sums_step_experts(self) -> bool:
        return self.experts is not None and self.experts.reading == "step" and self.experts.side_by_side

    @property
    def shared_by_routes(self) -> bool:
        """Whether the routes decide which SM works out an output. `outputs` is then the fewest that there can be."""
        return self.of_step_experts and not self.sums_step_experts

    def is_chunked(self, chunk_columns: int) -> bool:
        return chunk_columns < self.columns or self.sums_step_experts

    def expected_share(self, share: int, batch: int) -> int:
        """The outputs that an SM works out, given its share of `outputs`."""
        if not (self.experts and self.shared_by_routes):
            return share
        return share * self.experts.expected(batch) // self.experts.top

    def sharing(self, batch: int) -> int:
        """The batch rows that share a pass over the weights."""
        return 1 if self.row_by_row else batch

    @property
    def outputs(self) -> int:
        return sum(segment.width for segment in self.segments)

    @property
    def parts(self) -> int:
        return len(self.segments[0].parts)

    @property
    def side_inputs(self) -> int:
        return max(len(segment.epilogue.inputs) for segment in self.segments)

    @cached_property
    def layer_codecs(self) -> tuple[Codec, ...]:
        return (LOSSLESS,) if self.lossless else layer_codecs(self.segments[0].parts[0])

    @cached_property
    def codecs(self) -> tuple[Codec, ...]:
        """Each once, the commonest first."""
        return tuple(codec for codec, _ in Counter(self.layer_codecs).most_common())

    @cached_property
    def packed(self) -> bool:
        return any(codec.packed for codec in self.codecs)

    @cached_property
    def slab_rows(self) -> int:
        return max(codec.slab_rows for codec in self.codecs)

    @property
    def quantised(self) -> bool:
        return self.packed and not self.lossless

    @property
    def ragged_experts(self) -> bool:
        """Whether the experts' inner columns end inside a record. Side by side, a tile then has whole rows of one."""
        return self.experts is not None and self.quantised and self.experts.size % RECORD_COLUMNS != 0

    @property
    def products(self) -> tuple[Op, ...]:
        return tuple(op for segment in self.segments for op in segment.parts)

    @property
    def matrices(self) -> frozenset[str]:
        return frozenset(op.weights[0].name for op in self.products)

    @cached_property
    def in_copies(self) -> "Projection":
        return replace(self, lossless=True)

    def can_split(self, splits: int) -> bool:
        """A norm would need all of a row. Each split starts with a record, in every format."""
        plain = self.section == "body" and len(self.products) == 1 and not (self.norm or self.experts)
        return plain and self.input.width % (splits * LOSSLESS.unit_columns) == 0

    @property
    def split_sums(self) -> tuple[Link, ...]:
        """Where all splits but the last leave their sums, end to end. None without splits."""
        name, others = f"{self.name}.splits", self.column_splits - 1
        return (Link(name, name, others * self.outputs, per_layer=True),) if others else ()

    def can_pack(self, packable: Collection[str]) -> bool:
        """No slab may hold rows of two parts or two experts, and no record columns of two."""
        runs = [rows for op in self.products for rows in op.attrs.values()]
        if self.experts or len(self.products) > 1:
            runs += (op.weights[0].shape[-2] for op in self.products)
        apart = self.matrix_columns == self.columns or self.matrix_columns % LOSSLESS.unit_columns == 0
        apart &= not any(rows % LOSSLESS.slab_rows for rows in runs)
        return apart and not self.packed and all(name in packable for name in self.matrices)


def projection_name(segments: Sequence[Segment]) -> str:
    """Such as `mlp.gate_proj+up_proj`, from the values that the linear ops give."""
    first, *others = (op.output for segment in segments for op in segment.parts)
    stem = first[: first.rfind(".") + 1]
    return "+".join([first, *(name.removeprefix(stem) for name in others)])


@dataclass(frozen=True)
class HeadInput:
    """q, k or v, with the ops that attention applies to each head on arrival."""

    input: Link
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class Latent:
    """What latent attention has besides. Its `query` and `key` are the turned columns, and its `value` is the latent.

    Its one KV head is as the cache has it: a key and a value that are each half of those two.
    """

    sizes: LatentSizes
    expansion: Weight
    plain_query: Link
    absorbed: Link
    """The queries' plain columns, in the latent's space."""


@dataclass(frozen=True)
class Attention(_Stage):
    query: HeadInput
    key: HeadInput
    value: HeadInput
    output: Link
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    windows: tuple[int, ...]
    cap: float | None = None
    bidirectional: tuple[int, ...] = ()
    """For each layer, unless none is."""
    key_scales: tuple[float, ...] = ()
    value_scales: tuple[float, ...] = ()
    """For each layer, if the cache is FP8."""
    sinks: tuple[Weight, ...] = ()
    """One, or none."""
    gate: Link | None = None
    """What the output is multiplied by."""
    latent: Latent | None = None

    @property
    def token_bytes(self) -> int:
        """Of one KV head's key and value."""
        return 2 * self.head_dim * (1 if self.key_scales else ELEMENT_BYTES)

    @property
    def group(self) -> int:
        """Query heads on one KV head."""
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class Recurrence(_Stage):
    op: Op
    inputs: tuple[Link, ...]
    output: Link

    @cached_property
    def state(self) -> RecurrentState:
        state = self.op.definition.recurrent_state(self.op)
        assert state
        return state


Stage = Embedding | Reorder | Normalise | Route | Projection | Attention | Recurrence
Tiled = Projection | Attention | Recurrence
"""Those that take frames."""


def reads_step_experts(stages: Iterable[Stage]) -> bool:
    return any(isinstance(stage, Projection) and stage.of_step_experts for stage in stages)


def values_read(stage: Stage) -> set[str]:
    match stage:
        case Embedding():
            return {link.value for link in stage.epilogue.inputs}
        case Reorder() | Route():
            return {stage.input.value}
        case Normalise():
            return {link.value for link in (stage.input, *stage.epilogue.inputs)}
        case Projection():
            side_inputs = (link.value for segment in stage.segments for link in segment.epilogue.inputs)
            return {stage.input.value, *side_inputs, *([stage.experts.route] if stage.experts else [])}
        case Attention():
            heads = (head.input for head in (stage.query, stage.key, stage.value))
            return {link.value for link in (*heads, stage.gate, stage.latent and stage.latent.plain_query) if link}
        case Recurrence():
            return {link.value for link in stage.inputs}


def values_written(stage: Stage) -> set[str]:
    match stage:
        case Embedding() | Normalise():
            return {link.value for link in stage.epilogue.outputs}
        case Projection():
            return {link.value for segment in stage.segments for link in segment.epilogue.outputs}
        case Reorder() | Attention() | Recurrence():
            return {stage.output.value}
        case Route():
            return {stage.op.output}


@dataclass(frozen=True)
class Stages:
    graph: Graph
    arrangements: tuple[tuple[Stage, ...], ...]
    """Ways to fuse and order the step, for the search to choose from. The first fuses the most."""

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.arrangements[0]

    def summary(self) -> str:
        stages = sum(stage.section == "body" and stage.runs_in(0) for stage in self.stages)
        kinds = f", and {len(self.graph.blocks)} kinds of block" * bool(self.graph.pattern)
        return f"{len(self.graph.blocks[0])} ops a layer in {stages} stages{kinds}"

    def files(self) -> Mapping[str, bytes]:
        return {
            f"arrangement{index}.txt": "".join(f"{s.section} {s.name}: {_describe(s)}\n" for s in stages).encode()
            for index, stages in enumerate(self.arrangements)
        }


def _describe(stage: Stage) -> str:
    def kinds(*ops: Op | None) -> str:
        return " ".join(op.kind for op in ops if op)

    match stage:
        case Embedding():
            return kinds(stage.op, *stage.epilogue.ops)
        case Reorder() | Route():
            return f"{stage.input.value} [{stage.input.width}] {stage.op.kind}"
        case Normalise():
            return f"{stage.input.value} [{stage.width}] {kinds(*stage.norms, *stage.epilogue.ops)}"
        case Projection():
            segments = (f"{kinds(*s.parts, *s.epilogue.ops)} [{s.width}]" for s in stage.segments)
            packed = "".join(f", {form}" for form in stage.codecs if form.packed)
            return f"{stage.input.value} [{stage.columns}] {kinds(stage.norm)} -> " + " | ".join(segments) + packed
        case Recurrence():
            return " | ".join(link.value for link in stage.inputs) + f" -> {stage.op.kind} {list(stage.state.matrices)}"
        case Attention():
            inputs = (f"{head.input.value} {kinds(*head.ops)}" for head in (stage.query, stage.key, stage.value))
            shape = f"latent {stage.latent.sizes.rank}" if stage.latent else f"{stage.kv_heads} x {stage.head_dim}"
            return " | ".join(inputs) + f" -> attention [{stage.heads}/{shape}]"
