"""What the routes need of an API in order to answer, and what the APIs' encoders share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import uuid4

from adamk.checkpoint.conversation.replies import Text
from adamk.checkpoint.conversation.tool_calls import Call
from adamk.runtime.http.parsing import ParsedRequest
from adamk.runtime.http.pieces import Piece, Usage
from adamk.runtime.http.problems import Problem

Json = dict[str, Any]

# ASCII only: some clients split a stream at U+2028 and the like.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def event(content: Mapping[str, Any]) -> str:
    return f"data: {encode(content)}\n\n"


class Encoder(ABC):
    """For one answer. A stream is a `chunk` for each piece, and then `ending` or `failure`."""

    def __init__(self, name: str, model: str, parsed: ParsedRequest, usage: Usage) -> None:
        """`usage` grows as the answer does."""
        self._name, self._model, self._parsed, self._usage = name, model, parsed, usage

    @abstractmethod
    def chunk(self, piece: Piece) -> str: ...

    @abstractmethod
    def ending(self) -> str: ...

    @abstractmethod
    def failure(self, problem: Problem) -> str: ...

    @abstractmethod
    def whole(self, pieces: Sequence[Piece]) -> str: ...


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    tool: str = ""
    texts: list[str] = field(default_factory=list)
    """For a call, its arguments."""
    id: str = field(default_factory=lambda: uuid4().hex)
    is_finished: bool = False
    """For a call, whether its arguments are complete."""

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockEncoder(Encoder):
    """For an API whose answer is one list of blocks, each of which a stream opens, fills and closes in named events."""

    def __init__(self, name: str, model: str, parsed: ParsedRequest, usage: Usage) -> None:
        super().__init__(name, model, parsed, usage)
        self._blocks: list[Block] = []
        self._last: Piece | None = None

    def chunk(self, piece: Piece) -> str:
        events = [] if self._last else self._start()
        for block, is_new in self._grown(piece):
            if is_new:
                events += self._close(self._blocks[-2]) if block.index else []
                events += self._open(block)
            events += self._fill(block, block.texts[-1]) if block.texts[-1] else []
        return self._events(events)

    def ending(self) -> str:
        return self._events([*(self._close(self._blocks[-1]) if self._blocks else []), *self._stop()])

    def failure(self, problem: Problem) -> str:
        return self._events([*([] if self._last else self._start()), *self._fail(problem)])

    def whole(self, pieces: Sequence[Piece]) -> str:
        for piece in pieces:
            for _ in self._grown(piece):
                pass
        return encode(self._answer())

    def _grown(self, piece: Piece) -> Iterator[tuple[Block, bool]]:
        """Adds each of the piece's parts to a block, and says whether that block is new."""
        self._last, blocks = piece, self._blocks
        for part in [Text("text", piece.text)] * bool(piece.text) if piece.parts is None else piece.parts:
            if isinstance(part, Call):
                blocks.append(Block(len(blocks), "call", part.name))
            elif isinstance(part, Text) and (not blocks or blocks[-1].kind != part.kind):
                blocks.append(Block(len(blocks), part.kind))
            blocks[-1].texts.append(part.arguments if isinstance(part, Call) else part.text)
            blocks[-1].is_finished = not isinstance(part, Text) and part.is_finished
            yield blocks[-1], len(blocks[-1].texts) == 1

    def _events(self, events: list[Json]) -> str:
        return "".join(f"event: {each['type']}\n{event(each)}" for each in events)

    @abstractmethod
    def _answer(self) -> Json: ...

    @abstractmethod
    def _start(self) -> list[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _fill(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _stop(self) -> list[Json]: ...

    @abstractmethod
    def _fail(self, problem: Problem) -> list[Json]: ...
