"""The families that are not built like a Llama, from a checkpoint through the compiler to transformers' logits."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch

import adamk
from adamk.artifact.engines import declined_features, require_servable, serving_engines
from adamk.cli.host.engines import serve_commands
from adamk.cli.main import main
from adamk.errors import InputError
from adamk.measure.baseline import TorchStep
from adamk.measure.reference import float32_logits
from adamk.measure.workload import random_workload
from adamk.passes.check import prove
from adamk.passes.fuse import fuse
from adamk.passes.fuse.rewrites import without_slices
from adamk.runtime import load
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.plugins.fit import Host, check_host
from adamk.runtime.weights.given import adopt_weights
from adamk.scheduling.rows import Row
from adamk.spec import ModelSpec
from adamk.verify.logits import MAX_RATIO, check_logits
from adamk.verify.upstream import Upstream
from tests.capture.harness import capture_config
from tests.checkpoint.samples import read
from tests.graphs import decoder, fused, packed, parallel
from tests.kernels import rig as kernels
from tests.kernels.rig import Rig, distance
from tests.models import OTHER_FAMILIES, save_tiny, tiny_model
from tests.passes.shapes import best, target
from tests.runtime.samples import write_artifact

STEPS = 64


def weights_of(family, dtype):
    given, graph = tiny_model(OTHER_FAMILIES[family]).state_dict(), capture_config(OTHER_FAMILIES[family]).graph
    return adopt_weights({name: each.to(dtype) for name, each in given.items()}, graph, torch.device("cpu"))


@pytest.fixture(scope="module")
def artifact_of(tmp_path_factory):
    @cache
    def made(family):
        folder = tmp_path_factory.mktemp(family)
        checkpoint = read(save_tiny(folder / "model", OTHER_FAMILIES[family]))
        return write_artifact(folder, checkpoint, capture_config(OTHER_FAMILIES[family]).graph, max_context=96)

    return made


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_the_cpu_engine_is_as_near_to_float32_as_transformers(artifact_of, family):
    check = check_logits(load(artifact_of(family), device="cpu"))
    assert check.steps >= STEPS
    assert check.repeatable
    assert check.distance <= MAX_RATIO * check.transformers_distance < 0.1


@pytest.mark.parametrize("family", ["phi3", "falcon40b", "gemma2", "gemma3", "gemma4", "smollm3", "arcee"])
def test_the_kernel_is_as_near_to_float32_as_transformers(monkeypatch, family):
    weights = weights_of(family, torch.bfloat16)
    monkeypatch.setattr(kernels, "random_weights", lambda *_: weights)
    rig = Rig(capture_config(OTHER_FAMILIES[family]).graph, max_context=STEPS)
    tokens = [(29 * place + 3) % rig.graph.vocabulary for place in range(STEPS)]
    ours = torch.cat([rig.step([token], [length]) for length, token in enumerate(tokens, 1)])
    upstream = Upstream(OTHER_FAMILIES[family], weights)
    exact, rounded = (upstream.forward(tokens, STEPS, float32).logits for float32 in (True, False))
    assert distance(ours, exact) <= MAX_RATIO * distance(rounded, exact) < 0.1


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_the_reference_and_the_baseline_agree_with_the_interpreter(family):
    graph, weights = capture_config(OTHER_FAMILIES[family]).graph, weights_of(family, torch.float32)
    pool = PagedCache(graph, 2, 16, "cpu", torch.float32)
    workload = random_workload(graph, pool, 1, 20, 32)
    reference, baseline = float32_logits(weights, workload), TorchStep(dict(weights), workload).bind()()[0]
    wanted = Interpreter(graph, weights, pool).forward([Row(workload.tokens.tolist(), 19, workload.tables[0].tolist())])
    assert max(distance(reference, wanted), distance(baseline, wanted)) < 1e-5


def test_the_engine_plugins_decline_by_name(artifact_of):
    artifact = artifact_of("granite")
    artifact = replace(artifact, model_config={**artifact.model_config, "model_type": "lfm2"})
    with pytest.raises(InputError, match=r"the architecture lfm2.*do not serve"):
        check_host(artifact, Host(torch.device("cpu"), torch.bfloat16, 96))
    assert not serve_commands(artifact)


def test_vllms_plugin_takes_gemma_4_as_it_is_built(artifact_of, tmp_path, capsys):
    require_servable(artifact_of("gemma4"), "vllm")
    words = f"model.source={save_tiny(tmp_path, OTHER_FAMILIES['gemma4'])}", "+gpu=l20"
    assert main(["plan", *words, "--json"]) == 0 and json.loads(capsys.readouterr().out)["plugin_engines"] == ["vllm"]


def test_a_family_is_offered_only_to_the_engines_that_take_it(artifact_of):
    assert [serving_engines(artifact_of(family)) for family in ("phi3", "gemma2")] == [("trtllm", "vllm"), ("vllm",)]
    with pytest.raises(InputError, match="with --engine vllm, or without"):
        require_servable(artifact_of("gemma2"), "trtllm")


def test_the_plugins_decline_a_context_in_which_longrope_changes():
    config = OTHER_FAMILIES["phi3"] | {"original_max_position_embeddings": 8}
    (reason,) = declined_features(capture_config(config).graph, config, ModelSpec("tiny"), 96)
    assert "longrope" in reason


@pytest.mark.parametrize(("context", "engines"), [(32, ["vllm"]), (33, None)])
def test_a_plan_says_that_vllms_plugin_takes_cohere_2_within_its_window(tmp_path, capsys, context, engines):
    config = {"model_type": "cohere2", "sliding_window": 32, "num_hidden_layers": 4, "hidden_size": 128}
    config |= {"num_attention_heads": 4, "intermediate_size": 128, "vocab_size": 256, "eos_token_id": 2}
    words = f"model.source={save_tiny(tmp_path, config)}", "+gpu=l20", f"batch.max_context={context}"
    assert main(["plan", *words, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["plugin_engines"] == engines and ("Cohere 2's window" in str(plan["plugins_decline"])) == (not engines)


def test_a_quantised_falcon_builds_and_verifies(tmp_path):
    folder = save_tiny(tmp_path / "model", OTHER_FAMILIES["falcon40b"])
    words = (f"model.source={folder}", "+gpu=l20", "model.quantization=w4a16", "batch.max_context=96")
    engine = load(adamk.build(*words, out=tmp_path), folder, "cpu")
    assert len(engine.graph.formats()) == 8
    check = check_logits(engine)
    assert check.distance <= MAX_RATIO * check.transformers_distance < 0.1


def test_a_packed_matrix_is_sliced_only_between_slabs():
    with pytest.raises(InputError, match=r"gate_up_proj.weight is packed, so its parts need multiples of 8 rows"):
        without_slices(packed(fused(decoder(inner=100)), "int4/g128/sym/fp16").body)


def test_parallel_branches_take_turns():
    stages = fuse(parallel(decoder(), norms=2)).stages
    assert [stage.name for stage in stages if stage.section == "body"] == [
        "input_layernorm+post_attention_layernorm", "self_attn.q_proj+k_proj+v_proj", "mlp.up_proj", "mixed",
        "mlp.down_proj", "self_attn.o_proj",
    ]  # fmt: skip


@pytest.mark.parametrize("batch", [1, 3])
def test_every_arrangement_of_parallel_branches_is_free_of_hazards(batch):
    graph = parallel(decoder())
    wanted = target(graph, "l4", batch, context=64)
    for arrangement in range(len(fuse(graph).arrangements)):
        pins = {"arrangement": arrangement, "page_bytes": 8192, "pages": 4, "consumer_warps": 4}
        prove(best(graph, replace(wanted, pin=pins)), graph, wanted.gpu)
