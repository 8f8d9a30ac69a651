"""What a service must do with grammars on any device. A check takes `open_client(**options)` and a `Reference`.

The service may speculate in any way, or not at all.
"""

import re
from dataclasses import replace
from itertools import product

import pytest
import torch

from adamk.runtime.serving.api import ParameterError, Sampling
from adamk.runtime.serving.grammar import Matcher, Vocabulary
from tests.serving.clients import tokens_of
from tests.serving.contract import CONTEXT, VOCABULARY, assert_idle, prompt_of

ENDS = (0, 2)
PIECES = [None] * 3 + [bytes([byte]) for byte in range(32, 127)]
PIECES += [bytes(pair) for pair in product(b'abcdef012",', repeat=2)][: VOCABULARY - len(PIECES)]
WORDS = Vocabulary(PIECES, lambda text: [PIECES.index(bytes([byte])) for byte in text.encode()])
RECORD = r'\{"name": "[a-f]{3,9}", "codes": \[[0-2]{2}(, [0-2]{2}){1,3}\]\}'
SAMPLINGS = (
    Sampling(logprobs=2),
    Sampling(temperature=1, seed=1, min_p=0.5),
    Sampling(temperature=2, top_k=3, top_p=0.9, seed=2, logit_bias={PIECES.index(b"~"): 100}),
    Sampling(temperature=0.5, seed=3, frequency_penalty=-1.0, repetition_penalty=1.3),
)


def matcher_of(pattern):
    return WORDS.matchers(f"start: /{pattern}/", ENDS)[0]


def text_of(events):
    return b"".join(PIECES[token] or b"" for token in tokens_of(events)).decode()


def assert_greedy_within(pattern, reference, prompt, events):
    matcher, tokens = matcher_of(pattern), tokens_of(events)
    for token, logits in zip(tokens, reference.logits(prompt, tokens), strict=True):
        (mask,) = matcher.masks()
        allowed = [it for it in range(VOCABULARY) if mask[it // 8] >> it % 8 & 1]
        assert token in allowed and logits[allowed].max() - logits[token] <= reference.margin
        matcher.advance(token)


def each_token_is_the_likeliest_that_is_allowed_beside_free_requests(open_client, reference):
    with open_client() as client:
        held = [client.request(prompt_of(n), 60, matcher=matcher_of(RECORD), sampling=SAMPLINGS[0]) for n in (1, 30)]
        free = [client.request(prompt_of(n), 9 * n) for n in (2, 3, 4)]
        client.run(free[0], held[0], *free[1:], held[1])
        for request, events in zip(held, client.finish(*held), strict=True):
            assert re.fullmatch(RECORD, text_of(events)) and events[-1].finish_reason == "stop"
            assert_greedy_within(RECORD, reference, request.prompt, events)
            own = reference.logits(request.prompt, tokens := tokens_of(events)).log_softmax(-1)
            reported = torch.tensor([event.logprobs.chosen for event in events])
            assert (reported - own[range(len(tokens)), tokens]).abs().max() <= reference.margin
        for request, events in zip(free, client.finish(*free), strict=True):
            reference.assert_greedy(request.prompt, tokens_of(events))
        figures = client.service.statistics()
        assert sum(figures.accepted_tokens) >= 10 * bool(client.service.parts.executor.runner.tree_rows)
        assert_idle(client)


def an_end_token_comes_only_where_the_grammar_may_end(open_client, reference):
    with open_client() as client:
        ending = Sampling(logit_bias={2: 100})
        (events,) = client.run(client.request(prompt_of(4), 20, matcher=matcher_of("[x-z]{5,}"), sampling=ending))
        assert (len(text_of(events)), events[-1].token, events[-1].is_end_token) == (5, 2, True)
        (events,) = client.run(client.request(prompt_of(4), 3, matcher=matcher_of("x{9}")))
        assert (text_of(events), events[-1].finish_reason) == ("xxx", "length")
        with pytest.raises(ParameterError, match="min_tokens"):
            client.run(client.request([5], 9, matcher=matcher_of("a+"), sampling=Sampling(min_tokens=2)))


def paused_requests_keep_their_place_in_the_grammar(open_client, reference):
    pattern = r"([a-f]{4}-and-[0-2]{2};){4}"
    with open_client(cache_tokens=CONTEXT) as client:
        requests = [client.request(prompt_of(46, n), 60, matcher=matcher_of(pattern)) for n in range(4)]
        for request, events in zip(requests, client.run(*requests), strict=True):
            assert re.fullmatch(pattern, text_of(events))
            assert_greedy_within(pattern, reference, request.prompt, events)
        assert client.service.statistics().preemptions
        assert_idle(client)


def a_grammar_that_fails_midway_fails_only_its_request(open_client, reference):
    """No token spells the accent."""
    with open_client() as client:
        doomed, other = client.request([5], 20, matcher=matcher_of("[a-c]-[éè]")), client.request([6], 12)
        failed, spared = client.run(doomed, other)
        assert re.fullmatch("[a-c]-", text_of(failed)) and "grammar failed at new token 3" in failed[-1].error
        reference.assert_greedy([6], tokens_of(spared))
        assert len(spared) == 12
        assert_idle(client)


def drawn_outputs(client, samplings=SAMPLINGS):
    """Under `RECORD`, with each sampling. Speculation must not change them."""
    requests = [client.request(prompt_of(7, n), 60, sampling=it) for n, it in enumerate(samplings)]
    results = client.run(*(replace(request, matcher=matcher_of(RECORD)) for request in requests))
    for events in results:
        assert re.fullmatch(RECORD, text_of(events))
    return list(map(tokens_of, results))


def drafts_whose_masks_take_too_long_are_dropped(open_client, reference):
    masks = Matcher.masks
    with open_client() as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Matcher, "masks", lambda self, draft=(): masks(self, draft[:1]))
        (events,) = client.run(client.request([5], 60, matcher=matcher_of(RECORD)))
        assert re.fullmatch(RECORD, text_of(events)) and not any(client.service.statistics().accepted_tokens[1:])


CHECKS = [
    each_token_is_the_likeliest_that_is_allowed_beside_free_requests,
    an_end_token_comes_only_where_the_grammar_may_end,
    paused_requests_keep_their_place_in_the_grammar,
    a_grammar_that_fails_midway_fails_only_its_request,
    drafts_whose_masks_take_too_long_are_dropped,
]
