"""Groups the graph's ops into stages, and lists the other ways to group and order them."""

from dataclasses import dataclass
from typing import ClassVar

from adamk.graph import Graph
from adamk.ir.opgraph import OpGraph
from adamk.ir.stages import Stages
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
    with_all_experts = [fused_stages(graph, chosen_only=False)] if graph.route else []
    return Stages(graph, (*arrangements(fused_stages(graph)), *with_all_experts))
