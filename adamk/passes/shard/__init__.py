"""Tensor parallelism: from the model's graph to the one that each of `gpu.count` cards runs."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar

from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.op import Invalid
from adamk.graph.sharding import Sharding
from adamk.ir.opgraph import OpGraph
from adamk.passes.shard.rewrite import rewritten
from adamk.spec import GPU_COUNTS, GpuSpec, Target


@dataclass(frozen=True)
class Shard:
    """It must be the last pass to rewrite the graph. For one card it changes nothing."""

    name: ClassVar[str] = "shard"
    needs: ClassVar[tuple[type, ...]] = (OpGraph, Target)
    gives: ClassVar[type] = OpGraph

    def run(self, captured: OpGraph, target: Target) -> OpGraph:
        if target.gpu.count == 1:
            return captured
        sharding = sharding_of(captured.graph, target.gpu.count)
        return replace(OpGraph.from_graph(sharding.graph), sharding=sharding)


def require_sharded(graph: OpGraph, gpu: GpuSpec) -> None:
    """Refuses a pipeline whose last graph is not this pass's, on several cards."""
    if graph.graph.ranks != gpu.count:
        raise InputError(
            f"pipeline: gpu.count is {gpu.count}, but no pass divides the graph among that many cards. "
            "Add adamk.passes.shard.Shard ahead of fuse."
        )
    if gpu.count > 1 and graph.sharding is None:
        raise InputError(
            "pipeline: a pass rewrote the graph after shard had divided it. Move that pass ahead of shard."
        )


def shard(graph: Graph, ranks: int) -> Graph:
    return sharding_of(graph, ranks).graph


def sharding_of(graph: Graph, ranks: int) -> Sharding:
    if graph.ranks > 1:
        raise InputError("pipeline: the graph is sharded already. List adamk.passes.shard.Shard only once.")
    try:
        return rewritten(graph, ranks)
    except Invalid as cause:
        counts = " or ".join(map(str, shardings(graph)))
        raise InputError(f"gpu.count is {ranks}, but {cause}. This model takes gpu.count={counts}.") from None


def shardings(graph: Graph) -> dict[int, Sharding]:
    """By each count of cards that the graph can be cut for, ascending."""
    found = {}
    for ranks in GPU_COUNTS:
        with suppress(Invalid):
            found[ranks] = rewritten(graph, ranks)
    return found
