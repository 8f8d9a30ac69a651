"""Gemma 4, from its checkpoints through the compiler to transformers' logits."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import adamk
from adamk.errors import InputError
from adamk.graph import cost
from adamk.ir.stages import Attention
from adamk.passes.fuse import fuse
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.page_copy import copy_pages
from adamk.verify.logits import check_logits
from adamk.verify.variants import check_variants
from tests.capture.harness import capture_config, capture_folder, distance
from tests.checkpoint.samples import read
from tests.graphs import two_shapes
from tests.loading import load_weights
from tests.models import GEMMA_MOE, OTHER_FAMILIES, tiny_model
from tests.runtime.samples import write_artifact

VISION = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4,
}  # fmt: skip


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The mixture inside its wrapper, and the folder that transformers saves that to."""
    text = {key: value for key, value in GEMMA_MOE.items() if key != "architectures"}
    tokens = {"image_token_id": 300, "video_token_id": 301, "audio_token_id": 302}
    config = AutoConfig.for_model("gemma4", text_config=json.loads(json.dumps(text)), vision_config=VISION, **tokens)
    wrapper, model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval(), tiny_model(GEMMA_MOE)
    wrapper.model.language_model, wrapper.lm_head = model.model, model.lm_head
    wrapper.save_pretrained(folder := tmp_path_factory.mktemp("gemma4"))
    return wrapper, folder


def test_the_published_names_give_the_wrappers_logits(published, monkeypatch):
    wrapper, folder = published
    stored = (folder / "model.safetensors").read_bytes()
    assert b"vision_tower" in stored and b"model.language_model.layers.1.experts.gate_up_proj" in stored
    graph = capture_folder(folder).graph
    assert graph == capture_config(GEMMA_MOE).graph
    monkeypatch.setattr(wrapper, "state_dict", lambda: load_weights(folder, graph, "cpu", torch.float32))
    assert distance(graph, wrapper) < 1e-5


def test_verify_passes_and_every_gain_matters(published, tmp_path):
    graph = capture_config(GEMMA_MOE).graph
    engine = adamk.load(write_artifact(tmp_path, read(published[1]), graph, max_context=40), device="cpu")
    assert not any(check.faults for check in (check_logits(engine), *(it for _, it in check_variants(engine))))
    weights, model = load_weights(published[1], graph, "cpu", torch.float32), tiny_model(GEMMA_MOE)
    for name in ("layer_scalar", "router.per_expert_scale", "router.scale"):
        ones = {f"model.layers.0.{name}": torch.ones_like(weights[f"model.layers.0.{name}"])}
        model.state_dict = lambda ones=ones: weights | ones
        assert distance(graph, model, length=6) > 0.01, name


def test_the_router_goes_first_and_needs_no_stage_for_its_norm():
    stages = [stage for stage in fuse(capture_config(GEMMA_MOE).graph).stages if stage.section == "body"]
    assert [stage.name for stage in stages if not stage.blocks] == [
        "post_attention_layernorm", "router.proj.unscaled", "mlp.gate_proj+up_proj", "router.per_expert_scale",
        "mlp.down_proj", "experts.gate_proj+up_proj", "post_feedforward_layernorm_1", "experts.down_proj",
        "post_feedforward_layernorm_2", "post_feedforward_layernorm",
    ]  # fmt: skip
    assert {it.head_dim: set(it.windows) for it in stages if isinstance(it, Attention)} == {32: {8}, 64: {0}}


def test_pages_of_both_shapes_are_counted_and_copied():
    graph = two_shapes()
    cache = PagedCache(graph, 3, 16, "cpu")
    assert sum(pool.nbytes for pool in cache.pools) == cost.cache_bytes(graph, 1, 48, 16) == 48 * 4 * (2 * 64 + 512)
    for number, pool in enumerate((*cache.keys, *cache.values), 1):
        pool[2] = number
    copy_pages(cache, torch.tensor([2]), torch.tensor([0]), range(5))
    for number, pool in enumerate((*cache.keys, *cache.values), 1):
        assert (pool[0, :, :5] == number).all() and not pool[0, :, 5:].any() and not pool[1].any()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 1}, "(?s)embedding of its own.*values of others"),
        ({"use_bidirectional_attention": "all"}, "a token sees later ones"),
    ],
)
def test_what_other_gemmas_add_is_refused(settings, reason):
    with pytest.raises(InputError, match=reason):
        capture_config(OTHER_FAMILIES["gemma4"] | settings)
