"""Which kernels a pass of prefill takes, and whether a CUDA graph holds it. The runtime and the plan both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from adamk.graph import Graph, Op, cost
from adamk.graph.ops import Attention, LatentAttention

CUDNN_QUERIES, CUDNN_PIECES = 1024, (16384, 8192, 4096)
"""cuDNN is prepared for multiples of so many queries, and for so many unmasked keys."""
RUN_TOKENS = 128
"""FlashAttention's blocks take so many queries. Given runs of no more, it starts few blocks that have nothing to do."""
FEWEST_SHARED = 1024
"""Fewer keys are quicker gathered for each row than attended to apart."""
SCORED_MULTIPLE = 8
"""Of the keys in a scored layer's products, whose rows are then aligned."""
GRAPHED_TOKENS = 1024
"""Every pass of up to so many tokens is worth a CUDA graph."""
FEW_TOKENS = (16, 64)
"""The sizes of the product that unpacks as it reads, in which every block takes all the tokens."""
MATRIX_TILE, EXPERT_TILES = (64, 4), ((32, 4), (128, 8))
"""The tokens and the warps of a block in the product that takes a tile of them, and also unpacks as it reads."""
TILED_TOKENS, _TILED_ROWS = 128, 8192
"""With more tokens, the library's product gains more over the helper's than it costs to unpack the matrix for it. With
fewer rows, the tiles leave too many SMs idle."""
EXPANDING_TOKENS = 256
"""From so many queries of a row on, what each saves outweighs the work of expanding the latents that they see."""
_SHORT_TOKENS, _SHORT_KEYS = 256, 4096
"""A pass of up to so many tokens has one more CUDA graph: for fresh prompts, or if it is scored, for so many keys."""
_FUSED_BESIDE_A_COPY = 16
"""Up to so many tokens, the product that unpacks as it reads is quicker than a library's with the 16-bit copy."""
_FUSED_BESIDE_GROUPED = 8
_LARGEST_FLASH_HEAD = 256
_QUEUED_FLOPS = 3e11
"""A layer with so much arithmetic takes an H100 about as long as it takes the host to queue it."""

Span = tuple[int, int]
"""The positions of one sequence that a pass takes: the first, and the one after the last."""


def fuses_matrix(tokens: int, rows: int, copied: bool) -> bool:
    """Whether a packed matrix goes to the helper's product. If not, a library takes its copy or an unpacked piece."""
    return tokens <= (_FUSED_BESIDE_A_COPY if copied else TILED_TOKENS if rows >= _TILED_ROWS else FEW_TOKENS[-1])


def groups_experts(compute_capability: str, dtype: str) -> bool:
    """Anywhere else, PyTorch's grouped product is a loop that waits for the host to read the experts' counts."""
    return (compute_capability, dtype) == ("9.0", "bf16")


def fuses_experts(choices: int, experts: int, grouped: bool) -> bool:
    """Whether a stack goes to the helper's product. `grouped` says that PyTorch's could take it as it lies."""
    return not grouped or choices <= _FUSED_BESIDE_GROUPED * experts


def expert_tile(choices: int, experts: int) -> int:
    """Its index in `EXPERT_TILES`: the smallest of which the mean expert fills no more than half."""
    return sum(2 * choices > tokens * experts for tokens, _ in EXPERT_TILES[:-1])


def scanned_rows(rows: int) -> int:
    """Of a recurrent matrix with so many, those that one block takes through a sequence's tokens."""
    return 32 if rows % 64 else 64


def is_scored(attention: Op) -> bool:
    """Whether prefill works its scores out in memory, because FlashAttention cannot compute it."""
    attrs = attention.attrs
    return attention.is_a(LatentAttention) or "cap" in attrs or attrs["head_dim"] > _LARGEST_FLASH_HEAD


def scored_heads(graph: Graph) -> int:
    """The most in a scored layer."""
    return max((op.attrs["heads"] for op in graph.body if op.is_a(Attention) and is_scored(op)), default=0)


def gains_by_cudnn(compute_capability: str) -> bool:
    return float(compute_capability) >= 9


def uses_cudnn(tokens: int) -> bool:
    """Whether so many queries are worth padding to a shape of cuDNN's, on a card where that is quicker."""
    return tokens > CUDNN_QUERIES * 7 // 8


class Workspace(NamedTuple):
    """The most that a pass holds at once."""

    tokens: int
    keys: int
    """The tokens whose keys and values it gathers. `padding` more follow them."""
    padding: int
    scores: int
    """Of a scored layer."""


class Form(NamedTuple):
    """What a CUDA graph fixes of attention, beside the number of tokens."""

    single: bool = False
    """The pass has one row, which FlashAttention takes as one run. Blocks of idle runs would crowd the others together
    on fewer SMs. The padding then gets no result, which a mixture cannot have: routed, it would change the rounding."""
    fresh: bool = False
    """That row starts its prompt, so the heads' kernel has written all the keys, and nothing is gathered."""
    lone: bool = False
    """Past any shared keys, the one row sees only its own tokens. cuDNN's mask can say that."""
    shares: bool = False
    """FlashAttention takes the shared keys."""
    pieces: tuple[int, ...] = ()
    """Or cuDNN takes them, in pieces of these sizes."""
    scored_keys: int | None = 0
    """How many every query is multiplied with. With None, the rows decide that."""


class Sharing(NamedTuple):
    """The first rows of a pass see the same first keys."""

    rows: int = 0
    tokens: int = 0
    keys: int = 0
    pieces: tuple[int, ...] = ()
    """As in `Form`."""


@dataclass(frozen=True)
class AttentionRoutes:
    graph: Graph
    workspace: Workspace
    rows: int
    """The most in a pass."""
    max_context: int
    has_cudnn: bool
    """Whether the card gains by it."""

    @cached_property
    def windows(self) -> dict[int, int]:
        """By layer. One that holds the whole context hides nothing, and counts as 0."""
        return {layer: it.window * (it.window < self.max_context) for layer, it in self.graph.states.items()}

    @cached_property
    def scored_heads(self) -> int:
        return scored_heads(self.graph)

    @cached_property
    def cudnn(self) -> bool:
        return self.has_cudnn and (self._has_whole or self._can_expand) and uses_cudnn(self.workspace.tokens)

    @cached_property
    def can_share(self) -> bool:
        return self._has_whole and self.rows > 1 and self.max_context > FEWEST_SHARED

    @cached_property
    def fresh_tokens(self) -> int:
        return min(self.workspace.tokens, _SHORT_TOKENS) if self._has_single and not self.graph.caches_fp8 else 0

    def expands(self, span: Span, form: Form) -> bool:
        """Whether a library takes this row's latents, expanded. A CUDA graph could not follow their number."""
        return self._can_expand and form.scored_keys is None and span[1] - span[0] >= EXPANDING_TOKENS

    def expanded_queries(self, tokens: int) -> int:
        """What such a row is padded to for cuDNN, which also takes each whole piece of its earlier tokens. Or 0."""
        return self.cudnn_queries(tokens) if self.cudnn and uses_cudnn(tokens) else 0

    def graphed(self, tokens: int) -> list[Form]:
        """The forms of a bucket that are worth a CUDA graph, from the smallest."""
        if tokens > self._graphed_tokens:
            return []
        if self.scored_heads:
            counts = {tokens, max(min(_SHORT_KEYS, self.workspace.keys), tokens) if tokens <= _SHORT_TOKENS else tokens}
            padded = sorted({-(-keys // SCORED_MULTIPLE) * SCORED_MULTIPLE for keys in counts})
            return [Form(scored_keys=it) for it in padded if self.scored_heads * tokens * it <= self.workspace.scores]
        if tokens > GRAPHED_TOKENS:  # Only a lone prompt takes so many.
            return [Form(single=self._has_single, lone=self.cudnn)]
        wanted = {
            Form(single=True, fresh=True): tokens <= self.fresh_tokens,
            Form(single=True): self._has_single,
            Form(): self.rows > 1 or not self._has_single,
            Form(single=self._has_single, lone=True): self.cudnn and uses_cudnn(tokens),
            Form(shares=True): self.can_share,
        }
        return [form for form in wanted if wanted[form]]

    def sharing(self, rows: int, tokens: int, keys: int) -> Sharing:
        """What is attended to apart, where the first rows have so many tokens, and so many first keys in common."""
        if self.scored_heads:
            return Sharing()
        worthwhile = self.cudnn and uses_cudnn(tokens) and (tokens > GRAPHED_TOKENS or keys >= self._fewest_pieces)
        pieces: list[int] = []
        for size in CUDNN_PIECES if worthwhile else ():
            pieces += [size] * ((keys - sum(pieces)) // size)
        if pieces:
            return Sharing(rows, tokens, sum(pieces), tuple(pieces))
        return Sharing(rows, tokens, keys) if self.can_share and rows > 1 and keys >= FEWEST_SHARED else Sharing()

    def firsts(self, spans: Sequence[Span], sharing: Sharing, window: int) -> list[int]:
        """The position of the first of each row's own keys, in the layers with that window."""
        if window:
            return [max(start + 1 - window, 0) for start, _ in spans]
        return [sharing.keys * (index < sharing.rows) for index in range(len(spans))]

    def keys(self, spans: Sequence[Span], sharing: Sharing, window: int) -> int:
        """How many such a layer gathers."""
        return sum(end for _, end in spans) - sum(self.firsts(spans, sharing, window)) + sharing.keys * (not window)

    def most_keys(self, spans: Sequence[Span], sharing: Sharing) -> int:
        return max((self.keys(spans, sharing, window) for window in self._window_sizes), default=0)

    def form(self, spans: Sequence[Span], sharing: Sharing, tokens: int) -> Form:
        """`tokens` are the pass's, with its padding."""
        if self.scored_heads:
            keys = self.most_keys(spans, sharing)
            return next((it for it in self.graphed(tokens) if keys <= (it.scored_keys or 0)), Form(scored_keys=None))
        single, (start, end) = self._has_single and len(spans) == 1, spans[0] if spans else (0, 0)
        if single and tokens <= self.fresh_tokens and not start:
            return Form(single=True, fresh=True)
        lone = self.cudnn and len(spans) == 1 and uses_cudnn(end - start) and start == sharing.keys
        return Form(single=single, lone=lone, shares=sharing.keys > sum(sharing.pieces), pieces=sharing.pieces)

    def cudnn_queries(self, tokens: int) -> int:
        return min(-(-tokens // CUDNN_QUERIES) * CUDNN_QUERIES, self.workspace.tokens)

    def cudnn_shapes(self) -> list[tuple[int, int, bool]]:
        """All that it may be given: the queries, the keys, and whether it is masked."""
        counts = sorted({self.cudnn_queries(tokens) for tokens in range(1, self.workspace.tokens + 1)})
        sizes = (self.workspace.tokens,) if self.scored_heads else CUDNN_PIECES
        pieces = [keys for keys in sizes if keys < self.max_context]
        return [(queries, keys, False) for queries in counts for keys in pieces] + [(it, it, True) for it in counts]

    @cached_property
    def _can_expand(self) -> bool:
        ops = [op for op in self.graph.body if op.is_a(Attention)]
        sizes = [LatentAttention.sizes(op) for op in ops if op.is_a(LatentAttention)]
        alike = all(it.plain + it.turned == it.value <= _LARGEST_FLASH_HEAD for it in sizes)
        return alike and 0 < len(sizes) == len(ops)

    @cached_property
    def _window_sizes(self) -> set[int]:
        return set(self.windows.values())

    @property
    def _has_whole(self) -> bool:
        """Whether a library attends in a layer without a window."""
        return 0 in self._window_sizes and not self.scored_heads

    @cached_property
    def _has_single(self) -> bool:
        return not (self.scored_heads or self.graph.route)

    @cached_property
    def _token_flops(self) -> float:
        """In a layer."""
        return cost.prefill_flops(self.graph, 1) / self.graph.layers

    @cached_property
    def _graphed_tokens(self) -> float:
        """A longer pass keeps the device twice as busy as the host, which has twice the work in a mixture."""
        return max(GRAPHED_TOKENS, 2 * _QUEUED_FLOPS * (2 if self.graph.route else 1) / self._token_flops)

    @cached_property
    def _fewest_pieces(self) -> float:
        """The fewest earlier keys for which a chunk leaves its CUDA graph, whose shapes are fixed, to use cuDNN."""
        width = max((op.width for op in self.graph.body if op.kind == "attention"), default=1)
        return (_QUEUED_FLOPS / CUDNN_QUERIES - self._token_flops) / (4 * width)
