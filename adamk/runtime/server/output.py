"""What the client gets for a token. Streamed or not, an answer is made of these pieces."""

from typing import NamedTuple

from adamk.runtime.detokenizer import Detokenizer
from adamk.runtime.serving.api import Event, Logprobs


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
