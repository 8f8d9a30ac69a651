"""The memory that prefill works in. A plan counts a fixed room for it, and passes shrink to fit where none is spare."""

from math import inf, prod

from adamk.graph import Graph, cost
from adamk.graph.codecs import ELEMENT_BYTES, RECORD_COLUMNS, SLAB_ROWS
from adamk.graph.ops import LatentAttention
from adamk.graph.ops.latent import LatentSizes
from adamk.scheduling.prefill_routes import CUDNN_QUERIES, SCORED_MULTIPLE, Workspace, scored_heads, uses_cudnn
from adamk.scheduling.rows import CHUNK_TOKENS, LONG_CHUNK_TOKENS, buckets_up_to

_GATHERED_BYTES, _MOST_SCORES = 256 << 20, 32 << 20
_SCORE_BYTES = 6
"""A product in float32, and its weight in 16 bits."""
_POOLS = 2
"""CUDA graphs keep memory of their own, beside that of the passes which have none."""
_PIECE_BYTES, _PIECE_ROWS = 128 << 20, 256


def planned_bytes(graph: Graph, context: int) -> int:
    """What a plan counts: the activations of one whole context. Only at a tiny one is the smallest pass more."""
    return max(_activation_bytes(graph, context), _POOLS * pass_bytes(graph, workspace_in(graph, 1, 1, context, 0)))


def room_bytes(graph: Graph, context: int, spare_bytes: int) -> int:
    """With half of the spare memory."""
    return planned_bytes(graph, context) + max(spare_bytes, 0) // 2


def pass_tokens(graph: Graph, rows: int, context: int, room: float) -> int:
    """The most in a pass. A long one needs room for whole pieces, and a chunk shrinks only after its pieces have."""
    long, chunk = min(LONG_CHUNK_TOKENS, context), min(CHUNK_TOKENS, rows * context)
    windows = (long - CHUNK_TOKENS) * cost.window_token_bytes(graph, context)
    if long > chunk and _POOLS * pass_bytes(graph, workspace_in(graph, long, rows, context)) + windows <= room:
        return long
    smaller = (workspace_in(graph, tokens, rows, context, 0) for tokens in (*buckets_up_to(chunk)[::-1], 8, 4, 2))
    return next((it.tokens for it in smaller if it.tokens <= chunk and _POOLS * pass_bytes(graph, it) <= room), 1)


def workspace_in(graph: Graph, tokens: int, rows: int, context: int, room: float = inf) -> Workspace:
    """For passes of so many tokens. It always holds the keys of one whole row, and the scores of one query."""
    heads, token_bytes, fewest = scored_heads(graph), _gathered_token_bytes(graph), max(context, tokens)
    padding = SCORED_MULTIPLE if heads else CUDNN_QUERIES * uses_cudnn(tokens)
    left = room / _POOLS - _attention_bytes(graph, Workspace(tokens, fewest, padding, 0))
    keys = max(min(rows * context, _GATHERED_BYTES // token_bytes), fewest)
    scores = min(heads * tokens * (keys + padding), _MOST_SCORES)
    if (keys - fewest) * token_bytes + scores * _SCORE_BYTES > left:
        scores = int(max(min(heads * tokens * (fewest + padding), _MOST_SCORES, left / _SCORE_BYTES), 0))
        keys = fewest if heads else fewest + int(max(left, 0)) // token_bytes
    return Workspace(tokens, keys, padding, max(scores, heads * (fewest + padding)))


def pass_bytes(graph: Graph, workspace: Workspace) -> int:
    return max(_activation_bytes(graph, workspace.tokens), _attention_bytes(graph, workspace))


def _activation_bytes(graph: Graph, tokens: int) -> int:
    """A pass keeps up to four of the widest values alive."""
    return 4 * tokens * cost.widest_value(graph) * ELEMENT_BYTES


def _attention_bytes(graph: Graph, workspace: Workspace) -> int:
    """The gathered keys, any scores, and four values as wide as the queries."""
    widths = [op.width for op in graph.body if op.kind == "attention"]
    widths += [it.heads * (it.rank + it.turned) for it in _latents(graph)]
    values = 4 * workspace.tokens * max(widths, default=0)
    gathered = (workspace.keys + workspace.padding) * _gathered_token_bytes(graph)
    return gathered + workspace.scores * _SCORE_BYTES + values * ELEMENT_BYTES


def _gathered_token_bytes(graph: Graph) -> int:
    """A latent is gathered both in a key and as a value."""
    widths = [2 * it.heads * it.head_dim for it in graph.states.values()]
    widths += [2 * it.rank + it.turned for it in _latents(graph)]
    return max((width * ELEMENT_BYTES for width in widths), default=1)


def _latents(graph: Graph) -> list[LatentSizes]:
    return [LatentAttention.sizes(op) for op in graph.body if op.is_a(LatentAttention)]


def unpack_scratch_bytes(graph: Graph) -> int:
    """The one buffer that prefill unpacks matrices into. One that is larger goes through it in pieces of rows."""
    shapes = graph.tensors()

    def rows(shape: tuple[int, ...]) -> int:
        if len(shape) > 2:
            return unpacked_experts(shape) * shape[1]
        return min(-(-shape[0] // SLAB_ROWS) * SLAB_ROWS, unpacked_rows(shape[1]))

    sizes = (rows(shape) * padded_columns(shape[-1]) for shape in map(shapes.__getitem__, graph.formats()))
    return max(sizes, default=0) * ELEMENT_BYTES


def unpacked_copies(graph: Graph, room: float) -> dict[str, int]:
    """The bytes of the 16-bit copies that prefill keeps in so much room. It takes all matrices, and then all stacks."""
    shapes, copies = graph.tensors(), dict[str, int]()

    def size(*shape: int) -> int:
        return -(-prod(shape[:-1]) // SLAB_ROWS) * SLAB_ROWS * padded_columns(shape[-1]) * ELEMENT_BYTES

    for dimensions in (2, 3):
        more = {name: size(*shapes[name]) for name in graph.formats() if len(shapes[name]) == dimensions}
        copies |= more if sum((copies | more).values()) <= room else {}
    return copies


def unpacked_experts(stack: tuple[int, ...]) -> int:
    """The most in a piece of a stack."""
    experts, rows, columns = stack
    return min(max(unpacked_rows(columns) // rows, 1), experts)


def unpacked_rows(columns: int) -> int:
    """The most rows in a piece: whole slabs, and whole tiles of the matrix product."""
    return max(_PIECE_BYTES // (padded_columns(columns) * ELEMENT_BYTES * _PIECE_ROWS), 1) * _PIECE_ROWS


def padded_columns(columns: int) -> int:
    return -(-columns // RECORD_COLUMNS) * RECORD_COLUMNS
