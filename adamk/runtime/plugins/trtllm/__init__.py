"""The TensorRT-LLM plugin. docs/trtllm.md lists what it assumes of the engine.

From Python: `tensorrt_llm.LLM(checkpoint, **install(artifact))`.
"""

from pathlib import Path
from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.trtllm import folder_of_shim, read_options
from adamk.registry import obtain
from adamk.runtime.plugins.trtllm.environment import send_to_workers
from adamk.runtime.plugins.trtllm.models import take_over


def install(artifact: str | Path | Artifact) -> dict[str, Any]:
    """Makes the next `LLM` of the artifact's architecture decode with it. Gives the options to pass to that `LLM`."""
    if not isinstance(artifact, Artifact):
        artifact = obtain(artifact)
    options = read_options(artifact)
    take_over(_architecture(artifact))
    send_to_workers(artifact.path)
    return options


def install_from_shim(file: str) -> None:
    """Artifacts call this, so its name and its argument must stay."""
    install(folder_of_shim(file))


def _architecture(artifact: Artifact) -> str:
    if names := artifact.model_config.get("architectures"):
        return str(names[0])
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[artifact.model_config["model_type"]]
