"""What a server needs of the serving engine. It speaks in token ids.

```python
service = open_service(artifact, weights, device, Options())  # from adamk.runtime.serving
service.start(on_events, on_failure)
service.submit([Request("a", (1, 2, 3), max_tokens=12)])
service.drain(timeout_s=30)
service.close()
```
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from adamk.errors import InputError, UnavailableError
from adamk.spec import WIDEST_BEAM

if TYPE_CHECKING:
    from adamk.artifact.artifact import Artifact
    from adamk.catalogue.tree import PrefixTree
    from adamk.runtime.serving.grammar import Matcher
    from adamk.runtime.weights.sources import TokenizerSource

MAX_LOGPROBS = 20

FinishReason = Literal["stop", "length", "cancelled", "error"]


class ParameterError(InputError):
    """A request's field is out of range."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message)
        self.parameter = parameter


class QueueFullError(UnavailableError):
    """Too many requests wait already. The message states the limit."""


class NotServingError(UnavailableError):
    """The service has not started, is draining, or has failed."""


@dataclass(frozen=True)
class Options:
    max_queue: int = 256
    """Requests that may wait, beyond those that the batch has room for."""
    max_batch: int | None = None
    """Lowers the largest batch. None takes the artifact's. Its SLO may lower either."""
    cache_tokens: int | None = None
    """The KV pool's size. None takes the artifact's `batch.cache_tokens`, or else the largest batch at full context,
    and more for prefixes where memory allows."""
    prefix_reuse: bool = True
    chunk_tokens: int = 1024
    """The most prompt tokens in one pass of prefill."""
    cuda_graphs: bool = True
    stall_s: float = 60
    """A step that takes longer fails the service."""

    def __post_init__(self) -> None:
        for name, least in (("max_queue", 0), ("max_batch", 1), ("cache_tokens", 1), ("chunk_tokens", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{name} must be {least} or more, not {value}.")
        if not self.stall_s > 0:
            raise InputError(f"stall_s must be above 0, not {self.stall_s}.")


@dataclass(frozen=True)
class Sampling:
    """The default is greedy.

    They apply in this order: the bias and `min_tokens`, penalties, the request's choices or grammar, temperature,
    min-p, top-k and top-p.
    """

    temperature: float = 0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1
    """0 keeps only the likeliest token."""
    seed: int | None = None
    """Any whole number but -1, which is no seed. Requests with one seed and prompt draw alike, so give each of `n`
    samples its own."""
    presence_penalty: float = 0
    frequency_penalty: float = 0
    """Both are OpenAI's, and count the new tokens only."""
    repetition_penalty: float = 1
    """As in transformers: it counts the prompt too."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside the chosen one. None reports nothing."""
    min_p: float = 0
    """Keeps only the tokens that are at least this share as likely as the likeliest."""
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    """By token id, what is added to its logit: from -100 to 100."""
    min_tokens: int = 0
    """No end token, and none of the request's `stop_tokens`, is drawn until there are so many new tokens."""
    prompt_logprobs: int | None = None
    """As `logprobs`, for the prompt's tokens. The whole prompt is then computed, even if it is cached."""

    def __post_init__(self) -> None:
        for name, holds, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            ("logprobs", self.logprobs is None or 0 <= self.logprobs <= MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
            ("prompt_logprobs", 0 <= (self.prompt_logprobs or 0) <= MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("min_tokens", self.min_tokens >= 0, "0 or more"),
        ):
            if not holds:
                raise ParameterError(name, f"{name} must be {wanted}, not {getattr(self, name)}.")
        for token, bias in self.logit_bias.items():
            if not -100 <= bias <= 100:
                raise ParameterError("logit_bias", f"The bias of token {token} must be from -100 to 100, not {bias}.")
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))  # The caller may go on to change its own.
        if self.seed == -1:
            object.__setattr__(self, "seed", None)


@dataclass(frozen=True)
class Beam:
    """Asks for the likeliest outputs, by beam search."""

    width: int
    """How many outputs are kept after each token, and the most that are given."""
    length_penalty: float = 0
    """A score is divided by the number of its tokens to this power. Above 0, that favours long outputs."""

    def __post_init__(self) -> None:
        if isinstance(self.width, bool) or not isinstance(self.width, int) or not 1 <= self.width <= WIDEST_BEAM:
            raise ParameterError("width", f"A beam's width must be from 1 to {WIDEST_BEAM}, not {self.width!r}.")
        if not isinstance(self.length_penalty, int | float) or not -4 <= self.length_penalty <= 4:
            raise ParameterError("length_penalty", f"length_penalty must be from -4 to 4, not {self.length_penalty!r}.")


@dataclass(frozen=True)
class Request:
    id: str
    """Unique among the open requests."""
    prompt: Sequence[int]
    max_tokens: int
    """Cut to what the context leaves."""
    sampling: Sampling = Sampling()
    ignore_eos: bool = False
    stop_tokens: frozenset[int] = frozenset()
    """They end the request like the model's end tokens, even with `ignore_eos`. They do not cut `choices` short."""
    choices: Sequence[Sequence[int]] | PrefixTree | None = None
    """The output is one of these, so `max_tokens` and the context must hold the longest. It ends with `stop` on the
    choice's last token, which is part of the text; where a longer choice goes on from there, on an end token instead.

    `submit` builds a prefix tree of them. For a long list, pass one `PrefixTree.of(choices, service.end_tokens)`.
    """
    cache_scope: str = ""
    """Only requests with the same one reuse each other's prefixes. Give each of your own clients another."""
    conversation_scope: str | None = None
    """Within this scope, a prompt that starts with a whole earlier prompt and its reply also reuses their pages."""
    beam: Beam | None = None
    """With it the request has a single event, which holds `ranked`. `sampling` must be the default."""
    matcher: Matcher | None = None
    """The output follows this one's grammar, and uses it up. It ends with `stop` on the token after which nothing can
    come, or on one of the matcher's end tokens, even with `ignore_eos`."""


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution, before the bias, penalties, choices and temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...]
    """Token ids and their log probabilities, likeliest first."""


@dataclass(frozen=True)
class Admission:
    queue_s: float
    """From `submit` to the start of prefill."""
    cached_tokens: int
    """The prompt tokens whose pages were reused."""


@dataclass(frozen=True)
class Ranked:
    """One output of a beam search."""

    token_ids: tuple[int, ...]
    """Without an end token. For an item of a catalogue, `ItemTree.ids(token_ids)` gives the operator's ids."""
    score: float
    """The sum of its tokens' log probabilities under the model's whole distribution, with `end_token`'s."""
    finish_reason: Literal["stop", "length"]
    end_token: int | None = None
    """The token that ended it, which counts as generated. A choice has one only if it is the start of another."""


@dataclass(frozen=True)
class Event:
    """A request's events come in order, and exactly one of them, the last, has a `finish_reason`."""

    request: str
    token: int | None
    """None with `cancelled` and `error`, and in a beam search."""
    finish_reason: FinishReason | None = None
    is_end_token: bool = False
    """The token is an end token or one of `stop_tokens`: it counts as generated, and has no place in the text."""
    logprobs: Logprobs | None = None
    admission: Admission | None = None
    """Set on the first token, or with `ranked`."""
    error: str | None = None
    same_step: bool = False
    """The token came from the same pass of the model as the one before it, which had been drafted."""
    ranked: Sequence[Ranked] = ()
    """A beam search's outputs: distinct, best first, and at least one. `finish_reason` is that of the best."""
    steps: int = 0
    """With `ranked`: the steps that the search took after its prompt."""
    prompt_logprobs: Sequence[Logprobs] = ()
    """On the first token, if they were asked for: those of every prompt token but the first, which has none."""


@dataclass(frozen=True)
class Statistics:
    running: int = 0
    waiting: int = 0
    batch_limit: int = 0
    pages: int = 0
    pages_used: int = 0
    """By open requests. It is 0 when there is none."""
    pages_cached: int = 0
    """Free, but still holding a prefix."""
    # The rest only grow.
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    prefill_chunks: int = 0
    non_finite: int = 0
    """Requests failed by logits that were not finite."""
    steps: Mapping[int, int] = field(default_factory=dict)
    """Decode steps, by the batch size of the variant that ran them."""
    preemptions: int = 0
    """How often a request was paused to free its pages."""
    drafts: int = 0
    """One for each sequence in each round in which it had a draft."""
    draft_tokens: int = 0
    accepted_tokens: Sequence[int] = ()
    """By their place in the draft."""


class Service(Protocol):
    """Every method may be called from any thread. Only `start`, `drain` and `close` block."""

    @property
    def artifact(self) -> Artifact: ...

    @property
    def tokenizers(self) -> TokenizerSource:
        """`require()` gives the checkpoint's tokenizer, and `at_hand()` the same or None."""

    @property
    def end_tokens(self) -> frozenset[int]: ...

    @property
    def notes(self) -> tuple[str, ...]:
        """What an operator should know, such as that the megakernel is not in use. Complete after `start`."""

    @property
    def failure(self) -> Exception | None:
        """Why the service has stopped for good: a kernel's timeout, a CUDA fault, a stalled step or a bug."""

    def start(
        self, on_events: Callable[[Sequence[Event]], None], on_failure: Callable[[Exception], None] | None = None
    ) -> None:
        """Returns after a real prefill and decode, or raises what went wrong.

        Both callbacks run on the service's threads and must return at once: hand over with `call_soon_threadsafe`.
        `on_events` gets all the events of a step together. `on_failure` is called once, after every open request has
        had its `error` event.

        On a GPU this also shortens the interpreter's switch interval, until `close`, so that a busy event loop cannot
        keep the next launch waiting for the GIL.
        """

    def submit(self, requests: Sequence[Request]) -> None:
        """Takes all of them or none. Raises `ParameterError`, `QueueFullError` or `NotServingError`."""

    def cancel(self, request: str) -> None:
        """Frees the request's pages and ends it with `cancelled`, unless it has ended. Tokens may still come first."""

    def statistics(self) -> Statistics: ...

    def drain(self, timeout_s: float | None = None) -> bool:
        """Refuses new requests and waits for the open ones. Says whether they all ended in time."""

    def close(self) -> None:
        """Cancels what is still open, and ends the service's threads."""
