"""Keeps what a client types from becoming a control token. Only the chat template may write one.

One that is typed gets a mark after its first character, which the template carries into its text. The mark comes out
again when the text is encoded, with the typed token as plain text.
"""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import Any

from tokenizers import AddedToken, models
from tokenizers import Tokenizer as Backend

from adamk.checkpoint.tokenizer import Tokenizer

MARK = f"{secrets.randbelow(10**30):030}"
"""Digits, since they come through trimming, escaping and changes of case."""


class ControlTokens:
    """Finds them by their names, in one pass and without the GIL, however many there are."""

    def __init__(self, tokenizer: Tokenizer, tokens: Iterable[int]) -> None:
        self.tokens = frozenset(tokens)
        self._tokenizer = tokenizer
        names = {tokenizer.added[token].content: token for token in self.tokens}
        self._finder = Backend(models.WordLevel({"": 0}, unk_token=""))
        self._finder.add_tokens([AddedToken(name, normalized=False) for name in names])
        self._numbers = {self._finder.token_to_id(name): token for name, token in names.items()}

    def marked(self, text: str) -> str:
        return _with_marks(text, [start + 1 for _, start, _ in self._find(text)])

    def marked_json(self, value: Any) -> Any:
        """Templates put keys and names into tags, as in `<parameter=KEY>` and `<KEY>`, which must not complete one."""

        @cache
        def in_tag(text: str) -> str:
            spans = [(start - 1, end - 1) for _, start, end in self._find(f"<{text}>")]
            # At the end where it can be, so that keys still sort as they did.
            return _with_marks(text, [len(text) if end > len(text) else start + 1 for start, end in spans])

        def walk(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {walk(key): walk(item) for key, item in value.items()}
            if isinstance(value, list):
                return [walk(item) for item in value]
            return in_tag(value) if isinstance(value, str) else value

        return walk(value)

    def encode(self, text: str) -> list[int]:
        """Only the control tokens that have no mark in them become tokens."""
        control, found = self.tokens, self._find(text)
        if MARK not in text:
            tokens = self._tokenizer.encode(text, special_tokens=False)
            # A normalizer can make a control token of other characters, such as full-width ones.
            if Counter(filter(control.__contains__, tokens)) <= Counter(token for token, _, _ in found):
                return tokens
        parts, done = [], 0
        for token, start, end in found:
            if not text.startswith(MARK, start + 1):
                parts += [text[done:start].replace(MARK, ""), _alias(token)]
                done = end
        parts.append(text[done:].replace(MARK, ""))
        backend, numbers = self._aliased
        aliased = backend.encode_batch_fast(["".join(parts)], add_special_tokens=False)[0].ids
        return [each for token in aliased for each in ([numbers[token]] if token in numbers else self._as_text(token))]

    @cached_property
    def _aliased(self) -> tuple[Backend, dict[int | None, int]]:
        """An encoder that knows control tokens only by names that nobody can type, and the real ids of its own."""
        added = {
            token: AddedToken(_alias(token), lstrip=it.lstrip, rstrip=it.rstrip, normalized=False)
            if token in self.tokens
            else it
            for token, it in self._tokenizer.added.items()
        }
        backend = self._tokenizer.variant(added.values())
        return backend, {backend.token_to_id(it.content): token for token, it in added.items()}

    def _as_text(self, token: int) -> list[int]:
        """A Unigram vocabulary finds a control token in plain text too. It is then spelt letter by letter."""
        if token not in self.tokens:
            return [token]
        letters = self._tokenizer.encode_continuations(list(self._tokenizer.added[token].content))
        return [each for letter in letters for each in letter]

    def _find(self, text: str) -> list[tuple[int, int, int]]:
        """Each token, with where it starts and ends."""
        (found,) = self._finder.encode_batch([text])
        return [(self._numbers[it], *span) for it, span in zip(found.ids, found.offsets, strict=True) if it]


def _with_marks(text: str, places: list[int]) -> str:
    return MARK.join(text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True))


def _alias(token: int) -> str:
    return f"<{MARK}:{token}>"
