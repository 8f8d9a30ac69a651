"""The TensorRT-LLM plugin. docs/plugins.md lists what it assumes of the engine.

From Python: `tensorrt_llm.LLM(checkpoint, **install(artifact))`.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import HOW_TO_INSTALL, folder_of_shim, read_options
from adamk.errors import InputError, UnavailableError
from adamk.registry import obtain
from adamk.runtime.plugins.delegate import Delegate
from adamk.runtime.plugins.trtllm.environment import send_to_workers
from adamk.runtime.plugins.trtllm.models import take_over


def install(artifact: str | Path | Artifact) -> dict[str, Any]:
    """Makes the next `LLM` of the artifact's architecture decode with it. Gives the options to pass to that `LLM`."""
    if not isinstance(artifact, Artifact):
        artifact = obtain(artifact)
    options = read_options(artifact)
    import_engine()
    settings = send_to_workers(artifact.path)
    try:
        take_over(_architecture(artifact))
    except InputError as error:  # No worker will load the plugin, so none can say why.
        Delegate("TensorRT-LLM", settings).decline(str(error))
    return options


def install_from_shim(file: str) -> None:
    """Artifacts call this, so its name and its argument must stay."""
    install(folder_of_shim(file))


def import_engine() -> ModuleType:
    try:
        return import_module("tensorrt_llm")
    except ImportError as error:
        raise UnavailableError(f"Cannot import tensorrt_llm: {error}. {HOW_TO_INSTALL}") from error


def _architecture(artifact: Artifact) -> str:
    if names := artifact.model_config.get("architectures"):
        return str(names[0])
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[artifact.model_config["model_type"]]
