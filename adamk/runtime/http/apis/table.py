"""The routes that take a body."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from adamk.runtime.http.apis import tokens
from adamk.runtime.http.apis.completions import CompletionEncoder
from adamk.runtime.http.apis.encoder import Encoder, Json
from adamk.runtime.http.apis.messages import CountBody, MessagesBody, MessagesEncoder, error_body
from adamk.runtime.http.apis.responses import ResponsesBody, ResponsesEncoder
from adamk.runtime.http.parsing import RequestParser
from adamk.runtime.http.problems import Problem
from adamk.runtime.http.schema import ChatBody, CompletionBody, Generation
from adamk.runtime.http.validation import Object


@dataclass(frozen=True)
class _Endpoint:
    path: str
    summary: str
    prefix: str
    """Of its answers' ids."""
    _: KW_ONLY
    error: Callable[[Problem], Json] = Problem.body
    id_headers: tuple[str, ...] = ("x-request-id",)


@dataclass(frozen=True)
class Generating(_Endpoint):
    body: type[Generation]
    encoder: type[Encoder]


@dataclass(frozen=True)
class Tokenizing(_Endpoint):
    bodies: tuple[type[Object], ...]
    answer: Callable[[RequestParser, bytes], Json]


Endpoint = Generating | Tokenizing
_ANTHROPIC_IDS = ("x-request-id", "request-id")

ENDPOINTS: tuple[Endpoint, ...] = (
    Generating("/v1/completions", "OpenAI's completions", "cmpl-", CompletionBody, CompletionEncoder),
    Generating("/v1/chat/completions", "OpenAI's chat completions", "chatcmpl-", ChatBody, CompletionEncoder),
    Generating("/v1/responses", "OpenAI's responses, without stored state", "resp_", ResponsesBody, ResponsesEncoder),
    Generating(
        "/v1/messages", "Anthropic's messages", "msg_", MessagesBody, MessagesEncoder,
        error=error_body, id_headers=_ANTHROPIC_IDS,
    ),
    Tokenizing(
        "/v1/messages/count_tokens", "The length of Anthropic's messages", "count-", (CountBody,), tokens.count_tokens,
        error=error_body, id_headers=_ANTHROPIC_IDS,
    ),
    Tokenizing(
        "/tokenize", "The token ids of a text or a chat", "tokenize-", (tokens.TokenizeText, tokens.TokenizeChat),
        tokens.tokenize,
    ),
    Tokenizing("/detokenize", "The text of token ids", "detokenize-", (tokens.DetokenizeBody,), tokens.detokenize),
)  # fmt: skip
