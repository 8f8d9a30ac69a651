"""What an artifact says about itself, and the names of the files that every artifact has."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from adamk.artifact.kernel import KernelInfo
from adamk.spec import Deployment, ModelSpec

RECORD = "adamk.json"
GRAPH = "graph.json"
PLAN = "plan.json"
MODEL_CONFIG = "model/config.json"
WEIGHT_INDEX = "model/weights.json"

SHORT_DIGEST = 12
"""Hex digits of the digest in a folder's name."""


@dataclass(frozen=True)
class Tools:
    """What built the artifact. torch and transformers are left out: the graph is the same under every version."""

    adamk: str
    nvrtc: str
    passes: Mapping[str, str | None]
    """The version of each pass from another package, by `_target_`. None when it is not an installed package."""


@dataclass(frozen=True)
class HostNeeds:
    arch: str
    sms: int
    smem_bytes: int
    memory_bytes: int
    cuda: int
    """The major version of CUDA that the driver must support."""
    driver: int | None
    """The first NVIDIA driver branch that does, where adamk knows it."""
    gpus: int = 1
    """Such cards, each with peer access to the others. `memory_bytes` is for each."""


@dataclass(frozen=True)
class Record:
    """adamk.json."""

    deployment: Deployment
    """With every default filled in. `model.source` is a hub id or None, never a folder."""
    model_origin: Literal["preset", "hub", "folder"]
    end_tokens: tuple[int, ...]
    tools: Tools
    host: HostNeeds
    kernels: tuple[KernelInfo, ...]
    kernel_digest: str
    """Covers the cubins and how they are launched, and nothing else."""
    plain_kernels: tuple[KernelInfo, ...] = field(default=(), metadata={"optional": True})
    """For each of `kernels` that reads losslessly packed copies, one that reads none."""
    chain_kernel: KernelInfo | None = field(default=None, metadata={"optional": True})
    """Where none of `kernels` takes trees, one that does. Its rows differ from theirs, and it has no plain twin."""

    def folder_name(self, digest: str) -> str:
        deployment = self.deployment
        parts = map(_file_safe, (deployment.name, deployment.version, deployment.gpu.name))
        return "-".join((*parts, digest.removeprefix("sha256:")[:SHORT_DIGEST]))


def _file_safe(text: str) -> str:
    """Needs no quoting in a shell, and starts with neither a dot nor a dash. Three of these fit in 255 bytes."""
    safe = re.sub(r"[^\w.-]+", "_", text).encode()[:64].decode(errors="ignore")
    return safe.strip("._-") or "_"


def origin_of(model: ModelSpec, hub_id: str | None) -> Literal["preset", "hub", "folder"]:
    if model.architecture is not None:
        return "preset"
    return "hub" if hub_id else "folder"


@dataclass(frozen=True)
class WeightFile:
    sha256: str
    """64 hexadecimal digits."""
    size: int


@dataclass(frozen=True)
class WeightIndex:
    """model/weights.json."""

    files: Mapping[str, WeightFile]
    """By name. Empty for a build without weights."""
    tensors: Mapping[str, tuple[int, ...]]
    """The shape of every tensor that the graph reads."""
    text_files: Mapping[str, WeightFile] | None = None
    """The tokenizer, the chat template and the sampling defaults beside the weights. Format 1 has no record of them."""
