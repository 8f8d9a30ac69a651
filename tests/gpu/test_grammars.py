"""Grammars on a real card, where a step's draw is queued after its pass. `test_speculation.py` has them with drafts."""

import pytest

from adamk.runtime.weights.given import random_weights
from tests.gpu.test_serving import build_tiny
from tests.serving import contract, grammar_contract
from tests.serving.clients import serving

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=[(), ("beam.width=8",)], ids=["plain", "trees"])
def artifact(request, tmp_path_factory):
    return build_tiny(tmp_path_factory.mktemp("tiny"), "cuda", *request.param)


@pytest.mark.parametrize("check", grammar_contract.CHECKS)
def test_contract(check, artifact):
    weights = random_weights(artifact.graph, "cpu")

    def open_client(poisoned=None, **options):
        return serving(artifact, contract.with_poison(weights, poisoned), "cuda", **options)

    check(open_client, contract.Reference(artifact.graph, weights, margin=0.03))
