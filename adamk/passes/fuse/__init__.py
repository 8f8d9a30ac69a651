"""Groups the graph's ops into stages, and lists the other ways to group and order them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from adamk.graph import Graph
from adamk.ir.opgraph import OpGraph
from adamk.ir.stages import Projection, Stage, Stages
from adamk.passes.fuse.arrange import arrangements
from adamk.passes.fuse.fusion import fused_stages


@dataclass(frozen=True)
class Fuse:
    name: ClassVar[str] = "fuse"
    needs: ClassVar[tuple[type, ...]] = (OpGraph,)
    gives: ClassVar[type] = Stages

    def run(self, captured: OpGraph) -> Stages:
        return fuse(captured.graph)


def fuse(graph: Graph) -> Stages:
    ways = list(arrangements(fused_stages(graph)))
    if graph.route:
        ways.append(fused_stages(graph, "all"))
        ways += filter(_counters_suffice, [fused_stages(graph, "step")])
    return Stages(graph, tuple(ways))


def _counters_suffice(stages: Sequence[Stage]) -> bool:
    """The step's experts hand over only behind a counter. Gate and up in different formats need tagged words."""
    projections = (stage for stage in stages if isinstance(stage, Projection) and stage.shared_by_routes)
    return all(len(stage.segments) == 1 and not stage.side_inputs for stage in projections)
