"""The bytes that a graph keeps and moves: the one source for plans, benchmarks and host checks."""

from math import prod

from adamk.artifact.graph import Graph

ELEMENT_BYTES = 2
"""Cached keys, and weights that are not packed, are fp16 or bf16."""
ORDER_BYTES = 4


def tensor_bytes(graph: Graph) -> dict[str, int]:
    """Of each resident tensor, by name."""
    shapes = graph.tensors()
    sizes = {name: prod(shape) * ELEMENT_BYTES for name, shape in shapes.items()}
    sizes |= {name: form.packed_bytes(*shapes[name]) for name, form in graph.formats().items()}
    return sizes | {name: shapes[name][0] * ORDER_BYTES for name in graph.orders()}


def weight_bytes(graph: Graph) -> int:
    """Resident weights, with a tied head counted once."""
    return sum(tensor_bytes(graph).values())


def layer_token_bytes(graph: Graph) -> int:
    """One token's keys and values in one layer."""
    attrs = graph.attention.attrs
    return int(2 * attrs["kv_heads"] * attrs["head_dim"] * ELEMENT_BYTES)


def cache_bytes(graph: Graph, batch: int, context: int, page_tokens: int) -> int:
    """The KV pages that `batch` rows of `context` tokens occupy."""
    return batch * -(-context // page_tokens) * page_tokens * graph.layers * layer_token_bytes(graph)


def step_bytes(graph: Graph, batch: int, context: int) -> int:
    """What one step must read: every weight that it needs, once, and the keys and values in view."""
    sizes = tensor_bytes(graph)
    weights = sum(
        batch * op.width * ELEMENT_BYTES if op.kind == "embedding" else sizes[weight.in_layer(layer)]
        for op, layer in graph.unrolled()
        for weight in op.weights
    )
    tokens = sum(min(context, window or context) for window in graph.attention.attrs["windows"])
    return int(weights + batch * tokens * layer_token_bytes(graph))
