"""Each preset's artifact in the real vLLM, which edits a config as it loads it. Only the sizes are cut down."""

import json

import pytest
import torch

from adamk.checkpoint import open_checkpoint
from adamk.spec import ModelSpec
from tests.capture.harness import capture_config
from tests.config.test_presets import MODELS, PUBLISHED, architecture
from tests.models import save_tiny
from tests.plugins.samples import rounded_model
from tests.runtime.samples import write_artifact
from tests.vllm_engine.samples import NEEDS_VLLM, assert_taken, log_probabilities, run_jobs, wrap

pytestmark = NEEDS_VLLM

PROMPT = [5, 6, 7]
_SIZES = {
    "vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 256),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 12),
    **dict.fromkeys(("num_attention_heads", "n_head", "linear_num_value_heads", "mamba_num_heads"), 4),
    **dict.fromkeys(("n_head_kv", "linear_num_key_heads", "n_groups"), 2),
}  # fmt: skip
_LAYERS = {"gemma4_text": 6, "nemotron_h": 6, "qwen3_5_text": 4, "qwen3_5_moe_text": 4}
"""The fewest that have every kind."""


def cut(config, preset):
    """vLLM's kernels for quantised weights need a GPU."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if "text_config" in config:
        return config | {"text_config": cut(config["text_config"], preset)}
    layers, heads = _LAYERS.get(preset["model_type"], 2), preset["num_attention_heads"]
    changes = _SIZES | dict.fromkeys(("num_hidden_layers", "n_layer"), layers)
    changes["hidden_size"] = 128 if {"head_dim", "kv_lora_rank"} & preset.keys() else 4 * preset["hidden_size"] // heads
    for key in ("num_key_value_heads", "num_kv_heads"):
        changes[key] = 4 if config.get(key) == heads else 2
    changes |= {key: config[key][:layers] for key in ("layer_types", "hybrid_override_pattern") if config.get(key)}
    return config | {key: value for key, value in changes.items() if config.get(key) is not None} | {"pad_token_id": 0}


def configs(name):
    """The preset's, and the one that its checkpoint is published with."""
    preset, path = architecture(name), PUBLISHED / str(MODELS[name][0]) / "config.json"
    return cut(preset, preset), cut(json.loads(path.read_text()), preset) if path.is_file() else None


@pytest.fixture(scope="module")
def results(environment, tmp_path_factory):
    jobs, folder = {}, tmp_path_factory.mktemp("presets")
    for name in MODELS:
        own, published = configs(name)
        graph = capture_config(own).graph
        opened = open_checkpoint(ModelSpec("tiny", None, architecture=own))
        artifact = write_artifact(
            folder / name, opened, graph, (1,), 32, page_tokens=16 if graph.caches_latents else 32
        )
        for kind, config, options in (("own", own, {"dtype": "float32"}), ("as served", published or own, {})):
            checkpoint = save_tiny(folder / name / kind, own, dtype=torch.bfloat16)
            if "text_config" in config:
                wrap(checkpoint, {})
            (checkpoint / "config.json").write_text(json.dumps(config))
            paths = {"artifact": str(artifact.path), "model": str(checkpoint)}
            rope = {"rope_to": graph.short_context or own.get("max_position_embeddings")}
            jobs[f"{name}, {kind}"] = paths | rope | {"options": options, "prompts": [PROMPT], "tokens": [3]}
    return run_jobs(folder, jobs)


@pytest.mark.parametrize("name", MODELS)
def test_vllm_takes_the_preset_with_its_own_config_and_with_the_published_one(results, name):
    """The second run is in the artifact's type, so that its tensors meet the megakernel's checks."""
    exact, served = results[f"{name}, own"], results[f"{name}, as served"]
    assert_taken(exact)
    assert_taken(served)
    expected = log_probabilities(rounded_model(configs(name)[0], torch.bfloat16), PROMPT, exact["tokens"][0])
    torch.testing.assert_close(torch.tensor(exact["logprobs"][0]), expected, atol=1e-3, rtol=0)
