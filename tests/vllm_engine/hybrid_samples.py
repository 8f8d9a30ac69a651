"""Tiny hybrids as vLLM loads them."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.models import HYBRIDS, save_tiny

_CLASSES = {
    "qwen3.5": "Qwen3_5ForCausalLM",
    "qwen3.5-moe": "Qwen3_5MoeForCausalLM",
    "qwen3-next": "Qwen3NextForCausalLM",
    "nemotron-3": "NemotronHForCausalLM",
    "mamba2": "Mamba2ForCausalLM",
}
TAKEN = {name: HYBRIDS[name] | {"architectures": [its]} for name, its in _CLASSES.items()}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}


def save_as_published(folder, config):
    """Inside a multimodal checkpoint, whose tower has no weights."""
    save_tiny(folder, config, dtype=torch.bfloat16)
    file, text = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    own = {name.replace("language_model.", ""): it for name, it in load_file(file).items()}
    save_file({name.replace("model.", "model.language_model.", 1): it for name, it in own.items()}, file)
    pairs = text["head_dim"] // 8
    text["rope_parameters"] |= {"mrope_section": [pairs // 2, pairs // 4, pairs // 4], "mrope_interleaved": True}
    wrapper = {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "text_config": text,
        "vision_config": _VISION | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    (folder / "config.json").write_text(json.dumps(wrapper))
    return folder
