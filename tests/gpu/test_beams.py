"""Beam search and the chains of short prompts on a real card."""

from functools import partial

import pytest
import torch

import adamk
from adamk.catalogue.tree import PrefixTree
from adamk.runtime.serving import admission
from adamk.runtime.serving.api import Beam
from adamk.runtime.serving.checks import with_search
from adamk.runtime.serving.opening import plain_scheduler, planner_of
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.sequences import CheckedRequest
from tests.gpu.test_serving import build_tiny
from tests.graphs import decoder
from tests.serving import beam_contract, chain_contract, contract
from tests.serving.clients import serving
from tests.serving.helper_cases import PREFILLS
from tests.serving.helper_rig import helpers_for
from tests.serving.wide_rig import (
    WIDE_CASES,
    assert_a_prompts_scores_match,
    assert_a_wide_pass_matches,
    assert_fused_choices_match,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return build_tiny(tmp_path_factory.mktemp("tiny"), "cuda", "beam.width=80")


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Its largest kernel has the 32 rows that `chain_contract` counts on."""
    return build_tiny(tmp_path_factory.mktemp("tiny"), "cuda", "beam.width=8")


@pytest.mark.parametrize("check", [*beam_contract.CHECKS, *chain_contract.CHECKS])
def test_contract(check, artifact, narrow, monkeypatch):
    weights = random_weights(artifact.graph, "cpu")
    # The checks count launches. Times that were measured beside other work would choose other routes.
    monkeypatch.setattr(admission, "step_ms_of", lambda runner: partial(admission.predicted_ms, runner.artifact.plan))
    monkeypatch.setattr(admission, "tree_times", lambda *_: None)
    if check in chain_contract.CHECKS:
        artifact = narrow
        chain_contract.slow_prefill_down(monkeypatch)
    else:  # The prompts of one chain share no pages, and the checks count those that are shared.
        monkeypatch.setattr(admission, "_prefill_ms", lambda _: 0)

    def open_client(poisoned=None, **options):
        return serving(artifact, contract.with_poison(weights, poisoned), "cuda", **options)

    check(open_client, contract.Reference(artifact.graph, weights, margin=0.03))


@pytest.mark.parametrize("graphed", [False, True])
def test_a_wide_pass_and_a_prompts_scores_match_float32(graphed):
    graph = decoder(2048, 6144, 16, 8, 128, layers=1, vocabulary=32000, head_norm=True)
    helpers = helpers_for(graph, "cuda", beam_width=256)
    assert_a_wide_pass_matches(graph, "cuda", helpers, rows=256, graphed=graphed, prompt_pages=37)
    assert_a_prompts_scores_match(graph, "cuda", helpers)


@pytest.mark.parametrize("case", [*WIDE_CASES, "widest heads", "layers that differ in their heads"])
def test_a_wide_pass_takes_any_attention(case):
    graph, page_tokens, _ = PREFILLS[case]
    assert_a_wide_pass_matches(graph, "cuda", helpers_for(graph, "cuda", page_tokens, 256), 70, page_tokens, True)


@pytest.mark.parametrize("vocabulary", [203, 151936])
def test_the_kernels_choose_the_beams_that_pytorch_does(vocabulary):
    helpers = helpers_for(decoder(layers=1, vocabulary=vocabulary), "cuda", beam_width=8)
    for seed in range(10):
        assert_fused_choices_match(vocabulary, "cuda", helpers, seed, width=256 if seed in (4, 5) else 20)


@pytest.mark.parametrize("choices", [None, beam_contract.GRID, beam_contract.UNEVEN])
def test_a_whole_search_is_queued_without_waiting_for_the_card(artifact, choices):
    engine = adamk.load(artifact, "random")
    executor, tree, events = engine.executor, choices and PrefixTree.of(choices, [0, 2]), []
    request = CheckedRequest("", contract.prompt_of(14), 5, tree=tree, end_tokens=frozenset({0, 2} if tree else ()))
    request = with_search(request, Beam(40), planner_of(executor))
    scheduler, pending = plain_scheduler(engine.runner), []
    scheduler.add(request)
    torch.cuda.set_sync_debug_mode("error")
    try:
        while step := scheduler.plan():
            pending.append(executor.launch(step))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for each in pending:
        events += scheduler.land(each.step, *each.wait())
    assert len(events[0].ranked) == min(40, len(choices or range(40)))
