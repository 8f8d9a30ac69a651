from dataclasses import astuple, replace
from types import SimpleNamespace

import pytest
import torch

from adamk.artifact.store import open_artifact
from adamk.passes.search.costs import shipped_calibration
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.scheduling.prediction.step_costs import PrefillCost
from adamk.spec import PrefillRates
from adamk.tune import prefill
from tests.bench.samples import write_artifact
from tests.graphs import decoder, hybrid, mixture, packed, sandwiched
from tests.tune.synthetic import H100, HIDDEN_RATES, passes_of


def test_rates_from_two_models_predict_a_third():
    small, large, other = (
        PrefillWork(decoder(hidden, 3 * hidden, hidden // 128, 8, 128, layers, 64000), H100)
        for hidden, layers in ((1024, 60), (4096, 4), (3072, 40))
    )
    passes = [*passes_of(small, 16384), *passes_of(large, 16384)]
    rates, worst = prefill.fit_rates(passes)
    assert worst < 0.01 and astuple(rates) == pytest.approx(astuple(HIDDEN_RATES), rel=0.05)
    for tokens in (16, 1000, 30000):
        ours, true = (PrefillCost(other, it).prompt_ms(0, tokens) for it in (rates, HIDDEN_RATES))
        assert ours == pytest.approx(true, rel=0.01)
    assert prefill.fit_rates([replace(it, ms=it.ms / 100) for it in passes])[0].tensor_share == 1


def test_each_rate_is_found_from_the_kind_of_model_that_bears_on_it():
    plain = decoder(2048, 6144, 16, 8, 128, 4, 64000)
    graphs = packed(plain, "int4/g128/sym/fp16"), sandwiched(plain), hybrid(plain, [1, 1, 1, 0], 32, 16, 128, 128)
    graphs += (decoder(2048, 6144, 32, 8, 64, 4, 64000),)
    graphs += plain, mixture(decoder(2048, 768, 16, 8, 128, 4, 64000), experts=64, top=4)
    graphs += (packed(graphs[-1], "int4/g128/sym/fp16", router=None),)
    hidden = PrefillRates(*(0.7 * rate for rate in astuple(PrefillRates())))
    passes = [each for graph in graphs for each in passes_of(PrefillWork(graph, H100), 8192, hidden)]
    assert astuple(prefill.fit_rates(passes)[0]) == pytest.approx(astuple(hidden), rel=0.05)


def test_the_real_prefill_is_timed_at_each_size(tmp_path, monkeypatch):
    artifact, built = open_artifact(write_artifact(tmp_path, max_context=64, tpot_ms=1)), []
    monkeypatch.setattr(prefill, "build_in_cache", lambda deployment, _: built.append(deployment) or artifact)
    passes = prefill.time_passes(artifact.record.deployment, 64, torch.device("cpu"))
    assert [it.span for it in passes if not it.served] == [(0, 16), (0, 32), (0, 64)]
    assert [it.span for it in passes if it.served] == [(0, 16), (0, 32)] and all(it.ms > 0 for it in passes)
    assert (built[0].slo.goals, built[0].batch.sizes) == ({}, (1,))


@pytest.mark.parametrize(
    ("shape", "experts", "top", "measured_ms"),
    [((4096, 14336, 32, 8, 128, 2, 32000), 8, 2, 15.9), ((2048, 768, 32, 4, 128, 6, 151936), 128, 8, 16.0)],
)
def test_the_shipped_rates_hold_for_large_experts_and_for_small(shape, experts, top, measured_ms):
    """Layers of mixtral and of qwen3-30b-a3b, for 4,096 tokens on an H100."""
    work = PrefillWork(mixture(decoder(*shape), experts=experts, top=top), H100)
    cost = PrefillCost(work, PrefillRates(**shipped_calibration(H100)["prefill"]), 4096)
    assert cost.pass_ms([(0, 4096)]) == pytest.approx(measured_ms, rel=0.15)


def test_a_timed_pass_is_charged_only_for_the_experts_that_it_chose():
    work = PrefillWork(mixture(decoder(2048, 768, 16, 8, 128, 2, 64000), experts=64, top=4), H100)
    choices = torch.stack([torch.arange(64).view(16, 4) % count for count in (4, 12)])
    routed = prefill._as_routed(work, SimpleNamespace(prefill=SimpleNamespace(expert_choices=lambda: choices)))
    assert routed.experts == 8 and routed.padded_ms(16, PrefillRates()) < work.padded_ms(16, PrefillRates()) - 0.1
