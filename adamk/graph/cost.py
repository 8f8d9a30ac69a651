"""The bytes that a graph keeps and moves, and its arithmetic: the one source for plans, benchmarks and host checks."""

from collections.abc import Collection
from math import prod

from adamk.graph.blocks import Graph
from adamk.graph.codecs import LOSSLESS
from adamk.graph.op import STATE_COPIES
from adamk.graph.ops import ExpertProduct, Product
from adamk.spec import PAGE_COPY_BYTES

_LOGIT_BYTES, _LOGIT_COPIES = 4, 4


def tensor_bytes(graph: Graph) -> dict[str, int]:
    """Of each resident tensor, by name."""
    shapes = graph.tensors()
    return {name: codec.size_bytes(*shapes[name]) for name, codec in graph.codecs().items()}


def weight_bytes(graph: Graph) -> int:
    """Resident weights, with a tied head counted once."""
    return sum(tensor_bytes(graph).values())


def copy_bytes(graph: Graph, packed: Collection[str]) -> int:
    """The losslessly packed copies of the matrices that the ops name so."""
    return sum(_copy_sizes(graph, packed).values())


def token_bytes(graph: Graph) -> int:
    """What the KV cache keeps of one token."""
    return sum(it.token_bytes for it in graph.states.values())


def window_token_bytes(graph: Graph, context: int) -> int:
    """The part of that in the layers which hold only their window."""
    window = graph.held_window(context)
    return sum(it.token_bytes for it in graph.states.values() if it.is_within(window))


def cache_bytes(graph: Graph, batch: int, context: int, page_tokens: int) -> int:
    """The KV pages that `batch` rows of `context` tokens occupy."""
    return batch * -(-context // page_tokens) * page_tokens * token_bytes(graph)


def seat_bytes(graph: Graph) -> int:
    """The recurrent state of one sequence, in both its copies."""
    return sum(STATE_COPIES * it.copy_bytes for it in graph.recurrences.values())


def journal_bytes(graph: Graph, rows: int) -> int:
    """In a kernel that takes trees of so many rows."""
    return sum(rows * it.entry_bytes for it in graph.recurrences.values() if min(it.chain_rows, rows) > 1)


def recurrent_bytes(graph: Graph) -> int:
    """What a row moves of that in a step: it reads one copy, and writes another."""
    return sum(2 * it.copy_bytes for it in graph.recurrences.values())


def logit_bytes(graph: Graph, rows: int) -> int:
    return rows * graph.vocabulary * _LOGIT_BYTES


def search_bytes(graph: Graph, rows: int) -> int:
    """What a beam search works in: copies of a step's logits, and room to copy pages through."""
    return _LOGIT_COPIES * logit_bytes(graph, rows) + PAGE_COPY_BYTES


def step_bytes(
    graph: Graph, batch: int, context: int, experts: float | None = None, packed: Collection[str] = ()
) -> int:
    """What one step must move: every weight that it needs, once, the keys and values in view, and recurrent state.

    `experts` is how many different ones a layer's rows choose. By default they all choose alike, which is the least.
    The matrices in `packed` are read from their copies.
    """
    sizes, experts = tensor_bytes(graph) | _copy_sizes(graph, packed), experts or _top(graph)
    weights = sum(
        op.definition.bytes_read(op, sizes[weight.in_layer(layer)], batch, experts)
        for op, layer in graph.unrolled()
        for weight in op.weights
    )
    cached = sum(it.tokens_in_view(context) * it.token_bytes for it in graph.states.values())
    return weights + batch * (cached + recurrent_bytes(graph))


def active_bytes(graph: Graph) -> int:
    """The weights that one token reads. Of a stack, those are its chosen experts, and of an embedding, one row."""
    return step_bytes(graph, 1, 0) - recurrent_bytes(graph)


def active_parameters(graph: Graph) -> int:
    """All but the experts that a token passes over."""
    stacks = (op.weights[0].shape for op, _ in graph.layer_ops() if op.is_a(ExpertProduct))
    return graph.parameters - sum((shape[0] - _top(graph)) * prod(shape[1:]) for shape in stacks)


def prefill_flops(graph: Graph, tokens: int) -> int:
    """Of the layers. Only the last token meets the head."""
    top = _top(graph)
    return sum(op.definition.flops(op, layer, tokens, top) for op, layer in graph.layer_ops())


def expected_experts(graph: Graph, tokens: int) -> float | None:
    """How many different ones that many tokens choose in a layer, if routing is uniform. None for a dense model."""
    if not graph.route:
        return None
    experts = next(op.weights[0].shape[0] for op in graph.body if op.is_a(ExpertProduct))
    return float(experts * (1 - (1 - _top(graph) / experts) ** tokens))


def widest_value(graph: Graph) -> int:
    """The most 16-bit numbers that prefill holds in one tensor for a token. Experts' parts are added in float32."""
    return max(op.width * (2 * _top(graph) if op.kind == "expert_sum" else 1) for op in graph.body)


def _copy_sizes(graph: Graph, packed: Collection[str]) -> dict[str, int]:
    matrices = ((op.weights[0], layer) for op, layer in graph.unrolled() if op.is_a(Product)) if packed else ()
    return {
        matrix.in_layer(layer): LOSSLESS.size_bytes(*matrix.shape)
        for matrix, layer in matrices
        if matrix.name in packed and not any(matrix.formats)
    }


def _top(graph: Graph) -> int:
    return int(graph.route.attrs["top"]) if graph.route else 1
