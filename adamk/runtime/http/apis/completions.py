"""The answers of OpenAI's completions and chat completions, whole or as server-sent events."""

import math
import time
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from adamk.catalogue.catalogue import ItemTree
from adamk.checkpoint.replies import Part, Text
from adamk.checkpoint.tool_calls import Call
from adamk.runtime.http.apis.encoder import Encoder, encode, event
from adamk.runtime.http.parsing import ParsedRequest
from adamk.runtime.http.pieces import Piece, Usage
from adamk.runtime.http.problems import Problem
from adamk.runtime.http.schema import ChatBody

_DONE = "data: [DONE]\n\n"
_IMPOSSIBLE = -9999.0
"""OpenAI's log probability for what JSON cannot hold."""


class CompletionEncoder(Encoder):
    def __init__(self, name: str, model: str, parsed: ParsedRequest, usage: Usage) -> None:
        super().__init__(name, model, parsed, usage)
        self._tokenizer = parsed.tokenizer
        self._chat = isinstance(parsed.body, ChatBody)
        kind = "text_completion" if not self._chat else f"chat.completion{'.chunk' * parsed.body.stream}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._opening = f'data: {encode(self._head)[:-1]},"choices":['
        options = parsed.body.stream_options
        self._closing = '],"usage":null}\n\n' if options.include_usage else "]}\n\n"
        self._counts = [0] * len(parsed.choices) if options.continuous_usage_stats else None
        self._begun: set[int] = set()
        self._calls = [0] * len(parsed.choices)
        self._items: dict[int, tuple[ItemTree, list[int]]] = {
            choice: (tree, [])
            for choice in parsed.choices
            if isinstance(tree := parsed.request_of(choice).choices, ItemTree) and len(tree.id_nodes)
        }
        """By choice, where the catalogue has ids: its tree, and the tokens so far."""

    def chunk(self, piece: Piece) -> str:
        closing = self._closing
        if self._counts:  # As in vLLM, these figures are the choice's own.
            self._counts[piece.choice] += len(piece.tokens)
            prompt, new = len(self._parsed.request_of(piece.choice).prompt), self._counts[piece.choice]
            counts = f'"prompt_tokens":{prompt},"completion_tokens":{new},"total_tokens":{prompt + new}'
            closing = f'],"usage":{{{counts}}}}}\n\n'
        return f"{self._opening}{self._choice((piece,), piece.text)}{closing}"

    def ending(self) -> str:
        wanted = self._parsed.body.stream_options.include_usage
        return event(self._head | {"choices": [], "usage": self._counted()}) + _DONE if wanted else _DONE

    def failure(self, problem: Problem) -> str:
        return event(problem.body()) + _DONE

    def whole(self, pieces: Sequence[Piece]) -> str:
        outputs: list[list[Piece]] = [[] for _ in self._parsed.choices]
        for piece in pieces:
            outputs[piece.choice].append(piece)
        # One at a time, since the encoder keeps the GIL until it is done.
        choices = ",".join(self._choice(own, "".join(piece.text for piece in own)) for own in outputs if own)
        return f'{encode(self._head)[:-1]},"choices":[{choices}],"usage":{encode(self._counted())}}}'

    def _counted(self) -> dict[str, Any]:
        usage, rules = self._usage, self._parsed.rules
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if rules and rules.format.reasoning:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return counts

    def _choice(self, pieces: Sequence[Piece], text: str) -> str:
        """Written out, since it runs for every token and the encoder takes several times as long over a dict."""
        last, body = pieces[-1], self._parsed.body
        first, reason = last.choice not in self._begun, last.finish_reason
        self._begun.add(last.choice)
        if self._chat:
            role = '"role":"assistant",' if first else ""
            kind, refusal = ("delta", "") if body.stream else ("message", ',"refusal":null')
            if last.parts is None:
                said = f'"content":{encode(text)}'
            else:
                said = self._message(last.choice, [part for piece in pieces for part in piece.parts or ()])
                reason = "tool_calls" if reason == "stop" and self._calls[last.choice] else reason
            content = f'"{kind}":{{{role}{said}{refusal}}}'
        else:
            content = f'"text":{encode(self._echo(last.choice) + text if first else text)}'
        if body.return_token_ids:
            content += f',"token_ids":{encode([token for piece in pieces for token in piece.tokens])}'
            if first:
                content += f',"prompt_token_ids":{encode(self._parsed.request_of(last.choice).prompt)}'
        if self._items:
            tree, tokens = self._items[last.choice]
            tokens += (token for piece in pieces for token in piece.tokens)
            content += f',"item_ids":{encode(tree.ids(tokens))}' if reason else ""
        if last.ranked:
            content += f',"score":{last.ranked.score if math.isfinite(last.ranked.score) else _IMPOSSIBLE}'
        logprobs = "null"
        if last.logprobs:
            logprobs = encode((self._chat_logprobs if self._chat else self._text_logprobs)(pieces))
        ending = encode(reason) if reason else "null"
        return f'{{"index":{last.choice},{content},"logprobs":{logprobs},"finish_reason":{ending}}}'

    def _echo(self, choice: int) -> str:
        return self._parsed.echoes[choice // self._parsed.body.n] if self._parsed.echoes else ""

    def _message(self, choice: int, parts: Sequence[Part]) -> str:
        streamed, texts, calls = self._parsed.body.stream, {"text": "", "reasoning": ""}, []
        for part in parts:
            if isinstance(part, Text):
                texts[part.kind] += part.text
            else:
                calls.append(({"index": self._calls[choice]} if streamed else {}) | _tool_call(part))
                self._calls[choice] += 1
        fields = f'"content":{encode(texts["text"]) if texts["text"] or streamed or not calls else "null"}'
        if texts["reasoning"]:
            fields += f',"reasoning":{encode(texts["reasoning"])}'
        return f'{fields},"tool_calls":{encode(calls)}' if calls else fields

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


def _tool_call(call: Call) -> dict[str, Any]:
    return {"id": f"call_{uuid4().hex}", "type": "function", "function": call._asdict()}


def _spelling(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
