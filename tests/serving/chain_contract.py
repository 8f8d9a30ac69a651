"""What short prompts must do as chains of rows, on any device. The checks are as in `contract`.

For `CHECKS` the artifact has a kernel of 32 rows that takes trees, and for `CHAIN_KERNEL_CHECKS` a chain kernel of 16.
"""

from random import Random

import pytest

from adamk.runtime.serving import admission
from adamk.runtime.serving.api import Beam, Sampling
from tests.serving import contract
from tests.serving.beam_contract import GRID, UNEVEN, assert_all_ranked
from tests.serving.clients import tokens_of
from tests.serving.contract import assert_all_greedy, prompt_of


def slow_prefill_down(monkeypatch):
    """So that every prompt which may be a chain is one."""
    monkeypatch.setattr(admission, "_prefill_ms", lambda _: 1e6)


def short_prompts_and_the_tails_of_cached_ones_skip_prefill(open_client, reference):
    with open_client() as client:
        for length in (1, 2, 17, 32, 33, 64):
            assert_all_greedy(client, reference, [prompt_of(length)], 3)
        assert client.service.statistics().prefill_chunks == 0
        for prompt in (prompt_of(100), prompt_of(100) + prompt_of(9)):
            assert_all_greedy(client, reference, [prompt], 3)
        figures = client.service.statistics()
        assert (figures.prefill_chunks, figures.cached_prompt_tokens) == (1, 96)


def a_prompt_shares_its_step_with_decoding_rows_and_beams(open_client, reference):
    with open_client(max_batch=3) as client:
        requests = [
            client.request(prompt_of(3), 5, beam=Beam(4)),
            client.request(prompt_of(4), 5),
            client.request(prompt_of(5), 1),
            client.request(prompt_of(6), 5, beam=Beam(2), choices=UNEVEN),
            client.request(prompt_of(7), 3, beam=Beam(3), choices=GRID),
        ]
        assert_all_ranked(client, reference, *requests)
        figures = client.service.statistics()
        assert figures.prefill_chunks == 0 and sum(figures.steps.values()) <= 7


def prompts_of_one_step_do_not_read_each_others_pages(open_client, reference):
    """A kernel stores its rows' keys while other rows read the cache."""
    with open_client() as client:
        results = client.run(*(client.request(prompt_of(18), 2) for _ in range(2)))
        assert [events[0].admission.cached_tokens for events in results] == [0, 0]
        assert client.run(client.request(prompt_of(18), 2))[0][0].admission.cached_tokens == 16


def a_chain_draws_with_its_requests_settings(open_client, reference):
    random, sampling = Random(0), Sampling(temperature=50, top_k=3, seed=1, logprobs=0)
    with open_client() as client:
        requests = [client.request(prompt_of(2 + n), random.randint(1, 6), sampling=sampling) for n in range(9)]
        for request, events in zip(requests, client.run(*requests), strict=True):
            logprobs = reference.logits(request.prompt, tokens_of(events)).log_softmax(-1)
            own = logprobs[range(len(events)), tokens_of(events)]
            assert (own >= logprobs.topk(3).values[:, -1] - reference.margin).all()
            assert [event.logprobs.chosen for event in events] == pytest.approx(own.tolist(), abs=reference.margin)
        assert client.service.statistics().prefill_chunks == 0


def the_chain_kernel_takes_short_prompts_and_no_plain_step(open_client, reference):
    with open_client() as client:
        for length in (2, 16, 17, 32):
            assert_all_greedy(client, reference, [prompt_of(length, length)], 3)
        figures = client.service.statistics()
        assert (figures.prefill_chunks, figures.steps[16]) == (0, 5)  # A last token by itself is a plain row.
        for prompt in (prompt_of(100), prompt_of(100) + prompt_of(9)):
            assert_all_greedy(client, reference, [prompt], 3)
        figures = client.service.statistics()
        assert (figures.prefill_chunks, figures.steps[16]) == (1, 6)


CHAIN_KERNEL_CHECKS = [
    the_chain_kernel_takes_short_prompts_and_no_plain_step,
    a_chain_draws_with_its_requests_settings,
    contract.under_pressure_every_request_ends_once_and_no_page_leaks,
]
CHECKS = [
    short_prompts_and_the_tails_of_cached_ones_skip_prefill,
    a_prompt_shares_its_step_with_decoding_rows_and_beams,
    prompts_of_one_step_do_not_read_each_others_pages,
    a_chain_draws_with_its_requests_settings,
    contract.penalties_count_the_prompt_and_the_reply,
    contract.under_pressure_every_request_ends_once_and_no_page_leaks,
    contract.logits_that_are_not_finite_fail_only_their_request,
]
