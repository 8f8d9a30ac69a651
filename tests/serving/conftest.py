import pytest

from adamk.runtime.weights.given import random_weights
from tests.graphs import decoder
from tests.runtime.samples import preset, write_artifact
from tests.serving import contract
from tests.serving.clients import serving


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    graph = decoder(hidden=64, inner=96, heads=2, kv_heads=1)
    folder = tmp_path_factory.mktemp("serving")
    return write_artifact(folder, preset(eos_token_id=[0, 2]), graph, contract.BATCH_SIZES, contract.CONTEXT)


@pytest.fixture(scope="session")
def weights(artifact):
    """In float32, where the order of a sum does not decide a token."""
    return {name: tensor.float() for name, tensor in random_weights(artifact.graph, "cpu").items()}


@pytest.fixture
def open_client(artifact, weights):
    return lambda poisoned=None, **options: serving(artifact, contract.with_poison(weights, poisoned), **options)


@pytest.fixture
def reference(artifact, weights):
    return contract.Reference(artifact.graph, weights, margin=1e-4)
