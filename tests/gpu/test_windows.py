"""Layers that hold only their window, on a real card."""

import json

import pytest
import torch

import adamk
from adamk.graph import cost
from adamk.measure.local import build_in_cache, local_deployment
from adamk.runtime.serving.api import Beam
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.rows import CHUNK_TOKENS
from adamk.verify.latency import time_requests
from adamk.verify.logits import check_logits
from adamk.verify.variants import check_variants
from tests.models import FAMILIES
from tests.serving.beam_contract import GRID, assert_all_ranked
from tests.serving.clients import serving
from tests.serving.contract import CONTEXT, Reference, prompt_of
from tests.windows import contract

pytestmark = pytest.mark.gpu


def build(folder, context, *more):
    windows = {"sliding_window": 20, "max_window_layers": 2, "max_position_embeddings": context}
    config = FAMILIES["qwen2-windowed"] | windows | {"torch_dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))
    overrides = [f"model.source={folder}", "batch.page_tokens=16", "search.pin.page_bytes=16384", *more]
    return build_in_cache(local_deployment([*overrides, "search.pin.loader_warps=4"], context, torch.device("cuda")))


@pytest.mark.parametrize("case", contract.KERNELS)
def test_a_step(case):
    contract.assert_two_tables_give_the_same_bits("cuda", case)


def test_prefill_and_a_wide_pass():
    contract.assert_fused_passes_give_the_same_bits("cuda")


def test_traffic_with_drafts(tmp_path):
    artifact = build(tmp_path, CONTEXT, "batch.sizes=[4]", "speculation.draft=lookup", "speculation.tokens=3")
    weights = random_weights(artifact.graph, "cpu")
    reference = Reference(artifact.graph, weights, margin=0.03)
    with serving(artifact, weights, "cuda", chunk_tokens=40, cache_tokens=2 * CONTEXT) as client:
        for seed in range(4):
            contract.assert_random_traffic_is_right(client, reference, seed)
        assert_all_ranked(client, reference, client.request(prompt_of(45), 120, beam=Beam(3)))


def test_verify_and_wide_beams(tmp_path):
    artifact = build(tmp_path, 4096, "batch.sizes=[2]", "beam.width=80", "slo.output_tokens=3", "slo.ttft_ms=1e4")
    engine = adamk.load(artifact, "random", "cuda")
    longer = (engine.runner.capacity.chunk_tokens - CHUNK_TOKENS) * cost.window_token_bytes(artifact.graph, 4096)
    assert sum(pool.nbytes for pool in engine.runner.cache.pools) == artifact.plan.memory.cache_bytes + longer
    assert engine.runner.cache.window
    assert not any(check.faults for check in (check_logits(engine), *(it for _, it in check_variants(engine))))
    assert time_requests(engine).requests
    weights = random_weights(artifact.graph, "cpu")
    with serving(artifact, weights, "cuda", chunk_tokens=32) as client:
        request = client.request(prompt_of(175), 3, beam=Beam(70), choices=GRID)
        assert_all_ranked(client, Reference(artifact.graph, weights, margin=0.03), request)
