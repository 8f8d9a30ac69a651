"""The answers of OpenAI's completions and chat completions, whole or as server-sent events."""

import math
import time
from collections.abc import Sequence
from uuid import uuid4

from adamk.catalogue.catalogue import ItemTree
from adamk.checkpoint.conversation.replies import Part, Text
from adamk.checkpoint.conversation.tool_calls import Call
from adamk.runtime.http.apis.encoder import Encoder, Json, encode, event
from adamk.runtime.http.apis.logprobs import (
    IMPOSSIBLE,
    Scored,
    chat_logprobs,
    prompt_logprobs,
    scored_prompt,
    text_logprobs,
)
from adamk.runtime.http.parsing import ParsedRequest
from adamk.runtime.http.pieces import Piece, Usage
from adamk.runtime.http.problems import Problem
from adamk.runtime.http.schema import ChatBody, CompletionBody

_DONE = "data: [DONE]\n\n"


class CompletionEncoder(Encoder):
    def __init__(self, name: str, model: str, parsed: ParsedRequest, usage: Usage) -> None:
        super().__init__(name, model, parsed, usage)
        self._chat = isinstance(parsed.body, ChatBody)
        kind = "text_completion" if not self._chat else f"chat.completion{'.chunk' * parsed.body.stream}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._opening = f'data: {encode(self._head)[:-1]},"choices":['
        options = parsed.body.stream_options
        self._closing = '],"usage":null}\n\n' if options.include_usage else "]}\n\n"
        self._counts = [0] * len(parsed.choices) if options.continuous_usage_stats else None
        self._begun: set[int] = set()
        self._calls: list[list[bool]] = [[] for _ in parsed.choices]
        """By choice, whether each of its calls is finished."""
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
        prompt = self._prompt_logprobs(outputs[0][0]) if self._chat else ""
        return f'{encode(self._head)[:-1]},"choices":[{choices}]{prompt},"usage":{encode(self._counted())}}}'

    def _counted(self) -> Json:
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
                finished = self._calls[last.choice]
                reason = "tool_calls" if reason == "stop" and finished and all(finished) else reason
            content = f'"{kind}":{{{role}{said}{refusal}}}'
        else:
            content = f'"text":{encode(self._echo(last.choice) + text if first else text)}'
            if first:
                content += self._prompt_logprobs(pieces[0])
        if body.return_token_ids:
            content += f',"token_ids":{encode([token for piece in pieces for token in piece.tokens])}'
            if first:
                content += f',"prompt_token_ids":{encode(self._parsed.request_of(last.choice).prompt)}'
        if self._items:
            tree, tokens = self._items[last.choice]
            tokens += (token for piece in pieces for token in piece.tokens)
            content += f',"item_ids":{encode(tree.ids(tokens))}' if reason else ""
        if last.ranked:
            content += f',"score":{last.ranked.score if math.isfinite(last.ranked.score) else IMPOSSIBLE}'
        logprobs = "null"
        if last.logprobs:
            logprobs = encode(self._logprobs(pieces, first))
        ending = encode(reason) if reason else "null"
        return f'{{"index":{last.choice},{content},"logprobs":{logprobs},"finish_reason":{ending}}}'

    def _echo(self, choice: int) -> str:
        return self._parsed.echoes[choice // self._parsed.body.n] if self._parsed.echoes else ""

    def _message(self, choice: int, parts: Sequence[Part]) -> str:
        streamed, texts, finished = self._parsed.body.stream, {"text": "", "reasoning": ""}, self._calls[choice]
        calls: list[Json] = []
        for part in parts:
            if isinstance(part, Text):
                texts[part.kind] += part.text
            elif isinstance(part, Call):
                calls.append(({"index": len(finished)} if streamed else {}) | _tool_call(part))
                finished.append(part.is_finished)
            else:
                calls = calls or [{"index": len(finished) - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += part.text
                finished[-1] = part.is_finished
        fields = f'"content":{encode(texts["text"]) if texts["text"] or streamed or not calls else "null"}'
        if texts["reasoning"]:
            fields += f',"reasoning":{encode(texts["reasoning"])}'
        return f'{fields},"tool_calls":{encode(calls)}' if calls else fields

    def _logprobs(self, pieces: Sequence[Piece], is_first: bool) -> Json:
        body, choice, tokenizer = self._parsed.body, pieces[0].choice, self._parsed.tokenizer
        before = len(self._echo(choice))
        scored = [Scored(it.token, it.logprobs, before + it.offset) for it in pieces if it.token is not None]
        if not isinstance(body, CompletionBody):
            return chat_logprobs(tokenizer, scored)
        if body.echo and is_first:
            scored[:0] = scored_prompt(tokenizer, self._parsed.request_of(choice).prompt, pieces[0].prompt_logprobs)
        return text_logprobs(tokenizer, scored, body.logprobs or 0)

    def _prompt_logprobs(self, first: Piece) -> str:
        if (count := self._parsed.body.prompt_logprobs) is None:
            return ""
        prompt = self._parsed.request_of(first.choice).prompt
        places = prompt_logprobs(self._parsed.tokenizer, prompt, first.prompt_logprobs, count)
        return f',"prompt_logprobs":[{",".join(map(encode, places))}]'


def _tool_call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid4().hex}", "type": "function", "function": function}
