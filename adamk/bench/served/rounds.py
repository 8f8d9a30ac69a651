"""Sends rounds of streamed completions, and says when each token came."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random
from time import perf_counter
from typing import Any

from adamk.bench.served.client import Reply, connect
from adamk.errors import CheckError

# One token each, in the stand-in and in real tokenizers.
_WORDS = (" the", " of", " and", " to", " in", " is", " it", " on", " as", " at", " by", " for", " not", " or", " we")
_SPECIAL_TOKENS = 2
"""The most that a tokenizer adds to a text."""


@dataclass(frozen=True)
class Shape:
    prompt_tokens: int
    output_tokens: int
    streams: int = 1
    sampling: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0})
    schema: Mapping[str, Any] | None = None
    """Its answers must be longer than `output_tokens`."""

    @property
    def context(self) -> int:
        """The mean over the steps of decode."""
        return self.prompt_tokens + max(self.output_tokens // 2, 1)


@dataclass(frozen=True)
class Pace:
    """How many rounds to time: `most`, unless there are `fewest` when `seconds` are over."""

    warm_up: int
    fewest: int
    most: int
    seconds: float


@dataclass(frozen=True)
class Timing:
    sent_s: float
    tokens_s: list[float]

    @property
    def first_ms(self) -> float:
        return (self.tokens_s[0] - self.sent_s) * 1e3

    @property
    def whole_ms(self) -> float:
        return (self.tokens_s[-1] - self.sent_s) * 1e3

    @property
    def per_token_ms(self) -> float:
        return (self.whole_ms - self.first_ms) / (len(self.tokens_s) - 1)

    @property
    def gaps_ms(self) -> list[float]:
        return [(later - earlier) * 1e3 for earlier, later in pairwise(self.tokens_s)]


class Load:
    """Every prompt is new, so that none gains from another's prefix."""

    def __init__(self, url: str, vocabulary: int, pace: Pace) -> None:
        self._url, self._vocabulary, self._pace = url, vocabulary, pace
        self._random = Random(0)
        self._added_tokens = asyncio.run(self._probe())

    @property
    def sends_text(self) -> bool:
        """Token ids stand in where the tokenizer splits the words, as the length of a prompt must be exact."""
        return self._added_tokens is not None

    def rounds(self, shape: Shape) -> list[list[Timing]]:
        """In a round, the shape's streams start together. The next begins when all have ended."""
        return asyncio.run(self._rounds(shape))

    async def _rounds(self, shape: Shape) -> list[list[Timing]]:
        pace = self._pace
        async with AsyncExitStack() as stack:
            connections = [await stack.enter_async_context(connect(self._url)) for _ in range(shape.streams)]

            async def one_round() -> list[Timing]:
                bodies = [self._new_body(shape) for _ in connections]
                posts = (each.post("/v1/completions", body) for each, body in zip(connections, bodies, strict=True))
                return [timing_of(reply, shape) for reply in await asyncio.gather(*posts)]

            deadline = perf_counter() + pace.seconds
            for _ in range(pace.warm_up):
                await one_round()
            rounds: list[list[Timing]] = []
            while len(rounds) < pace.fewest or (len(rounds) < pace.most and perf_counter() < deadline):
                rounds.append(await one_round())
            return rounds

    def _new_body(self, shape: Shape) -> dict[str, Any]:
        prompt: str | list[int]
        if self._added_tokens is None or shape.prompt_tokens <= self._added_tokens:
            prompt = self._random.choices(range(self._vocabulary), k=shape.prompt_tokens)
        else:
            prompt = "".join(self._random.choices(_WORDS, k=shape.prompt_tokens - self._added_tokens))
        return body_of(prompt, shape)

    async def _probe(self) -> int | None:
        """How many more tokens a text has than words, if that does not depend on the words."""
        added = set()
        async with connect(self._url) as connection:
            for words in (_WORDS[:1], _WORDS):
                body = body_of("".join(words), Shape(len(words), 1))
                if (reply := await connection.post("/v1/completions", body)).status == 400:
                    return None
                added.add(_usage(reply)["prompt_tokens"] - len(words))
        return added.pop() if len(added) == 1 and max(added) <= _SPECIAL_TOKENS else None


def body_of(prompt: str | list[int], shape: Shape) -> dict[str, Any]:
    plain = {"top_k": 0, "top_p": 1, "repetition_penalty": 1}  # Whatever the checkpoint's own defaults are.
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    fixed = {"prompt": prompt, "max_tokens": shape.output_tokens, "ignore_eos": True}
    form = {"structured_outputs": {"json": shape.schema}} if shape.schema else {}
    return {**fixed, **plain, **stream, **form, **shape.sampling}


def _usage(reply: Reply) -> Mapping[str, int]:
    last: Mapping[str, Any] = reply.events()[-1][1] if reply.status == 200 else {"error": reply.text}
    if "error" in last:
        raise CheckError(f"A request of the benchmark failed: {last['error']}")
    usage: Mapping[str, int] = last["usage"]
    return usage


def timing_of(reply: Reply, shape: Shape) -> Timing:
    usage = _usage(reply)
    tokens_s = [arrival_s for arrival_s, event in reply.events() if event["choices"]]
    check_lengths(shape, usage["prompt_tokens"], len(tokens_s))
    return Timing(reply.sent_s, tokens_s)


def check_lengths(shape: Shape, prompt_tokens: int, output_tokens: int) -> None:
    if (prompt_tokens, output_tokens) != (shape.prompt_tokens, shape.output_tokens):
        raise CheckError(
            f"A request of {shape.prompt_tokens} tokens in and {shape.output_tokens} out had "
            f"{prompt_tokens} in and {output_tokens} out, so its time does not count."
        )
