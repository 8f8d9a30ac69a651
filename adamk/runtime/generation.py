"""The greedy loop: one prefill for all requests, then decode steps for those that have not finished."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from adamk.errors import CheckError
from adamk.runtime.decoders import NOT_FINITE, Decoder, Prefill, greedy
from adamk.runtime.eager.batch import Row

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    prompt: Row
    max_tokens: int
    """At least 1, and within the prompt's pages and the artifact's context."""
    end_tokens: Collection[int]


@dataclass(frozen=True)
class Token:
    request: int
    """The request's index."""
    id: int
    finish_reason: FinishReason | None


def generate_tokens(
    requests: Sequence[Request], prefill: Prefill, decoder: Decoder, short_context: int | None = None
) -> Iterator[Token]:
    live = dict(enumerate(requests))
    texts = [list(request.prompt.tokens) for request in requests]
    count = 0  # The tokens that each live request has been given.
    steps: Iterable[list[int]] = [greedy(prefill.forward([request.prompt for request in requests]))]
    while True:
        for chosen in steps:
            count += 1
            latest = dict(zip(live, chosen, strict=True))
            for index, token in latest.items():
                texts[index].append(token)
                if reason := _finish_reason(live[index], token, count):
                    del live[index]
                yield Token(index, token, reason)
            if len(live) < len(latest):
                break  # The others go on without it, perhaps on a smaller variant.
        if not live:
            return
        rows = [Row([latest[i]], request.prompt.end + count - 1, request.prompt.pages) for i, request in live.items()]
        most = min(request.max_tokens for request in live.values()) - count
        for index, row in zip(live, rows, strict=True):
            if row.start == short_context:
                prefill.forward([Row(texts[index][:-1], 0, row.pages, following=1)])
            elif short_context and row.start < short_context:
                most = min(most, short_context - row.start)
        steps = decoder.run(rows, most)


def _finish_reason(request: Request, token: int, count: int) -> FinishReason | None:
    if token == NOT_FINITE:
        raise CheckError(
            f"The logits for new token {count} are not finite. Either the weights hold NaN or infinity, or a value "
            "overflowed: fp16 ends at 65,504, so build such a model with model.dtype=bf16."
        )
    if token in request.end_tokens:
        return "stop"
    return "length" if count == request.max_tokens else None
