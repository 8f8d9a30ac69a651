"""How a block's shared memory is divided: a ring of frames, fixed tables, and a workspace that each stage reuses."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass

from adamk.artifact.kernel import LOSSLESS_COPY, cache_pointer_names, state_pointer_name
from adamk.graph import LAYER, Graph, Weight
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.op import RecurrentState
from adamk.ir.stages import Stages
from adamk.spec import GpuSpec

LANES = 32
COPY_COLUMNS = 8
"""What a matrix's columns must be a multiple of, since copies move multiples of 16 bytes."""
UNIT_COLUMNS = 64
"""The run of columns that one warp multiplies at a time."""
GROUP_ROWS = 8
"""Weight rows in one tensor-core instruction."""
QUAD_ROWS = 4
"""Batch rows in one tensor-core instruction."""
OCTET_ROWS = 2 * QUAD_ROWS
"""The same for packed weights and full tiles."""
DIGITS = 3
"""The bytes of an activation that is multiplied as a whole number."""
TILE_TOKENS = 16
WARP_HEADS = 8
"""Query heads in one tensor-core instruction."""
STATE_ROWS = 4
"""The rows of a recurrent matrix that a warp takes at a time: a group."""
MEASURED_ROWS = 32
"""The cost model was fitted to steps of at most this many rows, without full tiles or splits of the batch."""
WARPGROUP_WARPS, FRAGMENT_ROWS = 4, 16
"""The warps that multiply as one on Hopper, and the batch rows that each brings."""
MOST_INPUT_BUFFERS = 8
"""That a consumer warp fills by bulk copies. Each has a barrier of 8 bytes."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def lends_registers(gpu: GpuSpec, consumer_warps: int) -> bool:
    """Whether loaders can give some to the consumers. Registers pass between whole warpgroups, and only on Hopper."""
    return consumer_warps == 2 * WARPGROUP_WARPS and gpu.has_warpgroups and gpu.code_path == "bulk"


def split_rows(batch: int, splits: int) -> int:
    """The batch rows that one warp multiplies."""
    return batch if splits == 1 else round_up(ceil_div(batch, splits), OCTET_ROWS)


def input_buffer_bytes(warp_rows: int, buffers: int, chunk_units: int, normed: bool) -> int:
    """For one warp's bulk copies of its input. Each buffer holds a unit, and gains have a chunk's units more."""
    return (buffers * round_up(warp_rows, OCTET_ROWS) + normed * (buffers + chunk_units)) * UNIT_COLUMNS * ELEMENT_BYTES


def rows_in_a_warp(unit_rows: int, unit_heads: int) -> int:
    """Of attention: a power of two, whose heads together fill at most one tensor-core instruction."""
    return min(unit_rows, 1 << max(WARP_HEADS // unit_heads, 1).bit_length() - 1)


@dataclass(frozen=True)
class Region:
    name: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(frozen=True)
class ProjectionTiling:
    tile_rows: int
    tile_columns: int
    """A frame holds one tile, so rows longer than this are split along K."""
    chunk_columns: int
    """How much of the input an SM holds at once."""
    block_outputs: int
    row_granule: int
    """SMs get their outputs in multiples of this."""
    chunk_buffers: int
    """0 gathers tagged words. More waits for a counter, and keeps this many packed chunks in flight or in use.

    With `direct`, 2 or more are each warp's buffers for bulk copies, of one unit each, or for warpgroups one chunk."""
    digits: int
    """1 if integer weights are multiplied as integers, by activations in digits. It needs tagged words."""
    gather_rows: int
    """Batch rows whose tagged words are in flight together."""
    activation_row_bytes: int
    partial_stride: int
    partials_reuse_activations: bool
    regions: tuple[Region, ...]
    """Offsets are within the workspace."""
    rarer_tile_columns: tuple[int, ...] = ()
    """Where layers differ in format: `tile_columns` for each of the stage's formats after the commonest."""
    direct: int = 0
    """1 if a chunk of the input lies in registers, not in shared memory. Its tagged words are then halves."""
    full_tiles: int = 0
    """1 if 16-bit weights fill whole tensor-core instructions, as packed ones do. Tiles then have 16 rows or more."""
    batch_splits: int = 1
    """The consumer warps form this many sets, each for a part of the batch. Above 1, it needs counted chunks."""
    lossless: int = 0
    """1 if the stage reads losslessly packed copies of its matrices."""
    warpgroups: int = 0
    """1 if warpgroups multiply. It needs 16-bit weights, bulk inputs, and four splits of the batch."""
    column_splits: int = 1
    """As in `Projection`."""
    subnormals: int = 0
    """1 if 4-bit codes are multiplied as subnormals. That is no choice: it follows from the others."""

    @property
    def counted(self) -> bool:
        return self.chunk_buffers > 0

    @property
    def bulk_inputs(self) -> bool:
        return bool(self.direct) and self.chunk_buffers > 1

    @property
    def in_halves(self) -> bool:
        return bool(self.direct) and not self.counted


@dataclass(frozen=True)
class AttentionTiling:
    unit_heads: int
    """Query heads that share one pass over the cached tokens."""
    splits: int
    frame_tiles: int
    record_stride: int
    regions: tuple[Region, ...]
    unit_rows: int = 1
    """Neighbouring rows that share that pass too, where they have the same pages. Above 1, it needs a tree's kernel."""

    @property
    def warp_rows(self) -> int:
        return rows_in_a_warp(self.unit_rows, self.unit_heads)

    @property
    def takes_trees(self) -> bool:
        return any(region.name == "paths" for region in self.regions)


@dataclass(frozen=True)
class RecurrenceTiling:
    frame_groups: int
    """The groups of a matrix's rows in one frame."""
    chain_rows: int
    """The most rows of one sequence in a step. Above 1, it needs a tree's kernel."""
    regions: tuple[Region, ...]


Tiling = ProjectionTiling | AttentionTiling | RecurrenceTiling


def record_bytes(state: RecurrentState) -> int:
    """What a recurrent stage keeps of one token for one head: two vectors along its rows, one across, and its gates."""
    _, rows, columns = state.matrices
    return (2 * columns + rows + 4) * 4


def mean_bytes(rank: int) -> int:
    """From one row's mean latent to the next in shared memory. Neighbours then lie in different banks."""
    return (round_up(rank, UNIT_COLUMNS) + UNIT_COLUMNS // 2) * ELEMENT_BYTES


def extent(regions: tuple[Region, ...]) -> int:
    return max((region.end for region in regions), default=0)


@dataclass(frozen=True)
class Layout:
    """One feasible division, with every tiling of every stage that fits in it."""

    frame_bytes: int
    frames: int
    consumer_warps: int
    regions: tuple[Region, ...]
    """The ring and the tables. The workspace starts where they end."""
    tilings: Mapping[str, tuple[Tiling, ...]]
    """By the name of each stage that takes frames."""


@dataclass(frozen=True)
class Layouts:
    stages: Stages
    capacity_bytes: int
    by_batch: Mapping[int, tuple[Layout, ...]]
    plain: "Layouts | None" = None
    """Where matrices may be packed losslessly: the layouts as they are if none may."""

    def summary(self) -> str:
        return f"frame layouts within {self.capacity_bytes // 1024} KiB: {sum(map(len, self.by_batch.values()))}"

    def files(self) -> Mapping[str, bytes]:
        """A layout to a line."""
        return {
            f"layouts-batch{batch}.jsonl": "".join(json.dumps(asdict(layout)) + "\n" for layout in layouts).encode()
            for batch, layouts in self.by_batch.items()
        }


class PointerTable:
    """The kernel's table of addresses: the tensors outside the loop, then one equal run for each layer.

    Where a layer's block lacks a tensor of the run, the table's first tensor fills its place. The matrices in `packed`
    have a second address, of their losslessly packed copy. A recurrent state takes the place of a layer's keys.
    """

    def __init__(self, graph: Graph, packed: Collection[str] = ()) -> None:
        own = dict.fromkeys(w.name for op in (*graph.prologue, *graph.body, *graph.epilogue) for w in op.weights)
        weights = [*own, *(name + LOSSLESS_COPY for name in own if name in packed)]
        self._once = [name for name in weights if LAYER not in name]
        self._repeated = [name for name in weights if LAYER in name]
        known = {*graph.tensors(), *(name for layer in graph.states for name in cache_pointer_names(layer))}
        known |= set(map(state_pointer_name, graph.recurrences))

        def states(layer: int) -> tuple[str, str]:
            keys, values = cache_pointer_names(layer)
            return state_pointer_name(layer) if layer in graph.recurrences else keys, values

        self.names = tuple(self._once) + tuple(
            name if name.removesuffix(LOSSLESS_COPY) in known else self._once[0]
            for layer in range(graph.layers)
            for name in (*(it.replace(LAYER, str(layer)) for it in self._repeated), *states(layer))
        )

    def weight(self, weight: Weight, packed: bool = False) -> tuple[int, int]:
        """The index in layer 0, and what each layer adds to it."""
        if (name := weight.name + LOSSLESS_COPY * packed) in self._once:
            return self._once.index(name), 0
        return self._in_layer(self._repeated.index(name))

    def cache(self, values: bool) -> tuple[int, int]:
        return self._in_layer(len(self._repeated) + values)

    def _in_layer(self, place: int) -> tuple[int, int]:
        return len(self._once) + place, len(self._repeated) + 2
