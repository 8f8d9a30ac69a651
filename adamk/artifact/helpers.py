"""The helper kernels that serving launches around the megakernel: all that the runtime knows about their cubin.

A kernel's one parameter is a struct of 64-bit fields. Indices are int32.
"""

from dataclasses import dataclass, field
from math import prod
from typing import Literal, NamedTuple

from adamk.graph import Graph, Op, cost
from adamk.graph.codecs import ELEMENT_BYTES, RECORD_COLUMNS, SLAB_ROWS

HELPERS = "helpers/helpers.json"
HELPERS_CUBIN = "helpers/helpers.cubin"

TILE_TOKENS = 16
"""The most in a `Tile`."""
MOST_SCORES = 32 << 20
"""That a scored layer holds at once."""
SCORED_MULTIPLE = 8
"""Of the keys in a scored layer's products, whose rows are then aligned."""
CUDNN_QUERIES, CUDNN_PIECES = 1024, (16384, 8192, 4096)
"""cuDNN is prepared for multiples of so many queries, and for so many unmasked keys."""
RUN_TOKENS = 128
"""FlashAttention's blocks take so many queries. Given runs of no more, it starts few blocks that have nothing to do."""
SHORT_TOKENS, SHORT_KEYS = 256, 4096
"""A pass of up to so many tokens has one more CUDA graph: for fresh prompts, or if it is scored, for so many keys."""
FEW_TOKENS = (16, 64)
"""The sizes of the product that unpacks as it reads. With 64, a block reads 32 bits of activations from L2 for each
weight. Unpacking moves 36 through memory."""
FUSED_BESIDE_A_COPY = 16
"""Up to so many tokens, that product is quicker than a library's with the 16-bit copy."""
EXPERT_TOKENS = (16, 48)
"""The sizes of the same for an expert."""
FRESH_CONTEXT = ("fresh_keys", "fresh_values")
RUN_STOPS = 3
"""A run tells a recurrent op of one row of a pass. It has the index of the row's first token, and the place that its
state starts from, or -1 for zeros. So many stops follow, ascending: a count of tokens, and the place that takes the
state after those. A count of 0 is no stop."""
COUNTER_THREADS = 32
STOPPED = "adamk stopped the engine, because a megakernel step failed."
_PIECE_BYTES, _PIECE_ROWS = 128 << 20, 256
_LARGEST_FLASH_HEAD = 256
_FUSED_CHOICES, _FUSED_BESIDE_GROUPED = 128, 8
_QUEUED_FLOPS = 3e11
_GATHERED_BYTES = 256 << 20

LaunchKind = Literal[
    "linear", "route", "expert_linear", "expert_sum", "all_reduce", "all_gather", "rows", "heads", "attention",
    "runs", "bundles", "gathered",
]  # fmt: skip


class Tile(NamedTuple):
    """Neighbouring tokens of a pass, which one warp attends for."""

    first: int
    """The first one's index in the pass."""
    tokens: int
    """0 in an idle tile."""
    position: int
    table: int
    """Where the row's pages begin in `tables`."""


@dataclass(frozen=True)
class Launch:
    """A part of prefill: one of the graph's ops, which PyTorch runs, or a kernel. Values are `[tokens, width]`.

    A kernel takes the addresses of its inputs, weights and outputs, all contiguous, then what `context` names:

    | name              | what                                                                      |
    |-------------------|---------------------------------------------------------------------------|
    | tokens, positions | one for each token                                                        |
    | lengths           | for each token, its sequence's length once the whole prompt is in         |
    | places            | each token's page * page_tokens + slot, or -1 for padding                 |
    | tiles, tables     | `Tile`s, and the pages of all rows end to end                             |
    | keys, values      | the layer's cache, contiguous `[pages, kv_heads, page_tokens, head_dim]`  |
    | bundles           | in a wide pass, `Tile`s of neighbouring rows, with no position or table   |
    | row_pages         | there, the length of every row's table, as a number                       |
    | runs              | a run for each row, and then runs without stops                           |
    | states            | the layer's recurrent state, float32 `[places, numbers]`                  |
    | fresh_keys        | room for the pass's own keys, `[tokens, kv_heads, head_dim]`, or 0        |
    | fresh_values      | the same for its values                                                   |
    | pitch0, pitch1 .. | the numbers from one token of that input to the next, which may be more   |
    | window            | the layer's, as a number                                                  |

    A `linear` with a second input adds its product to that, in place.

    `gathered` is attention by a library, between kernels that have arguments of their own. Its `entry` takes
    `GatherArguments`. Its `second_entry` takes `WeighArguments` if the op `is_scored`, and `JoinArguments` if not.
    Release 0.1.0 has `attention` in its place, which is one kernel.
    """

    kind: LaunchKind
    inputs: tuple[str, ...]
    weights: tuple[str, ...]
    outputs: tuple[str, ...]
    width: int
    """Of every output."""
    context: tuple[str, ...] = ()
    entry: str = ""
    threads: int = 0
    blocks: int = 0
    """For each token; in attention, for as many tiles as a block has warps; on runs or bundles, for each of those."""
    smem_bytes: int = 0
    block: int = 0
    """In `Prefill.body`, the graph's block that it belongs to."""
    second_entry: str = field(default="", metadata={"optional": True})


class GatherArguments(NamedTuple):
    """Copies tokens of a layer's cache into contiguous 16-bit `[tokens, kv_heads, head_dim]`."""

    keys: int
    values: int
    places: int
    """Each token's, or -1 for zeros."""
    tokens: int
    """The address of the number of tokens."""
    gathered_keys: int
    gathered_values: int
    layer: int
    blocks: int
    """In the launch. Any number will do."""


class JoinArguments(NamedTuple):
    """A thread takes 8 columns of a result, and counts the shared keys and the sinks in."""

    own: int
    """The result of the row's own keys, which is overwritten."""
    own_sums: int
    """float32 `[heads, tokens]`: the logarithms of its softmaxes' denominators."""
    own_stride: int
    """From one head's sums to the next's, in numbers."""
    shared: int
    """The same of the shared keys, or 0."""
    shared_sums: int
    shared_stride: int
    sharers: int
    """The address of the number of tokens, from the first, that see the shared keys."""
    sinks: int
    """0 for none."""
    sums: int
    """It gets the sums of the joined result, and is laid out as `own_sums`."""
    tokens: int


class WeighArguments(NamedTuple):
    """A block turns the products of one head of one query into the weights of its values."""

    products: int
    """float32 `[kv_heads, queries, heads / kv_heads, keys]`."""
    weights: int
    """The same in 16 bits, with 0 for a key that is out of view."""
    views: int
    """For each query, the first gathered key that it sees, and the one after the last."""
    sinks: int
    queries: int
    keys: int
    """A multiple of `SCORED_MULTIPLE`."""
    first_key: int


class UnpackArguments(NamedTuple):
    """A warp unpacks each record."""

    packed: int
    matrix: int
    """The result: contiguous, with whole slabs of rows and whole records of columns."""
    records: int
    row_records: int
    """In a slab."""


class ProductArguments(NamedTuple):
    """A block multiplies some rows of a packed matrix with every token. All tensors are contiguous."""

    packed: int
    x: int
    bias: int
    """0 for none."""
    result: int
    tokens: int
    rows: int
    columns: int
    """A multiple of 8."""


@dataclass(frozen=True)
class PackedProduct:
    """A kernel that takes `ProductArguments`."""

    entry: str
    tokens: int
    """The most that it takes."""
    block_rows: int
    smem_bytes: int


class ExpertArguments(NamedTuple):
    """A block multiplies some rows of one expert with all the tokens that chose it. All tensors are contiguous."""

    stack: int
    x: int
    bias: int
    """0 for none."""
    result: int
    """A row for each choice."""
    order: int
    """The choices' numbers as int64, sorted by expert."""
    ends: int
    """Where each expert's end in that order."""
    uses: int
    """Each row of x serves so many choices in turn."""
    rows: int
    """Of one expert. This and `columns` are multiples of 8."""
    columns: int


@dataclass(frozen=True)
class ExpertKernel:
    """It takes `ExpertArguments`."""

    format: str | None
    """None for 16 bits."""
    entry: str
    threads: int
    block_rows: int


@dataclass(frozen=True)
class Unpacker:
    format: str
    entry: str
    threads: int
    products: tuple[PackedProduct, ...] = ()
    """For passes of few tokens, which need unpack nothing. The smallest comes first, and all have as many threads."""


@dataclass(frozen=True)
class Prefill:
    """The graph's three runs. As there, the last launch of each gives its result, here as its last output."""

    prologue: tuple[Launch, ...]
    body: tuple[Launch, ...]
    epilogue: tuple[Launch, ...]
    unpackers: tuple[Unpacker, ...]
    """One for each of the graph's packed formats."""
    expert_kernels: tuple[ExpertKernel, ...] = field(default=(), metadata={"optional": True})
    """One for each format of its stacks."""


class Settings(NamedTuple):
    """What the sampler keeps on the device for a request: a float64 or an int64 for each field."""

    coldness: float
    """1 / temperature, or 0 for greedy."""
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    top_k: int
    seed: int
    tree: int
    """The address of the `Node`s of a prefix tree, or 0."""
    node: int
    drawn: int
    """The sampler moves these two on, so no draw waits for the host."""


class Node(NamedTuple):
    """Of a prefix tree. The root is node 0, and a node's children lie together, in the order of their tokens."""

    token: int
    first_child: int
    children: int


class SamplerArguments(NamedTuple):
    """A block draws for each row."""

    logits: int
    """float32 `[rows, vocabulary]`."""
    slots: int
    """For each row, its request's index in `settings` and `counts`."""
    settings: int
    counts: int
    """`[slots, vocabulary]`: twice the times that a token was drawn, plus 1 if the prompt has it."""
    scratch: int
    """As large as the logits."""
    chosen: int
    """For each row. It gets the token, or -1 if a logit is not finite. A -1 that is there already stays."""
    tokens: int
    """The same with 0 for -1: the next step's input."""


@dataclass(frozen=True)
class SamplerInfo:
    entry: str
    threads: int
    smem_bytes: int


class TotalsArguments(NamedTuple):
    """A block scores all that may follow one beam."""

    logits: int
    """float32 `[rows, vocabulary]`."""
    chosen: int
    """A kernel's `next_tokens` for those rows, or 0."""
    rows: int
    """Each beam's row as an int64, or 0 where that is its own number."""
    scores: int
    """Each beam's, in float32. Minus infinity if it is not alive."""
    nodes: int
    """Each beam's node as an int64."""
    tree: int
    """The address of the `Node`s of a prefix tree, or 0 for free text."""
    end_tokens: int
    """int64, ascending. Only a beam's likeliest gets a total."""
    end_count: int
    totals: int
    """The result, float32 `[beams, columns]`: by child or by token, the beam's score plus that log probability. It is
    minus infinity where nothing follows, and plus infinity for a beam with a logit that is not finite."""
    columns: int


class ChoiceArguments(NamedTuple):
    """One block makes candidates of the largest totals, and the next beams of the first that do not end."""

    scores: int
    """`size` totals, descending."""
    places: int
    """Where each lay among all, as an int64."""
    size: int
    columns: int
    nodes: int
    tree: int
    end_tokens: int
    end_count: int
    """These five are as in `TotalsArguments`."""
    candidates: int
    """int64 `[4, size]`. It gets their parents, their tokens, whether they end, and their scores' bits."""
    beams: int
    """int64 `[3, kept]`. It gets the next beams' parents, tokens and nodes."""
    beam_scores: int
    kept: int
    """0 at the last depth, where every candidate ends."""


@dataclass(frozen=True)
class BeamKernel:
    entry: str
    threads: int
    smem_bytes: int


@dataclass(frozen=True)
class BeamKernels:
    totals: BeamKernel
    choice: BeamKernel
    wide_body: tuple[Launch, ...] = ()
    """`Prefill.body` with attention by bundles. Empty where the artifact has no wide passes."""


class CounterArguments(NamedTuple):
    """One thread tells the host of a plugin's step. After a fault it ends the CUDA context, saying `STOPPED`.

    Only format 1's kernel reads `next_tokens`, `rows`, `finite`, `host_sound` and `host_lowest`. With zeros for them,
    it does the same as today's.
    """

    fault: int
    """The megakernel's."""
    next_tokens: int
    rows: int
    finite: int
    steps: int
    """An int64 count on the device."""
    host_steps: int
    """Its copy. This word and the next, an int32 that gets a fault, are in pinned memory."""
    host_fault: int
    host_sound: int
    host_lowest: int


@dataclass(frozen=True)
class HelperInfo:
    sampler: SamplerInfo
    prefill: Prefill | None
    """None where the graph has an op that no helper covers."""
    counters: str | None = None
    """The entry that takes `CounterArguments`."""
    beams: BeamKernels | None = field(default=None, metadata={"optional": True})
    """With `beam.width`."""


def is_scored(attention: Op) -> bool:
    """Whether prefill works its scores out in memory, because FlashAttention cannot compute it."""
    return "cap" in attention.attrs or attention.attrs["head_dim"] > _LARGEST_FLASH_HEAD


def uses_cudnn(tokens: int) -> bool:
    """Whether so many queries are worth padding to a shape of cuDNN's, on a card where that is quicker."""
    return tokens > CUDNN_QUERIES * 7 // 8


def keys_worth_cudnn(graph: Graph) -> float:
    """The fewest earlier keys for which a pass leaves its CUDA graph, whose shapes are fixed, to give them to cuDNN.

    A layer must then take the device about as long as it takes the host to queue it.
    """
    width = max((op.width for op in graph.body if op.kind == "attention"), default=1)
    return (_QUEUED_FLOPS / CUDNN_QUERIES - cost.prefill_flops(graph, 1) / graph.layers) / (4 * width)


def cudnn_pieces(keys: int) -> tuple[int, ...]:
    """As many of the keys as its shapes can cover."""
    pieces: list[int] = []
    for size in CUDNN_PIECES:
        pieces += [size] * ((keys - sum(pieces)) // size)
    return tuple(pieces)


def groups_experts(compute_capability: str, dtype: str) -> bool:
    """Anywhere else, PyTorch's grouped product is a loop that waits for the host to read the experts' counts."""
    return (compute_capability, dtype) == ("9.0", "bf16")


def fused_choices(grouped: bool) -> int:
    """The most tokens of an expert, on average, for which the helper's product beats the library's."""
    return _FUSED_BESIDE_GROUPED if grouped else _FUSED_CHOICES


def gathered_tokens(graph: Graph, pass_tokens: int, rows: int, context: int) -> int:
    """The most whose keys a pass gathers: those of one full row, or of more in half of a row's `activation_bytes`."""
    room = min(activation_bytes(graph, context) // 2, _GATHERED_BYTES)
    return max(context, min(rows * context, room // _gathered_token_bytes(graph)), pass_tokens)


def activation_bytes(graph: Graph, tokens: int) -> int:
    """A pass keeps up to four of the widest values alive."""
    return 4 * tokens * cost.widest_value(graph) * ELEMENT_BYTES


def attention_bytes(graph: Graph, pass_tokens: int, rows: int, context: int) -> int:
    """What a pass holds while it attends: the gathered keys, any scores, and four values as wide as the queries."""
    ops, keys = [op for op in graph.body if op.kind == "attention"], gathered_tokens(graph, pass_tokens, rows, context)
    scores = max((min(op.attrs["heads"] * pass_tokens * keys, MOST_SCORES) for op in ops if is_scored(op)), default=0)
    values = 4 * pass_tokens * max((op.width for op in ops), default=0)
    padded = keys + CUDNN_QUERIES * uses_cudnn(pass_tokens)
    return padded * _gathered_token_bytes(graph) + (3 * scores + values) * ELEMENT_BYTES


def _gathered_token_bytes(graph: Graph) -> int:
    return max((2 * it.heads * it.head_dim * ELEMENT_BYTES for it in graph.states.values()), default=1)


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
