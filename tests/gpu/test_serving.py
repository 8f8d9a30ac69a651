"""The serving engine on a real card: a built artifact behind the service, then the helper kernels alone."""

import json
from functools import cache

import pytest
import torch

from adamk.bench.first_token import time_prompts
from adamk.measure.local import build_in_cache, local_deployment
from adamk.runtime.device.megakernel import Megakernel
from adamk.runtime.serving.api import Sampling
from adamk.runtime.weights.given import random_weights
from tests.gpt_oss import with_sinks
from tests.graphs import decoder, latent, packed, sandwiched, two_shapes
from tests.models import FAMILIES
from tests.serving import contract
from tests.serving import helper_cases as cases
from tests.serving.clients import serving
from tests.serving.helper_rig import (
    PrefillRig,
    assert_a_nan_stays_in_its_sequence,
    assert_cudnn_takes_expanded_latents,
    assert_few_tokens_need_no_unpacking,
    assert_long_rows_expand_their_latents,
    assert_unpacks_exactly,
    helpers_for,
)

pytestmark = pytest.mark.gpu

REAL_SHAPES = {
    "llama7b": decoder(4096, 11008, 32, 32, 128, layers=1, vocabulary=32000, dtype="fp16"),
    "qwen3-1.7b": decoder(2048, 6144, 16, 8, 128, layers=1, vocabulary=151936, head_norm=True, tied=True),
}
PACKED_SHAPES = {
    # The head is larger than the buffer that it is unpacked into.
    "packed-llama7b": packed(REAL_SHAPES["llama7b"], "int4/g128/sym/fp16", ordered=True, logits="int8/g128/sym/fp16"),
    "packed-qwen3-1.7b": packed(REAL_SHAPES["qwen3-1.7b"], "int4/g128/asym/fp16", down_proj="fp8/g128/sym/fp32"),
}
SHAPES = REAL_SHAPES | PACKED_SHAPES
LONG = {
    "heads of 128": decoder(heads=8, kv_heads=2, head_dim=128),
    "heads of 96, fp16": decoder(heads=2, kv_heads=2, head_dim=96, dtype="fp16"),
    "heads of 256, an FP8 cache": decoder(head_dim=256).with_cache_scales((0.3, 0.02), (0.04, 1.7)),
    "sinks, a window": with_sinks(decoder(head_dim=64, windows=[128, 0])),
    "soft caps, a window": sandwiched(decoder(head_dim=256, head_norm=True, windows=[700, 0])),
    "heads of 512": two_shapes(),
}


def build_tiny(folder, device, *more, context=contract.CONTEXT):
    """The pins only shorten the search. The SLO is there so that the service times its kernels."""
    config = FAMILIES["qwen3"] | {"tie_word_embeddings": False, "torch_dtype": "float16"}
    config["max_position_embeddings"] = max(config.get("max_position_embeddings", 0), context)
    (folder / "config.json").write_text(json.dumps(config))
    overrides = [f"model.source={folder}", "batch.sizes=[1,2,4]", "batch.page_tokens=16", "slo.tpot_ms=1000"]
    overrides += ["search.pin.page_bytes=16384", "search.pin.loader_warps=4", *more]
    return build_in_cache(local_deployment(overrides, context, torch.device(device)))


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return build_tiny(tmp_path_factory.mktemp("tiny"), "cuda")


@pytest.fixture(scope="module")
def weights(artifact):
    return random_weights(artifact.graph, "cpu")


@pytest.fixture
def open_client(artifact, weights):
    def open_client(poisoned=None, **options):
        return serving(artifact, contract.with_poison(weights, poisoned), "cuda", **options)

    return open_client


@pytest.fixture
def reference(artifact, weights):
    return contract.Reference(artifact.graph, weights, margin=0.03)


@cache
def real_helpers(name):
    return helpers_for(SHAPES[name], "cuda", 32)


@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(check, open_client, reference):
    check(open_client, reference)


def test_a_default_build_serves_with_its_helpers_and_its_whole_batch(open_client):
    with open_client() as client:
        assert (client.service.notes, client.service.statistics().batch_limit) == ((), 4)


def test_an_artifact_without_helpers_serves_and_says_so(open_client, reference, monkeypatch):
    monkeypatch.setattr("adamk.runtime.runner.load_helpers", lambda artifact, device: None)
    contract.a_drawn_token_is_what_the_next_step_reads(open_client, reference)
    with open_client() as client:
        assert "no helper kernels" in client.service.notes[0]


def test_memory_is_flat(open_client):
    with open_client() as client:
        reserved = []
        for _ in range(3):
            prompts = [contract.prompt_of(length) for length in range(1, 200, 13)]
            client.generate(prompts, 4, sampling=Sampling(temperature=1, presence_penalty=1, logprobs=2))
            reserved.append(torch.cuda.memory_reserved())
        assert reserved[1] == reserved[2]


def test_a_quantised_models_first_token_is_transformers_after_short_and_long_passes(tmp_path):
    artifact = build_tiny(tmp_path, "cuda", "model.quantization=w4a16", context=9500)
    assert artifact.plan.memory.unpacked_bytes
    lines = time_prompts(artifact, [60, 1000, 9400], torch.device("cuda"), baseline=False)
    assert [line.error < 0.01 for line in lines] == [True] * 3


def test_a_kernels_fault_fails_the_service(open_client, monkeypatch):
    step = Megakernel.step
    with open_client() as client:
        monkeypatch.setattr(Megakernel, "step", lambda self, tokens, *rest, **_: step(self, tokens + 999, *rest))
        (events,) = client.run(client.request([5, 6], 9))
        assert "The kernel refused its input" in events[-1].error
        client.wait_for(lambda: client.failures)


@pytest.mark.parametrize("case", cases.PREFILLS)
def test_prefill_matches_float32(case):
    graph, page_tokens, passes = cases.PREFILLS[case]
    rig = PrefillRig(graph, "cuda", helpers_for(graph, "cuda", page_tokens), 80, page_tokens)
    for counts in passes:
        rig.assert_matches(counts)


def test_long_rows_expand_their_latents(monkeypatch):
    graph = cases.PREFILLS["latent attention"][0]
    assert_long_rows_expand_their_latents(graph, "cuda", helpers_for(graph, "cuda"), monkeypatch)


def test_cudnn_takes_expanded_latents(monkeypatch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("cuDNN is used from Hopper on")
    graph = latent(decoder(hidden=72, inner=40, head_dim=64, layers=1), rank=512, plain=192, value=256)
    assert_cudnn_takes_expanded_latents(graph, "cuda", helpers_for(graph, "cuda"), monkeypatch, 1024)


@pytest.mark.parametrize("case", cases.PACKED)
def test_unpacking_gives_the_bits_of_pytorch(case):
    assert_unpacks_exactly(cases.PACKED[case], "cuda", helpers_for(cases.PACKED[case], "cuda"))


@pytest.mark.parametrize("case", cases.PACKED)
def test_few_tokens_need_no_unpacking(case):
    assert_few_tokens_need_no_unpacking(cases.PACKED[case], "cuda", helpers_for(cases.PACKED[case], "cuda"))


@pytest.mark.parametrize("name", SHAPES)
def test_graphed_prefill_of_a_real_layer_matches_float32_and_the_plain_one(name):
    plain, graphed = (PrefillRig(SHAPES[name], "cuda", real_helpers(name), 1024, 32, on) for on in (False, True))
    for counts in ([64], [0, 1024], [300, 0, 7], [1, 0, 1], [600, 0, 129]):
        assert torch.equal(plain.assert_matches(counts), graphed.assert_matches(counts))


@pytest.mark.parametrize("name", LONG)
def test_long_and_shared_prompts_match_float32_with_and_without_graphs(name):
    helpers = helpers_for(LONG[name], "cuda", 32)
    rigs = [PrefillRig(LONG[name], "cuda", helpers, 14000, 32, on, chunk=4096) for on in (False, True)]
    passes = [1024], [3072], [4000], [96, 0, 200], [4096], [1500], [30, 140, 9], [1], [5, 1100, 500]
    for counts in passes:
        for rig in rigs if counts == [30, 140, 9] else ():
            rig.share(5312)
        assert torch.equal(*(rig.assert_matches(counts) for rig in rigs))
    if not rigs[0].forms[0].scored_keys:
        assert any(it.pieces for it in rigs[0].forms) == (torch.cuda.get_device_capability() >= (9, 0))


@pytest.mark.parametrize("case", ["rearranged", "soft caps, two ropes"])
def test_a_nan_stays_in_its_sequence(case):
    graph = cases.PREFILLS[case][0]
    assert_a_nan_stays_in_its_sequence(graph, "cuda", helpers_for(graph, "cuda"), graphed=True)


@pytest.mark.parametrize("name", PACKED_SHAPES)
def test_unpacked_copies_match_float32(name):
    rig = PrefillRig(SHAPES[name], "cuda", real_helpers(name), 1024, 32, graphed=True, unpacked=True)
    for counts in ([9], [60], [300, 0, 7]):
        rig.assert_matches(counts)


@pytest.mark.parametrize("name", REAL_SHAPES)
def test_sampler(name):
    for check in cases.SAMPLER_CHECKS:
        check(REAL_SHAPES[name].vocabulary, "cuda", real_helpers(name))


def test_draws_have_the_right_distribution():
    for sampling in cases.DISTRIBUTIONS:
        cases.assert_draws_are_distributed(sampling, 32000, "cuda", real_helpers("llama7b"), seeds=1000, steps=20)
