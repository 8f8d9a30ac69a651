"""Log probabilities, in the three shapes that completions and chat completions give them."""

from collections.abc import Sequence
from typing import NamedTuple

from adamk.checkpoint.tokenizer import Tokenizer
from adamk.runtime.detokenizer import Detokenizer
from adamk.runtime.http.apis.encoder import Json
from adamk.runtime.serving.api import Logprobs

IMPOSSIBLE = -9999.0
"""OpenAI's log probability for what JSON cannot hold."""


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs | None
    """None for a prompt's first token."""
    offset: int


def scored_prompt(tokenizer: Tokenizer, prompt: Sequence[int], logprobs: Sequence[Logprobs]) -> list[Scored]:
    detokenizer, scored = Detokenizer(tokenizer), []
    for token, own in zip(prompt, [None, *logprobs], strict=True):
        scored.append(Scored(token, own, detokenizer.decoded))
        detokenizer.add(token)
    return scored


def chat_logprobs(tokenizer: Tokenizer, scored: Sequence[Scored]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        content = tokenizer.token_bytes(token)
        return {"token": _spelling(content), "logprob": max(logprob, IMPOSSIBLE), "bytes": list(content)}

    entries = [
        entry(token, logprobs.chosen) | {"top_logprobs": [entry(*top) for top in logprobs.top]}
        for token, logprobs, _ in scored
        if logprobs
    ]
    return {"content": entries, "refusal": None}


def text_logprobs(tokenizer: Tokenizer, scored: Sequence[Scored], count: int) -> Json:
    def likeliest(token: int, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for each, logprob in (*logprobs.top[:count], (token, logprobs.chosen)):  # Two tokens may be spelt alike.
            top.setdefault(_spelling(tokenizer.token_bytes(each)), max(logprob, IMPOSSIBLE))
        return top

    return {
        "tokens": [_spelling(tokenizer.token_bytes(it.token)) for it in scored],
        "token_logprobs": [it.logprobs and max(it.logprobs.chosen, IMPOSSIBLE) for it in scored],
        "top_logprobs": [it.logprobs and likeliest(it.token, it.logprobs) for it in scored],
        "text_offset": [it.offset for it in scored],
    }


def prompt_logprobs(
    tokenizer: Tokenizer, prompt: Sequence[int], logprobs: Sequence[Logprobs], count: int
) -> list[Json | None]:
    """As vLLM gives them, by token id. The prompt's own token comes first, with a rank if it is among the likeliest."""

    def entry(token: int, logprob: float, rank: int | None) -> Json:
        name = _spelling(tokenizer.token_bytes(token))
        return {"logprob": max(logprob, IMPOSSIBLE), "rank": rank, "decoded_token": name}

    def place(token: int, own: Logprobs) -> Json:
        top = {str(each): entry(each, logprob, rank) for rank, (each, logprob) in enumerate(own.top[:count], 1)}
        return {str(token): entry(token, own.chosen, None)} | top

    return [None, *(place(token, own) for token, own in zip(prompt[1:], logprobs, strict=True))]


def _spelling(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
