"""Turns a request's body into work for the engine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from adamk.checkpoint.chat import ChatTemplate
from adamk.checkpoint.generation import is_greedy_by_default, sampling_defaults
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError
from adamk.runtime.detokenizer import Detokenizer, StopStrings, context_of
from adamk.runtime.http.choices import ChoiceLists
from adamk.runtime.http.problems import Problem, invalid
from adamk.runtime.http.schema import Body, ChatBody, CompletionBody, parse
from adamk.runtime.http.settings import Settings
from adamk.runtime.serving.api import ParameterError, Request, Sampling, Service

_SAMPLING = ("temperature", "top_k", "top_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty")
_COMPLETION_TOKENS = 16
"""OpenAI's default. A chat, and an answer from a list, have the rest of the context."""
_SEED_STRIDE = 0x9E3779B97F4A7C15
"""Between a request's samples. At 1, the second sample of one seed would be the first of the next."""
_CHARACTERS_A_TOKEN = 16
"""Few texts have more."""


@dataclass(frozen=True)
class ParsedRequest:
    body: Body
    requests: Sequence[Request]
    """One for each choice of the answer: a prompt's `n` samples, then the next prompt's."""
    stops: StopStrings
    contexts: Sequence[Sequence[int]]
    """For each prompt, as `context_of` gives it. Empty where the answer starts a text."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests[:: self.body.n])

    def detokenizer(self, choice: int, tokenizer: Tokenizer) -> Detokenizer:
        """An item of a list is given whole, with any special tokens in it."""
        tokenizer = tokenizer if self.requests[choice].choices is None else tokenizer.literal
        return Detokenizer(tokenizer, self.contexts[choice // self.body.n], self.stops)


class RequestParser:
    """May be used from several threads."""

    def __init__(self, service: Service, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._names = settings.names
        self._context = service.artifact.max_context
        self._vocabulary = service.artifact.graph.vocabulary
        self._service = service
        self._max_queue = settings.max_queue
        self._share_prefixes = settings.share_prefixes
        self._template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self._is_greedy = tokenizer.folder is not None and is_greedy_by_default(tokenizer.folder)
        self.choices = ChoiceLists(service, tokenizer)
        self._defaults = {"temperature": 1.0, **(sampling_defaults(tokenizer.folder) if tokenizer.folder else {})}
        try:
            _sampling(self._defaults)
        except ParameterError as error:
            raise InputError(f"The checkpoint's generation_config.json cannot be used: {error}") from None
        with suppress(InputError):  # So that no request waits for what is made on first use.
            tokenizer.literal.decode_continuations(tokenizer.encode_continuations(["Hello"]))
            tokenizer.token_bytes(0)

    @property
    def capacity(self) -> int:
        """The sequences that can be open at once."""
        return self._max_queue + self._service.statistics().batch_limit

    def read(self, name: str, content: bytes, kind: type[Body], key: int) -> ParsedRequest:
        """`key` is the number of the request's API key."""
        body = parse(content, kind)
        if body.model is not None:
            self.check_model(body.model)
        if body.stream_options.include_usage and not body.stream:
            raise invalid("stream_options", "stream_options needs stream to be true.")
        self._check_ids("stop_token_ids", body.stop_token_ids)
        settings = self._defaults | {it: value for it in _SAMPLING if (value := getattr(body, it)) is not None}
        if self._is_greedy and body.temperature is None and body.top_p in (None, 1) and (body.top_k or 0) < 2:
            settings["temperature"] = 0
        restricted = any((body.structured_outputs, body.guided_choice, body.choice_list is not None))
        if isinstance(body, ChatBody):
            if body.top_logprobs and not body.logprobs:
                raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
            sampling = _sampling(settings | {"logprobs": body.top_logprobs if body.logprobs else None})
            self._check_count(1, body.n)
            prompts, continues = [self._chat_prompt(body)], body.continue_final_message and body.messages[-1].text != ""
            max_tokens = body.max_completion_tokens or body.max_tokens or self._context
        else:
            assert isinstance(body, CompletionBody)
            sampling = _sampling(settings | {"logprobs": body.logprobs})
            prompts, continues = self._prompts(body), True
            max_tokens = body.max_tokens or (self._context if restricted else _COMPLETION_TOKENS)

        contexts = [context_of(self._tokenizer, prompt) if continues else () for prompt in prompts]
        if restricted:  # Nothing may cut the answer short, or put part of a character before it.
            contexts = [context[: len(self._tokenizer.word)] for context in contexts]
        scopes, seed = self._scopes(name, body, key), sampling.seed
        catalogue = self.choices.named(body)  # Once, since it may be replaced at any time.
        requests: list[Request] = []
        samples = [sampling if seed is None else replace(sampling, seed=seed + i * _SEED_STRIDE) for i in range(body.n)]
        ends = body.ignore_eos, frozenset(body.stop_token_ids)
        for prompt, context in zip(prompts, contexts, strict=True):
            choices = catalogue.tree(bool(context)) if catalogue else self.choices.of(body, bool(context), scopes[0])
            for sample in samples:
                requests.append(Request(f"{name}-{len(requests)}", prompt, max_tokens, sample, *ends, choices, *scopes))
        return ParsedRequest(body, requests, StopStrings(() if restricted else body.stop), contexts)

    def _scopes(self, name: str, body: Body, key: int) -> tuple[str, str | None]:
        """As in `Request`. One that names no scope shares a prefix only among its own samples and prompts."""
        if self._share_prefixes:
            return ascii((key, body.cache_salt or "")), None
        labels = [label or "" for label in (body.cache_salt, body.prompt_cache_key, body.user)]
        return (ascii((key, *labels)), None) if any(labels) else (name, str(key))

    def check_model(self, name: str) -> None:
        if name not in self._names:
            message = f"The model {name[:80]!r} does not exist. This server has {', '.join(map(repr, self._names))}."
            raise Problem(404, "model_not_found", message, "model")

    def _prompts(self, body: CompletionBody) -> list[list[int]]:
        many = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        given = body.prompt if many else [body.prompt]
        self._check_count(len(given), body.n)
        prompts, encode = [], partial(self._tokenizer.encode, special_tokens=body.add_special_tokens)
        for prompt in given:
            if isinstance(prompt, str):
                prompts.append(self._encode("prompt", prompt, encode))
            elif isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
                prompts.append(self._checked("prompt", prompt))
            else:
                raise invalid("prompt", "prompt should be a string, a list of token ids, or a list of either.")
        return prompts

    def _chat_prompt(self, body: ChatBody) -> list[int]:
        if not self._template:
            raise invalid("messages", "The model has no chat template, so it takes no messages. Use /v1/completions.")
        if body.continue_final_message and body.add_generation_prompt:
            raise invalid("add_generation_prompt", "Set only one of add_generation_prompt and continue_final_message.")
        messages = [
            {"role": message.role, "content": message.text} | ({} if message.name is None else {"name": message.name})
            for message in body.messages
        ]
        variables = ({"documents": body.documents} if body.documents else {}) | body.chat_template_kwargs
        opens_turn = body.add_generation_prompt is not False and not body.continue_final_message
        try:
            text = self._template.render(messages, variables, opens_turn, body.continue_final_message)
        except InputError as error:
            parameter = (
                "chat_template_kwargs" if body.chat_template_kwargs else "documents" if variables else "messages"
            )
            raise invalid(parameter, f"{parameter}: {error}") from None
        return self._encode("messages", text, self._template.encode)

    def _encode(self, parameter: str, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        # Megabytes take seconds to tokenise, and their beginning already shows that they cannot fit.
        length = _CHARACTERS_A_TOKEN * self._context
        while length < len(text):
            if len(encode(text[:length])) > 2 * self._context:
                raise self._overlong(parameter, f"more than {self._context}")
            length *= 2
        return self._checked(parameter, encode(text))

    def _checked(self, parameter: str, tokens: list[int]) -> list[int]:
        if not tokens:
            raise invalid(parameter, "The prompt is empty. Give some text or at least one token id.")
        if len(tokens) >= self._context:
            raise self._overlong(parameter, str(len(tokens)))
        self._check_ids(parameter, tokens)
        return tokens

    def _overlong(self, parameter: str, count: str) -> Problem:
        message = (
            f"This model's maximum context length is {self._context} tokens, of which at least one must be new. "
            f"The prompt has {count} tokens. Shorten it."
        )
        return Problem(400, "context_length_exceeded", message, parameter)

    def _check_ids(self, parameter: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocabulary:
                message = f"{parameter} has the token id {token}, outside the vocabulary, 0 to {self._vocabulary - 1}."
                raise invalid(parameter, message)

    def _check_count(self, prompts: int, n: int) -> None:
        """A 429 would have the client try for ever."""
        if prompts * n > self._max_queue and prompts * n > (limit := self.capacity):
            message = f"The prompts times n make {prompts * n} sequences, and the server holds at most {limit} at once."
            raise invalid("n" if n > 1 else "prompt", message)


def _sampling(settings: dict[str, Any]) -> Sampling:
    # Both -1 and 0 are in use for "every token".
    return Sampling(**settings | {"top_k": max(settings.get("top_k", 0), 0)})
