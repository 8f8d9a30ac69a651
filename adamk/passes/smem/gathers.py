"""The ways in which a projection can get a chunk of its input, and the registers that each takes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from adamk.ir.layout import GROUP_ROWS, QUAD_ROWS, UNIT_COLUMNS, ceil_div, round_up, takes_digits
from adamk.ir.stages import Projection
from adamk.passes.smem.frame import Frame

UNPACKING_REGISTERS = 16
DIRECT_SAVING = 24
"""Of the registers that every stage is granted, those that only staged inputs need."""


class Gather(NamedTuple):
    """How a projection gets its input. The fields are `ProjectionTiling`'s."""

    chunk_buffers: int
    digits: int
    direct: int


def gathers(stage: Projection, frame: Frame, chunk: int, tiles: Sequence[int]) -> Iterator[Gather]:
    """A pin on digits or on a direct gather holds where they are possible."""
    pins = frame.pins
    # Digits are scaled by each warp, and registers are its own, so it must multiply the columns that it gathered.
    own_columns = all(tile == stage.columns or tile % (frame.warps * UNIT_COLUMNS) == 0 for tile in tiles)
    offset = stage.norm.attrs.get("offset", 1) if stage.norm else 1
    holdable = own_columns and stage.columns % UNIT_COLUMNS == 0 and offset == 1
    if frame.target.gpu.compute_capability == "10.0":  # Its assembler spills beyond this.
        holdable &= _held_registers(stage, frame, chunk) <= frame.registers // 3
    halves = holdable and frame.target.dtype == "bf16" and _sees_every_version(stage)
    digits = own_columns and frame.batch <= QUAD_ROWS and any(map(takes_digits, stage.formats))
    # Elsewhere a direct gather was measured to gain nothing or to lose. With fewer rows, most lanes read in vain.
    pays = frame.batch > QUAD_ROWS and (frame.target.gpu.code_path == "bulk" or any(stage.formats))
    directs = pins.values("direct") if pays or pins.get("direct") else (0,)
    for counted in pins.values("counted"):
        for direct in directs if (holdable if counted else halves) else (0,):
            if direct:
                if not (counted and halves and pins.get("counted") is None):  # Halves are quicker.
                    yield Gather(counted, 0, 1)
            elif counted:
                depths = (min(depth, ceil_div(stage.columns, chunk)) for depth in pins.values("chunk_buffers"))
                yield from (Gather(depth, 0, 0) for depth in dict.fromkeys(depths))
            else:
                yield from (Gather(0, each, 0) for each in (pins.values("digits") if digits else (0,)))


def _sees_every_version(stage: Projection) -> bool:
    """Of those that share a place as halves. A stage outside the layers reads one that has a place to itself."""
    return stage.section != "body" or (stage.input.per_layer and stage.input.offset == 0)


def gather_rows(frame: Frame, chunk: int) -> int:
    return max(1, min(frame.batch, 8 // ceil_div(chunk, 2 * frame.warps * UNIT_COLUMNS)))


def registers_needed(stage: Projection, frame: Frame, tile_rows: int, chunk: int, gather: Gather) -> int:
    """For each thread's arrays, while it gathers or multiplies."""
    quads, units = ceil_div(frame.batch, QUAD_ROWS), ceil_div(chunk, frame.warps * UNIT_COLUMNS)
    multiplying = 4 * max(4, tile_rows // GROUP_ROWS * quads) + UNPACKING_REGISTERS * any(stage.formats)
    if gather.direct:
        return _held_registers(stage, frame, chunk) + max(multiplying - DIRECT_SAVING, 0)
    if gather.chunk_buffers:
        gathering = 8 * units if stage.norm else 0
    else:
        gathering = ceil_div(units, 2) * (4 * gather_rows(frame, chunk) + (6 if stage.norm else 0))
    return max(gathering, 4 * quads + multiplying)


def _held_registers(stage: Projection, frame: Frame, chunk: int) -> int:
    """Those that a direct gather fills. A product of packed weights takes batch rows in eights."""
    rows = round_up(frame.batch, 2 * QUAD_ROWS if any(stage.formats) else QUAD_ROWS)
    return rows * ceil_div(chunk, frame.warps * UNIT_COLUMNS)
