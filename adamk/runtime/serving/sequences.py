"""A request as the engine tracks it."""

import operator
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from adamk.artifact.artifact import Artifact
from adamk.catalogue.tree import PrefixTree
from adamk.errors import InputError
from adamk.runtime.eager.batch import Row
from adamk.runtime.prompts import checked_prompt, checked_tokens, new_token_limit
from adamk.runtime.serving.acceptance import Acceptance
from adamk.runtime.serving.api import Admission, Beam, Logprobs, ParameterError, Request, Sampling
from adamk.runtime.serving.beam.plan import SearchPlan, SearchPlanner
from adamk.runtime.serving.beam.ranking import Ranking
from adamk.runtime.serving.lookup import Lookup

if TYPE_CHECKING:
    from adamk.runtime.serving.grammar import Matcher

_MODEL_PRIOR = 0.7


@dataclass(frozen=True)
class CheckedRequest:
    """A request that has been checked."""

    id: str
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    tree: PrefixTree | None = None
    cache_scope: str = ""
    conversation_scope: str | None = None
    submitted: float = field(default_factory=time.perf_counter)
    search: SearchPlan | None = None
    matcher: "Matcher | None" = None
    """It has seen the tokens that have come back, in this attempt and in earlier ones."""

    @property
    def longest(self) -> int:
        """The positions that it caches: the last token is never fed back."""
        return len(self.prompt) + self.max_tokens - 1

    @property
    def most_rows(self) -> int:
        """That it has in any step, without drafts."""
        return self.search.most_rows if self.search else 1

    @cached_property
    def seed(self) -> int:
        """Hashed, so that seeds of any size and seeds that follow each other give unrelated draws."""
        given = self.sampling.seed
        data = secrets.token_bytes(8) if given is None else blake2b(hex(given).encode()).digest()[:8]
        return int.from_bytes(data, "little", signed=True)

    @cached_property
    def distinct_tokens(self) -> NDArray[np.int64]:
        """The prompt's."""
        return np.unique(np.array(self.prompt, dtype=np.int64))


@dataclass(eq=False)
class SequenceState:
    """One attempt at a request."""

    request: CheckedRequest
    shares_pages: bool
    context: Sequence[int]
    """What prefill takes: the prompt, and the tokens of any earlier attempt."""
    keys: Sequence[bytes] = ()
    """Of the context's whole pages."""
    seat: int = -1
    """Where the device keeps its sampling state and newest token."""
    pages: Sequence[int] = ()
    """It takes more as it grows."""
    admission: Admission | None = None
    first_admission: Admission | None = None
    """Of an earlier attempt that was paused."""
    prefilled: int = 0
    launched: int = 0
    """The new tokens that have been asked of the device. `tokens` holds those that have come back."""
    tokens: list[int] = field(default_factory=list)
    node: int = 0
    forced: Sequence[int] = ()
    """What its grammar was known to force next, when drafts were last chosen."""
    lookup: Lookup | None = None
    drafted: int = 0
    """The positions that a draft model has cached."""
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(_MODEL_PRIOR))
    """Of a draft model's tokens."""
    ranking: Ranking | None = None
    """A beam search's. `launched` then counts the tokens of each beam, and `tokens` stays empty."""
    replayed: int = 0
    """The tokens that its beams had in an earlier attempt. They go through prefill after the context."""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    ended: bool = False

    @property
    def first_length(self) -> int:
        """When this attempt began."""
        return len(self.context) + self.replayed

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs the logits of every prompt token, which no cached page can give."""
        return self.request.sampling.prompt_logprobs is not None and not self.tokens

    @property
    def rows(self) -> int:
        """In its next step, without drafts."""
        return self.request.search.rows(self.launched) if self.request.search else 1

    @property
    def length(self) -> int:
        """With the tokens that have been asked of the device."""
        return len(self.request.prompt) + self.launched

    def next_row(self, most: int) -> Row:
        """Of its context. Those tokens then count as prefilled."""
        start, self.prefilled = self.prefilled, min(self.prefilled + most, len(self.context))
        return Row(self.context[start : self.prefilled], start, self.pages, self.first_length - self.prefilled)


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
    return CheckedRequest(request.id, prompt, max_tokens, request.sampling, ends, tree, *scopes, matcher=matcher)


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
