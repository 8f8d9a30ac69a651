"""What the scheduler reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled", "error"]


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
