"""Holds prompts to the model's context and vocabulary."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from adamk.runtime.http.problems import Problem, invalid
from adamk.runtime.http.schema import Body

Encode = Callable[[str], list[int]]

_CHARACTERS_A_TOKEN = 16
"""Few texts have more."""
_LONGEST_TEXT = 1_000_000
"""In characters, for a text that is tokenised whole although it cannot fit. Megabytes take seconds."""


class Truncation(NamedTuple):
    length: int
    side: Literal["left", "right"]
    """Where tokens are taken away."""

    def of(self, tokens: list[int]) -> list[int]:
        return tokens[-self.length :] if self.side == "left" else tokens[: self.length]


class Prompts:
    def __init__(self, context: int, vocabulary: int) -> None:
        self.context = context
        self.longest_text = max(_LONGEST_TEXT, _CHARACTERS_A_TOKEN * context)
        self._vocabulary = vocabulary

    def kept(self, body: Body, max_tokens: int | None) -> Truncation | None:
        if (count := body.truncate_prompt_tokens) is None:
            return None
        count = self.context - (max_tokens or 1) if count == -1 else count
        if count < 1:
            raise invalid("truncate_prompt_tokens", "truncate_prompt_tokens would leave nothing of the prompt.")
        return Truncation(count, body.truncation_side)

    def of_text(self, parameter: str, text: str, encode: Encode, kept: Truncation | None) -> list[int]:
        if kept:
            return self.of_ids(parameter, self.whole(parameter, text, encode), kept)
        # The beginning of a long text already shows that it cannot fit.
        length = _CHARACTERS_A_TOKEN * self.context
        while length < len(text):
            if len(encode(text[:length])) > 2 * self.context:
                raise self._overlong(parameter, f"more than {self.context}")
            length *= 2
        return self.of_ids(parameter, encode(text), None)

    def of_ids(self, parameter: str, tokens: list[int], kept: Truncation | None) -> list[int]:
        tokens = kept.of(tokens) if kept else tokens
        if not tokens:
            raise invalid(parameter, "The prompt is empty. Give some text or at least one token id.")
        if len(tokens) >= self.context:
            raise self._overlong(parameter, str(len(tokens)))
        self.check_ids(parameter, tokens)
        return tokens

    def whole(self, parameter: str, text: str, encode: Encode) -> list[int]:
        """The tokens of a text that need not fit the context."""
        if len(text) > self.longest_text:
            raise invalid(
                parameter, f"The text of {parameter} has more than {self.longest_text} characters. Shorten it."
            )
        return encode(text)

    def check_ids(self, parameter: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocabulary:
                message = f"{parameter} has the token id {token}, outside the vocabulary, 0 to {self._vocabulary - 1}."
                raise invalid(parameter, message)

    def _overlong(self, parameter: str, count: str) -> Problem:
        message = (
            f"This model's maximum context length is {self.context} tokens, of which at least one must be new. "
            f"The prompt has {count} tokens. Shorten it."
        )
        return Problem(400, "context_length_exceeded", message, parameter)
