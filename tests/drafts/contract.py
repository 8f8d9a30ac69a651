"""What a draft head must do on any device. A check takes `open_client(**options)`, a `Reference`, and a tolerance."""

from random import Random

import pytest

from adamk.runtime.serving.api import Sampling
from adamk.scheduling.speculation import Speculation
from tests.drafts.samples import watching
from tests.kernels.rig import distance
from tests.serving.contract import CONTEXT, assert_all_greedy, assert_idle, prompt_of


def a_draft_depends_only_on_its_text(open_client, reference, tolerance):
    """Not on its neighbours, on chunks, on pauses, or on the guesses of earlier rounds."""
    with open_client(cache_tokens=CONTEXT, chunk_tokens=24, prefix_reuse=False) as client, watching() as drafts:
        assert_all_greedy(client, reference, [prompt_of(1), prompt_of(250)], 9)
        assert_all_greedy(client, reference, [prompt_of(29 + n) for n in range(5)], 40)
        assert client.service.statistics().preemptions
    _assert_as_if_alone(open_client, drafts[::13], tolerance)


def it_catches_up_after_plain_steps(open_client, reference, tolerance):
    """And after rounds that kept their drafts, as they do where the seed alone decides."""
    random, planned = Random(0), Speculation.drafts
    with open_client(prefix_reuse=False) as client:
        with watching() as drafts, pytest.MonkeyPatch.context() as patch:
            patch.setattr(Speculation, "drafts", lambda *given: planned(*given) if random.random() < 0.7 else [])
            client.generate([prompt_of(5), prompt_of(12)], 30, sampling=Sampling(temperature=1e4, seed=1))
        assert sum(client.service.statistics().accepted_tokens) > 5
        for draft in drafts:
            with watching() as alone:
                forcing = Sampling(logit_bias={draft.text[-1]: 100})
                client.generate([draft.text[:-1]], len(draft.tokens) + 2, sampling=forcing)
            assert distance(draft.logits[0], alone[0].logits[0]) < tolerance, f"after {len(draft.text)} tokens"


def it_reads_the_hidden_states_of_a_reused_prefix(open_client, reference, tolerance):
    stem = prompt_of(40)
    with open_client() as client, watching() as drafts:
        client.generate([stem], 1)  # Nothing is drafted for this one, so the second finds only the hidden states.
        for seed in range(2):
            assert_all_greedy(client, reference, [stem + prompt_of(3, seed)], 5)
        assert client.service.statistics().cached_prompt_tokens == 64
    _assert_as_if_alone(open_client, drafts, tolerance)


def sampled_requests_draft_with_their_own_seed(open_client, reference, tolerance):
    """So hot that the seed alone decides among the head's tokens. Its likeliest would almost never be kept."""
    hot = [Sampling(temperature=1e4, seed=1), Sampling(temperature=1e4, presence_penalty=0.5, repetition_penalty=1.1)]
    with open_client() as client:
        client.run(*(client.request(prompt_of(9, n), 30, sampling=it) for n, it in enumerate(hot * 2)))
        figures = client.service.statistics()
        assert_idle(client)
    first, second, third, *_ = figures.accepted_tokens
    assert first > 0.4 * figures.drafts and second > 0.3 * first and third > 0.3 * second


def _assert_as_if_alone(open_client, drafts, tolerance):
    compared = 0
    with open_client(prefix_reuse=False) as client:
        for draft in drafts:
            with watching() as alone:
                client.generate([draft.text[:-1]], len(draft.tokens) + 2)
            if (alone[0].text, alone[0].tokens[:-1]) == (draft.text, draft.tokens[:-1]):  # A near-tie may part them.
                assert distance(draft.logits, alone[0].logits) < tolerance, f"after {len(draft.text)} tokens"
                compared += 1
    assert compared >= len(drafts) * (1 if tolerance < 1e-3 else 0.7) > 0


CHECKS = [
    a_draft_depends_only_on_its_text,
    it_catches_up_after_plain_steps,
    it_reads_the_hidden_states_of_a_reused_prefix,
    sampled_requests_draft_with_their_own_seed,
]
