"""What the client gets for each token, and an answer's JSON, whole or as server-sent events."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from adamk.catalogue.catalogue import ItemTree
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.runtime.detokenizer import Detokenizer
from adamk.runtime.http.parsing import ParsedRequest
from adamk.runtime.http.schema import ChatBody
from adamk.runtime.serving.api import Event, Logprobs

DONE = "data: [DONE]\n\n"
_IMPOSSIBLE = -9999.0
"""OpenAI's log probability for what JSON cannot hold."""


class Piece(NamedTuple):
    choice: int
    token: int
    text: str
    finish_reason: str | None
    logprobs: Logprobs | None
    offset: int
    """The characters that the tokens before this one decode to."""


def piece_of(choice: int, event: Event, detokenizer: Detokenizer) -> Piece:
    assert event.token is not None
    offset = detokenizer.decoded
    text = detokenizer.add(event.token, event.finish_reason is not None, event.is_end_token)
    return Piece(
        choice, event.token, text, "stop" if detokenizer.stopped else event.finish_reason, event.logprobs, offset
    )


# ASCII only: some clients split a stream at U+2028 and the like.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def event(content: Mapping[str, Any]) -> str:
    return f"data: {_encode(content)}\n\n"


class ResponseEncoder:
    """For one answer."""

    def __init__(self, name: str, model: str, parsed: ParsedRequest, tokenizer: Tokenizer) -> None:
        self._parsed = parsed
        self._tokenizer = tokenizer
        self._chat = isinstance(parsed.body, ChatBody)
        kind = "text_completion" if not self._chat else f"chat.completion{'.chunk' * parsed.body.stream}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._opening = f'data: {_encode(self._head)[:-1]},"choices":['
        self._closing = '],"usage":null}\n\n' if parsed.body.stream_options.include_usage else "]}\n\n"
        self._begun: set[int] = set()
        self._items: dict[int, tuple[ItemTree, list[int]]] = {
            choice: (request.choices, [])
            for choice, request in enumerate(parsed.requests)
            if isinstance(request.choices, ItemTree) and len(request.choices.id_nodes)
        }
        """By choice, where the catalogue has ids: its tree, and the tokens so far."""

    def chunk(self, piece: Piece) -> str:
        return f"{self._opening}{self._choice((piece,), piece.text)}{self._closing}"

    def ending(self, usage: Mapping[str, Any]) -> str:
        wanted = self._parsed.body.stream_options.include_usage
        return event(self._head | {"choices": [], "usage": usage}) + DONE if wanted else DONE

    def whole(self, pieces: Sequence[Piece], usage: Mapping[str, Any]) -> str:
        outputs: list[list[Piece]] = [[] for _ in self._parsed.requests]
        for piece in pieces:
            outputs[piece.choice].append(piece)
        # One at a time, since the encoder keeps the GIL until it is done.
        choices = ",".join(self._choice(own, "".join(piece.text for piece in own)) for own in outputs)
        return f'{_encode(self._head)[:-1]},"choices":[{choices}],"usage":{_encode(usage)}}}'

    def _choice(self, pieces: Sequence[Piece], text: str) -> str:
        """Written out, since it runs for every token and the encoder takes several times as long over a dict."""
        last, body = pieces[-1], self._parsed.body
        first = last.choice not in self._begun
        self._begun.add(last.choice)
        if self._chat:
            role = '"role":"assistant",' if first else ""
            kind, refusal = ("delta", "") if body.stream else ("message", ',"refusal":null')
            content = f'"{kind}":{{{role}"content":{_encode(text)}{refusal}}}'
        else:
            content = f'"text":{_encode(text)}'
        if body.return_token_ids:
            content += f',"token_ids":{_encode([piece.token for piece in pieces])}'
            if first:
                content += f',"prompt_token_ids":{_encode(self._parsed.requests[last.choice].prompt)}'
        if self._items:
            tree, tokens = self._items[last.choice]
            tokens += (piece.token for piece in pieces)
            content += f',"item_ids":{_encode(tree.ids(tokens))}' if last.finish_reason else ""
        logprobs = "null"
        if last.logprobs:
            logprobs = _encode((self._chat_logprobs if self._chat else self._text_logprobs)(pieces))
        reason = _encode(last.finish_reason) if last.finish_reason else "null"
        return f'{{"index":{last.choice},{content},"logprobs":{logprobs},"finish_reason":{reason}}}'

    def _chat_logprobs(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            content = self._tokenizer.token_bytes(token)
            return {"token": _spelling(content), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(content)}

        return {
            "content": [
                entry(piece.token, piece.logprobs.chosen)
                | {"top_logprobs": [entry(*top) for top in piece.logprobs.top]}
                for piece in pieces
                if piece.logprobs
            ],
            "refusal": None,
        }

    def _text_logprobs(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        def spelt(token: int) -> str:
            return _spelling(self._tokenizer.token_bytes(token))

        def likeliest(pairs: Sequence[tuple[int, float]]) -> dict[str, float]:
            top: dict[str, float] = {}
            for token, logprob in pairs:
                top.setdefault(spelt(token), max(logprob, _IMPOSSIBLE))  # Two tokens may be spelt alike.
            return top

        known = [(piece.token, piece.logprobs) for piece in pieces if piece.logprobs]
        return {
            "tokens": [spelt(token) for token, _ in known],
            "token_logprobs": [max(logprobs.chosen, _IMPOSSIBLE) for _, logprobs in known],
            "top_logprobs": [likeliest([*logprobs.top, (token, logprobs.chosen)]) for token, logprobs in known],
            "text_offset": [piece.offset for piece in pieces],
        }


def _spelling(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
