"""The helper kernels that serving launches around the megakernel: all that the runtime knows about their cubin.

A kernel's one parameter is a struct of 64-bit fields. Indices are int32.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

HELPERS = "helpers/helpers.json"
HELPERS_CUBIN = "helpers/helpers.cubin"

TILE_TOKENS = 16
"""The most in a `Tile`."""
FRESH_CONTEXT = ("fresh_keys", "fresh_values")
RUN_STOPS = 3
"""A run tells a recurrent op of one row of a pass. It has the index of the row's first token, and the place that its
state starts from, or -1 for zeros. So many stops follow, ascending: a count of tokens, and the place that takes the
state after those. A count of 0 is no stop."""
COUNTER_THREADS = 32
STOPPED = "adamk stopped the engine, because a megakernel step failed."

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
    """A block multiplies some rows of one expert with a tile of the tokens that chose it. All tensors are contiguous.

    A launch has a tile for each expert, and one more for every whole tile of choices.
    """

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
    experts: int


@dataclass(frozen=True)
class ExpertKernel:
    """It takes `ExpertArguments`."""

    format: str | None
    """None for 16 bits."""
    entry: str
    threads: int
    block_rows: int
    tokens: int
    """In a tile."""
    smem_bytes: int


@dataclass(frozen=True)
class Unpacker:
    format: str
    entry: str
    threads: int
    products: tuple[PackedProduct, ...] = ()
    """For passes of few tokens, which need unpack nothing. The smallest comes first, and all have as many threads."""
    tiled: ExpertKernel | None = field(default=None, metadata={"optional": True})
    """For more tokens. It takes a matrix as a stack of one expert."""


@dataclass(frozen=True)
class Prefill:
    """The graph's three runs. As there, the last launch of each gives its result, here as its last output."""

    prologue: tuple[Launch, ...]
    body: tuple[Launch, ...]
    epilogue: tuple[Launch, ...]
    unpackers: tuple[Unpacker, ...]
    """One for each of the graph's packed formats."""
    expert_kernels: tuple[ExpertKernel, ...] = field(default=(), metadata={"optional": True})
    """For each format of its stacks, one for each size of a tile, ascending."""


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
