"""What a draft model must do on any device. A mistake in it only lowers acceptance, so these checks count that.

A check takes `open_client(draft_weights, **options)` for an artifact that drafts 3 tokens with the model's own graph.
"""

import os
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from operator import eq
from random import Random

import pytest
import torch

from adamk.runtime.model import load_model
from adamk.runtime.serving.api import Sampling
from adamk.runtime.serving.executor import Executor
from adamk.scheduling.speculation import Speculation
from tests.serving.chain_contract import slow_prefill_down
from tests.serving.clients import serving, tokens_of
from tests.serving.contract import CONTEXT, assert_all_greedy, assert_idle, prompt_of

TOKENS = 3


@contextmanager
def drafting(artifact, weights, draft_weights, device="cpu", **options):
    with pytest.MonkeyPatch.context() as patch:
        draft = load_model(artifact.draft, draft_weights, torch.device(device))
        patch.setattr("adamk.runtime.serving.opening.with_draft", lambda model, _: replace(model, draft=draft))
        with serving(artifact, weights, device, **options) as client:
            yield client


def disturbed(weights, share=0.1):
    """Of a model that agrees with this one about half of the time."""
    generator = torch.Generator().manual_seed(0)
    return {name: it * (1 + share * torch.randn(it.shape, generator=generator)).to(it) for name, it in weights.items()}


def assert_all_were_kept(client, reference):
    """On a GPU, near-ties part even two copies of one model."""
    figures = client.service.statistics()
    assert sum(figures.accepted_tokens) >= figures.draft_tokens * (1 if reference.margin < 1e-3 else 0.97) > 0


def a_model_agrees_with_itself_through_joins_prefixes_and_pauses(open_client, weights, reference):
    stem = prompt_of(40)
    with open_client(weights, cache_tokens=CONTEXT, chunk_tokens=24) as client:
        assert_all_greedy(client, reference, [prompt_of(1), prompt_of(250)], 30)
        assert_all_greedy(client, reference, [stem + prompt_of(n) for n in range(1, 8)], 70)
        assert_all_were_kept(client, reference)
        figures = client.service.statistics()
        assert figures.preemptions and figures.cached_prompt_tokens


def it_draws_as_its_target_does(open_client, weights, reference):
    samplings = [
        Sampling(temperature=1),
        Sampling(temperature=2, top_k=9, top_p=0.9, seed=1),
        Sampling(),
        Sampling(temperature=0.7, presence_penalty=1, frequency_penalty=-0.3, repetition_penalty=1.5),
    ]
    with open_client(weights) as client:
        client.run(*(client.request(prompt_of(9, n), 40 + n, sampling=it) for n, it in enumerate(samplings * 2)))
        assert_all_were_kept(client, reference)
        assert_idle(client)


def as_many_are_kept_as_the_draft_alone_foresees(open_client, weights, reference):
    prompt, draft_weights = prompt_of(20), disturbed(weights)
    with open_client(draft_weights) as client:
        (events,) = client.run(client.request(prompt, 120))
        draft = type(reference)(client.service.artifact.graph, draft_weights, reference.margin)
    tokens = [event.token for event in events]
    reference.assert_greedy(prompt, tokens)
    logits = draft.logits(prompt, tokens)
    best, second = logits.topk(2).values.T
    foreseen, clear = (logits.argmax(-1) == torch.tensor(tokens)).tolist(), (best - second > draft.margin).tolist()
    assert 30 < sum(foreseen) < 110
    run = 0
    for at in range(2, len(tokens)):
        if clear[at - 1]:
            assert events[at].same_step == (foreseen[at - 1] and run < TOKENS), f"token {at}"
        run = run + 1 if events[at].same_step else 0


def plain_steps_between_rounds_change_nothing(open_client, weights, reference):
    """Each goes on from the tokens, lengths and penalties that the other has left on the device."""
    random, drafts = Random(0), Speculation.drafts
    penalised = Sampling(temperature=0.7, seed=1, frequency_penalty=0.5, repetition_penalty=1.5)
    with open_client(weights) as client, pytest.MonkeyPatch.context() as patch:
        prompts = [prompt_of(n) for n in (3, 14, 9)]
        always = client.generate(prompts, 50, sampling=penalised)
        patch.setattr(Speculation, "drafts", lambda *given: drafts(*given) if random.random() < 0.6 else [])
        assert_all_greedy(client, reference, prompts, 50)
        same = list(map(eq, client.generate(prompts, 50, sampling=penalised), always))
        assert all(same) if reference.margin < 1e-3 else any(same)  # On a GPU, a near-tie may part them.
        assert_all_were_kept(client, reference)


def many_rounds_with_joins_leaves_and_pauses_neither_drift_nor_leak(open_client, weights, reference):
    """ADAMK_TEST_ROUNDS=100000 runs that many. Short prompts go through the kernel, beside rounds in flight."""
    random, counts, checked, launch = Random(0), Counter(), set(), Executor.launch

    def counted(executor, step):
        counts.update(rounds=bool(step.drafts), ahead=bool(step.ahead), mixed=bool(step.ahead and step.chains))
        return launch(executor, step)

    with pytest.MonkeyPatch.context() as patch:
        slow_prefill_down(patch)
        patch.setattr(Executor, "launch", counted)
        with open_client(disturbed(weights, 0.03), cache_tokens=CONTEXT) as client:
            while counts["rounds"] < int(os.environ.get("ADAMK_TEST_ROUNDS", 150)):
                asked = ((prompt_of(random.choice((2, 5, 9, 40))), random.choice((9, 50, 110))) for _ in range(12))
                client.service.submit(requests := [client.request(*it) for it in asked])
                client.wait_for(lambda: client.events[requests[4].id])
                client.service.cancel(requests[4].id)
                for request, events in zip(requests, client.finish(*requests), strict=True):
                    tokens = tuple(tokens_of(client.events.pop(request.id)))
                    assert len(tokens) == request.max_tokens or events[-1].finish_reason == "cancelled"
                    if (key := (tuple(request.prompt), tokens)) not in checked:
                        reference.assert_greedy(*key)
                        checked.update((key[0], tokens[:count]) for count in range(len(tokens) + 1))
            assert_idle(client)
            assert client.service.statistics().preemptions and counts["mixed"]
            assert counts["ahead"] > counts["rounds"] / 4


def a_draft_that_is_not_finite_only_costs_time(open_client, weights, reference):
    with open_client({name: torch.full_like(it, torch.nan) for name, it in weights.items()}) as client:
        assert_all_greedy(client, reference, [prompt_of(5), prompt_of(30)], 20)
        client.generate([prompt_of(4)], 9, sampling=Sampling(temperature=1))
        assert client.service.statistics().draft_tokens


CHECKS = [
    a_model_agrees_with_itself_through_joins_prefixes_and_pauses,
    it_draws_as_its_target_does,
    as_many_are_kept_as_the_draft_alone_foresees,
    plain_steps_between_rounds_change_nothing,
    many_rounds_with_joins_leaves_and_pauses_neither_drift_nor_leak,
    a_draft_that_is_not_finite_only_costs_time,
]
