"""Turns a request's body into work for the engine."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from adamk.checkpoint.generation import is_greedy_by_default, sampling_defaults
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError
from adamk.runtime.detokenizer import Detokenizer, StopStrings, context_of
from adamk.runtime.http.beams import beam_of
from adamk.runtime.http.chats import Chats, ReplyRules
from adamk.runtime.http.choices import ChoiceLists
from adamk.runtime.http.grammars import Grammar, answer_of, grammar_of
from adamk.runtime.http.problems import Problem, invalid
from adamk.runtime.http.prompts import Prompts
from adamk.runtime.http.schema import Body, ChatBody, CompletionBody, Generation
from adamk.runtime.http.settings import Settings
from adamk.runtime.serving.api import MAX_LOGPROBS, ParameterError, Request, Sampling, Service

_SAMPLING = (
    "temperature", "top_k", "top_p", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "min_tokens", "prompt_logprobs",
)  # fmt: skip
_MOST_SCORES = 2**19
_COMPLETION_TOKENS = 16
"""OpenAI's default."""
_SEED_STRIDE = 0x9E3779B97F4A7C15
"""Between a request's samples. At 1, the second sample of one seed would be the first of the next."""


@dataclass(frozen=True)
class ParsedRequest:
    given: Generation
    """As the client sent it. `body` is its translation."""
    body: Body
    requests: Sequence[Request]
    """A prompt's `n` samples, or its one beam search, and then the next prompt's."""
    tokenizer: Tokenizer
    """It shows the special tokens that the answer needs."""
    stops: StopStrings
    contexts: Sequence[Sequence[int]]
    """For each prompt, as `context_of` gives it. Empty where the answer starts a text."""
    echoes: Sequence[str]
    """For each prompt, its text, if the answer repeats that."""
    rules: ReplyRules | None
    """Set if the answer may hold reasoning or calls."""
    grammar: Grammar | None = None
    """It is yet to be compiled, and the requests to get their matchers."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(self.request_of(choice).prompt) for choice in self.choices[:: self.body.n])

    @property
    def choices(self) -> range:
        """Each prompt has `n` of them. A beam search that finds fewer outputs leaves its last ones out."""
        return range(len(self.contexts) * self.body.n)

    @property
    def scores_prompt(self) -> bool:
        return self.requests[0].sampling.prompt_logprobs is not None

    def request_of(self, choice: int) -> Request:
        return self.requests[choice // self.body.n if self.body.use_beam_search else choice]

    def detokenizer(self, choice: int) -> Detokenizer:
        return Detokenizer(self.tokenizer, self.contexts[choice // self.body.n], self.stops, self.body.min_tokens)


class RequestParser:
    """May be used from several threads."""

    def __init__(self, service: Service, tokenizer: Tokenizer, settings: Settings) -> None:
        self.tokenizer = tokenizer
        self._names = settings.names
        self._service = service
        self._max_queue = settings.max_queue
        self._share_prefixes = settings.share_prefixes
        self.prompts = Prompts(service.artifact.max_context, service.artifact.graph.vocabulary)
        self.chats = Chats(tokenizer)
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

    def read(self, name: str, given: Generation, key: int) -> ParsedRequest:
        """`key` is the number of the request's API key."""
        with given.in_own_words():
            return self._read(name, given, given.translated(), key)

    def _read(self, name: str, given: Generation, body: Body, key: int) -> ParsedRequest:
        self.check_model(body.model)
        answer = answer_of(body)
        if not body.stream and (body.stream_options.include_usage or body.stream_options.continuous_usage_stats):
            raise invalid("stream_options", "stream_options needs stream to be true.")
        self.prompts.check_ids("stop_token_ids", body.stop_token_ids)
        beam, max_tokens, rules = beam_of(body, self._service.artifact), _max_tokens(body, answer is not None), None
        sampling = Sampling() if beam else self._sampling_of(body)
        echoes: list[str] = []
        if isinstance(body, ChatBody):
            self._check_count(1, body)
            chat = self.chats.render(body)
            prompts = [self.prompts.of_text("messages", chat.text, chat.encode, self.prompts.kept(body, max_tokens))]
            continues, rules = chat.continues, None if body.is_restricted else chat.rules
        else:
            assert isinstance(body, CompletionBody)
            (prompts, echoes), continues = self._completion_prompts(body, max_tokens), True

        grammar = grammar_of(body, answer, rules, continues)
        if sampling.prompt_logprobs is not None:
            self._check_scores(sum(map(len, prompts)) * body.n * (sampling.prompt_logprobs + 1), body)
        contexts = [context_of(self.tokenizer, prompt) if continues else () for prompt in prompts]
        if body.is_restricted:  # Nothing may cut the answer short, or put part of a character before it.
            contexts = [context[: len(self.tokenizer.word)] for context in contexts]
        elif answer:  # The text is just what the grammar has seen, with any leading space.
            contexts = [self.tokenizer.word] * len(prompts)
        scopes, seed = self._scopes(name, body, key), sampling.seed
        catalogue = self.choices.named(body)  # Once, since it may be replaced at any time.
        requests: list[Request] = []
        samples = [sampling if seed is None else replace(sampling, seed=seed + i * _SEED_STRIDE) for i in range(body.n)]
        stop_tokens = frozenset(body.stop_token_ids).union(rules.ends if rules and not body.ignore_eos else ())
        limit, ends = max_tokens or self.prompts.context, (body.ignore_eos, stop_tokens)
        for prompt, context in zip(prompts, contexts, strict=True):
            choices = catalogue.tree(bool(context)) if catalogue else self.choices.of(body, bool(context), scopes[0])
            for sample in [sampling] if beam else samples:
                own_name = f"{name}-{len(requests)}"
                requests.append(Request(own_name, prompt, limit, sample, *ends, choices, *scopes, beam))

        tokenizer = rules.tokenizer if rules else self.tokenizer
        if body.is_restricted or not body.skip_special_tokens:  # An item of a list is given whole.
            tokenizer = self.tokenizer.literal
        stops = StopStrings(() if body.is_restricted else body.stop)
        return ParsedRequest(given, body, requests, tokenizer, stops, contexts, echoes, rules, grammar)

    def _sampling_of(self, body: Body) -> Sampling:
        settings = self._defaults | {it: value for it in _SAMPLING if (value := getattr(body, it)) is not None}
        if not all(re.fullmatch("[0-9]{1,10}", token) for token in body.logit_bias):
            raise invalid("logit_bias", "The keys of logit_bias should be token ids.")
        settings["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
        if body.stream and body.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "prompt_logprobs needs stream to be false.")
        if self._is_greedy and body.temperature is None and body.top_p in (None, 1) and (body.top_k or 0) < 2:
            settings["temperature"] = 0
        if isinstance(body, CompletionBody):
            if body.echo and body.logprobs is not None:
                settings["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
            return _sampling(settings | {"logprobs": body.logprobs})
        assert isinstance(body, ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
        return _sampling(settings | {"logprobs": body.top_logprobs if body.logprobs else None})

    def _scopes(self, name: str, body: Body, key: int) -> tuple[str, str | None]:
        """As in `Request`. One that names no scope shares a prefix only among its own samples and prompts."""
        if self._share_prefixes:
            return ascii((key, body.cache_salt or "")), None
        labels = [label or "" for label in (body.cache_salt, body.prompt_cache_key, body.user)]
        return (ascii((key, *labels)), None) if any(labels) else (name, str(key))

    def check_model(self, name: str | None) -> None:
        if name is not None and name not in self._names:
            message = f"The model {name[:80]!r} does not exist. This server has {', '.join(map(repr, self._names))}."
            raise Problem(404, "model_not_found", message, "model")

    def _completion_prompts(self, body: CompletionBody, max_tokens: int | None) -> tuple[list[list[int]], list[str]]:
        """With their texts, if `echo` asks for them."""
        many = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        given = body.prompt if many else [body.prompt]
        self._check_count(len(given), body)
        encode = partial(self.tokenizer.encode, special_tokens=body.add_special_tokens)
        decode = (self.tokenizer if body.skip_special_tokens else self.tokenizer.literal).decode
        prompts, echoes, kept = [], [], self.prompts.kept(body, max_tokens)
        for prompt in given:
            if isinstance(prompt, str):
                tokens = self.prompts.of_text("prompt", prompt, encode, kept)
            elif isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
                tokens = self.prompts.of_ids("prompt", prompt, kept)
            else:
                raise invalid("prompt", "prompt should be a string, a list of token ids, or a list of either.")
            prompts.append(tokens)
            is_whole = isinstance(prompt, str) and (kept is None or len(tokens) < kept.length)
            if body.echo and is_whole and body.logprobs is None:  # Tokens have their offsets in the decoded text.
                echoes.append(prompt)
            elif body.echo:  # If it ends in the middle of a character, the answer has that character.
                echoes.append(decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}"))
        return prompts, echoes

    def _check_scores(self, count: int, body: Body) -> None:
        """Every sample repeats its prompt's, and the whole answer is held in memory. One prompt always fits."""
        if count > (limit := max(_MOST_SCORES, self.prompts.context * (MAX_LOGPROBS + 1))):
            message = f"The prompts times n have {count} log probabilities, and an answer holds at most {limit}."
            raise invalid("n" if body.n > 1 else "prompt", message)

    def _check_count(self, prompts: int, body: Body) -> None:
        """A 429 would have the client try for ever."""
        n = 1 if body.use_beam_search else body.n
        if prompts * n > self._max_queue and prompts * n > (limit := self.capacity):
            message = f"The prompts times n make {prompts * n} sequences, and the server holds at most {limit} at once."
            raise invalid("n" if n > 1 else "prompt", message)


def _max_tokens(body: Body, has_format: bool) -> int | None:
    """None leaves it to the context."""
    if body.max_tokens == 0:
        if body.is_restricted or body.use_beam_search or body.min_tokens:
            raise invalid("max_tokens", "max_tokens of 0 leaves no room for a list's item, a beam or min_tokens.")
        return 1
    if asked := (body.max_completion_tokens if isinstance(body, ChatBody) else None) or body.max_tokens:
        return asked
    is_open_ended = body.is_restricted or has_format or (isinstance(body, ChatBody) and not body.use_beam_search)
    return None if is_open_ended else _COMPLETION_TOKENS


def _sampling(settings: dict[str, Any]) -> Sampling:
    # Both -1 and 0 are in use for "every token".
    settings = settings | {"top_k": max(settings.get("top_k", 0), 0)}
    return Sampling(**settings)
