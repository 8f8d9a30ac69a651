"""Turns a reply's tokens into its text, piece by piece. Every route uses it, so all agree on where the text ends."""

import codecs
from collections.abc import Sequence

from adamk.checkpoint.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


class StopStrings:
    def __init__(self, strings: Sequence[str] = ()) -> None:
        self._strings = tuple(filter(None, strings))
        self._beginnings = {string[:length] for string in strings for length in range(1, len(string))}

    def __bool__(self) -> bool:
        return bool(self._strings)

    def find(self, text: str) -> tuple[int, str] | None:
        """The first of them, and where it starts."""
        return min(((start, string) for string in self._strings if (start := text.find(string)) >= 0), default=None)

    def safe_length(self, text: str) -> int:
        """How much of a text without any of them can be let out: the rest may be the beginning of one."""
        return next((start for start in range(len(text)) if text[start:] in self._beginnings), len(text))


def context_of(tokenizer: Tokenizer, prompt: Sequence[int]) -> Sequence[int]:
    """A few tokens after which a reply reads as it does after the prompt. Empty if the prompt has no text."""
    if all(map(tokenizer.is_silent, reversed(prompt))):
        return ()
    tail = prompt[-_LONGEST_CHARACTER:]
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(b"".join(map(tokenizer.token_bytes, tail)))
    first, unfinished = len(tail), len(decoder.getstate()[0])
    while unfinished > 0:  # Token ids can end in the middle of a character, which the reply then completes.
        first -= 1
        unfinished -= len(tokenizer.token_bytes(tail[first]))
    return [*tokenizer.word, *tail[first:]]


def whole_texts(tokenizer: Tokenizer, context: Sequence[int], replies: Sequence[Sequence[int]]) -> list[str]:
    """What a `Detokenizer` would make of each, several times as quickly."""
    given = len(tokenizer.decode(context).rstrip("\N{REPLACEMENT CHARACTER}"))
    return [tokenizer.decode([*context, *reply])[given:] for reply in replies]


class Detokenizer:
    """The pieces join to what the tokens add to `context`, without special tokens, and up to the first stop string."""

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), stops: StopStrings | None = None, min_tokens: int = 0
    ) -> None:
        """No stop string is looked for in the first `min_tokens`."""
        self._tokenizer = tokenizer
        self._stops = None if min_tokens else stops
        self._later_stops, self._spared = stops, min_tokens
        # A word's leading space depends on what precedes it, so the last piece's tokens are decoded again with it.
        self._tokens = list(context)
        self._given = len(context)
        self._given_length = len(tokenizer.decode(context).rstrip("\N{REPLACEMENT CHARACTER}"))
        self._unsettled = ""  # The rest of the text, if no token follows.
        self._withheld = ""  # Settled, but it may be the beginning of a stop string.
        self._hidden: list[tuple[int, str]] = []  # Names of special tokens, with their places from `_withheld` on.
        self.decoded = 0
        """The characters that have settled."""
        self.stopped: str | None = None
        """The stop string that has ended the text. No token may follow."""

    def add(self, token: int, last: bool = False, is_end_token: bool = False) -> str:
        """The text that has become certain: none in the middle of a character, and all the rest when `last`."""
        if is_end_token or self._tokenizer.is_silent(token):
            if self._stops:
                name = self._tokenizer.token_bytes(token).decode(errors="replace")
                self._hidden.append((len(self._withheld + self._unsettled), name))
            text, self._unsettled = (self._unsettled, "") if last else ("", self._unsettled)
        else:
            text = self._decode(token, last)
        self.decoded += len(text)
        if self._spared:
            self._spared -= 1
            self._stops = None if self._spared else self._later_stops
            return text
        return self._up_to_stop(self._stops, self._withheld + text, last) if self._stops else text

    def _decode(self, token: int, last: bool) -> str:
        self._tokens.append(token)
        text = self._tokenizer.decode(self._tokens)
        piece = text[self._given_length :]
        if not (last or self._tokenizer.is_settled(token, text)):
            self._unsettled = piece
            return ""
        del self._tokens[: self._given]
        self._given, self._given_length = len(self._tokens), len(self._tokenizer.decode(self._tokens))
        self._unsettled = ""
        return piece

    def _up_to_stop(self, stops: StopStrings, text: str, last: bool) -> str:
        """A stop string counts in the text that the client gets, and in that text with special tokens spelt out."""
        ending = text + self._unsettled  # What later tokens could still change is final if the text ends here.
        found = [stops.find(ending)]
        if self._hidden and (spelt_out := stops.find(self._spelt(ending))):
            found.append((self._visible(spelt_out[0]), spelt_out[1]))
        if any(found):
            start, self.stopped = min(filter(None, found))
            return ending[:start]
        length = len(text) if last else stops.safe_length(text)
        if self._hidden and not last:
            safe = stops.safe_length(self._spelt(text))
            length = min(length, self._visible(safe))
            kept, spelt = [], 0
            for place, name in self._hidden:
                spelt += len(name)
                if place + spelt > safe or place > length:
                    kept.append((place - length, name))
            self._hidden = kept
        self._withheld = text[length:]
        return text[:length]

    def _spelt(self, text: str) -> str:
        for place, name in reversed(self._hidden):
            if place <= len(text):
                text = text[:place] + name + text[place:]
        return text

    def _visible(self, length: int) -> int:
        """How many of the first characters of the spelt text are not in a name."""
        for place, name in self._hidden:
            length -= min(max(length - place, 0), len(name))
        return length
