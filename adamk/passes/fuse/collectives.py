"""Where the kernel can run the ops between ranks: in the epilogue of the projection that they follow."""

from collections.abc import Sequence

from adamk.artifact.graph import Graph
from adamk.errors import InputError
from adamk.ir.stages import Projection, Stage

COLLECTIVES = frozenset({"all_gather", "all_reduce"})


def check_collectives(graph: Graph, stages: Sequence[Stage]) -> None:
    ops = [op for op in (*graph.prologue, *graph.body, *graph.epilogue) if op.kind in COLLECTIVES]
    for op in ops:
        if op.attrs["ranks"] != graph.ranks:
            raise InputError(f"`{op.output}` is over {op.attrs['ranks']} ranks, and another op over {graph.ranks}.")
        if op.kind == "all_gather" and op is not graph.epilogue[-1]:
            raise InputError(f"`{op.output}` is an all_gather, and the kernel gathers only the logits.")
    # An all-reduce is what tells a rank that its peers are done with their last step's results.
    if ops and all(op.kind != "all_reduce" for op in graph.body):
        raise InputError("The kernel needs an all_reduce in each layer of a sharded graph.")
    for segment in (segment for stage in stages if isinstance(stage, Projection) for segment in stage.segments):
        if len(sums := [op.output for op in segment.epilogue.ops if op.kind == "all_reduce"]) > 1:
            raise InputError(f"`{sums[0]}` and `{sums[1]}` follow one linear op, which has room for one all_reduce.")
