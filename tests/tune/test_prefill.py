from dataclasses import astuple, replace

import pytest
import torch

from adamk.artifact.store import open_artifact
from adamk.scheduling.costs import PrefillCost, PrefillWork
from adamk.spec import PrefillRates
from adamk.tune import prefill
from tests.bench.samples import write_artifact
from tests.graphs import decoder
from tests.tune.synthetic import H100, HIDDEN_RATES


def test_rates_from_two_models_predict_a_third():
    small, large, other = (
        PrefillWork(decoder(hidden, 3 * hidden, hidden // 128, 8, 128, layers, 64000), H100)
        for hidden, layers in ((1024, 28), (4096, 32), (3072, 40))
    )
    passes = []
    for work in (small, large):
        told, true = PrefillCost(work, PrefillRates()), PrefillCost(work, HIDDEN_RATES)
        passes += [prefill.TimedPass(told, span, true.pass_ms([span])) for span in prefill.spans_up_to(16384)]
    rates, worst = prefill.fit_rates(passes)
    assert worst < 0.01 and astuple(rates) == pytest.approx(astuple(HIDDEN_RATES), rel=0.05)
    for tokens in (16, 1000, 30000):
        ours, true = (PrefillCost(other, it).prompt_ms(0, tokens) for it in (rates, HIDDEN_RATES))
        assert ours == pytest.approx(true, rel=0.01)
    assert prefill.fit_rates([replace(it, ms=it.ms / 100) for it in passes])[0].tensor_share == 1


def test_the_real_prefill_is_timed_at_each_size(tmp_path, monkeypatch):
    artifact, built = open_artifact(write_artifact(tmp_path, max_context=64, tpot_ms=1)), []
    monkeypatch.setattr(prefill, "build_in_cache", lambda deployment, _: built.append(deployment) or artifact)
    passes = prefill.time_passes(artifact.record.deployment, 64, torch.device("cpu"))
    assert [it.span for it in passes] == [(0, 16), (0, 32), (0, 64)] and all(it.ms > 0 for it in passes)
    assert (built[0].slo.goals, built[0].batch.sizes) == ({}, (1,))
