"""Hybrids from transformers' code and their checkpoints to its logits."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from adamk.checkpoint import open_checkpoint
from adamk.errors import InputError
from adamk.graph import cost
from adamk.measure.baseline import TorchStep
from adamk.measure.reference import distance, float32_logits
from adamk.measure.workload import random_workload
from adamk.passes.fuse import fuse
from adamk.runtime import load
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.given import adopt_weights, random_weights
from adamk.scheduling.rows import Row
from adamk.spec import ModelSpec, SpeculationSpec
from adamk.verify.logits import check_logits
from adamk.verify.variants import check_variants
from tests.capture.harness import capture_config
from tests.checkpoint.samples import read
from tests.models import HYBRIDS, save_tiny, tiny_model
from tests.runtime.samples import write_artifact

DENSE, NEMOTRON = HYBRIDS["qwen3.5"], HYBRIDS["nemotron-3"]


@pytest.mark.parametrize("family", HYBRIDS)
def test_prefill_in_chunks_and_decoding_match_transformers_in_float32(family):
    graph, model = capture_config(HYBRIDS[family]).graph, tiny_model(HYBRIDS[family])
    tokens = torch.randint(graph.vocabulary, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    with torch.no_grad():
        wanted = model(torch.tensor([tokens]), use_cache=False).logits[0]
    weights = adopt_weights(model.state_dict(), graph, torch.device("cpu"))
    cache = PagedCache(graph, 10, 16, "cpu", torch.float32)
    for state in cache.recurrent.states.values():
        state.fill_(torch.nan)
    start = 0
    for end in (1, 3, 140, *range(141, 151)):
        logits = Interpreter(graph, weights, cache).forward([Row(tokens[start:end], start, range(10))])
        assert distance(logits[0], wanted[end - 1]) < 1e-4, end
        start = end
    assert graph.parameters == model.num_parameters()
    assert not [stage for stage in fuse(graph).stages if "mlp" in stage.name and stage.blocks]


def test_a_mixer_that_computes_something_else_is_refused():
    with pytest.raises(InputError, match=r"(?s)no op matches.*GatedDeltaNet"):
        capture_config(DENSE | {"hidden_act": "gelu", "num_hidden_layers": 2, "layer_types": DENSE["layer_types"][:2]})
    with pytest.raises(InputError, match=r"(?s)no op matches.*Mamba2Mixer"):
        capture_config(NEMOTRON | {"time_step_limit": [0.0, 50.0], "hybrid_override_pattern": "M*"})


def test_what_the_kernel_cannot_take_is_refused_by_name():
    graph = capture_config(DENSE).graph
    more = (replace(op, attrs={**op.attrs, "key_heads": 4}) if op.kind == "gated_delta" else op for op in graph.body)
    with pytest.raises(InputError, match="keys of 16, values of 64"):
        fuse(replace(graph, body=tuple(more)))


def test_a_published_checkpoint_loads_and_verifies(tmp_path):
    """It is multimodal, has a draft head, and keeps its rates in float32."""
    folder = save_tiny(tmp_path / "model", DENSE)
    own = load_file(folder / "model.safetensors")
    rates = {name: it.float() + 2**-12 for name, it in own.items() if name.endswith("A_log")}
    tensors = {name.replace("language_model.", ""): it for name, it in (own | rates).items()}
    tensors = {name.replace("model.", "model.language_model.", 1): it for name, it in tensors.items()}
    save_file(
        tensors | {"model.visual.norm": torch.ones(3), "mtp.fc.weight": torch.ones(3)}, folder / "model.safetensors"
    )
    wrapper = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": DENSE}
    (folder / "config.json").write_text(json.dumps(wrapper))
    graph, speculation = capture_config(DENSE).graph.with_chain_rows(3), SpeculationSpec("lookup", tokens=2)
    artifact = write_artifact(tmp_path, read(folder), graph, (3,), 80, speculation=speculation)
    engine = load(artifact, device="cpu")
    assert torch.equal(engine.weights["model.layers.0.linear_attn.A_log"], rates[min(rates)])
    checks = [check_logits(engine), *(check for _, check in check_variants(engine))]
    assert [check.faults for check in checks] == [[]] * 3
    assert max(check.allowed for check in checks) < 0.1


def test_nemotron_loads_under_its_published_names_and_verifies(tmp_path):
    folder = save_tiny(tmp_path / "model", NEMOTRON)
    assert "backbone.layers.1.mixer.experts.7.up_proj.weight" in load_file(folder / "model.safetensors")
    artifact = write_artifact(tmp_path, read(folder), capture_config(NEMOTRON).graph, (1,), 80)
    assert check_logits(load(artifact, device="cpu")).faults == []


def test_the_gate_of_a_shared_expert_is_never_quantised():
    config = HYBRIDS["qwen3.5-moe"]
    checkpoint = open_checkpoint(ModelSpec("test", architecture=config, quantization="w4a16"))
    names = checkpoint.quantised(capture_config(config).graph).formats()
    assert "model.layers.0.mlp.shared_expert.up_proj.weight" in names
    assert not any("shared_expert_gate" in name for name in names)


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-3"])
def test_the_reference_and_the_baseline_agree_with_the_interpreter(family):
    graph = capture_config(HYBRIDS[family]).graph
    weights = {name: tensor.float() for name, tensor in random_weights(graph, "cpu").items()}
    workload = random_workload(graph, cache := PagedCache(graph, 4, 16, "cpu", torch.float32, seats=2), 2, 20, 32)
    reference, baseline = float32_logits(weights, workload), TorchStep(dict(weights), workload).bind()()[0]
    rows = [
        Row([token], 19, pages)
        for token, pages in zip(*(it.tolist() for it in (workload.tokens, workload.tables)), strict=True)
    ]
    wanted = Interpreter(graph, weights, cache).forward(rows)
    assert max(distance(reference, wanted), distance(baseline, wanted)) < 1e-5


def test_the_costs_count_what_the_cache_holds():
    graph = capture_config(DENSE).graph.with_chain_rows(4)
    cache = PagedCache(graph, 1, 16, "cpu", seats=3)
    assert sum(state.nbytes for state in cache.recurrent.states.values()) == 3 * cost.seat_bytes(graph)
    one_copy = 2 * (4 * 32 * 64 + 3 * 384) * 4
    assert cost.step_bytes(graph, 2, 0) - cost.step_bytes(graph, 1, 0) == 2 * one_copy + 64 * 2
