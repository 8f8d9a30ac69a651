"""Takes a reply apart, as it is written, into reasoning, text and calls of tools.

transformers has a parser for this too, but only in its later versions, and only for checkpoints that describe their
replies to it. Here the chat template is enough.
"""

import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from adamk.checkpoint.conversation.call_stream import Arguments, CallStream
from adamk.checkpoint.conversation.tool_calls import SPECIAL, Call, CallFormat, Schemas, find_marker

T = TypeVar("T")
Kind = Literal["reasoning", "text"]
Start = Literal["turn", "reasoning", "text"]
"""Where the prompt leaves off: before a turn's first word, or amid its reasoning or its text."""
_Waiting = Generator[None, None, T]
"""It yields whenever it needs more of the reply."""


class Text(NamedTuple):
    kind: Kind
    text: str


Part = Text | Call | Arguments


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str


CHANNELS = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>")
"""gpt-oss's, in which a reply is a series of messages, each with a header that names its channel."""
REASONING_FORMATS = (
    CHANNELS,
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
)
_CHANNEL_ENDS = ("<|call|>", "<|return|>")
_CHANNEL_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", *_CHANNEL_ENDS)


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningFormat | None
    calls: CallFormat | None
    special: frozenset[str] = frozenset()
    """The names of the special tokens in its markers. They must reach the parser, each after `SPECIAL`."""

    @property
    def markers(self) -> tuple[str, ...]:
        calls = (self.calls.opener, self.calls.closer, *self.calls.inner) if self.calls else ()
        return (*(_CHANNEL_MARKERS if self.reasoning is CHANNELS else self.reasoning or ()), *calls)

    @property
    def ends(self) -> tuple[str, ...]:
        """Tokens that end a reply, whether or not the checkpoint lists them as end tokens."""
        return (*(_CHANNEL_ENDS if self.reasoning is CHANNELS else ()), *(self.calls.ends if self.calls else ()))


class ReplyParser:
    """For one reply. Joined, the parts are the same however the reply is cut into pieces.

    A call comes out as soon as its name is known, and its arguments as they are written. What looks like a call and
    cannot be read comes out as text, with its markers; if it had begun as a call, that stays unfinished. Only the white
    space beside markers is dropped.
    """

    def __init__(self, form: ReplyFormat, start: Start, schemas: Schemas) -> None:
        self._form, self._schemas = form, schemas
        self._unread = ""
        self._parts: list[Part] = []
        self._has_ended = self._is_cut_off = False
        self._spaces: dict[Kind, str] = {"reasoning": "", "text": ""}  # They go out only if text follows.
        self._begun: set[Kind] = {"text"} if start == "text" else set()
        self._follows_marker = start == "reasoning"
        self._steps = self._messages(start) if form.reasoning is CHANNELS else self._turn(start)
        self.is_reasoning = start == "reasoning"

    def add(self, text: str) -> list[Part]:
        self._unread += text
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def end(self, text: str, is_cut_off: bool) -> list[Part]:
        """Takes the last piece. Unless a limit has cut the reply off, its last call needs no closer."""
        self._has_ended, self._is_cut_off = True, is_cut_off
        parts = self.add(text)
        if self._spaces["text"] and not self._follows_marker:
            parts.append(Text("text", self._spaces["text"]))
        return parts

    def _turn(self, start: Start) -> _Waiting[None]:
        reasoning, calls = self._form.reasoning, self._form.calls
        if reasoning and start == "turn" and (yield from self._comes_next(opener := self._marker(reasoning.opener))):
            self._unread, self._follows_marker, start = self._unread.lstrip().removeprefix(opener), True, "reasoning"
        if reasoning and start == "reasoning":
            yield from self._reason(self._marker(reasoning.closer))
        if calls and not calls.opener and start != "text":
            yield from self._call(calls, "", ())
        if calls and calls.opener:
            opener = self._marker(calls.opener)
            closers = (self._marker(calls.closer or calls.opener),)
            while (yield from self._pass("text", opener)):
                yield from self._call(calls, opener, closers)
        yield from self._pass("text")

    def _call(self, calls: CallFormat, opener: str, closers: tuple[str, ...]) -> _Waiting[None]:
        while not (self._unread.strip() or self._has_ended):
            yield
        if not re.match(calls.first, self._unread.lstrip()):
            self._give("text", opener)
            return
        stream = CallStream(calls, self._schemas)
        body, closer = yield from self._hold(*closers, stream=stream)
        while closer and calls.is_in_value(body) and not self._read(calls, body):
            self._parts += stream.add(closer)
            more, next_closer = yield from self._hold(*closers, stream=stream)
            body, closer = body + closer + more, next_closer
        if not calls.closer:  # It is the next call's opener.
            self._unread, closer = closer + self._unread, ""
        is_whole = closer or not (calls.closer and self._is_cut_off)
        self._give_calls(stream.rest(self._read(calls, body) if is_whole else []), opener + body + closer)

    def _messages(self, start: Start) -> _Waiting[None]:
        ends = tuple(map(self._marker, (CHANNELS.closer, *_CHANNEL_ENDS)))
        if start != "turn":
            yield from self._reason(*ends) if start == "reasoning" else self._pass("text", *ends)
        while self._unread or not self._has_ended:
            for opener in (self._marker("<|start|>"), self._marker("<|channel|>"), "to="):
                if (yield from self._comes_next(opener)):
                    yield from self._message(ends)
                    break
            else:
                yield from self._pass("text", *ends)

    def _message(self, ends: tuple[str, ...]) -> _Waiting[None]:
        header, marker = yield from self._hold(self._marker("<|message|>"))
        if "to=" in header and (calls := self._form.calls):
            stream = CallStream(calls, self._schemas)
            self._parts += stream.add(header + marker)
            body, _ = yield from self._hold(*ends, stream=stream)
            text = header + marker + body
            self._give_calls(stream.rest(self._read(calls, text)), text)
        elif "to=" in header:
            body, _ = yield from self._hold(*ends)
            self._give("text", header + marker + body)
        elif not marker:
            if len(header.split()) > 1:  # More than a header that was cut off.
                self._give("text", header)
        elif "analysis" in header:
            self._part_from_last("reasoning")
            yield from self._reason(*ends)
        else:
            self._part_from_last("text")
            yield from self._pass("text", *ends)

    def _part_from_last(self, kind: Kind) -> None:
        if kind in self._begun:
            self._spaces[kind] = "\n"

    def _reason(self, *closers: str) -> _Waiting[None]:
        self.is_reasoning = True
        if (yield from self._pass("reasoning", *closers)):
            self.is_reasoning, self._follows_marker = False, True

    def _comes_next(self, marker: str) -> _Waiting[bool]:
        """After any white space. Nothing is read."""
        while len(text := self._unread.lstrip()) < len(marker) and marker.startswith(text) and not self._has_ended:
            yield
        return text.startswith(marker)

    def _pass(self, kind: Kind, *markers: str) -> _Waiting[bool]:
        """Gives out the text up to the first of the markers, and says whether one came."""
        while True:
            sure, marker = self._find(markers)
            self._give(kind, self._unread[:sure], may_end=bool(markers))
            self._unread = self._unread[sure + len(marker) :]
            if marker or self._has_ended:
                return bool(marker)
            yield

    def _hold(self, *markers: str, stream: CallStream | None = None) -> _Waiting[tuple[str, str]]:
        """Returns the text up to the first of the markers, and that marker, which is empty at the reply's end.

        A `stream` gets that text as it comes.
        """
        done = 0
        while True:
            sure, marker = self._find(markers, done)
            self._parts += stream.add(self._unread[done:sure]) if stream else ()
            if marker or self._has_ended:
                text, self._unread = self._unread[:sure], self._unread[sure + len(marker) :]
                return text, marker
            done = sure
            yield

    def _find(self, markers: tuple[str, ...], start: int = 0) -> tuple[int, str]:
        sure, marker = find_marker(markers, self._unread, start)
        return len(self._unread) if self._has_ended and not marker else sure, marker

    def _read(self, calls: CallFormat, text: str) -> list[Call]:
        try:
            return calls.read(text.replace(SPECIAL, ""), self._schemas)
        except (ValueError, RecursionError):
            return []

    def _give_calls(self, calls: list[Call | Arguments], text: str) -> None:
        if calls:
            self._parts += calls
            self._follows_marker = True
        else:
            self._give("text", text)

    def _give(self, kind: Kind, text: str, may_end: bool = True) -> None:
        """With `may_end`, a marker may follow, so white space at the end waits."""
        text = self._spaces[kind] + text.replace(SPECIAL, "")
        if kind not in self._begun and self._follows_marker:
            text = text.lstrip("\n")
        sure = text.rstrip() if may_end or self._follows_marker else text
        self._spaces[kind] = text[len(sure) :]
        if sure:
            self._parts.append(Text(kind, sure))
            self._begun.add(kind)
            self._follows_marker = False

    def _marker(self, marker: str) -> str:
        for name in self._form.special:
            marker = marker.replace(name, SPECIAL + name)
        return marker
