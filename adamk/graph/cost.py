"""The bytes that a graph keeps and moves: the one source for plans, benchmarks and host checks."""

from math import prod

from adamk.graph.blocks import EXPERT_KINDS, MATRIX_KINDS, Graph, Op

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


def step_bytes(graph: Graph, batch: int, context: int, experts: float | None = None) -> int:
    """What one step must read: every weight that it needs, once, and the keys and values in view.

    `experts` is how many different ones a layer's rows choose. By default they all choose alike, which is the least.
    """
    sizes = tensor_bytes(graph)
    weights = sum(
        batch * op.width * ELEMENT_BYTES
        if op.kind == "embedding"
        else _chosen(graph, op, sizes[weight.in_layer(layer)], experts)
        for op, layer in graph.unrolled()
        for weight in op.weights
    )
    tokens = sum(min(context, window or context) for window in graph.attention.attrs["windows"])
    return int(weights + batch * tokens * layer_token_bytes(graph))


def active_bytes(graph: Graph) -> int:
    """The weights that one token reads. Of a stack, those are its chosen experts, and of an embedding, one row."""
    return step_bytes(graph, 1, 0)


def active_parameters(graph: Graph) -> int:
    """All but the experts that a token passes over."""
    stacks = ((op, prod(op.weights[0].shape)) for op in graph.body if op.kind in EXPERT_KINDS)
    return graph.parameters - graph.layers * sum(size - _chosen(graph, op, size) for op, size in stacks)


def layer_matrix_elements(graph: Graph) -> int:
    """The weights that multiply one token, over all layers."""
    matrices = (op for op in graph.body if op.kind in MATRIX_KINDS)
    return graph.layers * sum(_chosen(graph, op, prod(op.weights[0].shape)) for op in matrices)


def expected_experts(graph: Graph, tokens: int) -> float | None:
    """How many different ones that many tokens choose in a layer, if routing is uniform. None for a dense model."""
    if not graph.route:
        return None
    experts = next(op.weights[0].shape[0] for op in graph.body if op.kind in EXPERT_KINDS)
    return float(experts * (1 - (1 - graph.route.attrs["top"] / experts) ** tokens))


def widest_value(graph: Graph) -> int:
    """The most 16-bit numbers that prefill holds in one tensor for a token. Experts' parts are added in float32."""
    top = int(graph.route.attrs["top"]) if graph.route else 1
    return max(op.width * (2 * top if op.kind == "expert_sum" else 1) for op in graph.body)


def _chosen(graph: Graph, op: Op, size: int, experts: float | None = None) -> int:
    """The part of a weight's size that is in use."""
    if op.kind not in EXPERT_KINDS:
        return size
    assert graph.route
    return round(size * (experts or float(graph.route.attrs["top"])) / op.weights[0].shape[0])
