"""A service with a draft head, on the CPU."""

from functools import partial

import pytest
import torch

from adamk.errors import InputError
from adamk.runtime.serving.api import Sampling
from adamk.runtime.weights.given import random_weights
from tests.drafts import contract
from tests.drafts.samples import EAGLE, GRAPH, HEADS, artifact_with, eagle_tensors, watching, write_head
from tests.serving.clients import serving
from tests.serving.contract import Reference, assert_all_greedy, prompt_of

pytestmark = pytest.mark.usefixtures("two_steps_in_flight")


@pytest.fixture(scope="module")
def weights():
    return {name: tensor.float() for name, tensor in random_weights(GRAPH, "cpu").items()}


@pytest.fixture(scope="module", params=HEADS)
def artifact(request, tmp_path_factory):
    config, tensors = HEADS[request.param]
    return artifact_with(write_head(tmp_path_factory.mktemp("heads") / "head", config, tensors()))


@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(check, artifact, weights):
    check(partial(serving, artifact, weights), Reference(GRAPH, weights, 1e-4), 1e-5)


def test_random_weights_serve_for_the_head_too(artifact):
    with serving(artifact, "random") as client, watching() as drafts:
        client.generate([prompt_of(5)], 6)
    assert drafts and all(draft.logits.isfinite().all() for draft in drafts)


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_that_is_not_finite_only_costs_time(kind, weights, tmp_path):
    config, tensors = HEADS[kind]
    tensors = tensors()
    tensors["fc.weight"].fill_(torch.nan)
    with serving(artifact_with(write_head(tmp_path / "head", config, tensors)), weights) as client:
        assert_all_greedy(client, Reference(GRAPH, weights, 1e-4), [prompt_of(5), prompt_of(30)], 6)
        client.generate([prompt_of(4)], 5, sampling=Sampling(temperature=1))
        assert client.service.statistics().draft_tokens


def test_ids_in_place_of_offsets_are_refused(weights, tmp_path):
    tensors = eagle_tensors()
    tensors["d2t"] += torch.arange(len(tensors["d2t"]))
    artifact = artifact_with(write_head(tmp_path / "head", EAGLE, tensors))
    with pytest.raises(InputError, match="'d2t' leads outside the model's vocabulary"), serving(artifact, weights):
        pass
