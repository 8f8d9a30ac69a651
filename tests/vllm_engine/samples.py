"""Tiny models for the real vLLM, and the tokens that it must give."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from adamk.checkpoint import open_checkpoint
from adamk.spec import ModelSpec
from tests.capture.harness import capture_config
from tests.capture.test_experts import GRANITE
from tests.checkpoint.test_multimodal import MISTRAL3
from tests.models import (
    FAMILIES,
    GEMMA_MOE,
    GLM_FLASH,
    GLM_MOE,
    GPT_OSS,
    MIXTURES,
    OTHER_FAMILIES,
    VARIATIONS,
    save_tiny,
)
from tests.runtime.samples import write_artifact

PYTHON = os.environ.get("ADAMK_TEST_VLLM")
NEEDS_VLLM = pytest.mark.skipif(not PYTHON, reason="needs ADAMK_TEST_VLLM, a Python from .ci/vllm-env")
ROOT = Path(__file__).parents[2]
SIZES, CONTEXT, PAGE_TOKENS = (1, 2, 4), 96, 32


def config_of(family):
    return FAMILIES[family] | {"head_dim": 32, "tie_word_embeddings": family == "llama3"}


def _wide(config):
    """vLLM on a CPU takes no heads of 16."""
    return config | ({"head_dim": 32} if "head_dim" in config else {"hidden_size": 32 * config["num_attention_heads"]})


_LONGROPE = {"type": "longrope", "short_factor": [1 + pair / 4 for pair in range(12)], "long_factor": [2.0] * 12}
_COHERE = {key: value for key, value in VARIATIONS["cohere"].items() if key != "rms_norm_eps"}
_DENSE = OTHER_FAMILIES | VARIATIONS | {
    "phi4": OTHER_FAMILIES["phi4"] | {"rope_scaling": _LONGROPE},
    "cohere": _COHERE | {"tie_word_embeddings": True},  # vLLM has no other head for it.
}  # fmt: skip
_QWEN2_MOE = {
    "model_type": "qwen2_moe",
    "architectures": ["Qwen2MoeForCausalLM"],
    "shared_expert_intermediate_size": 32,
}
_DENSE_FIRST = {"first_k_dense_replace": 1}
_ROUTED = MIXTURES | {
    "glm": GLM_MOE, "oss": GPT_OSS, "granite-moe": GRANITE, "gemma4-moe": GEMMA_MOE,
    # vLLM takes a latent of the published size, and gives its norms the epsilon of the others.
    "glm-flash": GLM_FLASH | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-6} | _DENSE_FIRST,
    "qwen2-moe": MIXTURES["qwen3-moe"] | _QWEN2_MOE,
}  # fmt: skip
UNLIKE_LLAMA = {name: _wide(config) for name, config in (_DENSE | _ROUTED).items() if name != "phi3"}

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "vision_config": _TOWER},
    "gemma4": {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "vision_config": _TOWER},
    "ministral3": MISTRAL3,
}
"""These are saved as they are published, inside a multimodal checkpoint."""


def save(folder, family):
    """In bf16, which is the type that the plugin loads its own copies in."""
    save_tiny(folder, UNLIKE_LLAMA[family], dtype=torch.bfloat16)
    return wrap(folder, WRAPPERS[family]) if family in WRAPPERS else folder


def wrap(folder, wrapper):
    """Puts the checkpoint inside a multimodal one, whose tower has no weights."""
    file, text = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    own = {name.replace("language_model.", ""): it for name, it in load_file(file).items()}
    save_file({name.replace("model.", "model.language_model.", 1): it for name, it in own.items()}, file)
    del text["architectures"]
    config = wrapper | {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def build(checkpoint, config, graph=None, sizes=SIZES, **options):
    """An artifact's folder and its checkpoint's."""
    opened, graph = open_checkpoint(ModelSpec("tiny", str(checkpoint))), graph or capture_config(config).graph
    page_tokens = 16 if graph.caches_latents else PAGE_TOKENS  # On a CPU, vLLM has no other size for those.
    artifact = write_artifact(checkpoint.parent, opened, graph, sizes, CONTEXT, page_tokens=page_tokens, **options)
    return {"artifact": str(artifact.path), "model": str(checkpoint)}


def in_own_type(model):
    """A short job in the artifact's type, in which the driver also makes the megakernel's checks of its tensors."""
    return model | {"options": {}, "prompts": [[5, 6, 7]], "tokens": [3]}


def assert_taken(result):
    assert (result["report"]["declined"], result["report"]["kernel_steps"]) == (None, 2)


def run_jobs(folder, jobs):
    """By name, what the driver found."""
    (folder / "jobs").write_text(json.dumps(jobs))
    command = [PYTHON, "-m", "tests.vllm_engine.driver", folder / "jobs", folder / "results"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[done.stderr.rfind("Traceback") :][:6000]
    return json.loads((folder / "results").read_text())


def log_probabilities(model, prompt, tokens):
    """Of each token but the prompt's first, by transformers. Fails unless `tokens` are the greedy ones."""
    with torch.no_grad():
        chances = model(torch.tensor([prompt + tokens])).logits[0, :-1].log_softmax(-1)
    assert chances[len(prompt) - 1 :].argmax(-1).tolist() == tokens
    return chances.gather(1, torch.tensor((prompt + tokens)[1:])[:, None])[:, 0]
