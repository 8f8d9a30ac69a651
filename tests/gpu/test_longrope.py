"""Sequences on both sides of longrope's threshold, and across it, on the card."""

import pytest
import torch

import adamk
from adamk.cli.main import main
from adamk.measure.local import build_in_cache, local_deployment
from tests.models import save_tiny
from tests.runtime import longrope

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("phi3"), longrope.CONFIG, dtype=torch.float16)
    overrides = [f"model.source={folder}", "model.dtype=fp16", "batch.sizes=[1,4]", "batch.page_tokens=16"]
    return build_in_cache(local_deployment(overrides, longrope.CONTEXT, torch.device("cuda")))


def test_the_engine_goes_by_each_sequences_length(artifact):
    longrope.assert_the_engine_goes_by_each_length(adamk.load(artifact), tolerance=0.01, margin=0.03)


def test_the_service_goes_by_each_sequences_length(artifact):
    longrope.assert_the_service_goes_by_each_length(artifact, adamk.load(artifact).weights, "cuda", margin=0.03)


def test_verify_passes_it(artifact):
    assert main(["verify", str(artifact.path)]) == 0
