"""Capture: from a checkpoint's config.json to the op graph of its decode step."""

from dataclasses import dataclass
from typing import ClassVar

from adamk.checkpoint import Checkpoint
from adamk.graph import Graph
from adamk.ir.opgraph import OpGraph
from adamk.passes.base import NO_CACHE, PassCache
from adamk.spec import Target


@dataclass(frozen=True)
class Capture:
    """Exports the transformers model, matches its nodes to ops, and rolls its layers into a loop."""

    name: ClassVar[str] = "capture"
    needs: ClassVar[tuple[type, ...]] = (Checkpoint, Target, PassCache)
    gives: ClassVar[type] = OpGraph

    def run(self, checkpoint: Checkpoint, target: Target, cache: PassCache = NO_CACHE) -> OpGraph:
        reads = checkpoint.architecture, target.dtype, target.max_context

        def captured() -> Graph:
            from adamk.capture import capture  # torch and transformers take seconds to import.

            return capture(*reads)

        graph = checkpoint.quantised(cache.cached((self.name, reads), captured)).with_chain_rows(target.chain_rows)
        if head := checkpoint.head:
            graph = head.step(graph, checkpoint.lm_head)
        checkpoint.account_for(graph)
        return OpGraph.from_graph(graph)
