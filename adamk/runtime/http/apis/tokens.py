"""The routes that need only the tokenizer: vLLM's /tokenize and /detokenize, and Anthropic's count of tokens."""

from functools import partial

from adamk.runtime.http.apis.encoder import Json
from adamk.runtime.http.apis.messages import CountBody
from adamk.runtime.http.parsing import RequestParser
from adamk.runtime.http.problems import invalid
from adamk.runtime.http.schema import ChatBody
from adamk.runtime.http.validation import List, Object, json_object, parse, validated


class TokenizeText(Object):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatBody):
    return_token_strs: bool = False


class DetokenizeBody(Object):
    model: str | None = None
    tokens: List[int]


def tokenize(parser: RequestParser, content: bytes) -> Json:
    given = json_object(content)
    body = validated(given, TokenizeText) if given.get("messages") is None else validated(given, TokenizeChat)
    if isinstance(body, TokenizeChat):
        tokens = _chat_tokens(parser, body)
    else:
        parser.check_model(body.model)
        encode = partial(parser.tokenizer.encode, special_tokens=body.add_special_tokens)
        tokens = parser.prompts.whole("prompt", body.prompt, encode)
    names = list(map(parser.tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": parser.prompts.context, "tokens": tokens, "token_strs": names}


def detokenize(parser: RequestParser, content: bytes) -> Json:
    body = parse(content, DetokenizeBody)
    parser.check_model(body.model)
    if len(body.tokens) > (limit := parser.prompts.longest_text):
        raise invalid("tokens", f"tokens should have at most {limit} items.")
    parser.prompts.check_ids("tokens", body.tokens)
    # As a batch, since only that call lets go of the GIL.
    return {"prompt": parser.tokenizer.backend.decode_batch([body.tokens], skip_special_tokens=False)[0]}


def count_tokens(parser: RequestParser, content: bytes) -> Json:
    with (body := parse(content, CountBody)).in_own_words():
        return {"input_tokens": len(_chat_tokens(parser, body.translated()))}


def _chat_tokens(parser: RequestParser, body: ChatBody) -> list[int]:
    parser.check_model(body.model)
    chat = parser.chats.render(body)
    tokens = parser.prompts.whole("messages", chat.text, chat.encode)
    kept = parser.prompts.kept(body, body.max_completion_tokens or body.max_tokens)
    return kept.of(tokens) if kept else tokens
