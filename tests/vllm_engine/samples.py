"""Tiny models for the real vLLM, and the tokens that it must give."""

import os
from pathlib import Path

import pytest
import torch

from adamk.checkpoint import open_checkpoint
from adamk.spec import ModelSpec
from tests.capture.harness import capture_config
from tests.models import FAMILIES, GLM_MOE, GPT_OSS, MIXTURES, OTHER_FAMILIES, VARIATIONS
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
_DENSE = OTHER_FAMILIES | VARIATIONS | {"phi4": OTHER_FAMILIES["phi4"] | {"rope_scaling": _LONGROPE}}
_TAKEN = ("arcee", "falcon7b", "gemma2", "gemma3", "glm4", "granite", "nemotron", "olmo2", "phi2", "phi4", "smollm3")
UNLIKE_LLAMA = {
    name: _wide(config)
    for name, config in ({name: _DENSE[name] for name in _TAKEN} | MIXTURES | {"glm": GLM_MOE, "oss": GPT_OSS}).items()
}


def build(checkpoint, config, graph=None, sizes=SIZES, **options):
    """An artifact's folder and its checkpoint's."""
    opened, graph = open_checkpoint(ModelSpec("tiny", str(checkpoint))), graph or capture_config(config).graph
    artifact = write_artifact(checkpoint.parent, opened, graph, sizes, CONTEXT, page_tokens=PAGE_TOKENS, **options)
    return {"artifact": str(artifact.path), "model": str(checkpoint)}


def log_probabilities(model, prompt, tokens):
    """Of each token but the prompt's first, by transformers. Fails unless `tokens` are the greedy ones."""
    with torch.no_grad():
        chances = model(torch.tensor([prompt + tokens])).logits[0, :-1].log_softmax(-1)
    assert chances[len(prompt) - 1 :].argmax(-1).tolist() == tokens
    return chances.gather(1, torch.tensor((prompt + tokens)[1:])[:, None])[:, 0]
