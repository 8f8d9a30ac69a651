"""What each token adds to an answer, in words that no API owns."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adamk.checkpoint.replies import Part, ReplyParser
from adamk.checkpoint.tool_calls import SPECIAL, Call
from adamk.runtime.detokenizer import Detokenizer
from adamk.runtime.http.chats import ReplyRules
from adamk.runtime.serving.api import Event, Logprobs


class Piece(NamedTuple):
    choice: int
    token: int
    text: str
    finish_reason: str | None
    logprobs: Logprobs | None
    offset: int
    """The characters that the tokens before this one decode to."""
    stop_string: str | None
    parts: Sequence[Part] | None = None
    """They stand in place of `text`, if the answer may hold reasoning or calls."""


@dataclass
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


def piece_of(choice: int, event: Event, detokenizer: Detokenizer) -> Piece:
    assert event.token is not None
    offset = detokenizer.decoded
    text = detokenizer.add(event.token, event.finish_reason is not None, event.is_end_token)
    stop = detokenizer.stopped
    return Piece(choice, event.token, text, "stop" if stop else event.finish_reason, event.logprobs, offset, stop)


class PartReader:
    """For one sample. It follows the detokenizer, so stop strings count in reasoning and calls too."""

    def __init__(self, rules: ReplyRules, detokenizer: Detokenizer) -> None:
        self._rules, self._detokenizer = rules, detokenizer
        self._parser = ReplyParser(rules.format, rules.start, rules.schemas)
        self._markers: deque[int] = deque()  # Where special ones start, in text that the detokenizer still holds.
        self._length = 0

    def parted(self, piece: Piece, is_end_token: bool, usage: Usage) -> Piece:
        rules, parser, reason = self._rules, self._parser, piece.finish_reason
        if piece.token in rules.markers and not is_end_token:
            self._markers.append(self._detokenizer.decoded - len(rules.tokenizer.added[piece.token].content))
        text, was_reasoning = self._flagged(piece.text), parser.is_reasoning
        parts = parser.end(text, is_cut_off=not is_end_token) if reason else parser.add(text)
        usage.reasoning_tokens += was_reasoning or parser.is_reasoning
        if not rules.allows_many_calls and (calls := [at for at, part in enumerate(parts) if isinstance(part, Call)]):
            parts, reason = parts[: calls[0] + 1], "stop"
        if not rules.shows_reasoning:
            parts = [part for part in parts if isinstance(part, Call) or part.kind != "reasoning"]
        return piece._replace(finish_reason=reason, parts=parts)

    def _flagged(self, text: str) -> str:
        start = self._length
        self._length += len(text)
        while self._markers and self._markers[0] < self._length:
            place = self._markers.popleft() - start
            text, start = text[:place] + SPECIAL + text[place:], start - 1
        return text
