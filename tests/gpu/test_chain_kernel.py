"""The chain kernel on a real card. `test_models.py` checks its logits for each model that gets one."""

import pytest

from adamk.runtime.weights.given import random_weights
from tests.gpu.test_serving import build_tiny
from tests.serving import chain_contract, contract, grammar_contract
from tests.serving.clients import serving

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return build_tiny(tmp_path_factory.mktemp("tiny"), "cuda", "batch.chains=always")


@pytest.mark.parametrize("check", [*chain_contract.CHAIN_KERNEL_CHECKS, *grammar_contract.CHECKS])
def test_contract(check, artifact, monkeypatch):
    weights = random_weights(artifact.graph, "cpu")
    chain_contract.slow_prefill_down(monkeypatch)

    def open_client(poisoned=None, **options):
        return serving(artifact, contract.with_poison(weights, poisoned), "cuda", **options)

    check(open_client, contract.Reference(artifact.graph, weights, margin=0.03))
