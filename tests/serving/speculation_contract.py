"""What a service that speculates must do on any device. A check takes `open_client`, a `Reference`, and `open_plain`.

`open_plain` serves the same model without speculation. The tokens of the two are equal up to a near-tie.
"""

from random import Random

import pytest

from adamk.runtime.serving.api import Sampling
from tests.serving import grammar_contract
from tests.serving.clients import tokens_of
from tests.serving.contract import CONTEXT, VOCABULARY, assert_all_greedy, assert_idle, prompt_of

EVERY_TOKEN = list(range(3, VOCABULARY))
"""After this prompt, nearly any token has a draft."""
SAMPLINGS = (
    Sampling(logprobs=2),
    Sampling(temperature=0.3, seed=1),
    Sampling(temperature=1, top_k=2, top_p=0.95, seed=2, logprobs=0),
    Sampling(presence_penalty=0.2, frequency_penalty=-0.3, repetition_penalty=0.7),
    Sampling(temperature=0.5, seed=3, frequency_penalty=-1.0, repetition_penalty=1.1),
)


def assert_drafts_were_kept_and_rejected(client):
    figures = client.service.statistics()
    assert 0 < sum(figures.accepted_tokens) < figures.draft_tokens and figures.accepted_tokens[1]
    assert list(figures.accepted_tokens) == sorted(figures.accepted_tokens, reverse=True)


def greedy_output_is_the_models_own(open_client, reference, open_plain):
    with open_client() as client:
        assert_all_greedy(client, reference, [EVERY_TOKEN], CONTEXT)
        assert_all_greedy(client, reference, [prompt_of(9) * 3, prompt_of(1), EVERY_TOKEN[:99]], 100)
        assert_drafts_were_kept_and_rejected(client)
        figures = client.service.statistics()
        assert sum(figures.steps.values()) + sum(figures.accepted_tokens) < figures.generated_tokens


def seeds_penalties_and_logprobs_give_what_plain_decoding_does(open_client, reference, open_plain):
    """On a GPU a near-tie may part the two, so there most of them must agree."""
    results = []
    for opened in (open_plain, open_client):
        with opened() as client:
            requests = [client.request(prompt_of(6, n) * 4, 40, sampling=it) for n, it in enumerate(SAMPLINGS * 2)]
            results.append([*(client.run(request)[0] for request in requests[:5]), *client.run(*requests[5:])])
            assert_idle(client)
            if opened is open_client:
                assert_drafts_were_kept_and_rejected(client)
    same = [tokens_of(plain) == tokens_of(drafted) for plain, drafted in zip(*results, strict=True)]
    assert all(same) if reference.margin < 1e-3 else all(map(max, same[:5], same[5:])), same
    for request, events in zip(requests, results[1], strict=True):
        expected = reference.logits(request.prompt, tokens_of(events)).log_softmax(-1)
        for event, row in zip(events, expected, strict=True):
            assert (event.logprobs is None) == (request.sampling.logprobs is None)
            if event.logprobs:
                assert event.logprobs.chosen == pytest.approx(float(row[event.token]), abs=reference.margin)
                assert len(event.logprobs.top) == request.sampling.logprobs


def an_output_ends_inside_a_draft_where_it_would_without(open_client, reference, open_plain):
    sampling, prompt = Sampling(frequency_penalty=-2.0), prompt_of(5) * 3
    with open_client() as client:
        (events,) = client.run(client.request(prompt, 30, sampling=sampling))
        tokens = tokens_of(events)
        assert any(event.same_step for event in events)
        for count in range(1, 30, 3):
            assert client.generate([prompt], count, sampling=sampling) == [tokens[:count]]
        for stop in set(tokens):
            stopped = client.generate([prompt], 30, sampling=sampling, stop_tokens=frozenset({stop}))
            assert stopped == [tokens[: tokens.index(stop) + 1]]
        assert_idle(client)


def a_least_length_counts_the_tokens_of_a_draft(open_client, reference, open_plain):
    with open_client() as client:
        for least in (6, 7, 9):
            sampling = Sampling(logit_bias={77: 100, 78: 50}, min_tokens=least)
            (events,) = client.run(client.request([78] * 9, 30, sampling=sampling, stop_tokens=frozenset({77})))
            assert tokens_of(events) == [78] * least + [77] and any(event.same_step for event in events)


def tokens_that_the_choices_force_share_a_step(open_client, reference, open_plain):
    choices = [(10, 11, 12, 13, 20, 21), (10, 11, 12, 13, 30), (10, 11, 12, 13, 30, 31, 32), (99, 98)]
    with open_client() as client:
        samplings = [Sampling(temperature=20, seed=seed) for seed in range(40)]
        results = client.run(*(client.request(prompt_of(5), 9, choices=choices, sampling=s) for s in samplings))
        assert {tuple(event.token for event in events if not event.is_end_token) for events in results} == set(choices)
        figures = client.service.statistics()
        assert sum(figures.accepted_tokens) == figures.draft_tokens > 0
        assert_idle(client)


def a_rejected_row_that_is_not_finite_harms_nobody(open_client, reference, open_plain):
    """Every draft is a token whose embedding is NaN."""
    with open_client() as client:
        (tokens,) = client.generate([prompt_of(12)], 12)
    poisoned = next(token for token in EVERY_TOKEN if token not in (*prompt_of(12), *tokens))
    with open_client(poisoned=poisoned) as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr("adamk.scheduling.lookup.Lookup.guesses", lambda _: iter([(poisoned, 1.0)] * 3))
        assert_all_greedy(client, reference, [prompt_of(12)], 12)
        assert client.service.statistics().draft_tokens > 10


def paused_requests_go_on_where_they_were(open_client, reference, open_plain):
    random = Random(0)
    for opened in (open_plain, open_client):
        with opened(cache_tokens=CONTEXT) as client:
            prompts = [prompt_of(random.randint(2, 12), n) * 3 for n in range(7)]
            assert_all_greedy(client, reference, prompts, 90)
            assert client.service.statistics().preemptions


def grammars_hold_and_give_what_plain_decoding_does(open_client, reference, open_plain):
    """On a GPU a near-tie may part the two, so there most of them must agree."""
    for check in grammar_contract.CHECKS:
        check(open_client, reference)
    with open_client() as client, open_plain() as plain:
        outputs = map(grammar_contract.drawn_outputs, (client, plain))
        same = [drafted == own for drafted, own in zip(*outputs, strict=True)]
    assert all(same) if reference.margin < 1e-3 else sum(same) > len(same) / 2, same


CHECKS = [
    greedy_output_is_the_models_own,
    seeds_penalties_and_logprobs_give_what_plain_decoding_does,
    an_output_ends_inside_a_draft_where_it_would_without,
    a_least_length_counts_the_tokens_of_a_draft,
    tokens_that_the_choices_force_share_a_step,
    a_rejected_row_that_is_not_finite_harms_nobody,
    paused_requests_go_on_where_they_were,
    grammars_hold_and_give_what_plain_decoding_does,
]
