"""A tiny Qwen3 under the vLLM stand-in, in float32, with the artifact's graph in the kernel's place."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from adamk import vllm_plugin
from adamk.artifact.artifact import Artifact
from adamk.checkpoint import open_checkpoint
from adamk.spec import ModelSpec
from tests import vllm_stand_in
from tests.capture.harness import capture_config
from tests.models import FAMILIES, save_tiny, tiny_model
from tests.runtime.samples import write_artifact

CONFIG = FAMILIES["qwen3"] | {"hidden_size": 128, "intermediate_size": 128}
SIZES, CONTEXT = (1, 4), 48


@dataclass(frozen=True)
class Sample:
    artifact: Artifact
    folder: Path
    weights: dict
    """What the engine computes with."""

    def logits(self, tokens):
        model = tiny_model(CONFIG)
        model.load_state_dict(self.weights, strict=False)
        with torch.no_grad():
            return model(torch.tensor([tokens])).logits[0, -1]


def rounded_model(config, dtype):
    """The float32 model of what `save_tiny` writes in this type."""
    model = tiny_model(config)
    model.load_state_dict({name: tensor.to(dtype) for name, tensor in model.state_dict().items()})
    return model


def write_checkpoint(folder):
    return save_tiny(folder / "checkpoint", CONFIG)


def build(folder, checkpoint=None, graph=None, weights=None, **options):
    checkpoint = checkpoint or write_checkpoint(folder)
    opened = open_checkpoint(ModelSpec("tiny", str(checkpoint)))
    artifact = write_artifact(folder, opened, graph or capture_config(CONFIG).graph, SIZES, CONTEXT, **options)
    return Sample(artifact, checkpoint, weights or load_file(checkpoint / "model.safetensors"))


@contextmanager
def engine(sample, change=lambda config: None, order="LBNHC", version="0.35.0", **environment):
    """`change` edits vLLM's config before it starts."""
    environment = {"ADAMK_ARTIFACT": str(sample.artifact.path)} | environment
    with mock.patch.dict(os.environ, environment), vllm_stand_in.stand_in(version):
        vllm_plugin.register()
        vllm_plugin.register()
        config = vllm_stand_in.engine_config(sample.folder, torch.float32, CONTEXT)
        change(config)
        yield vllm_stand_in.Runner(config, sample.weights, "cpu", (1, 2, 4), sample.artifact.page_tokens, order)


def plugin_of(runner):
    return runner.model.adamk.delegate
