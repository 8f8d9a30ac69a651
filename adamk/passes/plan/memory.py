"""The GPU memory that a deployment needs."""

from adamk.artifact import cost
from adamk.artifact.graph import Graph
from adamk.artifact.helpers import unpack_scratch_bytes
from adamk.artifact.plan import Memory
from adamk.artifact.quantised import own_copies
from adamk.spec import Target

GIB = 2**30
CONTEXT_BYTES = 768 * 2**20
"""An allowance for the CUDA context, cuBLAS, the logits and the kernel's scratch."""
NCCL_BYTES = 512 * 2**20
"""An allowance on each of several cards, for NCCL's kernels and buffers."""


def memory_of(graph: Graph, target: Target) -> Memory:
    """On one card. `graph` is one rank's."""
    batch, context = target.batch_sizes[-1], target.max_context
    weights, cache = cost.weight_bytes(graph), cost.cache_bytes(graph, batch, context, target.page_tokens)
    # Prefill of one full row keeps up to four of the widest values alive.
    working = CONTEXT_BYTES + 4 * context * cost.widest_value(graph) * cost.ELEMENT_BYTES
    working += unpack_scratch_bytes(graph) + NCCL_BYTES * (graph.ranks > 1)
    copy = sum(map(cost.tensor_bytes(graph).__getitem__, own_copies(graph))) if graph.ranks == 1 else 0
    active = cost.active_bytes(graph) if graph.route else None
    return Memory(weights, cache, working, weights + cache + working, target.gpu.memory_bytes, copy, active)


def explain_misfit(memory: Memory, target: Target) -> str:
    who = "It" if target.gpu.count == 1 else f"Each of the {target.gpu.count} cards"
    return (
        f"{who} needs {memory.needed_bytes / GIB:.1f} GiB ({memory.weight_bytes / GIB:.1f} of weights, "
        f"{memory.cache_bytes / GIB:.1f} of KV cache, {memory.working_bytes / GIB:.1f} to work in) and "
        f"{target.gpu.product} has {memory.available_bytes / GIB:.1f} GiB: "
        f"{(memory.needed_bytes - memory.available_bytes) / GIB:.2f} GiB too much."
    )
