"""Lowers a phase to DAG nodes. The loop nests here mirror those in kernels/."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from adamk.graph.codecs import ELEMENT_BYTES
from adamk.ir.dag import RING, Node
from adamk.ir.layout import (
    DIGITS,
    LANES,
    OCTET_ROWS,
    QUAD_ROWS,
    STATE_ROWS,
    TILE_TOKENS,
    UNIT_COLUMNS,
    ceil_div,
    round_up,
    split_rows,
)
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
    gates_of,
    largest_share,
    shares,
    written,
)

WORD_BYTES, SECTOR_BYTES = 4, 32
_JOINED_BYTES = 128
"""About what a thread reads of the splits of latent attention in one trip."""
_SUMS, _STORES, _COPIED = ("sums",), ("stores",), ("copied",)


@dataclass(frozen=True)
class Lowering:
    batch: int
    context: int
    """The tokens in every row."""
    warps: int
    bulk: bool
    tree: bool = False
    """Whether the rows are a chain of one sequence, and not each a sequence."""

    def nodes(self, phase: Phase) -> tuple[Node, ...]:
        match phase:
            case EmbedPhase():
                nodes = [Node("lookup", writes=_STORES)]
            case ReorderPhase():
                size = largest_share(phase) * self.batch * SECTOR_BYTES
                rounds = ceil_div(largest_share(phase), self.warps * LANES)
                nodes = [Node("gather", (phase.stage.input.buffer,), _STORES, size_bytes=size, repeats=rounds)]
            case RoutePhase():
                return self._route(phase)
            case ProjectPhase():
                sharing = phase.stage.sharing(self.batch)
                nodes = [Node("count", (phase.stage.input.buffer,))] * phase.tiling.counted
                nodes += replace(self, batch=sharing)._project(phase) * (self.batch // sharing)
            case AttendPhase() if phase.stage.latent:
                nodes = self._attend_latents(phase)
            case AbsorbPhase() | ExpandPhase():
                nodes = self._head_product(phase)
            case AttendPhase():
                nodes = self._attend(phase)
            case RecurPhase():
                nodes = self._recur(phase)
            case NormalisePhase():
                nodes = self._normalise(phase)
            case JoinPhase():
                rounds = ceil_div(largest_share(phase) * phase.item_lanes, self.warps * LANES)
                size = largest_share(phase) * phase.splits * WORD_BYTES
                nodes = [Node("join", (phase.input.buffer,), _STORES, 0, size, phase.splits * WORD_BYTES, rounds)]
        if isinstance(phase, AttendPhase | JoinPhase):
            nodes += [Node("gather", (gate.buffer,), _STORES) for gate in gates_of(phase)]
        if isinstance(phase, ProjectPhase) and (gather := phase.stage.segments[0].epilogue.op("all_gather")):
            size = (gather.attrs["ranks"] - 1) * self.batch * largest_share(phase) * WORD_BYTES
            nodes.append(Node("exchange", _STORES, _STORES, size_bytes=size))
        return (*nodes, Node("handover", _STORES, tuple(link.buffer for link in written(phase)) or ("tokens",)))

    def _normalise(self, phase: NormalisePhase) -> list[Node]:
        stage, share = phase.stage, largest_share(phase)
        side_inputs = (link.buffer for link in stage.epilogue.inputs)
        turns = ceil_div(min(share, stage.width), self.warps * LANES)
        row = [
            Node("gather", (stage.input.buffer,), _SUMS, size_bytes=stage.width * WORD_BYTES),
            Node("reduce", (*_SUMS, *side_inputs), _STORES, repeats=turns),
        ]
        return row * ceil_div(share, stage.width)

    def _route(self, phase: RoutePhase) -> tuple[Node, ...]:
        scores, rows = phase.stage.input, ceil_div(self.batch, self.warps)
        return (
            Node("gather", (scores.buffer,), _SUMS, size_bytes=self.batch * scores.width * WORD_BYTES, repeats=rows),
            Node("route", _SUMS, (phase.stage.op.output,), repeats=rows * phase.stage.top),
        )

    def _project(self, phase: ProjectPhase) -> list[Node]:
        stage, share = phase.stage, largest_share(phase)
        if not (stage.experts and stage.shared_by_routes):
            return self._round(phase, share, share)
        # The busiest SM's outputs start inside one expert's, and each expert's are a round.
        outputs = ceil_div(stage.expected_share(stage.outputs, self.batch), sum(map(bool, shares(phase))))
        rounds = ceil_div(outputs, stage.experts.size) + 1
        return self._round(phase, share, round_up(ceil_div(outputs, rounds), phase.tiling.row_granule)) * rounds

    def _round(self, phase: ProjectPhase, share: int, outputs: int) -> list[Node]:
        size = phase.tiling.block_outputs
        first = min(size, outputs)
        whole, rest = divmod(outputs - first, size)
        nodes = self._block(phase, share, first, gathers=True)
        chunked = phase.stage.is_chunked(phase.tiling.chunk_columns)
        if whole:
            nodes += self._block(phase, share, size, chunked) * whole
        if rest:
            nodes += self._block(phase, share, rest, chunked)
        return nodes

    def _block(self, phase: ProjectPhase, share: int, outputs: int, gathers: bool) -> list[Node]:
        stage, tiling, sms = phase.stage, phase.tiling, len(phase.bounds) - 1
        rows, digits = stage.parts * outputs, _in_digits(phase)
        # Every split of the batch reads the weights. A full tile takes two quads in the time that another takes one.
        splits, full = tiling.batch_splits, tiling.full_tiles and not stage.codecs[0].packed
        repeats = ceil_div(split_rows(self.batch, splits), 2 if digits else QUAD_ROWS << full)
        strips, widths = ceil_div(rows, tiling.tile_rows), _chunk_widths(stage.columns, tiling.chunk_columns)
        if stage.experts and stage.sums_step_experts:
            widths *= stage.experts.expected(self.batch)
        buffers = 1 if tiling.direct else tiling.chunk_buffers or 1
        # The layer that is played stands for all: it has the commonest format's tiles, and the mean of the bytes.
        codec, layers = stage.codecs[0], stage.layer_codecs
        pieces = ceil_div(rows, codec.slab_rows)
        addresses = (stage.experts.route,) if stage.experts and stage.experts.reading != "all" else ()
        # The search lowers tens of thousands of phases, so chunks of one width share their nodes.
        loads, products = {}, {}
        for columns in {widths[0], widths[-1]}:
            tiles = ceil_div(columns, tiling.tile_columns)
            frames = strips * tiles
            size = sum(each.size_bytes(rows, columns) * layers.count(each) for each in stage.codecs) // len(layers)
            copies = strips if self.bulk and tiling.tile_columns == stage.matrix_columns else pieces * tiles
            mean = size if stage.shared_by_routes else size * stage.outputs * stage.column_splits // (share * sms)
            # Copied in 16 bytes, tall tiles were measured to stream as fast as wide ones.
            broken = pieces * (columns < stage.matrix_columns and not tiling.warpgroups)
            loads[columns] = Node("load", addresses, (RING,), frames, size, mean, copies, broken)
            weights = (1 if tiling.warpgroups else splits) * codec.size_bytes(strips * tiling.tile_rows, columns)
            inputs = strips * columns * self.batch * (DIGITS if digits else ELEMENT_BYTES) * (not tiling.direct)
            codes = splits * strips * tiling.tile_rows * columns * codec.packed
            work = frames, weights, inputs, repeats, 0, codes, digits, stage.lossless, tiling.bulk_inputs
            products[columns] = [
                Node("product", (RING, _activations(buffer)), _SUMS, *work)
                for buffer in range(min(buffers, len(widths)))
            ]
        nodes = []
        for chunk, columns in enumerate(widths):
            nodes.append(loads[columns])
            if gathers:
                nodes += self._gather(phase, chunk, len(widths), columns)
            nodes.append(products[columns][chunk % buffers])
        side_inputs = (link.buffer for segment in stage.segments for link in segment.epilogue.inputs)
        turns = ceil_div(ceil_div(outputs, LANES) * self.batch, self.warps)
        for link in stage.split_sums:  # The SM that is played sends its sums, and then receives the other splits'.
            size = (stage.column_splits - 1) * self.batch * outputs * WORD_BYTES
            nodes += [
                Node("reduce", _SUMS, _STORES, repeats=turns),
                Node("handover", _STORES, (link.buffer,)),
                Node("gather", (link.buffer,), _SUMS, 0, size, size),
            ]
        nodes.append(Node("reduce", (*_SUMS, *side_inputs), _STORES, repeats=turns))
        if collective := stage.segments[0].epilogue.op("all_reduce"):
            size = (collective.attrs["ranks"] - 1) * self.batch * outputs * WORD_BYTES
            nodes.append(Node("exchange", _STORES, _STORES, size_bytes=size, repeats=turns))
        return nodes

    def _gather(self, phase: ProjectPhase, chunk: int, chunks: int, columns: int) -> Iterator[Node]:
        tiling, source = phase.tiling, (phase.stage.input.buffer,)
        if tiling.bulk_inputs:
            yield from self._copy_in_bulk(phase, chunk, chunks, columns)
            return
        if tiling.direct:
            # Lanes past the batch read its last row again.
            in_octets = phase.stage.codecs[0].packed or tiling.full_tiles
            size = round_up(self.batch, QUAD_ROWS << in_octets) * columns * ELEMENT_BYTES
            yield Node("fetch", source, (_activations(0),), 0, size, size * bool(phase.stage.norm), int(chunk == 0))
            return
        if not tiling.counted:
            size, trips = self.batch * columns * WORD_BYTES, ceil_div(self.batch, tiling.gather_rows)
            # Costed as cheaply beside 16-bit weights, later rows led to schedules that measured up to 3% slower.
            later = size - size // self.batch if phase.stage.quantised else 0
            yield Node("gather", source, (_activations(0),), 0, size, later, trips, digits=_in_digits(phase))
            return
        buffers, rows = tiling.chunk_buffers, self.batch
        if (experts := phase.stage.experts) and phase.stage.sums_step_experts:
            rows = ceil_div(self.batch * experts.top, experts.expected(self.batch))
        for ahead in range(chunk + buffers - 1 if chunk else 0, min(chunk + buffers, chunks)):
            size = rows * tiling.chunk_columns * ELEMENT_BYTES
            yield Node("copy", source, (_activations(ahead % buffers),), size_bytes=size)
        if phase.stage.norm:
            held, size = (_activations(chunk % buffers),), round_up(self.batch, QUAD_ROWS) * columns * ELEMENT_BYTES
            yield Node("norm", held, held, size_bytes=size)

    def _recur(self, phase: RecurPhase) -> list[Node]:
        """It is costed as attention is. The matrices that it stores take as much of the stream as those it loads."""
        (_, rows, columns), tiling, share = phase.stage.state.matrices, phase.tiling, largest_share(phase)
        size, groups, tokens = rows * columns * WORD_BYTES, rows // STATE_ROWS, tiling.chain_rows if self.tree else 1
        mean = 2 * self.batch * phase.stage.state.copy_bytes // (share * (len(phase.bounds) - 1))
        frames, inputs = ceil_div(groups, tiling.frame_groups), tuple(link.buffer for link in phase.stage.inputs)
        unit = [
            Node("load", (), (RING,), frames, size, mean, frames),
            Node("gather", inputs, (_activations(0),), repeats=1 + tokens),
            Node("scan", (RING, _activations(0)), _SUMS, frames, size, 0, tokens * ceil_div(groups, self.warps)),
            Node("reduce", _SUMS, _STORES),
        ]
        return unit * share

    def _copy_in_bulk(self, phase: ProjectPhase, chunk: int, chunks: int, columns: int) -> Iterator[Node]:
        """A chunk's copy starts as the one before goes into registers. Buffers beyond a chunk's start it sooner."""
        stage, tiling = phase.stage, phase.tiling
        size = round_up(self.batch, OCTET_ROWS) * columns * ELEMENT_BYTES
        round_columns = self.warps // tiling.batch_splits * UNIT_COLUMNS
        ahead, units = tiling.chunk_buffers * round_columns, ceil_div(columns, round_columns)
        if tiling.warpgroups:
            ahead, units = tiling.chunk_buffers * tiling.chunk_columns, 1
        copy = Node("stream", (stage.input.buffer,), _COPIED, size_bytes=size)
        if chunk == 0:
            yield copy
        yield Node("hold", _COPIED, (_activations(0),), 0, size, size * bool(stage.norm), units)
        if chunk + 1 < chunks:
            yield copy._replace(other_bytes=size * ahead // tiling.chunk_columns)

    def _attend(self, phase: AttendPhase) -> list[Node]:
        stage, tiling, sms = phase.stage, phase.tiling, len(phase.bounds) - 1
        tokens = sum(min(self.context, window or self.context) for window in stage.windows) // len(stage.windows)
        tiles = ceil_div(ceil_div(tokens, TILE_TOKENS), tiling.splits)
        rows, token_bytes = min(tiling.unit_rows, self.batch), stage.token_bytes
        share, tile_bytes, heads = largest_share(phase), TILE_TOKENS * token_bytes, rows * tiling.unit_heads
        sequences, loaded, new_tokens = self.batch, rows * tiles, rows
        multiplied = loaded
        if self.tree:
            # Sets of rows count as reading from memory: with a set for each row, a tree took as long as a batch.
            sequences, loaded = ceil_div(self.batch, rows), tiles
            new_tiles = min(ceil_div(self.batch, TILE_TOKENS * tiling.splits), tiles)
            new_tokens = max(rows, min(self.batch, new_tiles * TILE_TOKENS))
            multiplied = (tiles - new_tiles) * ceil_div(rows, tiling.warp_rows) + new_tiles * rows
        # Sets of heads that share a KV head read the same tokens, and all but the first find them in L2.
        mean = sequences * stage.kv_heads * tokens * token_bytes // (share * sms)
        inputs = tuple(head.input.buffer for head in (stage.query, stage.key, stage.value))
        frames, rereads = ceil_div(loaded, tiling.frame_tiles), mean * (phase.head_sets - 1)
        widened_bytes = TILE_TOKENS * 2 * stage.head_dim * ELEMENT_BYTES  # FP8 is taken to cost as much to scan.
        rounds, turns = ceil_div(multiplied, self.warps), ceil_div(heads * stage.head_dim, self.warps * LANES)
        unit = [
            Node("load", (), (RING,), frames, loaded * tile_bytes, mean, 2 * loaded),
            Node("gather", inputs, (_activations(0),), repeats=ceil_div(heads + 2 * new_tokens, self.warps)),
            Node("scan", (RING, _activations(0)), _SUMS, frames, multiplied * widened_bytes, rereads, rounds),
            Node("merge", _SUMS, _STORES, repeats=turns),
        ]
        return unit * share

    def _attend_latents(self, phase: AttendPhase) -> list[Node]:
        """All warps work on each tile. The expansion, which the phases on both sides read, counts in its stream."""
        stage, tiling, share = phase.stage, phase.tiling, largest_share(phase)
        assert stage.latent
        tiles = ceil_div(ceil_div(self.context, TILE_TOKENS), tiling.splits)
        frames, units = ceil_div(tiles, tiling.frame_tiles), share * (len(phase.bounds) - 1)
        loaded, cached = tiles * TILE_TOKENS * stage.token_bytes, self.batch * self.context * stage.token_bytes // units
        expansion, rereads = prod(stage.latent.expansion.shape) * ELEMENT_BYTES // units, cached * (phase.head_sets - 1)
        mean = expansion + (cached // self.batch if self.tree else cached)
        early = tuple(head.input.buffer for head in (stage.query, stage.key, stage.value))
        new_tokens = min(self.batch, tiles * TILE_TOKENS) if self.tree else 1
        size = tiling.unit_heads * stage.latent.sizes.rank * WORD_BYTES
        unit = [
            Node("load", (), (RING,), frames, loaded, mean, 2 * tiles),
            Node("gather", early, (_activations(0),), repeats=ceil_div(tiling.unit_heads + 2 * new_tokens, self.warps)),
            Node("gather", (stage.latent.absorbed.buffer,), (_activations(0),), size_bytes=size),
            Node("scan", (RING, _activations(0)), _SUMS, frames, loaded, rereads, tiles),
            Node("reduce", _SUMS, _STORES),
        ]
        return unit * share

    def _head_product(self, phase: AbsorbPhase | ExpandPhase) -> list[Node]:
        """Its weights arrive while it waits for its input."""
        rows, head_bytes = min(self.batch, OCTET_ROWS), phase.input.width // phase.stage.heads * WORD_BYTES
        joins, size = isinstance(phase, ExpandPhase), rows * head_bytes
        trips = ceil_div(size, self.warps * LANES * _JOINED_BYTES) if joins else 1
        octet = [Node("gather", (phase.input.buffer,), _SUMS, size_bytes=size, repeats=trips)]
        octet += [Node("reduce", _SUMS, _STORES)] * (1 + joins)
        return octet * ceil_div(self.batch, OCTET_ROWS) * ceil_div(largest_share(phase), 8 if joins else self.warps)


def _in_digits(phase: ProjectPhase) -> bool:
    return bool(phase.tiling.digits) and phase.stage.codecs[0].takes_digits


def _chunk_widths(columns: int, chunk_columns: int) -> list[int]:
    whole, rest = divmod(columns, chunk_columns)
    return [chunk_columns] * whole + [rest] * bool(rest)


def _activations(buffer: int) -> str:
    return f"activations[{buffer}]"
