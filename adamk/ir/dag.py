"""A schedule as a DAG of frame loads, tile products, reductions and hand-overs, seen from the busiest SM.

A 7B model's step has 800,000 frame loads, so a node stands for a run of frames. Edges come only from what nodes read
and write. A load reads nothing that the step computes, unless it is a choice of experts, so only that and the reuse of
frames hold it back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal[
    "load", "lookup", "gather", "count", "copy", "norm", "product", "reduce", "scan", "merge", "join", "handover",
    "route", "exchange", "fetch", "stream", "hold",
]  # fmt: skip

RING = "ring"
"""What loads write. It is a queue, so a write does not wait for the last read."""


class Node(NamedTuple):
    kind: Kind
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    frames: int = 0
    """Filled by a load; drained by a product or a scan."""
    size_bytes: int = 0
    """What this SM loads, multiplies, gathers or sends to other ranks."""
    other_bytes: int = 0
    """For a load, the mean over all SMs of what they take from memory. For a product, the activations that it reads.
    For a scan, the mean of what is read again by another set of heads. For a join, what one output reads.
    For a gather beside packed weights, the batch rows after the first. For a fetch, which gathers straight into
    registers, what it norms; and likewise for a hold, which moves a chunk there from shared memory. For a stream, which
    is a chunk's bulk copies, what the buffers have room for."""
    repeats: int = 1
    """Serial parts: a load's copies, a gather's or a join's round trips, a product's quads of batch rows, a scan's
    tiles for one warp, a reduction's or a merge's turns, a route's choices. For a fetch, 0 if it is not
    the first, since the warps then overlap their trips. For a hold, a warp's units."""
    broken_rows: int = 0
    """In a load of one chunk among several, its rows or slabs."""
    codes: int = 0
    """The weights that a product unpacks."""
    digits: bool = False
    """Whether a gather gives digits, or a product takes them. Such a product repeats for each two batch rows."""
    lossless: bool = False
    """Whether a product's codes are those of lossless packing."""
    bulk_inputs: bool = False
    """Whether a product's inputs came by bulk copies."""


@dataclass(frozen=True)
class Event:
    """A node as the simulator played it."""

    kind: Kind
    phase: str
    layer: int
    start_ns: int
    end_ns: int
    frames: int
    size_bytes: int
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    after: tuple[int, ...]
    """The events that it depends on, through data or the reuse of a frame."""
    critical: bool


def dependencies(nodes: Sequence[Node]) -> list[tuple[int, ...]]:
    """For each node, the earlier ones that write what it reads, or read or write what it writes."""
    writer: dict[str, int] = {}
    readers: dict[str, list[int]] = {}
    edges = []
    for index, node in enumerate(nodes):
        earlier = {writer[name] for name in node.reads if name in writer}
        for name in node.reads:
            readers.setdefault(name, []).append(index)
        for name in node.writes:
            users = [*readers.pop(name, ()), writer.get(name, index)]
            earlier.update(users if name != RING else ())
            writer[name] = index
        edges.append(tuple(sorted(earlier - {index})))
    return edges


def frame_reuse(nodes: Sequence[Node], ring_frames: int) -> dict[int, int]:
    """For each load past the ring's first lap, the node that drains the frame which it fills first."""
    drained_by = [index for index, node in enumerate(nodes) if node.kind != "load" for _ in range(node.frames)]
    edges, filled = {}, 0
    for index, node in enumerate(nodes):
        if node.kind == "load":
            if filled >= ring_frames:
                edges[index] = drained_by[filled - ring_frames]
            filled += node.frames
    return edges
