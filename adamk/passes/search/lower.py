"""Lowers a step to DAG nodes. The loop nests here mirror those in kernels/."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from adamk.artifact.cost import ELEMENT_BYTES
from adamk.artifact.formats import SLAB_ROWS
from adamk.ir.dag import RING, Node
from adamk.ir.layout import DIGITS, LANES, QUAD_ROWS, TILE_TOKENS, ceil_div, round_up, takes_digits, tile_bytes
from adamk.ir.schedule import (
    AttendStep,
    EmbedStep,
    JoinStep,
    NormaliseStep,
    ProjectStep,
    ReorderStep,
    RouteStep,
    Step,
    largest_share,
    written,
)

WORD_BYTES, SECTOR_BYTES = 4, 32
_SUMS, _STORES = ("sums",), ("stores",)


@dataclass(frozen=True)
class Lowering:
    batch: int
    context: int
    """The tokens in every row."""
    warps: int
    bulk: bool

    def nodes(self, step: Step) -> tuple[Node, ...]:
        match step:
            case EmbedStep():
                nodes = [Node("lookup", writes=_STORES)]
            case ReorderStep():
                size = largest_share(step) * self.batch * SECTOR_BYTES
                rounds = ceil_div(largest_share(step), self.warps * LANES)
                nodes = [Node("gather", (step.stage.input.buffer,), _STORES, size_bytes=size, repeats=rounds)]
            case RouteStep():
                return self._route(step)
            case ProjectStep():
                sharing = step.stage.sharing(self.batch)
                nodes = [Node("count", (step.stage.input.buffer,))] * step.tiling.counted
                nodes += replace(self, batch=sharing)._project(step) * (self.batch // sharing)
            case AttendStep():
                nodes = self._attend(step)
            case NormaliseStep():
                nodes = self._normalise(step)
            case JoinStep():
                rounds = ceil_div(largest_share(step) * step.team_lanes, self.warps * LANES)
                size = largest_share(step) * step.splits * WORD_BYTES
                nodes = [Node("join", (step.input.buffer,), _STORES, 0, size, step.splits * WORD_BYTES, rounds)]
        if isinstance(step, ProjectStep) and (gather := step.stage.segments[0].epilogue.op("all_gather")):
            size = (gather.attrs["ranks"] - 1) * self.batch * largest_share(step) * WORD_BYTES
            nodes.append(Node("exchange", _STORES, _STORES, size_bytes=size))
        return (*nodes, Node("handover", _STORES, tuple(link.buffer for link in written(step)) or ("tokens",)))

    def _normalise(self, step: NormaliseStep) -> list[Node]:
        stage, share = step.stage, largest_share(step)
        side_inputs = (link.buffer for link in stage.epilogue.inputs)
        turns = ceil_div(min(share, stage.width), self.warps * LANES)
        row = [
            Node("gather", (stage.input.buffer,), _SUMS, size_bytes=stage.width * WORD_BYTES),
            Node("reduce", (*_SUMS, *side_inputs), _STORES, repeats=turns),
        ]
        return row * ceil_div(share, stage.width)

    def _route(self, step: RouteStep) -> tuple[Node, ...]:
        scores, rows = step.stage.input, ceil_div(self.batch, self.warps)
        return (
            Node("gather", (scores.buffer,), _SUMS, size_bytes=self.batch * scores.width * WORD_BYTES, repeats=rows),
            Node("route", _SUMS, (step.stage.op.output,), repeats=rows * step.stage.top),
        )

    def _project(self, step: ProjectStep) -> list[Node]:
        share, size = largest_share(step), step.tiling.block_outputs
        first = min(size, share)
        whole, rest = divmod(share - first, size)
        nodes = self._block(step, share, first, gathers=True)
        chunked = step.tiling.chunk_columns < step.stage.columns
        if whole:
            nodes += self._block(step, share, size, chunked) * whole
        if rest:
            nodes += self._block(step, share, rest, chunked)
        return nodes

    def _block(self, step: ProjectStep, share: int, outputs: int, gathers: bool) -> list[Node]:
        stage, tiling, sms = step.stage, step.tiling, len(step.bounds) - 1
        rows, digits = stage.parts * outputs, _in_digits(step)
        repeats = ceil_div(self.batch, 2 if digits else QUAD_ROWS)
        strips, widths = ceil_div(rows, tiling.tile_rows), _chunk_widths(stage.columns, tiling.chunk_columns)
        buffers = tiling.chunk_buffers or 1
        # The layer that is played stands for all: it has the commonest format's tiles, and the mean of the bytes.
        form, layers = stage.formats[0], stage.layer_formats
        pieces = ceil_div(rows, SLAB_ROWS) if form else rows
        addresses = (stage.experts.route,) if stage.experts and stage.row_by_row else ()
        # The search lowers tens of thousands of steps, so chunks of one width share their nodes.
        loads, products = {}, {}
        for columns in {widths[0], widths[-1]}:
            tiles = ceil_div(columns, tiling.tile_columns)
            pages = strips * tiles
            size = sum(tile_bytes(each, rows, columns) * layers.count(each) for each in stage.formats) // len(layers)
            copies = strips if self.bulk and tiling.tile_columns == stage.matrix_columns else pieces * tiles
            mean = size * stage.outputs // (share * sms)
            broken = pieces * (columns < stage.matrix_columns)
            loads[columns] = Node("load", addresses, (RING,), pages, size, mean, copies, broken)
            weights = tile_bytes(form, strips * tiling.tile_rows, columns)
            inputs = strips * columns * self.batch * (DIGITS if digits else ELEMENT_BYTES) * (not tiling.direct)
            codes = strips * tiling.tile_rows * columns if form else 0
            products[columns] = [
                Node("product", (RING, _activations(buffer)), _SUMS, pages, weights, inputs, repeats, 0, codes, digits)
                for buffer in range(min(buffers, len(widths)))
            ]
        nodes = []
        for chunk, columns in enumerate(widths):
            nodes.append(loads[columns])
            if gathers:
                nodes += self._gather(step, chunk, columns)
            nodes.append(products[columns][chunk % buffers])
        side_inputs = (link.buffer for segment in stage.segments for link in segment.epilogue.inputs)
        turns = ceil_div(ceil_div(outputs, LANES) * self.batch, self.warps)
        nodes.append(Node("reduce", (*_SUMS, *side_inputs), _STORES, repeats=turns))
        if collective := stage.segments[0].epilogue.op("all_reduce"):
            size = (collective.attrs["ranks"] - 1) * self.batch * outputs * WORD_BYTES
            nodes.append(Node("exchange", _STORES, _STORES, size_bytes=size, repeats=turns))
        return nodes

    def _gather(self, step: ProjectStep, chunk: int, columns: int) -> Iterator[Node]:
        tiling, source = step.tiling, (step.stage.input.buffer,)
        if tiling.direct:
            # Lanes past the batch read its last row again.
            size = round_up(self.batch, QUAD_ROWS * (2 if step.stage.formats[0] else 1)) * columns * ELEMENT_BYTES
            yield Node("fetch", source, (_activations(0),), 0, size, size * bool(step.stage.norm), int(chunk == 0))
            return
        if not tiling.counted:
            size, trips = self.batch * columns * WORD_BYTES, ceil_div(self.batch, tiling.gather_rows)
            # Costed as cheaply beside 16-bit weights, later rows led to schedules that measured up to 3% slower.
            later = size - size // self.batch if any(step.stage.formats) else 0
            yield Node("gather", source, (_activations(0),), 0, size, later, trips, digits=_in_digits(step))
            return
        buffers, chunks = tiling.chunk_buffers, ceil_div(step.stage.columns, tiling.chunk_columns)
        for ahead in range(chunk + buffers - 1 if chunk else 0, min(chunk + buffers, chunks)):
            size = self.batch * tiling.chunk_columns * ELEMENT_BYTES
            yield Node("copy", source, (_activations(ahead % buffers),), size_bytes=size)
        if step.stage.norm:
            held, size = (_activations(chunk % buffers),), round_up(self.batch, QUAD_ROWS) * columns * ELEMENT_BYTES
            yield Node("norm", held, held, size_bytes=size)

    def _attend(self, step: AttendStep) -> list[Node]:
        stage, tiling, sms = step.stage, step.tiling, len(step.bounds) - 1
        tokens = sum(min(self.context, window or self.context) for window in stage.windows) // len(stage.windows)
        tiles = ceil_div(ceil_div(tokens, TILE_TOKENS), tiling.splits)
        pages, token_bytes = ceil_div(tiles, tiling.page_tiles), 2 * stage.head_dim * ELEMENT_BYTES
        share, size = largest_share(step), tiles * TILE_TOKENS * token_bytes
        # Teams that share a KV head read the same tokens, and all but the first find them in L2.
        mean = self.batch * stage.kv_heads * tokens * token_bytes // (share * sms)
        inputs = tuple(head.input.buffer for head in (stage.query, stage.key, stage.value))
        rounds, turns = ceil_div(tiles, self.warps), ceil_div(tiling.unit_heads * stage.head_dim, self.warps * LANES)
        unit = [
            Node("load", (), (RING,), pages, size, mean, 2 * tiles),
            Node("gather", inputs, (_activations(0),), repeats=ceil_div(tiling.unit_heads + 2, self.warps)),
            Node("scan", (RING, _activations(0)), _SUMS, pages, size, mean * (step.teams - 1), rounds),
            Node("merge", _SUMS, _STORES, repeats=turns),
        ]
        return unit * share


def _in_digits(step: ProjectStep) -> bool:
    return bool(step.tiling.digits) and takes_digits(step.stage.formats[0])


def _chunk_widths(columns: int, chunk_columns: int) -> list[int]:
    whole, rest = divmod(columns, chunk_columns)
    return [chunk_columns] * whole + [rest] * bool(rest)


def _activations(buffer: int) -> str:
    return f"activations[{buffer}]"
