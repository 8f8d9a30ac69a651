"""What beam search must do on any device. A check takes `open_client` and a `Reference`, as in `contract`.

The model's end tokens are 0 and 2.
"""

from itertools import product
from random import Random

import pytest

from adamk.runtime.serving.api import Beam, ParameterError, Sampling
from tests.serving.clients import tokens_of
from tests.serving.contract import CONTEXT, VOCABULARY, assert_idle, prompt_of

ROOMY = 16 * CONTEXT
GRID = [list(item) for item in product(range(10, 22), range(30, 36), range(50, 54))]
UNEVEN = [[10], [10, 11], [10, 11, 12, 13, 14], [10, 40, 41], [99], [150, 3, 4, 5], [150, 3, 6], [151, 7]]


def options_after(path, choices, ends, vocabulary):
    """Groups of tokens of which the likeliest counts, each with whether it ends the output."""
    if choices is None:
        return [([token], False) for token in range(vocabulary) if token not in ends] + [(ends, True)] * bool(ends)
    rests = [choice[len(path) :] for choice in choices if tuple(choice[: len(path)]) == path]
    tokens = sorted({rest[0] for rest in rests if rest})
    last = [([token], not any(rest[1:] for rest in rests if rest[:1] == [token])) for token in tokens]
    return last + [(ends, True)] * ([] in rests)


def searched(reference, request, ends):
    """Beam search in plain Python, without a cache and without stopping early. Gives scores and tokens, best first."""
    width, beams, best = request.beam.width, [(0.0, ())], []
    for depth in range(1, request.max_tokens + 1):
        candidates, logits = [], reference.following(request.prompt, [path for _, path in beams])
        for (score, path), row in zip(beams, logits.log_softmax(-1).tolist(), strict=True):
            for tokens, last in options_after(path, request.choices, ends, len(row)):
                longer = path if tokens is ends else (*path, *tokens)
                total = score + max(row[token] for token in tokens)
                candidates.append((total, longer, last or depth == request.max_tokens))
        candidates = sorted(candidates, reverse=True)[: 2 * width]
        best += [(score / depth**request.beam.length_penalty, path) for score, path, last in candidates[:width] if last]
        if not (beams := [(score, path) for score, path, last in candidates if not last][:width]):
            break
    return sorted(best, reverse=True)[:width]


def assert_ranked(reference, request, events, end_tokens=frozenset({0, 2})):
    """With 16 bits a near-tie may send the beam another way, so there each output need only have its own score."""
    (event,) = events
    assert (event.token, event.error, event.finish_reason) == (None, None, event.ranked[0].finish_reason)
    assert event.admission
    ends = sorted(
        end_tokens if request.choices else {*request.stop_tokens, *(() if request.ignore_eos else end_tokens)}
    )
    outputs, scores = [each.token_ids for each in event.ranked], [each.score for each in event.ranked]
    expected = searched(reference, request, ends)
    assert len(set(outputs)) == len(outputs) == len(expected) and scores == sorted(scores, reverse=True)
    for each in event.ranked:
        assert not set(each.token_ids) & set(ends) and each.end_token in (None, *ends)
        assert request.choices is None or list(each.token_ids) in request.choices
        assert (each.finish_reason == "length") == (request.choices is None and each.end_token is None)
    if reference.margin < 1e-3:
        assert outputs == [path for _, path in expected]
        assert scores == pytest.approx([score for score, _ in expected], abs=reference.margin)
        return
    for each in event.ranked:
        tokens = [*each.token_ids, *[each.end_token] * (each.end_token is not None)]
        own = reference.logits(request.prompt, tokens).log_softmax(-1)[range(len(tokens)), tokens].sum()
        total = each.score * len(tokens) ** request.beam.length_penalty
        assert total == pytest.approx(float(own), abs=reference.margin * len(tokens))


def assert_all_ranked(client, reference, *requests):
    results = client.run(*requests)
    for request, events in zip(requests, results, strict=True):
        if request.beam:
            assert_ranked(reference, request, events)
        else:
            assert len(events) == request.max_tokens
            reference.assert_greedy(request.prompt, tokens_of(events))
    assert_idle(client)
    return results


def a_catalogue_is_ranked_wherever_its_prompt_ends_in_a_page(open_client, reference):
    with open_client(cache_tokens=ROOMY) as client:
        for length, width in ((1, 1), (14, 5), (15, 20), (16, 3), (17, 70), (CONTEXT - 3, 2)):
            assert_all_ranked(client, reference, client.request(prompt_of(length), 3, beam=Beam(width), choices=GRID))


def free_text_grows_across_pages_and_ends_on_end_tokens(open_client, reference):
    with open_client(cache_tokens=ROOMY) as client:
        assert_all_ranked(client, reference, client.request(prompt_of(13), 22, beam=Beam(3)))
        stops = frozenset(range(3, 40))
        requests = [
            client.request(prompt_of(6), 7, beam=Beam(5, penalty), ignore_eos=False, stop_tokens=stops)
            for penalty in (0, 1, -0.5)
        ]
        plain, favouring_long, _ = (events[0] for events in assert_all_ranked(client, reference, *requests))
        assert plain.finish_reason == "stop" and plain.steps < favouring_long.steps


def a_width_that_covers_the_list_ranks_all_of_it(open_client, reference):
    with open_client() as client:
        for width in (len(UNEVEN), 256):
            request = client.request(prompt_of(9), 9, beam=Beam(width), choices=UNEVEN)
            ((event,),) = assert_all_ranked(client, reference, request)
            assert sorted(list(each.token_ids) for each in event.ranked) == UNEVEN
            assert {each.token_ids for each in event.ranked if each.end_token is not None} == {(10,), (10, 11)}
            assert event.steps == (1 if client.service.artifact.record.deployment.beam.width else 4)


def what_is_left_below_the_beam_takes_one_step(open_client, reference):
    """Each first token has a small tree of its own, and all of them together are too many for a step."""
    choices = [[first, second, 7, first + second] for first in range(10, 50) for second in range(3, 5 + first % 2)]
    with open_client() as client:
        ((event,),) = assert_all_ranked(
            client, reference, client.request(prompt_of(14), 4, beam=Beam(4), choices=choices)
        )
        assert event.steps == (1 if client.service.artifact.record.deployment.beam.width else 3)


def searches_share_steps_with_each_other_and_with_ordinary_requests(open_client, reference):
    with open_client(cache_tokens=ROOMY) as client:
        requests = [
            client.request(prompt_of(40), 6),
            client.request(prompt_of(40), 6, beam=Beam(2)),
            client.request(prompt_of(30), 6, beam=Beam(1)),
        ]
        assert_all_ranked(client, reference, *requests)
        figures = client.service.statistics()
        assert sum(figures.steps.values()) == 5 and figures.cached_prompt_tokens == 32
        assert figures.generated_tokens == 6 * 4


def random_searches_beside_random_requests_are_each_as_alone(open_client, reference):
    random = Random(0)

    def request():
        prompt = prompt_of(35)[: random.choice((0, 0, 20, 35))] + prompt_of(random.randint(1, 18), random.random())
        if random.random() < 0.25:
            return client.request(prompt, random.randint(1, 12))
        beam = Beam(random.choice((1, 2, 3, 7, 12)), random.choice((0, 0, 1.5)))
        if random.random() < 0.2:
            return client.request(prompt, random.randint(1, 4), beam=beam, stop_tokens=frozenset(range(20)))
        tokens = range(3, 3 + random.choice((2, 4, 30)))
        choices = [random.choices(tokens, k=random.randint(1, 5)) for _ in range(random.choice((1, 4, 12, 60)))]
        return client.request(prompt, 5, beam=beam, choices=choices)

    with open_client(cache_tokens=3 * CONTEXT, chunk_tokens=40) as client:
        assert_all_ranked(client, reference, *(request() for _ in range(24)))


def a_search_is_paused_or_refused_when_pages_run_out(open_client, reference):
    with open_client(cache_tokens=CONTEXT, prefix_reuse=False) as client:
        with pytest.raises(ParameterError, match=r"takes 288 tokens of the KV cache, which has 256") as raised:
            client.service.submit([client.request(prompt_of(32), 30, beam=Beam(8))])
        assert raised.value.parameter == "width"
        growing = [client.request(prompt_of(15, n), 22) for n in range(2)]
        assert_all_ranked(client, reference, *growing, client.request(prompt_of(32), 24, beam=Beam(5)))
        assert client.service.statistics().preemptions


def a_cancelled_search_frees_its_pages_for_the_next(open_client, reference):
    with open_client(cache_tokens=4 * CONTEXT) as client:
        beside, search = client.request(prompt_of(5), 12), client.request(prompt_of(5), 200, beam=Beam(4))
        client.service.submit([beside, search])
        client.wait_for(lambda: len(client.events[beside.id]) > 2)
        client.service.cancel(search.id)
        events, (last,) = client.finish(beside, search)
        assert (last.finish_reason, last.ranked) == ("cancelled", ())
        reference.assert_greedy(beside.prompt, tokens_of(events))
        assert_all_ranked(client, reference, client.request(prompt_of(5), 3, beam=Beam(40), choices=GRID))


def logits_that_are_not_finite_fail_only_a_search_that_reads_them(open_client, reference):
    poisoned = next(token for token in range(100, VOCABULARY) if token not in prompt_of(9))
    firsts = reference.logits(prompt_of(9), [0])[0, 10:60]
    likely, unlikely = 10 + int(firsts.argmax()), 10 + int(firsts.argmin())
    choices = [[likely, 4, 5], [unlikely, poisoned, 5]]
    with open_client(poisoned=poisoned) as client:
        requests = [
            client.request([*prompt_of(9), poisoned], 3, beam=Beam(2), choices=choices),
            client.request(prompt_of(9), 3, beam=Beam(2), choices=choices),
            client.request(prompt_of(9), 3, beam=Beam(1), choices=choices),
        ]
        (in_prompt,), (in_beam,), unharmed = client.run(*requests)
        assert "new token 1 are not finite" in in_prompt.error and "new token 3 are not finite" in in_beam.error
        assert_ranked(reference, requests[2], unharmed)
        assert client.service.statistics().non_finite == 2
        assert_all_ranked(client, reference, client.request(prompt_of(9), 5, beam=Beam(3), choices=UNEVEN))


def settings_that_would_change_the_scores_are_refused(open_client, reference):
    with open_client() as client, pytest.raises(ParameterError, match="leave presence_penalty out"):
        client.service.submit([client.request([1], 3, beam=Beam(2), sampling=Sampling(presence_penalty=1))])


CHECKS = [
    a_catalogue_is_ranked_wherever_its_prompt_ends_in_a_page,
    free_text_grows_across_pages_and_ends_on_end_tokens,
    a_width_that_covers_the_list_ranks_all_of_it,
    what_is_left_below_the_beam_takes_one_step,
    searches_share_steps_with_each_other_and_with_ordinary_requests,
    random_searches_beside_random_requests_are_each_as_alone,
    a_search_is_paused_or_refused_when_pages_run_out,
    a_cancelled_search_frees_its_pages_for_the_next,
    logits_that_are_not_finite_fail_only_a_search_that_reads_them,
    settings_that_would_change_the_scores_are_refused,
]
