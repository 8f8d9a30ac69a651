"""What a request may ask for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from adamk.errors import InputError
from adamk.spec import WIDEST_BEAM

MAX_LOGPROBS = 20


class ParameterError(InputError):
    """A request's field is out of range."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message)
        self.parameter = parameter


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
