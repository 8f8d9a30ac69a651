"""Which matrices the search may pack losslessly. Their copies lie beside them, as prefill reads the originals."""

from dataclasses import replace

from adamk.errors import InputError
from adamk.graph import Graph, cost
from adamk.graph.codecs import DENSE, LOSSLESS
from adamk.graph.quantised import linears
from adamk.ir.stages import Projection, Stages
from adamk.passes.plan.estimates import memory_of
from adamk.spec import Target

SPARE_SHARE = 0.1
"""Of the card, what `auto` leaves free: for cached prefixes, for spills, and for what the plan only allows for."""
SMALLEST_BYTES = 4 << 20
"""A stage with less is bound by its hand-overs. On an H100, that is about one frame for each SM."""
LARGEST_SHARE = 0.9
"""Of a row's bytes. Rows are padded to whole records, so a short one may hardly shrink."""


def with_packable(stages: Stages, target: Target) -> Target:
    graph = stages.graph
    if target.packing == "lossless" and graph.dtype != "bf16":
        raise InputError(
            f"model.packing=lossless packs bf16 weights, and this model runs in {graph.dtype}, whose weights have few "
            "bits to spare. Set model.packing=auto, or model.dtype=bf16 if the checkpoint was trained in that."
        )
    if target.packing == "none" or graph.dtype != "bf16":
        return target
    names = {weight.name for _, weight, _ in linears(graph)}
    able = [stage for stage in stages.stages if isinstance(stage, Projection) and stage.can_pack(names)]
    if target.packing == "lossless":
        return replace(target, packable=tuple(sorted({name for stage in able for name in stage.matrices})))
    room = (1 - SPARE_SHARE) * target.gpu.memory_bytes - memory_of(graph, target).needed_bytes - target.reserved_bytes
    return replace(target, packable=_worthwhile(graph, able, room))


def most_bytes(graph: Graph, target: Target) -> int:
    """What a model takes of a card with all the copies that it could have. Its draft's copies come after those."""
    names = {weight.name for _, weight, _ in linears(graph) if not any(weight.formats)}
    return memory_of(graph, target).needed_bytes + cost.copy_bytes(graph, names) * (graph.dtype == "bf16")


def _worthwhile(graph: Graph, stages: list[Projection], room: float) -> tuple[str, ...]:
    """The largest first, and experts last, since a step reads only some of them."""

    def size(stage: Projection) -> int:
        return DENSE.size_bytes(stage.parts * stage.outputs, stage.columns)

    names: set[str] = set()
    for stage in sorted(stages, key=lambda stage: (bool(stage.experts), -size(stage))):
        slab = LOSSLESS.slab_rows, stage.matrix_columns
        shrinks = LOSSLESS.size_bytes(*slab) <= LARGEST_SHARE * DENSE.size_bytes(*slab)
        if shrinks and size(stage) >= SMALLEST_BYTES and cost.copy_bytes(graph, names | stage.matrices) <= room:
            names |= stage.matrices
    return tuple(sorted(names))
