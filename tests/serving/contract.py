"""What a running service must do on any device. A check takes `open_client(**options)` and a `Reference`.

The model has 203 tokens, pages of 16, a context of 256 and batches of 1, 2 and 4.
"""

from dataclasses import replace
from random import Random

import pytest
import torch

from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.serving.api import ParameterError, Sampling
from adamk.scheduling.rows import Row
from tests.serving.clients import tokens_of
from tests.serving.helper_cases import assert_distributed, probabilities

VOCABULARY, CONTEXT, BATCH_SIZES = 203, 256, (1, 2, 4)


class Reference:
    """The model in float32, one sequence at a time. `margin` is how far the service's logits may lie from it."""

    def __init__(self, graph, weights, margin):
        exact = {name: tensor.float() for name, tensor in weights.items()}
        self._interpreter = Interpreter(graph, exact, PagedCache(graph, 1, CONTEXT, "cpu", torch.float32))
        self.margin = margin

    def logits(self, prompt, tokens):
        """Those that each of `tokens` was chosen from."""
        rows = [Row(prompt, 0, [0]), *(Row([token], len(prompt) + i, [0]) for i, token in enumerate(tokens[:-1]))]
        return self._interpreter.forward(rows)

    def following(self, prompt, paths):
        """The logits after each of some paths. A row that starts its sequence reads nothing from the cache."""
        return self._interpreter.forward([Row([*prompt, *path], 0, [0]) for path in paths])

    def assert_greedy(self, prompt, tokens):
        logits = self.logits(prompt, tokens)
        shortfall = logits.amax(-1) - logits[range(len(tokens)), tokens]
        assert shortfall.max() <= self.margin, f"{len(prompt)} prompt tokens: {shortfall.tolist()}"


def prompt_of(length, seed=0):
    return Random(f"{length} {seed}").choices(range(3, VOCABULARY), k=length)


def assert_idle(client):
    figures = client.service.statistics()
    assert (figures.running, figures.waiting, figures.pages_used, client.failures) == (0, 0, 0, [])


def assert_all_greedy(client, reference, prompts, max_tokens):
    for prompt, tokens in zip(prompts, client.generate(prompts, max_tokens), strict=True):
        assert len(tokens) == min(max_tokens, CONTEXT - len(prompt))
        reference.assert_greedy(prompt, tokens)
    assert_idle(client)


def lone_requests_are_greedy_up_to_the_end_of_the_context(open_client, reference):
    with open_client() as client:
        for length in (1, 16, 17, 64, 250, 255):
            assert_all_greedy(client, reference, [prompt_of(length)], 12)


def prefill_without_cuda_graphs_is_right_too(open_client, reference):
    with open_client(cuda_graphs=False) as client:
        assert_all_greedy(client, reference, [prompt_of(5), prompt_of(70)], 4)


def long_prompts_are_prefilled_in_chunks(open_client, reference):
    with open_client(chunk_tokens=24) as client:
        assert_all_greedy(client, reference, [prompt_of(100), prompt_of(3), prompt_of(41)], 6)
        assert client.service.statistics().prefill_chunks == 144 // 24


def requests_join_and_leave_a_running_batch(open_client, reference):
    with open_client() as client:
        requests = [client.request(prompt_of(3 + 9 * i), count) for i, count in enumerate((30, 3, 8, 1, 5, 14, 2))]
        for request, events in zip(requests, client.run(*requests), strict=True):
            assert [event.finish_reason for event in events] == [None] * (request.max_tokens - 1) + ["length"]
            reference.assert_greedy(request.prompt, tokens_of(events))
        steps = client.service.statistics().steps
        assert all(steps[size] for size in BATCH_SIZES) and sum(steps.values()) == 29
        assert_idle(client)


def shared_prefixes_reuse_their_pages(open_client, reference):
    with open_client() as client:

        def cached(*prompts):
            results = client.run(*(client.request(prompt, 12) for prompt in prompts))
            for prompt, events in zip(prompts, results, strict=True):
                reference.assert_greedy(prompt, tokens_of(events))
            return [events[0].admission.cached_tokens for events in results], tokens_of(results[0])

        stem = prompt_of(40)
        counts, reply = cached(stem, stem + prompt_of(5))
        assert counts == [0, 32]
        assert cached(stem[:32], stem[:33], [1, *stem[1:]], [*stem, *reply, 7])[0] == [16, 32, 0, 48]
        assert_idle(client)


def logprobs_are_the_models_own(open_client, reference):
    with open_client() as client:
        samplings = [Sampling(logprobs=3), Sampling(), Sampling(temperature=3, seed=1, presence_penalty=2, logprobs=0)]
        requests = [client.request(prompt_of(9, seed), 5, sampling=each) for seed, each in enumerate(samplings)]
        for request, events in zip(requests, client.run(*requests), strict=True):
            expected = reference.logits(request.prompt, tokens_of(events)).log_softmax(-1)
            for event, row in zip(events, expected, strict=True):
                if (count := request.sampling.logprobs) is None:
                    assert event.logprobs is None
                    continue
                ids, values = [token for token, _ in event.logprobs.top], [value for _, value in event.logprobs.top]
                assert event.logprobs.chosen == pytest.approx(float(row[event.token]), abs=reference.margin)
                assert values == pytest.approx(row[ids].tolist(), abs=reference.margin)
                assert values == pytest.approx(row.topk(count).values.tolist(), abs=reference.margin)


def penalties_count_the_prompt_and_the_reply(open_client, reference):
    sampling = Sampling(presence_penalty=0.3, frequency_penalty=-1.0, repetition_penalty=1.5)
    with open_client() as client:
        for prompt in (prompt_of(90), prompt_of(60)):  # The second gets the first's slot.
            (tokens,) = client.generate([prompt], 16, sampling=sampling)
            for step, scores in enumerate(reference.logits(prompt, tokens)):
                for token in {*prompt, *tokens[:step]}:
                    scores[token] *= 1 / 1.5 if scores[token] > 0 else 1.5
                    if times := tokens[:step].count(token):
                        scores[token] -= 0.3 - times
                assert scores.max() - scores[tokens[step]] <= reference.margin


def a_bias_and_a_least_length_change_the_draw_and_not_its_logprobs(open_client, reference):
    prompt, stop = prompt_of(8), frozenset({77})
    with open_client() as client:
        requests = [
            client.request(
                prompt, 9, sampling=Sampling(logit_bias={77: 100, 78: 50}, min_tokens=5, logprobs=0), stop_tokens=stop
            ),
            client.request(
                prompt,
                9,
                sampling=Sampling(temperature=1e30, min_tokens=8),
                stop_tokens=frozenset(range(1, VOCABULARY)),
            ),
            client.request(prompt, 9),
        ]
        biased, hot, plain = client.run(*requests)
        assert tokens_of(biased) == [78] * 5 + [77] and biased[-1].finish_reason == "stop"
        expected = reference.logits(prompt, tokens_of(biased)).log_softmax(-1)[range(6), tokens_of(biased)]
        assert [event.logprobs.chosen for event in biased] == pytest.approx(expected.tolist(), abs=reference.margin)
        assert tokens_of(hot)[:8] == [0] * 8
        reference.assert_greedy(prompt, tokens_of(plain))
        for name, value in (("logit_bias", {VOCABULARY: 1}), ("logit_bias", {"5": 1}), ("min_tokens", 10)):
            with pytest.raises(ParameterError, match=name):
                client.service.submit([client.request(prompt, 9, sampling=Sampling(**{name: value}))])


def a_prompts_own_logprobs_come_with_its_first_token(open_client, reference):
    long, sampling = prompt_of(150), Sampling(prompt_logprobs=2)
    with open_client() as client:
        beside = client.request(long[:40], 4)
        requests = [client.request(prompt, 3, sampling=sampling) for prompt in (long, long[:1], long[:33])]
        ordinary, *results = client.run(beside, *requests)
        reference.assert_greedy(beside.prompt, tokens_of(ordinary))
        expected = reference.following([], [long[:count] for count in range(1, 150)]).log_softmax(-1)
        for request, (first, *later) in zip(requests, results, strict=True):
            reference.assert_greedy(request.prompt, tokens_of([first, *later]))
            assert not any(event.prompt_logprobs for event in (*later, *ordinary))
            for token, own, row in zip(
                request.prompt[1:], first.prompt_logprobs, expected[: len(request.prompt) - 1], strict=True
            ):
                found, wanted = [own.chosen, *(value for _, value in own.top)], [row[token], *row.topk(2).values]
                assert found == pytest.approx(list(map(float, wanted)), abs=reference.margin)
        assert_idle(client)


def a_drawn_token_is_what_the_next_step_reads(open_client, reference):
    with open_client() as client:
        prompts = [prompt_of(7), prompt_of(20), prompt_of(11)]
        samplings = [Sampling(temperature=50, top_k=4, seed=1), Sampling(), Sampling(temperature=50, top_k=2, seed=2)]
        results = client.run(*(client.request(p, 16, sampling=s) for p, s in zip(prompts, samplings, strict=True)))
        for prompt, sampling, tokens in zip(prompts, samplings, map(tokens_of, results), strict=True):
            logits = reference.logits(prompt, tokens)
            lowest = logits.topk(sampling.top_k or 1).values[:, -1]
            assert (logits[range(16), tokens] >= lowest - reference.margin).all()
            assert not sampling.top_k or tokens != logits.argmax(-1).tolist()


def a_seed_repeats_and_no_seed_does_not(open_client, reference):
    with open_client() as client:
        first, other, again, unseeded, unseeded_again = (
            client.generate([prompt_of(6)], 10, sampling=Sampling(temperature=1, seed=seed))
            for seed in (7, 8, 7, None, None)
        )
        assert first == again != other and unseeded != unseeded_again


def first_tokens_have_the_models_distribution(open_client, reference):
    prompt, sampling = prompt_of(4), Sampling(temperature=0.6)
    with open_client(max_queue=400) as client:
        results = client.run(*(client.request(prompt, 1, sampling=replace(sampling, seed=n)) for n in range(400)))
    chances = probabilities(reference.logits(prompt, [0])[0], sampling)
    assert_distributed([events[0].token for events in results], chances)


def the_output_is_one_of_the_choices(open_client, reference):
    choices = [(10, 11, 12), (10, 11), (10, 40, 41, 42), (99,), (150, 1)]
    with open_client() as client:
        samplings = [Sampling(temperature=20, seed=seed) for seed in range(60)]
        results = client.run(*(client.request(prompt_of(5), 9, choices=choices, sampling=s) for s in samplings))
        assert {tuple(event.token for event in events if not event.is_end_token) for events in results} == set(choices)
        assert {events[-1].finish_reason for events in results} == {"stop"}
        (tokens,) = client.generate([prompt_of(5)], 9, choices=choices)
        logits = reference.logits(prompt_of(5), tokens)[0]
        assert logits[tokens[0]] >= logits[[10, 99, 150]].max() - reference.margin
        assert_idle(client)


def a_stop_token_ends_one_request_and_spoils_no_other(open_client, reference):
    with open_client(max_batch=1, prefix_reuse=False) as client:
        (tokens,) = client.generate([prompt_of(12)], 8)
        stopping = client.request(prompt_of(12), 40, stop_tokens=frozenset(tokens[3:4]))
        stopped, following = client.run(stopping, client.request(prompt_of(30), 6))
        assert tokens_of(stopped) == tokens[: tokens.index(tokens[3]) + 1]
        assert (stopped[-1].finish_reason, stopped[-1].is_end_token) == ("stop", True)
        reference.assert_greedy(prompt_of(30), tokens_of(following))
        assert_idle(client)


def under_pressure_every_request_ends_once_and_no_page_leaks(open_client, reference):
    random = Random(0)
    stems = [prompt_of(50, seed) for seed in range(3)]
    with open_client(cache_tokens=CONTEXT, chunk_tokens=40) as client:
        prompts = [random.choice(stems)[: random.randrange(51)] + prompt_of(1 + n % 37, n) for n in range(40)]
        requests = [client.request(prompt, random.randint(1, 20)) for prompt in prompts]
        client.service.submit(requests)
        for request in requests[::3]:
            client.wait_for(lambda request=request: request.id in client.events)
            client.service.cancel(request.id)
            client.service.cancel(random.choice(requests).id)
        for request, events in zip(requests, client.finish(*requests), strict=True):
            assert [event.finish_reason for event in events[:-1]] == [None] * (len(events) - 1)
            assert events[-1].finish_reason in ("length", "cancelled")
            if tokens := tokens_of(events):
                reference.assert_greedy(request.prompt, tokens)
        assert client.service.statistics().cached_prompt_tokens
        assert_idle(client)


def logits_that_are_not_finite_fail_only_their_request(open_client, reference):
    with open_client() as client:
        healthy = prompt_of(20)
        (tokens,) = client.generate([healthy], 10)
        drawn = next(token for token in range(3, VOCABULARY) if token not in (*healthy, *tokens))
    with open_client(poisoned=drawn) as client:
        requests = [
            client.request([*healthy, drawn, 5], 10),
            client.request(healthy, 10, choices=[[healthy[0], drawn, 4, 4, 4]]),
            client.request(healthy, 10),
            client.request([drawn, *prompt_of(140)], 2, sampling=Sampling(prompt_logprobs=0)),
        ]
        in_prefill, in_decode, unharmed, scored = client.run(*requests)
        assert [event.finish_reason for event in (*in_prefill, *scored)] == ["error"] * 2
        assert tokens_of(in_decode) == [healthy[0], drawn] and "new token 3 are not finite" in in_decode[-1].error
        assert unharmed[-1].finish_reason == "length"
        reference.assert_greedy(healthy, tokens_of(unharmed))
        assert client.service.statistics().non_finite == 3
        assert_all_greedy(client, reference, [healthy[:9], healthy], 3)  # on pages that hold NaN


def with_poison(weights, token):
    """The token's embedding is NaN. The model's head must not be tied to it."""
    table = weights["model.embed_tokens.weight"].clone()
    if token is not None:
        table[token] = torch.nan
    return {**weights, "model.embed_tokens.weight": table}


CHECKS = [
    lone_requests_are_greedy_up_to_the_end_of_the_context,
    prefill_without_cuda_graphs_is_right_too,
    long_prompts_are_prefilled_in_chunks,
    requests_join_and_leave_a_running_batch,
    shared_prefixes_reuse_their_pages,
    logprobs_are_the_models_own,
    penalties_count_the_prompt_and_the_reply,
    a_bias_and_a_least_length_change_the_draw_and_not_its_logprobs,
    a_prompts_own_logprobs_come_with_its_first_token,
    a_drawn_token_is_what_the_next_step_reads,
    a_seed_repeats_and_no_seed_does_not,
    first_tokens_have_the_models_distribution,
    the_output_is_one_of_the_choices,
    a_stop_token_ends_one_request_and_spoils_no_other,
    under_pressure_every_request_ends_once_and_no_page_leaks,
    logits_that_are_not_finite_fail_only_their_request,
]
