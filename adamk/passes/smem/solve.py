"""Sets the ring against the stages' workspace within the card's shared memory.

The space is small enough to list, so there is no solver whose ties could change between versions.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

from adamk.errors import DoesNotFitError, InputError
from adamk.graph import Op
from adamk.graph.codecs import LOSSLESS
from adamk.ir.choices import MOST_FEEDER_WARPS, Pins
from adamk.ir.layout import (
    LANES,
    MOST_INPUT_BUFFERS,
    Layout,
    Layouts,
    PointerTable,
    Region,
    Tiling,
    ceil_div,
    extent,
    round_up,
)
from adamk.ir.stages import Projection, Stage, Stages, Tiled, reads_step_experts
from adamk.passes.smem.tilings import ALIGNMENT, Budget, least_tile_bytes, may_copy_inputs, pack, tilings
from adamk.spec import MOST_ROWS, Target

MOST_REGISTERS = 255
SPARE_REGISTERS = 4
"""Except for Hopper, ptxas spills when a tiling is allowed the very last ones."""
_ROUND_BYTES = 12288
"""The codes of 16 losslessly packed rows, in a unit for each of 8 warps."""


@dataclass(frozen=True)
class Smem:
    name: ClassVar[str] = "smem"
    needs: ClassVar[tuple[type, ...]] = (Stages, Target)
    gives: ClassVar[type] = Layouts

    def run(self, stages: Stages, target: Target) -> Layouts:
        return solve(stages, target)


@dataclass(frozen=True)
class _Shortfall:
    needed_bytes: int
    description: str


def solve(stages: Stages, target: Target) -> Layouts:
    pins = Pins(target.pin)
    plain = solve(stages, replace(target, packable=())) if target.packable else None
    by_batch = {}
    for batch in target.step_rows:
        if batch > MOST_ROWS:
            raise InputError(f"batch.sizes has {batch}; the largest batch is {MOST_ROWS}.")
        outcomes = list(_outcomes(stages, target, batch, pins))
        by_batch[batch] = tuple(outcome for outcome in outcomes if isinstance(outcome, Layout))
        if not by_batch[batch] and plain and target.packing == "auto":
            by_batch[batch] = plain.by_batch[batch]
        if not by_batch[batch]:
            raise _explain([o for o in outcomes if isinstance(o, _Shortfall)], target, batch, pins)
    return Layouts(stages, target.gpu.smem_bytes, by_batch, plain)


def _outcomes(stages: Stages, target: Target, batch: int, pins: Pins) -> Iterator[Layout | _Shortfall]:
    pointers, reuse = len(PointerTable(stages.graph, target.packable).names), pins.get("page_reuse") != 0
    # Without reuse every stage has room of its own, so there is none for the stages of other arrangements.
    arrangements = stages.arrangements if reuse else stages.arrangements[:1]
    if batch == 1 and pins.get("arrangement") is None:  # One row's experts are the step's.
        arrangements = tuple(order for order in arrangements if not reads_step_experts(order))
    paged = {stage.name: stage for order in arrangements for stage in order if isinstance(stage, Tiled)}
    for frame_bytes, warps in product(_frame_sizes(stages, pins, target), pins.values("consumer_warps")):
        budget = Budget(frame_bytes, warps, _registers(target, warps), batch, pins, target)
        options = {name: {t: extent(t.regions) for t in tilings(stage, budget)} for name, stage in paged.items()}
        lacking = [stage for name, stage in paged.items() if not options[name] and not reads_step_experts([stage])]
        # Whole rows of an expert need large frames. The step's experts, in the last arrangement, do without.
        needed = [stage.name for stage in (arrangements[-1] if lacking else stages.stages) if stage.name in paged]
        if not all(map(_has_ragged_experts, lacking)) or not all(map(options.get, needed)):
            continue
        least = {name: round_up(min(options[name].values()), ALIGNMENT) for name in needed}
        workspace = max(least.values()) if reuse else sum(least.values())
        for frames in pins.values("pages"):
            if frames < (pins.get("in_flight") or 0):
                continue
            regions = _fixed_regions(budget, frames, pointers, stages.graph.route)
            room = target.gpu.smem_bytes - extent(regions)
            if workspace <= room:
                fitting = _in_turn(options, room) if reuse else _side_by_side(options, least, room - workspace)
                yield Layout(frame_bytes, frames, warps, regions, fitting)
            else:
                ring, user = frames * frame_bytes, max(least, key=least.__getitem__) if reuse else "the stages"
                yield _Shortfall(
                    extent(regions) + workspace,
                    f"{ring:,} for {frames} frames, {workspace:,} for {user}, {extent(regions) - ring:,} for tables",
                )


def _has_ragged_experts(stage: Stage) -> bool:
    return isinstance(stage, Projection) and stage.ragged_experts


def _frame_sizes(stages: Stages, pins: Pins, target: Target) -> Sequence[int]:
    """The usual sizes are for codes alone. Packed weights need room for their scales too."""
    if pins.get("page_bytes"):
        return pins.values("page_bytes")
    codecs = (stage.codecs[0] for stage in stages.stages if isinstance(stage, Projection))
    growth, sizes = max(codec.growth for codec in codecs), pins.values("page_bytes")
    if target.packable:
        # With the usual ones, these hold one to three rounds.
        sizes = [*sizes, *[_ROUND_BYTES] * (least_tile_bytes(target.gpu) <= _ROUND_BYTES), 3 * _ROUND_BYTES]
        growth = max(growth, LOSSLESS.growth)
    return [round_up(int(size * growth), 1024) for size in sizes]


_Options = Mapping[str, Mapping[Tiling, int]]
"""Each stage's tilings, with the workspace that they need."""


def _in_turn(options: _Options, room: int) -> dict[str, tuple[Tiling, ...]]:
    """A stage's regions are dead when it ends, so each may have all the room."""
    return {name: tuple(tiling for tiling, size in sizes.items() if size <= room) for name, sizes in options.items()}


def _side_by_side(options: _Options, least: Mapping[str, int], spare: int) -> dict[str, tuple[Tiling, ...]]:
    fitting, start = {}, 0
    for name, sizes in options.items():
        room = least[name] + spare // len(options) // ALIGNMENT * ALIGNMENT
        fitting[name] = tuple(
            replace(tiling, regions=tuple(replace(region, offset=start + region.offset) for region in tiling.regions))
            for tiling, size in sizes.items()
            if size <= room
        )
        start += room
    return fitting


def _registers(target: Target, consumer_warps: int) -> int:
    """An SM gives out registers to warps in fours, and to a thread in eights."""
    warps = round_up(consumer_warps + MOST_FEEDER_WARPS, 4)
    given = min(MOST_REGISTERS, target.gpu.registers // (warps * LANES) // 8 * 8)
    return given if target.gpu.compute_capability == "9.0" else given - SPARE_REGISTERS


def _fixed_regions(budget: Budget, frames: int, pointers: int, route: Op | None) -> tuple[Region, ...]:
    return pack(
        ring=frames * budget.frame_bytes,
        barriers=frames * 16,
        pointers=pointers * 8,
        progress=8,
        inputs=(2 * budget.batch + 2) * 4,
        **({"tree": budget.batch * (8 + 4 * ceil_div(budget.batch, LANES))} if budget.takes_trees else {}),
        **({"input_barriers": budget.warps * MOST_INPUT_BUFFERS * 8} if may_copy_inputs(budget) else {}),
        best_keys=round_up(budget.batch * budget.warps * 8, ALIGNMENT),
        **({"routes": round_up(budget.batch * route.width * 4, ALIGNMENT)} if route else {}),
    )


def _explain(shortfalls: list[_Shortfall], target: Target, batch: int, pins: Pins) -> Exception:
    if not shortfalls and pins:
        return InputError(
            f"No layout exists with {pins}: a frame must hold a tile of weights and 16 cached tokens, a chunk must "
            "fit in the registers while it is gathered, and in_flight cannot exceed pages. Change or drop a pin."
        )
    if not shortfalls:
        return DoesNotFitError(f"At batch {batch}, no tiling fits in gpu.registers={target.gpu.registers}.")
    nearest = min(shortfalls, key=lambda shortfall: shortfall.needed_bytes)
    remedy = f"Change or drop {pins}." if pins else "Use a smaller batch, or a card with more shared memory."
    return DoesNotFitError(
        f"At batch {batch} the smallest layout needs {nearest.needed_bytes:,} bytes of shared memory "
        f"({nearest.description}), and {target.gpu.name} has {target.gpu.smem_bytes:,}. {remedy}"
    )
