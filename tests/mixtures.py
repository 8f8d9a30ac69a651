"""Tiny mixtures of experts on disk, in each form that their checkpoints have."""

import json

import torch
from safetensors.torch import save_file

from tests.models import tiny_model

_MIXTRAL = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def fused_tensors(config, dtype=torch.bfloat16):
    """As transformers 5 holds them."""
    return {name: tensor.to(dtype) for name, tensor in tiny_model(config).state_dict().items()}


def stacks_in(fused):
    """Under the graph's names."""
    found = {}
    for name, tensor in fused.items():
        if name.endswith("gate_up_proj"):
            names = (name.replace("gate_up_proj", f"{half}_proj.weight") for half in ("gate", "up"))
            found |= dict(zip(names, tensor.chunk(2, dim=1), strict=True))
        else:
            found[name + ".weight" * (tensor.ndim == 3)] = tensor
    return found


def published_tensors(config, dtype=torch.bfloat16):
    """A matrix for each expert, under the names of the family's publisher."""
    found = {}
    for name, tensor in stacks_in(fused_tensors(config, dtype)).items():
        if tensor.ndim == 3:
            found |= {name.replace(".experts.", f".experts.{number}."): it for number, it in enumerate(tensor)}
        else:
            found[name] = tensor
    return {published_name(name, config): tensor for name, tensor in found.items()}


def published_name(name, config):
    for new, old in _MIXTRAL.items() if config["model_type"] == "mixtral" else ():
        name = name.replace(new, old)
    return name


def write_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder
