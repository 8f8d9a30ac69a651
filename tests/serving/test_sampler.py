"""The sampler in PyTorch. The kernel is held to the same draws in test_helper_kernels.py."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from adamk.catalogue.tree import PrefixTree
from adamk.runtime.serving import sampler as draw
from adamk.runtime.serving.api import ParameterError, Sampling
from tests.serving import helper_cases as cases
from tests.serving.helper_rig import SamplerRig


@pytest.mark.parametrize("sampling", cases.DISTRIBUTIONS)
def test_draws_have_the_right_distribution(sampling):
    cases.assert_draws_are_distributed(sampling, 100, "cpu", None, seeds=500, steps=20)


def test_the_statistical_test_notices_a_temperature_that_is_a_tenth_too_high():
    logits = cases.logits_of(100)
    tokens = SamplerRig([Sampling(temperature=1.1, seed=seed) for seed in range(10_000)], 100).draw(logits)
    with pytest.raises(AssertionError):
        cases.assert_distributed(tokens, cases.probabilities(logits, Sampling(temperature=1)))


def test_one_requests_draws_are_independent_of_each_other():
    logits = torch.tensor([0.0, 0.5, 1.0, -1.0])
    rig = SamplerRig([Sampling(temperature=1, seed=seed) for seed in range(4000)], 4)
    pairs = [4 * first + second for first, second in zip(rig.draw(logits), rig.draw(logits), strict=True)]
    cases.assert_distributed(pairs, torch.outer(logits.softmax(0), logits.softmax(0)).flatten())


def test_choices_share_all_of_the_probability():
    logits, allowed = cases.logits_of(100), [3, 20, 21, 77]
    samplings = [Sampling(temperature=3, seed=seed) for seed in range(600)]
    tokens = SamplerRig(samplings, 100, tree=PrefixTree.of([[token] for token in allowed])).draw(logits)
    chances = torch.zeros(100)
    chances[allowed] = (logits[allowed] / 3).softmax(0)
    cases.assert_distributed(tokens, chances)


def test_a_rows_draws_do_not_depend_on_its_neighbours():
    logits, together = cases.logits_of(100), SamplerRig(cases.MIXED, 100)
    alone = [SamplerRig([sampling], 100) for sampling in cases.MIXED]
    for _ in range(8):
        assert together.draw(logits) == [rig.draw(logits)[0] for rig in alone]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.3), (0, 0.95), (9, 1), (25, 0.7)])
def test_the_same_tokens_are_kept_as_in_transformers(top_k, top_p):
    expected = logits = torch.stack([cases.logits_of(100, seed) for seed in range(30)])
    for warper in (TemperatureLogitsWarper(2.0), TopKLogitsWarper(top_k or 100), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    kept = draw.truncated(logits, *(torch.full((30, 1), value) for value in (0.5, top_k, top_p)))
    assert torch.equal(kept.isfinite(), expected.isfinite())


def test_the_repetition_penalty_is_that_of_transformers():
    logits, seen = cases.logits_of(100) - 5, [int(cases.logits_of(100).argmax()), 4]
    rig = SamplerRig([Sampling(repetition_penalty=9)], 100, prompt=seen.copy())
    for _ in range(12):
        expected = RepetitionPenaltyLogitsProcessor(9.0)(torch.tensor([seen]), logits[None])
        seen += rig.draw(logits)
        assert seen[-1] == int(expected.argmax())


def test_presence_counts_once_frequency_every_time_and_neither_the_prompt():
    rig = SamplerRig([Sampling(presence_penalty=1), Sampling(frequency_penalty=1)], 2, prompt=[0])
    draws = [rig.draw(torch.tensor([1.5, 0.0])) for _ in range(5)]
    assert list(zip(*draws, strict=True)) == [(0, 0, 0, 0, 0), (0, 0, 1, 0, 1)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-0.1, float("nan"), float("inf"))),
        *(("top_p", value) for value in (-0.01, 1.01)),
        ("top_k", -1),
        ("presence_penalty", 2.1),
        ("frequency_penalty", float("nan")),
        ("repetition_penalty", 0),
        ("logprobs", 21),
    ],
)
def test_a_setting_out_of_range_is_named(name, value):
    with pytest.raises(ParameterError, match=f"^{name} must be") as caught:
        Sampling(**{name: value})
    assert caught.value.parameter == name
