"""Adapters for the checkpoints of `tests.checkpoint.samples`, and their merge as the LoRA paper writes it."""

import torch
from safetensors.torch import save_file

from tests.checkpoint.samples import GRAPH, write_json

CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
RANK, ALPHA = 4, 6
PREFIX = "base_model.model."


def lora_tensors(shapes=None, seed=0):
    """For every matrix in the layers. Small whole numbers, so that no sum rounds."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in (shapes or GRAPH.tensors()).items():
        if ".layers." in name and len(shape) == 2:
            for part, size in (("A", (RANK, shape[1])), ("B", (shape[0], RANK))):
                drawn = torch.randint(-4, 5, size, generator=generator) / 32
                tensors[f"{PREFIX}{name.removesuffix('.weight')}.lora_{part}.weight"] = drawn
    return tensors


def write_adapter(folder, tensors=None, **settings):
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA} | settings)
    save_file(lora_tensors() if tensors is None else tensors, folder / "adapter_model.safetensors")
    return folder


def merged(weights, tensors):
    def one(name):
        a, b = (tensors.get(f"{PREFIX}{name.removesuffix('.weight')}.lora_{part}.weight") for part in "AB")
        return weights[name] if a is None else (weights[name] + ALPHA / RANK * b @ a).to(weights[name].dtype)

    return {name: one(name) for name in weights}


def differing(found, wanted):
    assert found.keys() == wanted.keys()
    return [name for name in wanted if not torch.equal(found[name], wanted[name])]
