"""Every way to cut one stage to a page size that the registers allow, with the workspace that each needs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd, lcm

from adamk.artifact.cost import ELEMENT_BYTES
from adamk.artifact.formats import RECORD_COLUMNS, SLAB_ROWS, WeightFormat
from adamk.ir.layout import (
    DIGITS,
    GROUP_ROWS,
    LANES,
    QUAD_ROWS,
    TILE_TOKENS,
    UNIT_COLUMNS,
    AttentionTiling,
    ProjectionTiling,
    Region,
    Tiling,
    ceil_div,
    round_up,
    tile_bytes,
)
from adamk.ir.stages import Attention, Projection, Stage
from adamk.passes.smem.frame import Frame
from adamk.passes.smem.gathers import Gather, gather_rows, gathers, registers_needed

ALIGNMENT = 128
FIXED_REGISTERS = 72
"""What a consumer thread needs besides its arrays: indices, addresses and one tile's fragments."""
MOST_UNROLLED_STRIPS, MOST_EPILOGUE_TURNS = 16, 8
"""These loops are unrolled, so they bound the code's size."""
MOST_BLOCK_ROWS = 256
WIDE_HEAD = 128
"""Past this size, a head can need more registers than eight consumer warps leave each thread."""
BANK_SHIFT_BYTES = 16
"""Beside packed weights, batch rows a quad apart are read together. This much after each row parts their banks."""


def pack(start: int = 0, **sizes: int) -> tuple[Region, ...]:
    """Regions end to end, each on a 128-byte boundary."""
    regions = []
    for name, size in sizes.items():
        regions.append(Region(name, start, size))
        start = round_up(start + size, ALIGNMENT)
    return tuple(regions)


def tilings(stage: Stage, frame: Frame) -> tuple[Tiling, ...]:
    match stage:
        case Projection():
            return tuple(dict.fromkeys(_projection_tilings(stage, replace(frame, batch=stage.sharing(frame.batch)))))
        case Attention():
            return tuple(dict.fromkeys(_attention_tilings(stage, frame)))
    return ()


def _projection_tilings(stage: Projection, frame: Frame) -> Iterator[ProjectionTiling]:
    for rows in frame.pins.values("tile_rows"):
        columns, *others = (_widest_tile(stage, form, rows, stage.columns, frame) for form in stage.formats)
        if not columns or not all(others):
            continue
        least = lcm(columns, frame.warps * UNIT_COLUMNS)  # a chunk starts with a tile, where warp 0 has a unit
        chunks = [stage.columns, *(least << i for i in range(4) if least << i < stage.columns)]
        if limit := frame.pins.get("chunk_columns"):
            chunks = [stage.columns if stage.columns <= limit else min(max(limit // least, 1) * least, chunks[0])]
        for chunk in chunks:
            tiles = (columns, *_rarer_tiles(stage, frame, rows, chunk))
            for gather, whole_tiles in product(gathers(stage, frame, chunk, tiles), frame.pins.values("whole_tiles")):
                granule = _whole_tile(stage, rows) if whole_tiles else _fewest_outputs(stage)
                for outputs in dict.fromkeys(_block_sizes(stage, frame, rows, chunk, gather, granule)):
                    yield _tiling(stage, frame, rows, columns, chunk, outputs, granule, gather)


def _widest_tile(stage: Projection, form: WeightFormat | None, rows: int, columns: int, frame: Frame) -> int:
    """For a chunk of `columns`. 0 if no tile of this height fits a page."""
    if form and rows % (2 * SLAB_ROWS):  # one tensor-core instruction takes two slabs
        return 0
    if stage.matrix_columns < stage.columns:
        run, unit = gcd(columns, stage.matrix_columns), RECORD_COLUMNS if any(stage.formats) else UNIT_COLUMNS
        widest = min(frame.page_bytes // tile_bytes(form, rows, unit) * unit, run)
        return next((width for width in range(widest, 0, -unit) if run % width == 0), 0)
    if tile_bytes(form, rows, columns) <= frame.page_bytes:
        return columns
    round_columns = frame.warps * UNIT_COLUMNS  # a tile starts where warp 0 has a unit
    return frame.page_bytes // tile_bytes(form, rows, round_columns) * round_columns


def _rarer_tiles(stage: Projection, frame: Frame, rows: int, chunk: int) -> Iterator[int]:
    """The chunk suits the commonest format. Each of the others takes its widest tile that divides it."""
    for form in stage.formats[1:]:
        columns = _widest_tile(stage, form, rows, chunk, frame)
        while chunk < stage.columns and chunk % columns:
            columns -= frame.warps * UNIT_COLUMNS
        yield columns


def _fewest_outputs(stage: Projection) -> int:
    return SLAB_ROWS if any(stage.formats) else 1


def _whole_tile(stage: Projection, rows: int) -> int:
    """The outputs that fill a tile."""
    return round_up(max(rows // stage.parts, 1), _fewest_outputs(stage))


def _block_sizes(stage: Projection, frame: Frame, rows: int, chunk: int, gather: Gather, granule: int) -> list[int]:
    """The largest block that the registers allow, and smaller ones that take less workspace."""
    spare = frame.registers - FIXED_REGISTERS - registers_needed(stage, frame, rows, chunk, gather)
    most = max(MOST_EPILOGUE_TURNS * frame.warps // frame.batch, 1) * LANES
    most = min(most, (frame.pins.get("block_rows") or MOST_BLOCK_ROWS) // stage.parts)
    if chunk < stage.columns and not gather.direct:
        strips = min(MOST_UNROLLED_STRIPS, spare // (rows // GROUP_ROWS * ceil_div(frame.batch, QUAD_ROWS)))
        most = min(most, strips * rows // stage.parts)
    most -= most % _fewest_outputs(stage)
    if spare < 0 or most < 1:
        return []
    share, whole = round_up(ceil_div(stage.outputs, frame.target.gpu.sms), granule), _whole_tile(stage, rows)
    fewest = ceil_div(share, most)
    counts = (fewest, 2 * fewest, 4 * fewest) if frame.batch > 1 else (fewest,)
    return [min(share, most, round_up(ceil_div(share, blocks), whole)) for blocks in counts]


def _tiling(
    stage: Projection, frame: Frame, rows: int, columns: int, chunk: int, outputs: int, granule: int, gather: Gather
) -> ProjectionTiling:
    buffers, digits, direct = gather
    row_bytes = round_up(chunk, UNIT_COLUMNS) * (DIGITS if digits else ELEMENT_BYTES)
    if any(stage.formats) and frame.batch > QUAD_ROWS:
        row_bytes += BANK_SHIFT_BYTES
    gain_rows = bool(stage.norm)
    activation_rows = gain_rows if direct else buffers * (frame.batch + gain_rows) if buffers else frame.batch
    stride = round_up(stage.parts * outputs, rows) | GROUP_ROWS  # an odd multiple of 8 spreads a store over the banks
    sums, activations, partials = pack(
        norm_sums=2 * frame.batch * frame.warps * 4 if stage.norm or digits else 0,
        activations=activation_rows * row_bytes,
        partials=frame.warps * frame.batch * stride * 4,
    )
    # Sums leave their registers after the last chunk's product, when the activations are dead.
    reuse = chunk < stage.columns and not direct and frame.pins.get("page_reuse") != 0
    if reuse:
        partials = Region(partials.name, activations.offset, partials.size)
    regions = (sums, activations, partials)
    choices = (rows, columns, chunk, outputs, granule, buffers, digits)
    rarer = tuple(_rarer_tiles(stage, frame, rows, chunk))
    return ProjectionTiling(*choices, gather_rows(frame, chunk), row_bytes, stride, reuse, regions, rarer, direct)


def _attention_tilings(stage: Attention, frame: Frame) -> Iterator[AttentionTiling]:
    head_bytes = stage.head_dim * ELEMENT_BYTES
    page_tiles = min(frame.page_bytes // (2 * TILE_TOKENS * head_bytes), LANES // 2)
    if not page_tiles:
        return
    # A thread holds an eighth of a head's columns for its query and each of two tokens, and twice that in sums.
    spills = stage.head_dim > WIDE_HEAD and FIXED_REGISTERS + 5 * stage.head_dim // 8 > frame.registers
    if spills and not frame.pins.get("consumer_warps"):
        return
    stride = stage.head_dim + 3  # the sums, the top score and the total, padded to spread heads over the banks
    for most in frame.pins.values("attention_heads"):
        teams = ceil_div(stage.group, most)
        heads = ceil_div(stage.group, teams)
        regions = pack(new_heads=(2 + heads) * head_bytes, records=frame.warps * heads * stride * 4)
        for splits in frame.pins.values("attention_splits"):
            # Splitting pays only while it puts idle SMs to work, or evens out a few units on each.
            if splits == 1 or frame.pins.get("attention_splits") or (
                frame.batch * stage.kv_heads * teams * splits <= 4 * frame.target.gpu.sms
            ):  # fmt: skip
                yield AttentionTiling(heads, splits, page_tiles, stride, regions)
