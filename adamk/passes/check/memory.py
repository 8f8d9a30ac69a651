"""Within one SM: the ring cannot stall, tiles fit their frames, and live regions of shared memory stay apart.

Sizes are worked out again here, from what the device code touches, rather than taken from the solver.
"""

from collections.abc import Mapping
from itertools import combinations, pairwise

from adamk.graph import Graph
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.op import require
from adamk.ir.layout import (
    DIGITS,
    FRAGMENT_ROWS,
    GROUP_ROWS,
    LANES,
    MOST_INPUT_BUFFERS,
    OCTET_ROWS,
    QUAD_ROWS,
    STATE_ROWS,
    TILE_TOKENS,
    UNIT_COLUMNS,
    WARPGROUP_WARPS,
    PointerTable,
    Region,
    ceil_div,
    input_buffer_bytes,
    mean_bytes,
    round_up,
    split_rows,
)
from adamk.ir.schedule import (
    AttendPhase,
    NormalisePhase,
    ProjectPhase,
    RecurPhase,
    RoutePhase,
    Schedule,
    TiledPhase,
    phase_name,
    read_as_words,
    shares,
    written,
)
from adamk.spec import GpuSpec


def check_memory(schedule: Schedule, graph: Graph, gpu: GpuSpec) -> None:
    ring = schedule.ring
    require(schedule.sms <= gpu.sms, f"deadlock: {schedule.sms} blocks cannot all be resident on {gpu.sms} SMs")
    require(
        schedule.smem_bytes <= gpu.smem_bytes,
        f"it needs {schedule.smem_bytes:,} bytes of shared memory, and the card has {gpu.smem_bytes:,}",
    )
    require(1 <= ring.in_flight <= ring.frames, f"deadlock: {ring.in_flight} loads in flight on {ring.frames} frames")
    # Frames carry no header, and each end waits only for the other: the ring moves if they agree on the order.
    takers = tuple(index for index, phase in enumerate(schedule.phases) if isinstance(phase, TiledPhase))
    loaded, taken = ([phase_name(schedule.phases[i]) for i in order] for order in (schedule.loads, takers))
    require(schedule.loads == takers, f"deadlock or wrong frames: the loader fetches {loaded} for {taken}")
    require(schedule.workspace % 16 == 0, "the workspace is not aligned")
    copies_inputs = any(isinstance(phase, ProjectPhase) and phase.tiling.bulk_inputs for phase in schedule.phases)
    require(gpu.code_path == "bulk" or not copies_inputs, "this code path has no bulk copies for inputs")
    require(gpu.has_warpgroups or not schedule.in_warpgroups, "this card has no product for warpgroups")
    tables = {
        "ring": ring.frames * ring.frame_bytes,
        "barriers": ring.frames * 16,
        "pointers": len(PointerTable(graph, schedule.packed_matrices).names) * 8,
        "progress": 8,
        "inputs": (2 * schedule.batch + 2) * 4,
        "tree": schedule.batch * (16 if schedule.batch > LANES else 12) * schedule.takes_trees,
        "input_barriers": ring.consumer_warps * MOST_INPUT_BUFFERS * 8 * copies_inputs,
        "best_keys": schedule.batch * ring.consumer_warps * 8,
        "routes": schedule.batch * graph.route.width * 4 if graph.route else 0,
    }
    require(graph.dtype == "bf16" or not schedule.halved_buffers, f"{graph.dtype} has no bit to spare for a tag")
    _check_routes(schedule)
    _check_regions("the block", schedule.regions, tables)
    for phase in schedule.phases:
        if isinstance(phase, ProjectPhase):
            _check_projection(phase, schedule, graph.dtype)
        elif isinstance(phase, AttendPhase):
            _check_attention(phase, schedule)
        elif isinstance(phase, RecurPhase):
            _check_recurrence(phase, schedule)
        elif isinstance(phase, NormalisePhase):
            room = schedule.smem_bytes - schedule.workspace
            require(
                room >= 2 * ring.consumer_warps * 4, f"the workspace is too small for the sums of {phase.stage.name}"
            )


def _check_routes(schedule: Schedule) -> None:
    """A route's result stays in its SM."""
    routed: set[int] = set()
    for phase in schedule.phases:
        busy = {sm for sm, (begin, end) in enumerate(pairwise(phase.bounds)) if begin < end}
        if isinstance(phase, RoutePhase):
            routed = busy
        elif isinstance(phase, ProjectPhase) and phase.stage.experts:
            require(busy <= routed, f"deadlock: {phase.stage.name} runs on an SM that has not chosen its experts")
            if phase.stage.of_step_experts:
                _check_step_experts(phase, schedule)


def _check_step_experts(phase: ProjectPhase, schedule: Schedule) -> None:
    stage, tiling, name = phase.stage, phase.tiling, phase.stage.name
    require(not schedule.ring.prefetch_frames, f"deadlock: a prefetcher that lags would miscount the frames of {name}")
    if stage.sums_step_experts:
        require(tiling.counted and not tiling.direct, f"{name} needs counted chunks in shared memory")
        return
    tagged = {link.buffer for other in schedule.phases for link in read_as_words(other)} | schedule.halved_buffers
    require(tagged.isdisjoint(link.buffer for link in written(phase)), f"{name} leaves old tags in idle rows")
    busy = [share for share in shares(phase) if share]
    granules = stage.outputs // tiling.row_granule
    even = len(busy) == min(schedule.sms, granules) and not any(share % tiling.row_granule for share in busy)
    require(even, f"the SMs that share the outputs of {name} are not those that the kernel counts on")


def _check_projection(phase: ProjectPhase, schedule: Schedule, dtype: str) -> None:
    stage, tiling, warps = phase.stage, phase.tiling, schedule.ring.consumer_warps // phase.tiling.batch_splits
    batch = stage.sharing(schedule.batch)
    name, one_chunk = stage.name, not stage.is_chunked(tiling.chunk_columns)
    _check_tiles(phase, schedule)
    require(stage.column_splits == 1 or stage.can_split(stage.column_splits), f"the columns of {name} cannot be split")
    rows = round_up(stage.parts * tiling.block_outputs, tiling.tile_rows)
    require(tiling.partial_stride >= rows, f"the warps' partial sums overlap in {name}")
    row_bytes = round_up(tiling.chunk_columns, UNIT_COLUMNS) * (DIGITS if tiling.digits else ELEMENT_BYTES)
    require(not (tiling.digits and (tiling.counted or batch > QUAD_ROWS)), f"{name} cannot gather digits")
    require(tiling.activation_row_bytes >= row_bytes, f"the batch rows' activations overlap in {name}")
    # Only a chunked product of inputs that are copied keeps its sums in registers to the end.
    copied = tiling.bulk_inputs or not tiling.direct
    live = (one_chunk or not copied) and tiling.partials_reuse_activations
    require(not live, f"in {name} partial sums overwrite activations that are still live")
    splits = tiling.batch_splits
    even = splits == 1 or (tiling.counted and copied and warps % 2 == 0)
    require(even and warps * splits == schedule.ring.consumer_warps, f"the warps cannot split the batch of {name}")
    chunk_rows = splits * (split_rows(batch, splits) + bool(stage.norm))
    activation_rows = tiling.chunk_buffers * chunk_rows if tiling.counted else batch
    if tiling.direct:
        require(not tiling.digits and stage.columns % UNIT_COLUMNS == 0, f"{name} cannot gather into registers")
        activation_rows = bool(stage.norm)  # its gains
    activation_bytes = activation_rows * tiling.activation_row_bytes
    if tiling.bulk_inputs:
        in_octets = bool(tiling.full_tiles) or all(codec.packed for codec in stage.codecs)
        require(in_octets and batch > 1 and tiling.chunk_buffers <= MOST_INPUT_BUFFERS, f"{name} cannot copy its input")
        units = ceil_div(tiling.chunk_columns, warps * UNIT_COLUMNS)
        warp_bytes = input_buffer_bytes(split_rows(batch, splits), tiling.chunk_buffers, units, bool(stage.norm))
        if tiling.warpgroups:
            warp_bytes = input_buffer_bytes(FRAGMENT_ROWS, tiling.chunk_buffers * units, units, False)
        activation_bytes = warps * splits * warp_bytes
    if tiling.warpgroups:
        whole = (warps, splits) == (2, WARPGROUP_WARPS) and split_rows(batch, splits) == FRAGMENT_ROWS
        require(whole and tiling.bulk_inputs and not stage.packed, f"warpgroups cannot multiply for {name}")
    divisors = dtype == "fp16" or bool(tiling.digits)
    needs = {
        "norm_sums": (1 + divisors) * batch * warps * 4 if stage.norm or tiling.digits else 0,
        "gains": stage.columns * ELEMENT_BYTES if stage.norm and tiling.warpgroups else 0,
        "activations": activation_bytes,
        "partials": warps * batch * tiling.partial_stride * 4,
    }
    shared = frozenset({"activations", "partials"}) if tiling.partials_reuse_activations else frozenset()
    _check_regions(name, tiling.regions, needs, shared)


def _check_tiles(phase: ProjectPhase, schedule: Schedule) -> None:
    stage, tiling, ring, name = phase.stage, phase.tiling, schedule.ring, phase.stage.name
    round_columns = ring.consumer_warps // tiling.batch_splits * UNIT_COLUMNS
    widths = (tiling.tile_columns, *tiling.rarer_tile_columns)
    require(len(widths) == len(stage.codecs), f"{name} lacks a tile for one of its formats")
    for codec, columns in zip(stage.codecs, widths, strict=True):
        require(codec.size_bytes(tiling.tile_rows, columns) <= ring.frame_bytes, f"a tile of {name} overruns its frame")
        even = (
            tiling.tile_rows % max(codec.product_rows, 2 * GROUP_ROWS * tiling.full_tiles) == 0
            and tiling.tile_rows <= LANES
        )
        require(even, f"{name} has a tile of uneven height")
        # A warp multiplies the columns that it gathered, unless experts' ends forbid it and no gather scales them.
        aligned = columns == stage.columns or columns % round_columns == 0
        own = stage.norm or tiling.digits or tiling.direct
        shared = not (own or columns % UNIT_COLUMNS) and stage.matrix_columns < stage.columns
        require(aligned or shared, f"in {name} a warp would read columns that another is still gathering")
        records = columns >= stage.matrix_columns or columns % codec.unit_columns == 0
        require(records, f"a tile of {name} ends inside a record")
        inside = stage.matrix_columns >= stage.columns or stage.matrix_columns % columns == 0
        require(inside, f"a tile of {name} straddles two experts")
        whole = tiling.chunk_columns >= stage.columns or tiling.chunk_columns % columns == 0
        require(whole, f"a tile of {name} straddles two chunks")
    even = tiling.chunk_columns >= stage.columns or tiling.chunk_columns % round_columns == 0
    require(even, f"the warps' shares of a chunk overrun it in {name}")
    require(stage.lossless == bool(tiling.lossless), f"{name} is tiled for another form of its matrices")
    if stage.packed:
        starts = (tiling.block_outputs, *(bound for bound in phase.bounds if bound < stage.outputs))
        require(not any(start % stage.slab_rows for start in starts), f"a block of {name} starts inside a slab")


def _check_attention(phase: AttendPhase, schedule: Schedule) -> None:
    tiling, size = phase.tiling, phase.stage.head_dim
    frame_bytes = tiling.frame_tiles * TILE_TOKENS * phase.stage.token_bytes
    require(0 < frame_bytes <= schedule.ring.frame_bytes, "attention's tiles overrun their frame")
    require(2 * tiling.frame_tiles <= LANES, "a frame of attention has more pieces than a warp has lanes")
    require(
        tiling.unit_heads <= 8 and tiling.splits <= LANES, "attention has more heads or splits than a warp can hold"
    )
    require(tiling.record_stride >= size + 2 + len(phase.stage.sinks), "attention's records overlap")
    require(tiling.takes_trees == schedule.takes_trees, "attention and the launch disagree on whether rows form trees")
    held_rows = schedule.ring.consumer_warps * tiling.warp_rows
    even = held_rows % tiling.unit_rows == 0 and tiling.unit_rows <= (LANES if tiling.takes_trees else 1)
    require(even, f"attention's warps cannot be divided among {tiling.unit_rows} rows")
    new_tokens = schedule.batch if schedule.takes_trees else 1
    needs = {
        "new_heads": new_tokens * phase.stage.token_bytes + tiling.unit_rows * tiling.unit_heads * size * ELEMENT_BYTES,
        "paths": tiling.unit_rows * schedule.batch * schedule.takes_trees,
        "records": held_rows * tiling.unit_heads * tiling.record_stride * 4,
    }
    if latent := phase.stage.latent:
        require(tiling.unit_rows == 1, "a unit of latent attention has one row")
        means = min(schedule.batch, OCTET_ROWS) * mean_bytes(latent.sizes.rank)
        needs["records"] = max(2 * schedule.ring.consumer_warps * LANES * 16, means)
        queries = tiling.unit_heads * latent.sizes.turned * ELEMENT_BYTES
        needs["new_heads"] = new_tokens * phase.stage.token_bytes + queries
    _check_regions("attention", tiling.regions, needs)


def _check_recurrence(phase: RecurPhase, schedule: Schedule) -> None:
    tiling, state, name = phase.tiling, phase.stage.state, phase.stage.name
    _, rows, columns = state.matrices
    frame_bytes = tiling.frame_groups * STATE_ROWS * columns * 4
    require(0 < frame_bytes <= schedule.ring.frame_bytes, f"the rows of {name} overrun their frame")
    chain_rows = min(state.chain_rows, schedule.batch) if schedule.takes_trees else 1
    require(tiling.chain_rows == chain_rows, f"{name} takes chains of {tiling.chain_rows} rows, not of {chain_rows}")
    needs = {"records": tiling.chain_rows * (2 * columns + rows + 4) * 4, "results": rows * 4}
    _check_regions(name, tiling.regions, needs)


def _check_regions(
    owner: str, regions: tuple[Region, ...], needs: Mapping[str, int], in_turn: frozenset[str] = frozenset()
) -> None:
    """The two regions in `in_turn` are never live together."""
    sizes = {region.name: region.size for region in regions}
    for name, size in needs.items():
        require(sizes.get(name, 0) >= size, f"{owner} needs {size:,} bytes for {name}, and has {sizes.get(name, 0):,}")
    for region in regions:
        require(region.offset >= 0 and region.offset % 16 == 0, f"{region.name} is not aligned in {owner}")
    for a, b in combinations(regions, 2):
        apart = min(a.end, b.end) <= max(a.offset, b.offset)
        require(apart or {a.name, b.name} == in_turn, f"{a.name} and {b.name} overlap in {owner}")
