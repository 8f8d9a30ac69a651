"""Capture: from a checkpoint's config.json to the op graph of its decode step."""

from dataclasses import dataclass
from typing import ClassVar

from adamk.checkpoint import Checkpoint
from adamk.ir.opgraph import OpGraph
from adamk.spec import Target


@dataclass(frozen=True)
class Capture:
    """Exports the transformers model, matches its nodes to ops, and rolls its layers into a loop."""

    name: ClassVar[str] = "capture"
    needs: ClassVar[tuple[type, ...]] = (Checkpoint, Target)
    gives: ClassVar[type] = OpGraph

    def run(self, checkpoint: Checkpoint, target: Target) -> OpGraph:
        # torch and transformers take seconds to import, and a build with nothing to do never gets here.
        from adamk.capture import capture

        graph = checkpoint.quantised(capture(checkpoint.architecture, target.dtype, target.max_context))
        checkpoint.account_for(graph)
        return OpGraph.from_graph(graph)
