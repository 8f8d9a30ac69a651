"""Compiles requests' grammars on threads of their own, so that no request without one waits for them."""

import asyncio
import json
import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from adamk.checkpoint.conversation.argument_grammar import ArgumentGrammar
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError
from adamk.runtime.http.grammar_trial import tried_lark
from adamk.runtime.http.grammars import Grammar, Source
from adamk.runtime.http.parsing import ParsedRequest
from adamk.runtime.http.problems import Problem, invalid, unsupported
from adamk.runtime.serving.api import QueueFullError, Service

if TYPE_CHECKING:
    from adamk.runtime.serving.grammar import Vocabulary

_LOWEST_LLGUIDANCE = (1, 9, 1)
"""Earlier ones can hang. vLLM and TensorRT-LLM pin those, and adamk must install beside them."""
_THREADS = 2
"""So that one slow grammar holds up no other."""
_STACK_BYTES = 512 * 2**20
"""llguidance recurses along a chain of references or rules, and an overflow would end the process. This holds the
longest that a request can have several times over. Only the part that is used takes memory."""


class GrammarCompiler:
    def __init__(self, service: Service, tokenizer: Tokenizer) -> None:
        self._service, self._tokenizer = service, tokenizer
        self._threads = ThreadPoolExecutor(_THREADS, "adamk-grammar")
        self._waiting = 0
        self._making = threading.Lock()
        self._vocabulary: Vocabulary | None = None

    def prepare(self) -> None:
        """Indexes the vocabulary, which holds the GIL for long. So call it before any request comes."""
        with suppress(Exception):  # The first grammar then tries again, and its request gets the reason.
            self._vocabulary = self._new_vocabulary("")

    async def compiled(self, parsed: ParsedRequest, most_waiting: int) -> ParsedRequest:
        """Each of its requests then has a matcher."""
        if self._waiting >= most_waiting:
            raise QueueFullError(f"The queue is full: at most {most_waiting} grammars may wait to be compiled.")
        self._waiting += 1
        try:
            with parsed.given.in_own_words():
                return await asyncio.wrap_future(self._submitted(parsed))
        finally:
            self._waiting -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _submitted(self, parsed: ParsedRequest) -> Future[ParsedRequest]:
        usual = threading.stack_size(_STACK_BYTES)  # The pool starts its threads in `submit`.
        try:
            return self._threads.submit(self._compiled, parsed)
        finally:
            threading.stack_size(usual)

    def _compiled(self, parsed: ParsedRequest) -> ParsedRequest:
        assert parsed.grammar
        with self._making:
            parameter = next(iter(parsed.grammar.sources.values())).parameter
            vocabulary = self._vocabulary = self._vocabulary or self._new_vocabulary(parameter)
        ends = self._service.end_tokens.union(parsed.rules.ends if parsed.rules else ())
        joined = _joined(parsed.grammar)
        try:
            matchers = vocabulary.matchers(joined, ends, len(parsed.requests))
        except InputError as error:
            raise _blamed(parsed.grammar, vocabulary, error) from None
        requests = [replace(request, matcher=it) for request, it in zip(parsed.requests, matchers, strict=True)]
        return replace(parsed, requests=requests)

    def _new_vocabulary(self, parameter: str) -> "Vocabulary":
        installed = version("llguidance")
        if tuple(map(int, re.findall(r"\d+", installed)[:3])) < _LOWEST_LLGUIDANCE:
            remedy = "Its operator can install adamk[grammars], in an environment without vLLM or TensorRT-LLM."
            raise unsupported(parameter, f"This server's llguidance, {installed}, is too old for it. {remedy}")
        from adamk.runtime.serving.grammar import Vocabulary

        tokenizer, ends = self._tokenizer, self._service.end_tokens
        pieces = [
            None if tokenizer.is_silent(token) or token in ends else tokenizer.token_bytes(token)
            for token in range(self._service.artifact.graph.vocabulary)
        ]
        return Vocabulary(pieces, lambda text: tokenizer.encode_continuations([text])[0])


def _joined(grammar: Grammar) -> str:
    """In llguidance's JSON, where the first grammar refers to the others by their names."""
    named = [{"name": name, **_converted(source)} for name, source in grammar.sources.items()]
    return json.dumps({"grammars": [{"lark_grammar": grammar.lark}, *named]})


def _converted(source: Source) -> dict[str, Any]:
    from llguidance import regex_to_lark

    escape = partial(regex_to_lark, use_ascii="dw")
    if source.kind == "regex":
        return {"lark_grammar": f"start: /{escape(source.text)}/"}
    try:
        if source.kind == "grammar":
            return {"lark_grammar": tried_lark(source.text)}
        if source.spelling:
            return {"lark_grammar": ArgumentGrammar(json.loads(source.text), source.spelling, escape).lark()}
        return {"json_schema": json.loads(source.text)}
    except ValueError as error:
        raise _refusal(source, error) from None


def _blamed(grammar: Grammar, vocabulary: "Vocabulary", error: InputError) -> Problem:
    """Names the first source that fails alone. If none does, they are too large together."""
    first, *others = grammar.sources.values()
    for source in (first, *others) if others else ():
        try:
            vocabulary.matchers(_joined(Grammar("start: @own", {"own": source})), ())
        except InputError as own:
            return _refusal(source, own)
    return _refusal(first._replace(parameter="tools") if others else first, error)


def _refusal(source: Source, error: Exception) -> Problem:
    return invalid(source.parameter, f"{source.parameter} cannot be enforced: {str(error)[:400]}")
