"""A service and a plan for a model with windows, on the CPU."""

from dataclasses import replace

import pytest

import adamk
from adamk.artifact.store import open_artifact
from adamk.config import gpu_presets
from adamk.graph import cost
from adamk.passes.plan.estimates import memory_of
from adamk.runtime.serving.api import Beam, ParameterError
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.memory.window_size import WindowSize
from adamk.spec import SpeculationSpec, Target
from adamk.verify.logits import check_logits
from adamk.verify.variants import check_variants
from tests.artifact.samples import write_sample
from tests.bench.samples import with_attrs
from tests.capture.harness import capture_config
from tests.checkpoint.samples import read
from tests.drafts import samples as heads
from tests.graphs import decoder
from tests.models import FAMILIES, OTHER_FAMILIES, save_tiny
from tests.ranks.samples import divided
from tests.runtime.samples import bundle_of, preset, write_artifact
from tests.serving import draft_contract
from tests.serving.beam_contract import assert_all_ranked
from tests.serving.chain_contract import slow_prefill_down
from tests.serving.clients import serving
from tests.serving.contract import BATCH_SIZES, CONTEXT, Reference, assert_all_greedy, prompt_of
from tests.serving.grammar_contract import assert_greedy_within, matcher_of
from tests.windows.contract import GRAPH, assert_random_traffic_is_right

pytestmark = pytest.mark.usefixtures("two_steps_in_flight")
SHAPE = GRAPH, BATCH_SIZES, CONTEXT
WEIGHTS = {name: tensor.float() for name, tensor in random_weights(GRAPH, "cpu").items()}
REFERENCE = Reference(GRAPH, WEIGHTS, margin=1e-4)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_artifact(tmp_path_factory.mktemp("windows"), preset(eos_token_id=[0, 2]), *SHAPE)


def test_traffic_with_pauses(plain):
    with serving(plain, WEIGHTS, chunk_tokens=24, cache_tokens=24 * 16) as client:
        assert_random_traffic_is_right(client, REFERENCE, seed=0)
        assert_all_greedy(client, REFERENCE, [prompt_of(60, seed) for seed in range(4)], 45)
        assert client.service.statistics().preemptions


def test_the_chain_kernel_takes_forced_tokens_in_the_pages_of_plain_steps(plain, tmp_path, monkeypatch):
    slow_prefill_down(monkeypatch)
    artifact = write_artifact(tmp_path, preset(eos_token_id=[0, 2]), *SHAPE, chain_rows=16)
    assert WindowSize.of(artifact).row_pages == WindowSize.of(plain).row_pages
    with serving(artifact, WEIGHTS, chunk_tokens=24) as client:
        assert client.service.parts.executor.runner.cache.window
        forced = "[a-c]-abcdefabcdefabcdefabcdefabcdefabcdefabcdefabcdef"
        requests = [client.request(prompt_of(9 + 20 * n), 60, matcher=matcher_of(forced)) for n in range(4)]
        for request, events in zip(requests, client.run(*requests), strict=True):
            assert_greedy_within(forced, REFERENCE, request.prompt, events)
        assert sum(client.service.statistics().accepted_tokens) > 20
        assert_all_greedy(client, REFERENCE, [prompt_of(30, 5)], 3)


def test_traffic_with_a_draft_model_and_chains(tmp_path, monkeypatch):
    slow_prefill_down(monkeypatch)
    checkpoint, speculation = preset(eos_token_id=[0, 2]), SpeculationSpec("acme/draft", 3)
    draft = bundle_of(checkpoint, *SHAPE, speculation=SpeculationSpec("lookup", 1))
    artifact = write_artifact(tmp_path, checkpoint, *SHAPE, speculation=speculation, draft=draft)
    with draft_contract.drafting(artifact, WEIGHTS, WEIGHTS, chunk_tokens=40) as client:
        assert_random_traffic_is_right(client, REFERENCE, seed=1, turns=1)
        draft_contract.assert_all_were_kept(client, REFERENCE)


@pytest.mark.parametrize("kind", heads.HEADS)
def test_a_draft_head_guesses_as_it_does_beside_a_whole_cache(kind, tmp_path):
    (config, tensors), graph = (
        heads.HEADS[kind],
        with_attrs(heads.GRAPH, "attention", windows=(20, 0, *[7] * (heads.LAYERS - 2))),
    )
    artifact = heads.artifact_with(heads.write_head(tmp_path / "head", config, tensors()), graph)
    weights, runs = {name: tensor.float() for name, tensor in random_weights(graph, "cpu").items()}, []
    for options in ({"chunk_tokens": 32}, {}):
        with (
            serving(artifact, weights, prefix_reuse=False, max_batch=1, **options) as client,
            heads.watching() as drafts,
        ):
            assert bool(client.service.parts.executor.runner.cache.window) == bool(options)
            runs.append((client.generate([prompt_of(130)], 20), [draft.tokens for draft in drafts]))
    assert runs[0] == runs[1] and runs[0][1]


def test_two_ranks(tmp_path):
    graph = decoder(hidden=64, inner=64, heads=2, kv_heads=2, windows=[20, 0])
    weights = {name: tensor.float() for name, tensor in random_weights(graph, "cpu").items()}
    artifact = write_artifact(tmp_path, preset(eos_token_id=[0, 2]), graph, (2,), CONTEXT)
    with serving(divided(artifact, 2), weights, chunk_tokens=24) as client:
        assert client.service.parts.executor.runner.cache.window
        requests = client.request(prompt_of(150), 20), client.request(prompt_of(141), 6, beam=Beam(3))
        assert_all_ranked(client, Reference(graph, weights, margin=1e-4), *requests)


def test_long_beams_go_round_their_lanes_and_too_many_are_refused(plain):
    with serving(plain, WEIGHTS, chunk_tokens=16, prefix_reuse=False) as client:
        assert_all_ranked(client, REFERENCE, client.request(prompt_of(45), 75, beam=Beam(3)))
        with pytest.raises(ParameterError, match="takes 304 tokens of the KV cache, which has 272"):
            client.run(client.request(prompt_of(45), 75, beam=Beam(4)))


def test_kernels_that_take_one_table_keep_every_token(tmp_path):
    bundle = bundle_of(preset(eos_token_id=[0, 2]), *SHAPE)
    kernels = tuple(replace(it, arguments=it.arguments[:-1]) for it in bundle.record.kernels)
    stored = open_artifact(write_sample(tmp_path, replace(bundle, record=replace(bundle.record, kernels=kernels))))
    with serving(stored, WEIGHTS, chunk_tokens=24) as client:
        assert client.service.parts.executor.runner.cache.window is None
        assert_all_ranked(client, REFERENCE, client.request(prompt_of(90), 5))


@pytest.mark.parametrize("config", [FAMILIES["mistral"], OTHER_FAMILIES["gemma3"]], ids=["all layers", "some"])
def test_the_cache_is_as_planned_and_verify_passes(config, tmp_path):
    config = config | {"max_position_embeddings": 2048}
    graph, checkpoint = capture_config(config).graph, read(save_tiny(tmp_path / "checkpoint", config))
    engine = adamk.load(write_artifact(tmp_path, checkpoint, graph, (3,), 1300), device="cpu")
    planned = memory_of(graph, Target(gpu_presets()["h100"], graph.dtype, (3,), 1300, 16)).cache_bytes
    assert sum(pool.nbytes for pool in engine.runner.cache.pools) == planned < cost.cache_bytes(graph, 3, 1300, 16)
    assert engine.runner.step_ms(3, 1300) > 0
    assert not any(check.faults for check in (check_logits(engine), *(it for _, it in check_variants(engine))))


def test_a_longer_context_adds_only_to_the_full_layers():
    graph, gpu = decoder(layers=4, windows=[128, 128, 128, 0]), gpu_presets()["h100"]
    short, long, longer = (memory_of(graph, Target(gpu, "bf16", (8,), it)).cache_bytes for it in (128, 8192, 16384))
    assert short == cost.cache_bytes(graph, 8, 128, 32)
    assert longer - long == 8 * 8192 * graph.states[3].token_bytes
