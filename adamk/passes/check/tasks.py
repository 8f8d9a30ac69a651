"""What each SM reads and writes in a phase, word by word. A set of words is an integer with a bit for each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product

from adamk.graph.op import require
from adamk.graph.ops import Recurrent
from adamk.ir.layout import OCTET_ROWS
from adamk.ir.schedule import (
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
    RoutePhase,
    Schedule,
    gates_of,
    phase_name,
)
from adamk.ir.stages import Epilogue, Link
from adamk.passes.check.cache_entries import Unit

Version = tuple[str, int]
"""A buffer's name and which of its versions."""
LOGITS: Version = ("logits", 0)


@dataclass(frozen=True)
class Access:
    version: Version
    words: int


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    sm: int
    gated: tuple[Access, ...]
    """Reads that end before the task's first write."""
    streamed: tuple[Access, ...]
    """Reads that are only sure to have ended with its last."""
    writes: tuple[Access, ...]
    gathers: bool = False
    """Whether the gated reads also end before anything that the SM does later."""
    scattered: tuple[Access, ...] = ()
    """Each write follows a read of one of these words. Which one is data; the phase's tasks together read them all."""
    peers: int = 0
    """How many tasks those are."""
    paired: tuple[tuple[Access, Access], ...] = ()
    """A write and a streamed read, where each word is written after the one in its place is read."""
    possible: tuple[Access, ...] = ()
    """Gated reads that only some steps make. They must be safe, and prove nothing."""
    anywhere: bool = False
    """Whether data decides which of the phase's writes are this task's. They are read only behind a counter."""
    row_gates: tuple[Version, ...] = ()
    """Streamed reads of one word a row. Every write follows the read of its own row's."""

    @property
    def reads(self) -> tuple[Access, ...]:
        return self.gated + self.streamed + self.scattered + self.possible


def tasks_of(schedule: Schedule, phase: Phase, layer: int, layers: int) -> Iterator[Task]:
    """In each SM's own order, in a model cut to `layers` layers."""
    words = _Words(range(schedule.batch), layer, layers)
    for sm, (begin, end) in enumerate(pairwise(phase.bounds)):
        name = f"{phase_name(phase)} of layer {layer} on SM {sm}"
        if begin >= end:
            continue
        match phase:
            case EmbedPhase():
                yield Task(name, sm, (), *words.of_epilogue(phase.stage.epilogue, phase.stage.op.width, begin, end))
            case ReorderPhase():
                yield _reordering(name, sm, phase, words, begin, end)
            case NormalisePhase():
                yield from _norms(name, sm, phase, words, begin, end)
            case RoutePhase():
                yield Task(name, sm, (words.whole(phase.stage.input),), (), (), gathers=True)
            case ProjectPhase() if phase.stage.row_by_row:
                for row in words.rows:
                    yield _projection(name, sm, phase, replace(words, rows=range(row, row + 1)), begin, end)
            case ProjectPhase() if phase.stage.split_sums:
                yield _split(name, sm, phase, words, begin, end)
            case ProjectPhase():
                yield _projection(name, sm, phase, words, begin, end)
            case AttendPhase() if phase.stage.latent:
                units = (Unit.of(phase, number, schedule.batch) for number in range(begin, end))
                yield from (_latent_unit(name, sm, phase, words, unit) for unit in units)
            case AbsorbPhase() | ExpandPhase():
                yield from _head_products(name, sm, phase, words, begin, end)
            case AttendPhase():
                yield from (_unit(name, sm, phase, words, unit, schedule.takes_trees) for unit in range(begin, end))
            case RecurPhase():
                yield from (_recurrence(name, sm, phase, words, unit) for unit in range(begin, end))
            case JoinPhase():
                yield from _joins(name, sm, phase, words, begin, end)


def run_of(begin: int, end: int) -> int:
    return (1 << end) - (1 << begin)


@dataclass(frozen=True)
class _Words:
    rows: range
    layer: int
    layers: int

    def version(self, link: Link) -> Version:
        return link.buffer, min(link.version(self.layer), self.layers)

    def in_row(self, link: Link, row: int, words: int) -> Access:
        return Access(self.version(link), words << row * link.width)

    def in_all_rows(self, version: Version, width: int, begin: int, end: int) -> Access:
        return Access(version, sum(run_of(begin, end) << row * width for row in self.rows))

    def whole(self, link: Link) -> Access:
        return Access(self.version(link), run_of(self.rows.start * link.width, self.rows.stop * link.width))

    def _side_input(self, link: Link, width: int, begin: int, end: int) -> Access:
        """All outputs read one that has only one column."""
        return self.in_all_rows(self.version(link), width, begin, end) if link.width == width else self.whole(link)

    def of_epilogue(
        self, epilogue: Epilogue, width: int, begin: int, end: int
    ) -> tuple[tuple[Access, ...], tuple[Access, ...]]:
        results = [*map(self.version, epilogue.outputs), *([LOGITS] if epilogue.logits else [])]
        reads = tuple(self._side_input(link, width, begin, end) for link in epilogue.inputs)
        return reads, tuple(self.in_all_rows(version, width, begin, end) for version in results)


def _reordering(name: str, sm: int, phase: ReorderPhase, words: _Words, begin: int, end: int) -> Task:
    source, result = phase.stage.input, phase.stage.output
    whole = words.whole(source)
    writes = (words.in_all_rows(words.version(result), result.width, begin, end),)
    return Task(name, sm, (), (), writes, scattered=(whole,), peers=sum(a < b for a, b in pairwise(phase.bounds)))


def _norms(name: str, sm: int, phase: NormalisePhase, words: _Words, begin: int, end: int) -> Iterator[Task]:
    """A task for each row that the SM has columns of. Each of its outputs reads its own column anew."""
    stage, width = phase.stage, phase.stage.width
    for row in range(begin // width, (end - 1) // width + 1):
        columns = run_of(max(begin - row * width, 0), min(end - row * width, width))
        reads = tuple(words.in_row(link, row, columns) for link in (stage.input, *stage.epilogue.inputs))
        writes = tuple(words.in_row(link, row, columns) for link in stage.epilogue.outputs)
        yield Task(name, sm, (words.in_row(stage.input, row, run_of(0, width)),), reads, writes)


def _projection(name: str, sm: int, phase: ProjectPhase, words: _Words, begin: int, end: int) -> Task:
    stage = phase.stage
    streamed: list[Access] = []
    writes: list[Access] = []
    paired: list[tuple[Access, Access]] = []
    start = 0
    for segment in stage.segments:
        # The last segment takes whatever lies past it, as the generated code does.
        first, last = max(begin - start, 0), end - start
        last = last if segment is stage.segments[-1] else min(last, segment.width)
        if first < last:
            reads, results = words.of_epilogue(segment.epilogue, segment.width, first, last)
            streamed += reads
            writes += results
            sides = zip(reads, segment.epilogue.inputs, strict=True)
            paired += product(results, [read for read, link in sides if link.width == segment.width])
        start += segment.width
    whole = words.whole(stage.input)
    # With several blocks and chunks, the input is gathered again after the first block's outputs are out.
    again = end - begin > phase.tiling.block_outputs and stage.is_chunked(phase.tiling.chunk_columns)
    # So it is for each of the step's experts, of which an SM may have several.
    streamed += [whole] * (again or stage.shared_by_routes)
    accesses = (whole,), tuple(streamed), tuple(writes)
    links = stage.segments[0].epilogue.inputs if len(stage.segments) == 1 and not stage.shared_by_routes else ()
    gates = tuple(words.version(link) for link in links if link.width == 1)
    return Task(
        name, sm, *accesses, gathers=True, paired=tuple(paired), anywhere=stage.shared_by_routes, row_gates=gates
    )


def _split(name: str, sm: int, phase: ProjectPhase, words: _Words, begin: int, end: int) -> Task:
    """It gathers only its own columns. The last split also reads the others' sums."""
    stage, (link,) = phase.stage, phase.stage.split_sums
    split, first = divmod(begin, stage.outputs)
    last, left = first + end - begin, split * stage.columns
    require(last <= stage.outputs, f"{name} has outputs of two splits")
    own = words.in_all_rows(words.version(stage.input), stage.input.width, left, left + stage.columns)
    again = (own,) * (last - first > phase.tiling.block_outputs and stage.is_chunked(phase.tiling.chunk_columns))
    starts = range(0, link.width, stage.outputs)
    sums = [words.in_all_rows(words.version(link), link.width, start + first, start + last) for start in starts]
    if split < len(sums):
        return Task(name, sm, (own,), again, (sums[split],), gathers=True)
    reads, writes = words.of_epilogue(stage.segments[0].epilogue, stage.outputs, first, last)
    return Task(name, sm, (own,), (*reads, *sums, *again), writes, gathers=True)


def _unit(name: str, sm: int, phase: AttendPhase, words: _Words, number: int, trees: bool) -> Task:
    stage, splits, size = phase.stage, phase.tiling.splits, phase.stage.head_dim
    unit = Unit.of(phase, number, len(words.rows))
    split, first, last = unit.split, unit.heads.start, unit.heads.stop
    heads = run_of(first * size, last * size)
    inputs, columns = (stage.key.input, stage.value.input), (unit.kv_head * size, (unit.kv_head + 1) * size)
    reads = [words.in_row(stage.query.input, row, heads) for row in unit.rows]
    if unit.has_new_token:
        reads += [words.in_row(link, row, run_of(*columns)) for link in inputs for row in unit.rows]
    # Its own rows and any earlier one may lie in any split. Bidirectional attention may see any row.
    seen = replace(words, rows=words.rows if stage.bidirectional else range(unit.rows.stop))
    possible = tuple(seen.in_all_rows(words.version(link), link.width, *columns) for link in inputs if trees)
    records = sum(run_of(0, size + 2) << (head * splits + split) * (size + 2) for head in range(first, last))
    outputs = tuple(words.in_row(phase.output, row, heads if splits == 1 else records) for row in unit.rows)
    gates = [words.in_row(gate, row, heads) for gate in gates_of(phase) for row in unit.rows]
    paired = tuple(zip(outputs, gates, strict=False))
    return Task(name, sm, tuple(reads), tuple(gates), outputs, paired=paired, possible=possible)


def _latent_unit(name: str, sm: int, phase: AttendPhase, words: _Words, unit: Unit) -> Task:
    stage, (row,), size = phase.stage, unit.rows, phase.tiling.record_stride
    assert stage.latent
    queries = ((stage.query.input, stage.latent.sizes.turned), (stage.latent.absorbed, stage.latent.sizes.rank))
    reads = [words.in_row(link, row, run_of(unit.heads.start * each, unit.heads.stop * each)) for link, each in queries]
    token = stage.key.input, stage.value.input
    reads += [replace(words, rows=unit.rows).whole(link) for link in token if unit.has_new_token]
    # In a tree, its own row and any earlier one may lie in any split.
    possible = tuple(replace(words, rows=range(row + 1)).whole(link) for link in token if phase.tiling.takes_trees)
    records = sum(run_of(0, size) << (head * unit.splits + unit.split) * size for head in unit.heads)
    return Task(name, sm, tuple(reads), (), (words.in_row(phase.output, row, records),), possible=possible)


def _head_products(
    name: str, sm: int, phase: AbsorbPhase | ExpandPhase, words: _Words, begin: int, end: int
) -> Iterator[Task]:
    """A task for each head that the SM has items of, and each octet of rows. Later items may read the input anew."""
    source, result, heads = phase.input, phase.output, phase.stage.heads
    size, head_items = source.width // heads, result.width // heads // phase.ITEM_COLUMNS
    for head, top in product(range(begin // head_items, (end - 1) // head_items + 1), words.rows[::OCTET_ROWS]):
        octet = replace(words, rows=words.rows[top : top + OCTET_ROWS])
        reads = (octet.in_all_rows(words.version(source), source.width, head * size, (head + 1) * size),)
        items = max(begin, head * head_items), min(end, (head + 1) * head_items)
        first, last = (item * phase.ITEM_COLUMNS for item in items)
        yield Task(name, sm, reads, reads, (octet.in_all_rows(words.version(result), result.width, first, last),))


def _recurrence(name: str, sm: int, phase: RecurPhase, words: _Words, number: int) -> Task:
    heads, key_heads, key_dim, value_dim = Recurrent.sizes(phase.stage.op)
    row, head = divmod(number, heads)
    if phase.tiling.chain_rows > 1:
        head, nth = divmod(number, len(words.rows))
        row = words.rows[-1 - nth // 2 if nth % 2 else nth // 2]
    keys, values = (
        (at * size, (at + 1) * size) for at, size in ((head // (heads // key_heads), key_dim), (head, value_dim))
    )
    spans = list(zip(phase.stage.inputs, (keys, keys, values, values, *[(head, head + 1)] * 2), strict=False))
    reads = tuple(words.in_row(link, row, run_of(*span)) for link, span in spans)
    earlier = replace(words, rows=range(row if phase.tiling.chain_rows > 1 else 0))
    possible = tuple(earlier.in_all_rows(words.version(link), link.width, *span) for link, span in spans)
    return Task(name, sm, reads, (), (words.in_row(phase.stage.output, row, run_of(*values)),), possible=possible)


def _joins(name: str, sm: int, phase: JoinPhase, words: _Words, begin: int, end: int) -> Iterator[Task]:
    """A task for each head that the SM has columns of. Each of its outputs reads the scores anew."""
    size, width = phase.stage.head_dim, phase.stage.output.width
    for start in range(begin - begin % size, end, size):
        row, head = start // width, start % width // size
        columns = run_of(max(begin - start, 0), min(end - start, size))
        in_every_split = sum(1 << (head * phase.splits + split) * (size + 2) for split in range(phase.splits))
        scores = words.in_row(phase.input, row, run_of(size, size + 2) * in_every_split)
        everything = words.in_row(phase.input, row, (columns | run_of(size, size + 2)) * in_every_split)
        output, *gates = (
            words.in_row(it, row, columns << head * size) for it in (phase.stage.output, *gates_of(phase))
        )
        yield Task(name, sm, (scores,), (everything, *gates), (output,), paired=tuple(product([output], gates)))
