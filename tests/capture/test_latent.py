"""Latent attention: its published tensors, and the forms of it that are refused."""

import pytest
import torch
from transformers.models.glm4_moe_lite import modeling_glm4_moe_lite as glm

import adamk
from adamk.capture import capture
from adamk.errors import InputError
from adamk.graph.cost import token_bytes
from adamk.passes.fuse import fuse
from adamk.spec import ModelSpec
from adamk.verify.logits import check_logits
from tests.capture.harness import capture_config, capture_folder, distance, run_pass
from tests.checkpoint.samples import read
from tests.loading import load_weights
from tests.mixtures import published_tensors, write_checkpoint
from tests.models import GLM_FLASH, save_tiny, tiny_model
from tests.quantised import write_awq, write_gptq
from tests.runtime.samples import write_artifact

DENSE = GLM_FLASH | {"num_hidden_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 64}


def test_a_published_checkpoint_verifies(tmp_path):
    folder = write_checkpoint(tmp_path / "model", GLM_FLASH, published_tensors(GLM_FLASH))
    artifact = write_artifact(tmp_path, read(folder), capture_config(GLM_FLASH).graph, max_context=24)
    assert not check_logits(adamk.load(artifact, device="cpu")).faults


@pytest.mark.parametrize("settings", [{}, {"v_head_dim": 32, "qk_nope_head_dim": 64}, {"rope_parameters": YARN}])
def test_logits_match_transformers_in_float32(settings):
    assert distance(capture_config(DENSE | settings).graph, tiny_model(DENSE | settings)) < 1e-5


def test_a_token_takes_only_its_latent_and_its_turned_key():
    assert token_bytes(capture_config(GLM_FLASH).graph) == GLM_FLASH["num_hidden_layers"] * (48 + 16) * 2


@pytest.mark.parametrize("write", [write_gptq, write_awq])
def test_a_quantised_expansion_is_unpacked_as_it_loads(tmp_path, write):
    config = DENSE | {"q_lora_rank": 64, "kv_lora_rank": 64}
    values = write(save_tiny(tmp_path / "plain", config), tmp_path / "packed", group=32)
    graph = capture_folder(tmp_path / "packed").graph
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    assert name not in graph.formats() and name.replace("kv_b", "q_b") in graph.formats()
    assert torch.equal(load_weights(tmp_path / "packed", graph, "cpu", torch.float32)[name], values[name])


def test_a_rope_in_halves_is_refused():
    with pytest.raises(InputError, match=r"no op matches(?s:.*)Glm4MoeLiteAttention"):
        capture_config(DENSE | {"rope_interleave": False})


def test_sizes_beyond_the_kernel_are_refused():
    with pytest.raises(InputError, match=r"a latent of 24 columns, keys of 32 \+ 16 and values of 64"):
        fuse(capture_config(DENSE | {"kv_lora_rank": 24}).graph)


def test_a_module_that_computes_something_else_is_not_taken_for_it(monkeypatch):
    turned = glm.apply_rotary_pos_emb_interleave
    monkeypatch.setattr(glm, "apply_rotary_pos_emb_interleave", lambda q, k, cos, sin: turned(q, k, cos, -sin))
    with pytest.raises(InputError, match="no op matches"):
        capture(DENSE, "bf16")


def test_an_fp8_cache_is_refused():
    with pytest.raises(InputError, match="does not work with latent attention"):
        run_pass(ModelSpec("test", architecture=DENSE, cache_quantization="fp8"))
