"""Latent attention: its published tensors, and the forms of it that are refused."""

import pytest
from transformers.models.glm4_moe_lite import modeling_glm4_moe_lite as glm

import adamk
from adamk.capture import capture
from adamk.errors import InputError
from adamk.spec import ModelSpec
from adamk.verify.logits import check_logits
from tests.capture.harness import capture_config, run_pass
from tests.checkpoint.samples import read
from tests.mixtures import published_tensors, write_checkpoint
from tests.models import GLM_FLASH
from tests.runtime.samples import write_artifact

DENSE = GLM_FLASH | {"num_hidden_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 64}


def test_a_published_checkpoint_verifies(tmp_path):
    folder = write_checkpoint(tmp_path / "model", GLM_FLASH, published_tensors(GLM_FLASH))
    artifact = write_artifact(tmp_path, read(folder), capture_config(GLM_FLASH).graph, max_context=24)
    assert not check_logits(adamk.load(artifact, device="cpu")).faults


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"v_head_dim": 48}, r"keys of 48 \+ 16 columns and values of 48"),
        ({"rope_interleave": False}, r"no op matches(?s:.*)Glm4MoeLiteAttention"),
        ({"rope_parameters": YARN}, "a rope that scales its result"),
    ],
)
def test_other_forms_are_refused(settings, reason):
    with pytest.raises(InputError, match=reason):
        capture_config(DENSE | settings)


def test_a_module_that_computes_something_else_is_not_taken_for_it(monkeypatch):
    turned = glm.apply_rotary_pos_emb_interleave
    monkeypatch.setattr(glm, "apply_rotary_pos_emb_interleave", lambda q, k, cos, sin: turned(q, k, cos, -sin))
    with pytest.raises(InputError, match="no op matches"):
        capture(DENSE, "bf16")


def test_an_fp8_cache_is_refused():
    with pytest.raises(InputError, match="does not work with latent attention"):
        run_pass(ModelSpec("test", architecture=DENSE, cache_quantization="fp8"))
