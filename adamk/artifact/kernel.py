"""How a compiled kernel is launched: all that the runtime knows about a cubin."""

from dataclasses import dataclass, field

from adamk.spec import CodePath

LOSSLESS_COPY = ".lossless"
"""In `KernelInfo.pointers`, it ends the name of a matrix's losslessly packed copy. The runtime makes those."""
NOT_FINITE = -1
"""Stands in for the token where a logit is NaN or infinite."""


@dataclass(frozen=True)
class KernelInfo:
    """The kernel for one batch size."""

    batch: int
    max_context: int
    page_tokens: int
    code_path: CodePath
    cubin: str
    """The file's path inside the artifact."""
    entry: str
    blocks: int
    """One for each SM. All of them must be resident at once."""
    threads: int
    smem_bytes: int
    registers: int
    """For each thread, as the compiler reported."""
    scratch_bytes: int
    """Global memory that the kernel keeps to itself between launches. It starts as zeros."""
    arguments: tuple[str, ...]
    """The fields of the argument struct, in order; each is 64 bits wide."""
    pointers: tuple[str, ...]
    """The tensors whose addresses make up the `pointers` argument: weights, then the layers' keys and values."""
    waits: tuple[str, ...]
    """What each wait in the kernel waits for, by the number that a timeout reports."""
    trace_marks: int = 0
    """In a traced kernel, scratch ends with this many int32 times, in nanoseconds, for each block."""
    choices_offset: int = 0
    """In a mixture of experts, where scratch holds the last step's choices: int32 [layers, batch, top]."""
    taps: tuple[int, ...] = field(default=(), metadata={"optional": True})
    """The layers whose input it can keep for a draft. The number of layers stands for the last one's output."""

    @property
    def takes_trees(self) -> bool:
        return set(TREE_ARGUMENTS) <= set(self.arguments)

    @property
    def packed(self) -> tuple[str, ...]:
        """The matrices of which it reads packed copies."""
        return tuple(name.removesuffix(LOSSLESS_COPY) for name in self.pointers if name.endswith(LOSSLESS_COPY))


def cache_pointer_names(layer: int) -> tuple[str, str]:
    """The names of a layer's keys and values in `KernelInfo.pointers`."""
    return f"cache.{layer}.keys", f"cache.{layer}.values"


def state_pointer_name(layer: int) -> str:
    """The same for a recurrent state, which is float32 and starts with `[seats, 2, numbers]`."""
    return f"cache.{layer}.state"


@dataclass(frozen=True)
class Arguments:
    """A kernel's one parameter. Addresses are on the device, strides are in bytes, and indices are int32.

    Token t of row b and KV head h lies at
    `keys + table[b][t // page_tokens] * page_stride + h * head_stride + t % page_tokens * token_stride`,
    and likewise for values. That covers the built-in cache and the pools of other engines. If the layers differ in
    shape, each one's pool is contiguous, and `token_stride` counts rows: 1, or 2 where each value follows its key.
    """

    pointers: int
    """The addresses of the tensors that `KernelInfo.pointers` names."""
    scratch: int
    tokens: int
    lengths: int
    """Counting the token being decoded; 0 in an idle row."""
    rows: int
    longest: int
    """The largest length that the tables and the artifact allow. A longer row fails the launch."""
    key_tables: int
    value_tables: int
    table_stride: int
    page_stride: int
    head_stride: int
    token_stride: int
    logits: int
    """float32 [batch, vocabulary]."""
    next_tokens: int
    advance: int
    """Whether to overwrite `tokens` with the chosen ones and add 1 to `lengths`."""
    timeout_us: int
    """For any one wait."""
    rank: int = 0
    peers: int = 0
    """For each rank, this one included, the addresses of its scratch and its logits."""
    ancestors: int = 0
    """For each row, 64 bits: the earlier rows that it sees. They have the positions just before its own, in their
    order, and the cache has the rest. 0 if no row sees another. A bidirectional graph may see later rows too."""
    slots: int = 0
    """With `ancestors`: for each row, the t at which its key and value are stored."""
    taps: int = 0
    """With `KernelInfo.taps`: `[pages, page_tokens, taps, hidden size]`, by the keys' tables. 0 keeps none."""
    seats: int = 0
    """For each row, the seat that has its recurrent state."""
    window_offset: int = 0
    """From a row's table to the one for the layers within `Graph.held_window`. With 0, one table serves all layers."""
    matrices: int = 0
    """With `seats`, for another engine's recurrent state: the address of each row's matrices, as `[layers, 64]`. They
    are changed in place. A layer's own state is then `[rows, 2, tail]`: each row's tail before the step, and after."""
    replayed: int = 0
    """Unless 0, the launch is no step. It follows one with these arguments, and replays up to so many of its chains."""
    lasts: int = 0
    """With `replayed`: so many int64 rows, each the last that is kept of a chain. With 0, all chains are kept whole."""


RANK_ARGUMENTS = ("rank", "peers")
"""Only the kernel of a sharded graph takes these."""
TREE_ARGUMENTS = ("ancestors", "slots")
"""Only a kernel of `Target.tree_rows` takes these."""
STATE_ARGUMENTS = ("seats", "matrices")
"""Only the kernel of a graph with recurrent state takes these."""
REPLAY_ARGUMENTS = ("replayed", "lasts")
"""It takes these too if a sequence may have several rows."""
WINDOW_ARGUMENT = "window_offset"
"""Only the kernel of a graph with a `held_window` takes this."""

FAULT_OFFSET = 0
"""Where scratch holds the first fault: 0, or a word with the wait's number, the layer and the SM."""
FAULT_SITE_SHIFT, FAULT_LAYER_SHIFT = 22, 10
BAD_LENGTH, BAD_TOKEN = 1, 2
"""Numbers in `KernelInfo.waits` that stand for a refused input."""
FAILED_RANK = "a rank that has failed"
"""The entry in `KernelInfo.waits` that a rank reports when the fault is another's."""
