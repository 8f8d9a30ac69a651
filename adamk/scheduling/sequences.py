"""A request as the engine tracks it."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from adamk.catalogue.tree import PrefixTree
from adamk.scheduling.acceptance import Acceptance
from adamk.scheduling.beam_plan import SearchPlan
from adamk.scheduling.beam_ranking import Ranking
from adamk.scheduling.events import Admission, Logprobs
from adamk.scheduling.lookup import Lookup
from adamk.scheduling.parameters import Sampling
from adamk.scheduling.rows import Row

if TYPE_CHECKING:
    from adamk.runtime.serving.grammar import Matcher

_MODEL_PRIOR = 0.7


@dataclass(frozen=True)
class CheckedRequest:
    """A request that has been checked."""

    id: str
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    tree: PrefixTree | None = None
    cache_scope: str = ""
    conversation_scope: str | None = None
    submitted: float = field(default_factory=time.perf_counter)
    search: SearchPlan | None = None
    matcher: "Matcher | None" = None
    """It has seen the tokens that have come back, in this attempt and in earlier ones."""
    foreseen_ms: float | None = None
    """From `submitted` to its first token, if it had to wait for others."""
    reading_ms: float = 0
    """As in `Request`."""

    @property
    def longest(self) -> int:
        """The positions that it caches: the last token is never fed back."""
        return len(self.prompt) + self.max_tokens - 1

    @property
    def most_rows(self) -> int:
        """That it has in any step, without drafts."""
        return self.search.most_rows if self.search else 1

    @cached_property
    def seed(self) -> int:
        """Hashed, so that seeds of any size and seeds that follow each other give unrelated draws."""
        given = self.sampling.seed
        data = secrets.token_bytes(8) if given is None else blake2b(hex(given).encode()).digest()[:8]
        return int.from_bytes(data, "little", signed=True)

    @cached_property
    def distinct_tokens(self) -> NDArray[np.int64]:
        """The prompt's."""
        return np.unique(np.array(self.prompt, dtype=np.int64))


@dataclass(eq=False)
class SequenceState:
    """One attempt at a request."""

    request: CheckedRequest
    shares_pages: bool
    context: Sequence[int]
    """What prefill takes: the prompt, and the tokens of any earlier attempt."""
    keys: Sequence[bytes] = ()
    """Of the context's whole pages."""
    seat: int = -1
    """Where the device keeps its sampling state, its newest token and any recurrent state."""
    pages: Sequence[int] = ()
    """It takes more as it grows."""
    window_pages: Sequence[int] = ()
    """The same in the layers that hold only their window, where `Windows` gives them out."""
    admission: Admission | None = None
    first_admission: Admission | None = None
    """Of an earlier attempt that was paused."""
    prefilled: int = 0
    resumes: int | None = None
    """The snapshot of recurrent state that its first row starts from."""
    shared: int = 0
    """With recurrent state or windows, the pages at its start that earlier prompts had too."""
    launched: int = 0
    """The new tokens that have been asked of the device. `tokens` holds those that have come back."""
    unverified: int = 0
    """The drafted tokens in flight. `launched` gains those that are kept as their round lands."""
    tokens: list[int] = field(default_factory=list)
    node: int = 0
    forced: Sequence[int] = ()
    """What its grammar was known to force next, when drafts were last chosen."""
    lookup: Lookup | None = None
    drafted: int = 0
    """The positions that a draft model has cached."""
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(_MODEL_PRIOR))
    """Of a draft model's tokens."""
    ranking: Ranking | None = None
    """A beam search's. `launched` then counts the tokens of each beam, and `tokens` stays empty."""
    replayed: int = 0
    """The tokens that its beams had in an earlier attempt. They go through prefill after the context."""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    origin_ms: float = 0
    """By the pacer's clock. Its next token is due one budget later for each that has been launched."""
    ended: bool = False

    @property
    def first_length(self) -> int:
        """When this attempt began."""
        return len(self.context) + self.replayed

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs the logits of every prompt token, which no cached page can give."""
        return self.request.sampling.prompt_logprobs is not None and not self.tokens

    @property
    def rows(self) -> int:
        """In its next step, without drafts."""
        return self.request.search.rows(self.launched) if self.request.search else 1

    @property
    def length(self) -> int:
        """With the tokens that have been asked of the device."""
        return len(self.request.prompt) + self.launched

    @property
    def landed_length(self) -> int:
        """With the tokens that have come back."""
        return len(self.request.prompt) + len(self.tokens)

    @property
    def reach(self) -> int:
        """Its length if all the drafts in flight are kept."""
        return self.length + self.unverified

    def next_row(self, most: int) -> Row:
        """Of its context. Those tokens then count as prefilled."""
        start, self.prefilled = self.prefilled, min(self.prefilled + most, len(self.context))
        tokens, following = self.context[start : self.prefilled], self.first_length - self.prefilled
        resumes, self.resumes = self.resumes, None
        return Row(
            tokens, start, self.pages, following, seat=self.seat, resumes=resumes, window_pages=self.window_pages
        )

    def row_at(self, position: int, tokens: Sequence[int]) -> Row:
        """For a decode step."""
        return Row(tokens, position, self.pages, seat=self.seat, window_pages=self.window_pages)
