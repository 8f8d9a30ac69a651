"""Artifacts with a captured graph and the real `trtllm` pass. They have no cubin, which a CPU does not need."""

from dataclasses import dataclass
from pathlib import Path

import torch

from adamk.artifact.artifact import Artifact
from adamk.artifact.bundle import Bundle
from adamk.artifact.manifest import MODELPACK
from adamk.artifact.record import RECORD
from adamk.artifact.store import open_artifact
from adamk.checkpoint import open_checkpoint
from adamk.passes.trtllm import TrtLlm
from adamk.spec import ModelSpec, Target
from adamk.store.places import remember_folder
from tests.artifact.samples import write_sample
from tests.capture.harness import capture_config, run_pass
from tests.models import FAMILIES, GLM_MOE, MIXTURES, OTHER_FAMILIES, VARIATIONS, save_tiny
from tests.plugins.samples import rounded_model
from tests.runtime.samples import write_artifact

FLOAT32 = {"model_kwargs": {"dtype": "float32"}}
"""On a CPU the plugin runs in the engine's type. In this one, any mistake stands far above rounding."""
_QWEN2_MOE = {"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"], "norm_topk_prob": False}
ROUTED = MIXTURES | {
    "glm": GLM_MOE,
    "qwen2-moe": MIXTURES["qwen3-moe"] | _QWEN2_MOE | {"shared_expert_intermediate_size": 32},
}
CONFIGS = FAMILIES | ROUTED | {
    "phi3": OTHER_FAMILIES["phi3"] | {"sliding_window": None},
    "nemotron": VARIATIONS["nemotron"] | {"architectures": ["NemotronForCausalLM"]},
}  # fmt: skip


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    checkpoint: Path
    reference: torch.nn.Module

    def logits(self, tokens):
        with torch.no_grad():
            return self.reference(torch.tensor([tokens]), use_cache=False).logits[0, -1]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens).argmax()))
        return tokens[len(prompt) :]


def build(folder, family, batch_sizes=(1, 4), max_context=48, quantization=None, **options):
    config = CONFIGS[family] | ({"hidden_size": 128, "intermediate_size": 128} if quantization else {})
    # A plugin loads a mixture's experts in the artifact's type.
    dtype = torch.bfloat16 if family in ROUTED else torch.float32
    checkpoint = save_tiny(folder / "checkpoint", config, dtype=dtype)
    opened = open_checkpoint(ModelSpec("tiny", source=str(checkpoint)))
    packed = ModelSpec("tiny", str(checkpoint), quantization=quantization)
    graph = (run_pass(packed) if quantization else capture_config(config)).graph
    plain = write_artifact(folder / "plain", opened, graph, batch_sizes, max_context, **options)
    layers = {name: plain.read(name) for name in plain.folder.blobs if name not in (RECORD, MODELPACK)}
    target = Target(plain.gpu, plain.graph.dtype, batch_sizes, max_context, plain.page_tokens)
    artifact = open_artifact(write_sample(folder, TrtLlm().run(Bundle(plain.record, layers), target)))
    remember_folder(artifact.digest, checkpoint)
    return Built(artifact, checkpoint, rounded_model(config, dtype))
