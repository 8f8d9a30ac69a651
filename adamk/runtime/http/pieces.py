"""What each token adds to an answer, in words that no API owns."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adamk.catalogue.catalogue import ItemTree
from adamk.checkpoint.conversation.replies import Part, ReplyParser, Text
from adamk.checkpoint.conversation.tool_calls import SPECIAL, Call
from adamk.runtime.detokenizer import Detokenizer, whole_texts
from adamk.runtime.http.chats import ReplyRules
from adamk.runtime.http.parsing import ParsedRequest
from adamk.runtime.serving.api import Event, Logprobs, Ranked


class Piece(NamedTuple):
    choice: int
    token: int | None
    """None if no token was asked for."""
    text: str
    finish_reason: str | None
    logprobs: Logprobs | None
    offset: int
    """The characters that the tokens before this one decode to."""
    stop_string: str | None
    parts: Sequence[Part] | None = None
    """They stand in place of `text`, if the answer may hold reasoning or calls."""
    ranked: Ranked | None = None
    """Set if the piece is a whole output of a beam search. `token` is then its last."""
    prompt_logprobs: Sequence[Logprobs] = ()
    """On a choice's first piece."""

    @property
    def tokens(self) -> Sequence[int]:
        if ranked := self.ranked:
            return ranked.token_ids if ranked.end_token is None else (*ranked.token_ids, ranked.end_token)
        return () if self.token is None else (self.token,)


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


def closing_pieces(first: int, event: Event, parsed: ParsedRequest, usage: Usage) -> list[Piece]:
    """For a request that has only one event: a beam search, or one that only scores its prompt."""
    if event.ranked:
        return _ranked_pieces(first, event.ranked, parsed, usage)
    # The engine cannot do without drawing a token, which nobody sees.
    return [Piece(first, None, "", "length", event.logprobs, 0, None, prompt_logprobs=event.prompt_logprobs)]


def _ranked_pieces(first: int, outputs: Sequence[Ranked], parsed: ParsedRequest, usage: Usage) -> list[Piece]:
    """One for each output of a beam search, from the choice `first` on."""
    context, tree = parsed.contexts[first // parsed.body.n], parsed.request_of(first).choices
    found = list(zip(outputs, whole_texts(parsed.tokenizer, context, [it.token_ids for it in outputs]), strict=True))
    if tree is not None and not context:  # At the start of a text, some tokenizers can spell one item in two ways.
        best: dict[object, tuple[Ranked, str]] = {}
        for output, text in found:
            ids = tree.ids(output.token_ids) if isinstance(tree, ItemTree) else ()
            best.setdefault((text, *ids), (output, text))
        found = list(best.values())
    pieces = []
    for choice, (output, text) in enumerate(found, first):
        last = output.token_ids[-1] if output.end_token is None else output.end_token
        piece = Piece(choice, last, text, output.finish_reason, None, 0, None, None, output)
        pieces.append(_with_parts(piece, parsed, usage) if parsed.rules else piece)
    return pieces


def _with_parts(whole: Piece, parsed: ParsedRequest, usage: Usage) -> Piece:
    assert parsed.rules and whole.ranked
    reader, parts = PartReader(parsed.rules, detokenizer := parsed.detokenizer(whole.choice)), list[Part]()
    for count, token in enumerate(tokens := whole.tokens, 1):
        reason = whole.ranked.finish_reason if count == len(tokens) else None
        event = Event("", token, reason, is_end_token=count > len(whole.ranked.token_ids))
        parts += reader.parted(piece_of(whole.choice, event, detokenizer), event.is_end_token, usage).parts or ()
    return whole._replace(parts=parts)


class PartReader:
    """For one sample. It follows the detokenizer, so stop strings count in reasoning and calls too."""

    def __init__(self, rules: ReplyRules, detokenizer: Detokenizer) -> None:
        self._rules, self._detokenizer = rules, detokenizer
        self._parser = ReplyParser(rules.format, rules.start, rules.schemas)
        self._markers: deque[int] = deque()  # Where special ones start, in text that the detokenizer still holds.
        self._length = 0
        self._has_called = False

    def parted(self, piece: Piece, is_end_token: bool, usage: Usage) -> Piece:
        rules, parser, reason = self._rules, self._parser, piece.finish_reason
        if piece.token is not None and piece.token in rules.markers and not is_end_token:
            self._markers.append(self._detokenizer.decoded - len(rules.tokenizer.added[piece.token].content))
        text, was_reasoning = self._flagged(piece.text), parser.is_reasoning
        parts = parser.end(text, is_cut_off=not is_end_token) if reason else parser.add(text)
        usage.reasoning_tokens += was_reasoning or parser.is_reasoning
        if not rules.allows_many_calls and (count := self._up_to_end_of_call(parts)) is not None:
            parts, reason = parts[:count], "stop"
        if not rules.shows_reasoning:
            parts = [part for part in parts if not isinstance(part, Text) or part.kind != "reasoning"]
        return piece._replace(finish_reason=reason, parts=parts)

    def _up_to_end_of_call(self, parts: Sequence[Part]) -> int | None:
        """How many of the parts an answer with one call keeps, if it ends among them."""
        for at, part in enumerate(parts):
            if isinstance(part, Call) and self._has_called:  # The first one broke.
                return at
            if not isinstance(part, Text):
                self._has_called = True
                if part.is_finished:
                    return at + 1
        return None

    def _flagged(self, text: str) -> str:
        start = self._length
        self._length += len(text)
        while self._markers and self._markers[0] < self._length:
            place = self._markers.popleft() - start
            text, start = text[:place] + SPECIAL + text[place:], start - 1
        return text
