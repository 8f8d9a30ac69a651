"""Every way to cut one stage to a frame size that the registers allow, with the workspace that each needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, lcm
from typing import NamedTuple

from adamk.graph.codecs import ELEMENT_BYTES, Codec
from adamk.graph.ops.attention import LARGEST_WHOLE_HEAD
from adamk.graph.ops.latent import LatentSizes
from adamk.ir.choices import Pins
from adamk.ir.layout import (
    DIGITS,
    FRAGMENT_ROWS,
    GROUP_ROWS,
    LANES,
    MEASURED_ROWS,
    OCTET_ROWS,
    QUAD_ROWS,
    STATE_ROWS,
    TILE_TOKENS,
    UNIT_COLUMNS,
    WARPGROUP_WARPS,
    AttentionTiling,
    ProjectionTiling,
    RecurrenceTiling,
    Region,
    Tiling,
    ceil_div,
    input_buffer_bytes,
    lends_registers,
    mean_bytes,
    record_bytes,
    round_up,
    rows_in_a_warp,
    split_rows,
)
from adamk.ir.stages import Attention, Projection, Recurrence, Stage
from adamk.spec import GpuSpec, Target

ALIGNMENT = 128
FIXED_REGISTERS = 72
"""What a consumer thread needs besides its arrays: indices, addresses and one tile's fragments."""
MOST_UNROLLED_STRIPS, MOST_EPILOGUE_TURNS, MOST_SPLIT_WORDS = 16, 8, 24
"""These loops are unrolled, so they bound the code's size."""
MOST_UNROLLED_WIDENINGS = 12
"""Each is a warp's code for a unit of 16 losslessly packed rows. With 45, a step on an H100 took half as long again."""
MOST_BLOCK_ROWS = 256
WIDE_HEAD = 128
"""Past this size, a head can need more registers than eight consumer warps leave each thread."""
BANK_SHIFT_BYTES = 16
"""Beside packed weights, batch rows a quad apart are read together. This much after each row parts their banks."""
UNPACKING_REGISTERS = 16
EXPERT_SET_REGISTERS = 12
"""For the set of the step's experts, and the place in it."""
DIRECT_SAVING, BULK_SAVING = 24, 16
"""Of the registers that every stage is granted, those that inputs which are held in registers do not need."""
_SUBNORMAL_ROWS = 96
"""The fewest weight rows that repay the work of making a chunk of the input ready for subnormal codes."""
_LEAST_SPLIT_COLUMNS = 2048
"""Fewer are gathered in less time than the splits take to add up their sums."""
_MOST_BULK_ROWS = 32
"""A warp's. More would leave its registers no room for sums."""
_SHORTEST_FRAME_NS = 600
"""Loaders take about 430 ns to issue a frame. With less to spare than this leaves, they cannot refill the ring."""


@dataclass(frozen=True)
class Budget:
    frame_bytes: int
    warps: int
    registers: int
    """For each thread."""
    batch: int
    pins: Pins
    target: Target
    batch_splits: int = 1
    full_tiles: int = 0
    bulk_inputs: bool = False
    warpgroups: int = 0
    """These four are as in `ProjectionTiling`."""

    @property
    def round_columns(self) -> int:
        """A unit for each warp of a split."""
        return self.warps // self.batch_splits * UNIT_COLUMNS

    @property
    def warp_rows(self) -> int:
        return split_rows(self.batch, self.batch_splits)

    @property
    def takes_trees(self) -> bool:
        return self.batch in self.target.tree_rows


def pack(start: int = 0, **sizes: int) -> tuple[Region, ...]:
    """Regions end to end, each on a 128-byte boundary."""
    regions = []
    for name, size in sizes.items():
        regions.append(Region(name, start, size))
        start = round_up(start + size, ALIGNMENT)
    return tuple(regions)


def tilings(stage: Stage, budget: Budget) -> tuple[Tiling, ...]:
    match stage:
        case Projection():
            shared = replace(budget, batch=stage.sharing(budget.batch))
            copied = _tilings_of(stage, shared, _warpgroup_products) or _tilings_of(stage, shared, _bulk_products)
            # Beside 16-bit weights, every other way was measured to lose, where the simulator sees a gain.
            only = copied and (budget.pins.get("bulk_inputs") or not stage.quantised)
            return copied if only else copied + _tilings_of(stage, shared, _products)
        case Attention() if stage.latent:
            return tuple(dict.fromkeys(_latent_tilings(stage, stage.latent.sizes, budget)))
        case Attention():
            return tuple(dict.fromkeys(_attention_tilings(stage, budget)))
        case Recurrence():
            return tuple(_recurrence_tilings(stage, budget))
    return ()


def _recurrence_tilings(stage: Recurrence, budget: Budget) -> Iterator[RecurrenceTiling]:
    _, rows, columns = stage.state.matrices
    chain_rows = min(stage.state.chain_rows, budget.batch) if budget.takes_trees else 1
    if groups := min(budget.frame_bytes // (columns * 4), rows) // STATE_ROWS:
        yield RecurrenceTiling(
            groups, chain_rows, pack(records=chain_rows * record_bytes(stage.state), results=rows * 4)
        )


def may_copy_inputs(budget: Budget) -> bool:
    """Whether inputs may come by bulk copies. Without a pin they are tried only for many rows."""
    pins = budget.pins
    wanted = pins.get("bulk_inputs") or budget.batch > MEASURED_ROWS // 2
    allowed = all(pins.get(name) != 0 for name in ("bulk_inputs", "counted", "direct", "full_tiles"))
    return bool(wanted) and allowed and budget.batch > 1 and budget.target.gpu.code_path == "bulk"


def _tilings_of(
    stage: Projection, budget: Budget, products: Callable[[Projection, Budget], Iterator[Budget]]
) -> tuple[Tiling, ...]:
    forms = product(_forms(stage, budget.target), _column_splits(stage, budget))
    split = (replace(form, column_splits=count) if count > 1 else form for form, count in forms)
    ways = ((form, each) for form in split for each in products(form, budget))
    return tuple(dict.fromkeys(tiling for way in ways for tiling in _projection_tilings(*way)))


def _forms(stage: Projection, target: Target) -> tuple[Projection, ...]:
    if not stage.can_pack(target.packable):
        return (stage,)
    return (stage.in_copies,) if target.packing == "lossless" else (stage, stage.in_copies)


def _column_splits(stage: Projection, budget: Budget) -> Sequence[int]:
    """Without a pin, they are tried only where each SM would read nearly as many bytes of input as of weights.

    Beside 16-bit weights they were measured to gain nothing even then.
    """
    gpu = budget.target.gpu
    counts = [count for count in budget.pins.values("column_splits") if stage.can_split(count) and count <= gpu.sms]
    if not budget.pins.get("column_splits"):
        input_bytes = budget.batch * stage.columns * ELEMENT_BYTES
        heavy = 4 * input_bytes * gpu.sms >= 3 * stage.codecs[0].size_bytes(stage.outputs, stage.columns)
        tried = heavy and stage.quantised and gpu.code_path == "bulk" and budget.batch > OCTET_ROWS
        counts = [count for count in counts if count == 1 or (tried and stage.columns >= count * _LEAST_SPLIT_COLUMNS)]
    return counts or (1,)


def _products(stage: Projection, budget: Budget) -> Iterator[Budget]:
    """Full tiles and splits are searched only for many rows. A pin on either holds where it is possible."""
    pins, many = budget.pins, budget.batch > MEASURED_ROWS
    full = pins.values("full_tiles")[-1] if many else pins.get("full_tiles") or 0
    full *= not all(codec.packed for codec in stage.codecs)
    splits = pins.values("batch_splits") if many or pins.get("batch_splits") else (1,)
    staged = (pins.get("counted") != 0 and not pins.get("direct")) or stage.sums_step_experts
    # A record of packed weights spans two warps' units.
    possible = (count for count in splits if staged and 2 * count <= budget.warps and count < budget.batch)
    # A frame of quantised weights is so wide that many rows of its input may not fit, so a tile may fill only a part.
    parts = (1, 2, 4) if stage.quantised and budget.batch > MEASURED_ROWS // 2 else (1,)
    for count, part in product(tuple(possible) or (1,), parts):
        yield replace(budget, frame_bytes=budget.frame_bytes // part, batch_splits=count, full_tiles=full)


def _warpgroup_products(stage: Projection, budget: Budget) -> Iterator[Budget]:
    """Where they are possible, they were measured to beat every other product."""
    each = replace(budget, batch_splits=WARPGROUP_WARPS, full_tiles=1, bulk_inputs=True, warpgroups=1)
    wanted = budget.pins.get("warpgroups") != 0 and WARPGROUP_WARPS in budget.pins.values("batch_splits")
    suits = (
        each.warp_rows == FRAGMENT_ROWS and budget.warps == 2 * WARPGROUP_WARPS and not (stage.packed or stage.experts)
    )
    if wanted and suits and may_copy_inputs(budget) and budget.target.gpu.has_warpgroups:
        yield each


def _bulk_products(stage: Projection, budget: Budget) -> Iterator[Budget]:
    if not may_copy_inputs(budget) or stage.sums_step_experts:
        return
    full = int(not all(codec.packed for codec in stage.codecs))
    for count in budget.pins.values("batch_splits"):
        each = replace(budget, batch_splits=count, full_tiles=full, bulk_inputs=True)
        if 2 * count > budget.warps or (count - 1) * OCTET_ROWS >= budget.batch or each.warp_rows > _MOST_BULK_ROWS:
            continue
        parts = (1, 2, 4) if stage.quantised else (1,)
        yield from (replace(each, frame_bytes=budget.frame_bytes // part) for part in parts)
        # Every split reads all the weights, so more were measured to lose. They serve only to save room.
        if 3 * budget.warps * input_buffer_bytes(each.warp_rows, 2, 1, False) <= budget.target.gpu.smem_bytes:
            return


def _projection_tilings(stage: Projection, budget: Budget) -> Iterator[ProjectionTiling]:
    for rows in budget.pins.values("tile_rows"):
        columns, *others = (_widest_tile(stage, codec, rows, stage.columns, budget) for codec in stage.codecs)
        if not columns or not all(others):
            continue
        if stage.lossless and _too_small(stage, budget, rows, columns):
            continue
        least = lcm(columns, budget.round_columns)  # a chunk starts with a tile, where warp 0 has a unit
        chunks = [stage.columns, *(least << i for i in range(4) if least << i < stage.columns)]
        if limit := budget.pins.get("chunk_columns"):
            chunks = [stage.columns if stage.columns <= limit else min(max(limit // least, 1) * least, chunks[0])]
        for chunk in chunks:
            tiles = (columns, *_rarer_tiles(stage, budget, rows, chunk))
            for gather, whole_tiles in product(gathers(stage, budget, chunk, tiles), budget.pins.values("whole_tiles")):
                granule = _whole_tile(stage, rows) if whole_tiles else stage.slab_rows
                for outputs in dict.fromkeys(_block_sizes(stage, budget, rows, columns, chunk, gather, granule)):
                    yield _tiling(stage, budget, rows, columns, chunk, outputs, granule, gather)


def least_tile_bytes(gpu: GpuSpec) -> float:
    return _SHORTEST_FRAME_NS * gpu.bandwidth_gb_s / gpu.sms


def _too_small(stage: Projection, budget: Budget, rows: int, columns: int) -> bool:
    """For a layer, where a larger frame would hold more. The head has no hand-overs to catch up after.

    The inputs of many rows may fit beside no other tile.
    """
    if budget.batch > MEASURED_ROWS:
        return False
    free = stage.section == "body" and 2 * columns <= min(stage.matrix_columns, stage.columns)
    free &= not budget.pins.get("page_bytes")
    return free and stage.codecs[0].size_bytes(rows, columns) < least_tile_bytes(budget.target.gpu)


def _widest_tile(stage: Projection, codec: Codec, rows: int, columns: int, budget: Budget) -> int:
    """For a chunk of `columns`. 0 if no tile of this height fits a frame."""
    if rows % max(codec.product_rows, 2 * GROUP_ROWS * budget.full_tiles):
        return 0
    if stage.matrix_columns < stage.columns:
        run, unit = gcd(columns, stage.matrix_columns), max(it.unit_columns for it in stage.codecs)
        if stage.matrix_columns % unit:  # An expert ends inside a record, so a tile has its whole rows.
            return run if run == stage.matrix_columns and codec.size_bytes(rows, run) <= budget.frame_bytes else 0
        widest = min(budget.frame_bytes // codec.size_bytes(rows, unit) * unit, run)
        return next((width for width in range(widest, 0, -unit) if run % width == 0), 0)
    if codec.size_bytes(rows, columns) <= budget.frame_bytes:
        return columns
    round_columns = lcm(budget.round_columns, codec.unit_columns)  # a tile starts where warp 0 has a unit
    return budget.frame_bytes // codec.size_bytes(rows, round_columns) * round_columns


def _rarer_tiles(stage: Projection, budget: Budget, rows: int, chunk: int) -> Iterator[int]:
    """The chunk suits the commonest format. Each of the others takes its widest tile that divides it."""
    for codec in stage.codecs[1:]:
        columns = _widest_tile(stage, codec, rows, chunk, budget)
        while chunk < stage.columns and chunk % columns:
            columns -= budget.round_columns
        yield columns


def _whole_tile(stage: Projection, rows: int) -> int:
    """The outputs that fill a tile."""
    return round_up(max(rows // stage.parts, 1), stage.slab_rows)


class Gather(NamedTuple):
    """How a projection gets its input. The fields are `ProjectionTiling`'s."""

    chunk_buffers: int
    digits: int
    direct: int


def _holds_sums(stage: Projection, budget: Budget, chunk: int, gather: Gather) -> bool:
    """In registers, from one chunk to the next."""
    return stage.is_chunked(chunk) and (budget.bulk_inputs or not gather.direct)


def _block_sizes(
    stage: Projection, budget: Budget, rows: int, columns: int, chunk: int, gather: Gather, granule: int
) -> list[int]:
    """The largest block that the registers allow, and smaller ones that take less workspace."""
    spare = budget.registers - FIXED_REGISTERS - registers_needed(stage, budget, rows, chunk, gather)
    spare -= EXPERT_SET_REGISTERS * stage.of_step_experts
    most = max(MOST_EPILOGUE_TURNS * min(budget.batch_splits, 2) * budget.warps // budget.batch, 1) * LANES
    if stage.column_splits > 2:  # The epilogue holds a word from each other split.
        most = min(most, max(MOST_SPLIT_WORDS // (stage.column_splits - 1) * budget.warps // budget.batch, 1) * LANES)
    most = min(most, (budget.pins.get("block_rows") or MOST_BLOCK_ROWS) // stage.parts)
    if _holds_sums(stage, budget, chunk, gather):
        strips = min(MOST_UNROLLED_STRIPS, spare // (rows // GROUP_ROWS * ceil_div(budget.warp_rows, QUAD_ROWS)))
        if stage.lossless:
            widenings = rows // (2 * GROUP_ROWS) * ceil_div(columns, budget.round_columns)
            strips = min(strips, max(MOST_UNROLLED_WIDENINGS // widenings, 1))
        most = min(most, strips * rows // stage.parts)
    most -= most % stage.slab_rows
    if spare < 0 or most < 1:
        return []
    outputs, whole = stage.expected_share(stage.outputs, budget.batch), _whole_tile(stage, rows)
    share = round_up(ceil_div(outputs, budget.target.gpu.sms // stage.column_splits), granule)
    fewest = ceil_div(share, most)
    counts = (fewest, 2 * fewest, 4 * fewest) if budget.batch > 1 else (fewest,)
    return [min(share, most, round_up(ceil_div(share, blocks), whole)) for blocks in counts]


def _tiling(
    stage: Projection, budget: Budget, rows: int, columns: int, chunk: int, outputs: int, granule: int, gather: Gather
) -> ProjectionTiling:
    buffers, digits, direct = gather
    row_bytes = round_up(chunk, UNIT_COLUMNS) * (DIGITS if digits else ELEMENT_BYTES)
    if (stage.packed or budget.full_tiles) and budget.batch > QUAD_ROWS:
        row_bytes += BANK_SHIFT_BYTES
    gain_rows, splits = bool(stage.norm), budget.batch_splits
    activation_rows = gain_rows if direct else buffers * splits * (budget.warp_rows + gain_rows) or budget.batch
    units = ceil_div(chunk, budget.round_columns)
    copied_bytes = budget.warps * input_buffer_bytes(budget.warp_rows, buffers, units, gain_rows)
    if budget.warpgroups:
        copied_bytes = budget.warps * input_buffer_bytes(budget.warp_rows, buffers * units, units, False)
    stride = round_up(stage.parts * outputs, rows) | GROUP_ROWS  # an odd multiple of 8 spreads a store over the banks
    # Beside each sum of squares lies a divisor, which bf16 does without. That can leave warpgroups room for a frame.
    norm_words = 1 if budget.warpgroups and budget.target.dtype == "bf16" else 2
    *others, activations, partials = pack(
        **({"gains": stage.columns * ELEMENT_BYTES} if budget.warpgroups and stage.norm else {}),
        norm_sums=norm_words * budget.batch * budget.warps // splits * 4 if stage.norm or digits else 0,
        activations=copied_bytes if budget.bulk_inputs else activation_rows * row_bytes,
        partials=budget.warps // splits * budget.batch * stride * 4,
    )
    # Sums leave their registers after the last chunk's product, when the activations are dead.
    reuse = _holds_sums(stage, budget, chunk, gather) and budget.pins.get("page_reuse") != 0
    if reuse:
        partials = Region(partials.name, activations.offset, partials.size)
    regions = (*others, activations, partials)
    choices = (rows, columns, chunk, outputs, granule, buffers, digits)
    rarer = tuple(_rarer_tiles(stage, budget, rows, chunk))
    later = (rarer, direct, budget.full_tiles, splits, int(stage.lossless), budget.warpgroups, stage.column_splits)
    subnormals = int(_in_subnormals(stage, budget, stage.parts * outputs, chunk, gather))
    return ProjectionTiling(*choices, gather_rows(budget, chunk), row_bytes, stride, reuse, regions, *later, subnormals)


def _in_subnormals(stage: Projection, budget: Budget, block_rows: int, chunk: int, gather: Gather) -> bool:
    """Where that was measured to gain. The registers that it takes are those that loaders can lend."""
    lends = lends_registers(budget.target.gpu, budget.warps)
    held = bool(gather.direct) and not budget.bulk_inputs and chunk <= 4 * budget.round_columns
    suits = budget.target.dtype == "bf16" and not stage.experts and all(it.takes_subnormals for it in stage.codecs)
    return lends and held and suits and OCTET_ROWS < budget.batch <= 2 * OCTET_ROWS and block_rows >= _SUBNORMAL_ROWS


def _attention_tilings(stage: Attention, budget: Budget) -> Iterator[AttentionTiling]:
    head_bytes = stage.head_dim * ELEMENT_BYTES
    frame_tiles = min(budget.frame_bytes // (TILE_TOKENS * stage.token_bytes), LANES // 2)
    if not frame_tiles:
        return
    # A thread holds an eighth of a head's columns for its query and each of two tokens, and twice that in sums.
    held = 5 * min(stage.head_dim, LARGEST_WHOLE_HEAD) // 8
    spills = stage.head_dim > WIDE_HEAD and FIXED_REGISTERS + held > budget.registers
    if spills and not budget.pins.get("consumer_warps"):
        return
    stride = stage.head_dim + 3  # the sums, the top score, the total and a sink; odd, to spread heads over the banks
    new_tokens = budget.batch if budget.takes_trees else 1
    wanted_rows = budget.pins.values("attention_rows") if budget.takes_trees else (1,)
    for most, most_rows in product(budget.pins.values("attention_heads"), wanted_rows):
        head_sets = ceil_div(stage.group, most)
        heads = ceil_div(stage.group, head_sets)
        rows = min(most_rows, budget.warps * rows_in_a_warp(most_rows, heads), 1 << (budget.batch - 1).bit_length())
        regions = pack(
            new_heads=new_tokens * stage.token_bytes + rows * heads * head_bytes,
            records=budget.warps * rows_in_a_warp(rows, heads) * heads * stride * 4,
            **({"paths": rows * budget.batch} if budget.takes_trees else {}),
        )
        for splits in _attention_splits(ceil_div(budget.batch, rows) * stage.kv_heads * head_sets, budget):
            yield AttentionTiling(heads, splits, frame_tiles, stride, regions, rows)


def _attention_splits(units: int, budget: Budget) -> Iterator[int]:
    """Splitting pays only while it puts idle SMs to work, or evens out a few units on each."""
    for splits in budget.pins.values("attention_splits"):
        if splits == 1 or budget.pins.get("attention_splits") or units * splits <= 4 * budget.target.gpu.sms:
            yield splits


def _latent_tilings(stage: Attention, sizes: LatentSizes, budget: Budget) -> Iterator[AttentionTiling]:
    """The warps exchange their scores in `records`, and the phase after attention keeps its mean latents there."""
    frame_tiles = min(budget.frame_bytes // (TILE_TOKENS * stage.token_bytes), LANES // 2)
    new_tokens = budget.batch if budget.takes_trees else 1
    for most in budget.pins.values("attention_heads") if frame_tiles else ():
        head_sets = ceil_div(stage.heads, most)
        heads = ceil_div(stage.heads, head_sets)
        regions = pack(
            records=max(2 * budget.warps * LANES * 16, min(budget.batch, OCTET_ROWS) * mean_bytes(sizes.rank)),
            new_heads=new_tokens * stage.token_bytes + heads * sizes.turned * ELEMENT_BYTES,
            **({"paths": budget.batch} if budget.takes_trees else {}),
        )
        for splits in _attention_splits(budget.batch * head_sets, budget):
            yield AttentionTiling(heads, splits, frame_tiles, sizes.rank + 4, regions)


def gathers(stage: Projection, budget: Budget, chunk: int, tiles: Sequence[int]) -> Iterator[Gather]:
    """A pin on digits or on a direct gather holds where they are possible."""
    pins = budget.pins
    chunks = ceil_div(stage.columns, chunk) * (stage.experts.count if stage.experts and stage.sums_step_experts else 1)
    depths = dict.fromkeys(min(depth, chunks) for depth in pins.values("chunk_buffers"))
    if (budget.batch_splits > 1 and not budget.bulk_inputs) or stage.sums_step_experts:
        yield from (Gather(depth, 0, 0) for depth in depths)
        return
    # Digits are scaled by each warp, and registers are its own, so it must multiply the columns that it gathered.
    own_columns = all(tile == stage.columns or tile % budget.round_columns == 0 for tile in tiles)
    offset = stage.norm.attrs.get("offset", 1) if stage.norm else 1
    holdable = own_columns and stage.columns % UNIT_COLUMNS == 0 and offset == 1
    if budget.target.gpu.compute_capability == "10.0":  # Its assembler spills beyond this.
        holdable &= _held_registers(stage, budget, chunk) <= budget.registers // 3
    if budget.bulk_inputs:
        yield from (Gather(depth, 0, 1) for depth in pins.values("chunk_buffers") if holdable)
        return
    halves = holdable and budget.target.dtype == "bf16" and _sees_every_version(stage)
    digits = own_columns and budget.batch <= QUAD_ROWS and any(codec.takes_digits for codec in stage.codecs)
    # Elsewhere a direct gather was measured to gain nothing or to lose. With fewer rows, most lanes read in vain.
    pays = budget.batch > QUAD_ROWS and (budget.target.gpu.code_path == "bulk" or stage.quantised)
    directs = pins.values("direct") if pays or pins.get("direct") else (0,)
    for counted in pins.values("counted"):
        for direct in directs if (holdable if counted else halves) else (0,):
            if direct:
                if not (counted and halves and pins.get("counted") is None):  # Halves are quicker.
                    yield Gather(counted, 0, 1)
            elif counted:
                yield from (Gather(depth, 0, 0) for depth in depths)
            else:
                yield from (Gather(0, each, 0) for each in (pins.values("digits") if digits else (0,)))


def _sees_every_version(stage: Projection) -> bool:
    """Of those that share a place as halves. A stage outside the layers reads one that has a place to itself."""
    return stage.section != "body" or (stage.input.per_layer and stage.input.offset == 0 and not stage.blocks)


def gather_rows(budget: Budget, chunk: int) -> int:
    return max(1, min(budget.batch, 8 // ceil_div(chunk, 2 * budget.warps * UNIT_COLUMNS)))


def registers_needed(stage: Projection, budget: Budget, tile_rows: int, chunk: int, gather: Gather) -> int:
    """For each thread's arrays, while it gathers or multiplies."""
    quads, units = ceil_div(budget.warp_rows, QUAD_ROWS), ceil_div(chunk, budget.round_columns)
    sums = tile_rows // GROUP_ROWS * quads
    multiplying = 4 * max(4, sums) + UNPACKING_REGISTERS * stage.packed
    # Whole instructions leave no spare sums. Beside packed weights, a group's sums wait for their scale.
    if budget.full_tiles or (budget.batch_splits > 1 and all(codec.packed for codec in stage.codecs)):
        multiplying = sums + (UNPACKING_REGISTERS + 2 * quads) * stage.packed
    if budget.bulk_inputs:
        # A product goes on from the held sums, unless each chunk's are scaled first.
        resumes = stage.is_chunked(chunk) and not stage.quantised and not (stage.norm and budget.target.dtype == "fp16")
        unpacking = (UNPACKING_REGISTERS + 2 * quads * stage.quantised) * stage.packed
        unpacking += 4 * quads * (stage.lossless and units > 1)  # A patch picks its unit's inputs.
        operands = MOST_EPILOGUE_TURNS * stage.side_inputs * (stage.column_splits == 1)
        return _held_registers(stage, budget, chunk) + sums * (not resumes) + unpacking + operands - BULK_SAVING
    if gather.direct:
        return _held_registers(stage, budget, chunk) + max(multiplying - DIRECT_SAVING, 0)
    if gather.chunk_buffers:
        gathering = 8 * units if stage.norm else 0
    else:
        gathering = ceil_div(units, 2) * (4 * gather_rows(budget, chunk) + (6 if stage.norm else 0))
    return max(gathering, 4 * quads + multiplying)


def _held_registers(stage: Projection, budget: Budget, chunk: int) -> int:
    """Those that a direct gather fills. A product of packed weights or full tiles takes batch rows in eights."""
    rows = round_up(budget.warp_rows, OCTET_ROWS if stage.packed or budget.full_tiles else QUAD_ROWS)
    return rows * ceil_div(chunk, budget.round_columns)
