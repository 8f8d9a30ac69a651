"""Checks a request against the artifact, before the scheduler gets it."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING

from adamk.artifact.artifact import Artifact
from adamk.catalogue.tree import PrefixTree
from adamk.errors import InputError
from adamk.runtime.prompts import checked_prompt, checked_tokens, new_token_limit
from adamk.runtime.serving.api import Beam, ParameterError, Request, Sampling
from adamk.scheduling.beam_plan import SearchPlanner
from adamk.scheduling.sequences import CheckedRequest

if TYPE_CHECKING:
    from adamk.runtime.serving.grammar import Matcher


def checked_request(request: Request, artifact: Artifact, end_tokens: frozenset[int]) -> CheckedRequest:
    """One with a beam must also go through `with_search`."""
    try:
        prompt = checked_prompt(request.prompt, artifact)
    except InputError as error:
        raise ParameterError("prompt", str(error)) from None
    try:
        max_tokens = new_token_limit(request.max_tokens, len(prompt), artifact.max_context)
    except InputError as error:
        raise ParameterError("max_tokens", str(error)) from None
    for name in ("top_k", "seed", "logprobs", "prompt_logprobs", "min_tokens"):
        if not isinstance(value := getattr(request.sampling, name), int | None):
            raise ParameterError(name, f"{name} must be a whole number, not {value!r}.")
    _check_limits(request, artifact.graph.vocabulary)
    tree = None if request.choices is None else _tree(request.choices, artifact.graph.vocabulary, end_tokens)
    if tree and tree.depth > max_tokens:
        cause = "max_tokens" if tree.depth > request.max_tokens else "prompt"
        room = f"max_tokens is {max_tokens}" if cause == "max_tokens" else f"the prompt leaves room for {max_tokens}"
        raise ParameterError(cause, f"The longest choice has {tree.depth} tokens, and {room}.")
    ends = frozenset(map(operator.index, request.stop_tokens))
    ends = tree.end_tokens if tree else ends if request.ignore_eos else ends | end_tokens
    if matcher := request.matcher:
        _check_grammar(request, matcher, artifact.graph.vocabulary)
        ends |= matcher.end_tokens
    scopes = request.cache_scope, request.conversation_scope
    since_s = perf_counter() if request.received_s is None else request.received_s
    asked = request.id, prompt, max_tokens, request.sampling, ends, tree
    return CheckedRequest(*asked, *scopes, since_s, matcher=matcher, reading_ms=request.reading_ms)


def with_search(request: CheckedRequest, beam: Beam, planner: SearchPlanner) -> CheckedRequest:
    settings, defaults = vars(replace(request.sampling, seed=None)), vars(Sampling())
    if changed := [name for name, value in settings.items() if value != defaults[name]]:
        raise ParameterError(changed[0], f"Beam search ranks by the model's own scores, so leave {changed[0]} out.")
    plan = planner.plan(beam, len(request.prompt), request.max_tokens, request.tree)
    return replace(request, max_tokens=len(plan.beams), search=plan)


def _check_limits(request: Request, vocabulary: int) -> None:
    try:
        checked_tokens(request.sampling.logit_bias, vocabulary)
    except InputError as error:
        raise ParameterError("logit_bias", f"logit_bias: {error}") from None
    if (least := request.sampling.min_tokens) > request.max_tokens:
        raise ParameterError("min_tokens", f"min_tokens is {least}, which is above max_tokens, {request.max_tokens}.")
    if least and request.choices is not None:
        raise ParameterError("min_tokens", "A choice ends where its tokens do, so leave min_tokens out.")


def _check_grammar(request: Request, matcher: "Matcher", vocabulary: int) -> None:
    if request.choices is not None or request.beam:
        raise ParameterError("matcher", "A grammar goes with neither choices nor a beam search.")
    if matcher.vocabulary != vocabulary:
        raise ParameterError("matcher", f"The grammar is for {matcher.vocabulary} tokens, not for {vocabulary}.")
    if request.sampling.min_tokens:
        raise ParameterError("min_tokens", "The grammar decides where the output may end, so leave min_tokens out.")


def _tree(choices: Sequence[Sequence[int]] | PrefixTree, vocabulary: int, end_tokens: frozenset[int]) -> PrefixTree:
    try:
        ends = [token for token in end_tokens if token < vocabulary]
        tree = choices if isinstance(choices, PrefixTree) else PrefixTree.of(choices, ends)
    except InputError as error:
        raise ParameterError("choices", str(error)) from None
    if tree.largest_token >= vocabulary:
        raise ParameterError(
            "choices", f"The token id {tree.largest_token} is outside the model's vocabulary, 0 to {vocabulary - 1}."
        )
    return tree
