"""The models that the plugins for other engines serve, and an artifact's files for TensorRT-LLM."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from adamk.artifact.artifact import Artifact
from adamk.errors import CheckError, InputError
from adamk.graph import Graph, cost
from adamk.spec import ModelSpec

WRAPPER = "multimodal_type"
"""In an artifact's config, the `model_type` of the checkpoint that holds this text model."""
_COMMON = ("llama", "mistral", "nemotron", "qwen2", "qwen3", "phi3", "glm4_moe", "mixtral", "qwen2_moe", "qwen3_moe")
RELATIVES = (
    "afmoe", "bitnet", "cohere2", "cwm", "ernie4_5", "exaone4", "exaone_moe", "flex_olmo", "gemma",
    "gemma4_unified_text", "glm", "gpt_neox", "granitemoeshared", "helium", "hunyuan_v1_dense", "hunyuan_v1_moe",
    "hyperclovax", "internlm3", "iquestcoder", "jais2", "mellum", "minimax_m2", "ministral", "modernbert-decoder",
    "olmo3", "olmoe", "seed_oss", "solar_open", "stablelm", "starcoder2", "vaultgemma",
)  # fmt: skip
FAMILIES = {
    "trtllm": _COMMON,
    "vllm": (
        *_COMMON, "arcee", "cohere", "falcon", "gemma2", "gemma3_text", "gemma4_text", "glm4", "glm4_moe_lite",
        "gpt_oss", "granite", "granitemoe", "ministral3", "olmo2", "phi", "smollm3",
        "mamba2", "nemotron_h", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", *RELATIVES,
    ),
}  # fmt: skip
"""By engine, each `model_type` that its plugin has been tried with."""
FURTHER_WRAPPERS = (
    "cohere2_vision", "exaone4_5", "gemma4_unified", "glm4v", "glmasr", "granite_speech", "granite_speech_plus",
    "idefics3", "internvl", "llava", "llava_next", "llava_next_video", "llava_onevision", "minicpmv4_6", "minicpmv4_7",
    "paddleocr_vl", "qwen2_5_vl", "qwen2_audio", "qwen2_vl", "qwen3_vl", "smolvlm",
)  # fmt: skip
SERVED_WRAPPERS = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe", *FURTHER_WRAPPERS)
"""vLLM serves these for text alone."""
_UNSERVED = {
    "key_scales": "an FP8 KV cache (model.cache_quantization)",
    WRAPPER: "a multimodal checkpoint of the type {wrapper} around it",
    "longer_window": "a context beyond Cohere 2's window, which is one token longer in vLLM",
    "adapter": "an adapter, which the engine's own weights would lack",
    "short_context": "a context beyond which longrope changes its frequencies",
    "mostly_attention": "more layers of attention than recurrent ones, for which vLLM keeps several block tables",
    "all_reduce": "its weights divided among several GPUs (gpu.count)",
}
"""By an op's kind or attr, a key of the config, or a trait of the model."""
ENGINE_BYTES = 2 * 2**30
"""An allowance for an engine's CUDA graphs and its longer prefill steps, beyond the plan's working memory."""
HOW_TO_INSTALL = (
    "Install adamk in NVIDIA's container, nvcr.io/nvidia/tensorrt-llm/release. Or, with Python 3.12 and OpenMPI: "
    "pip install 'tensorrt_llm>=1.3.0rc29,<1.5'"
)
FOLDER = "trtllm"
PACKAGE = f"{FOLDER}/adamk_trtllm"
"""What `trtllm-serve --custom_module_dirs` imports, after it has put FOLDER first on the module path."""
SHIM = f"{PACKAGE}/__init__.py"
OPTIONS = f"{FOLDER}/options.yaml"
SHIM_TEXT = b'''"""Importing this package makes TensorRT-LLM decode with the artifact that it lies in."""

from adamk.runtime.plugins.trtllm import install_from_shim

install_from_shim(__file__)
'''
# Others, such as env_overrides and trust_remote_code, would let an artifact run code.
_KNOWN_OPTIONS: dict[str, Any] = {
    "max_batch_size": {},
    "max_num_tokens": {},
    "max_seq_len": {},
    "cuda_graph_config": {"batch_sizes": {}, "enable_padding": {}},
    "kv_cache_config": {"tokens_per_block": {}, "enable_block_reuse": {}},
    "model_kwargs": {"dtype": {}},
}


def declined_features(graph: Graph, config: Mapping[str, Any], model: ModelSpec, max_context: int) -> tuple[str, ...]:
    """What the model has that no plugin serves, on any host."""
    marks = {mark for op in graph.body for mark in (op.kind, *op.attrs)}
    marks |= {"adapter"} if model.adapter else set()
    marks |= {WRAPPER} if config.get(WRAPPER) not in (None, *SERVED_WRAPPERS) else set()
    marks |= {"mostly_attention"} if len(graph.states) > len(graph.recurrences) > 0 else set()
    marks |= {"longer_window"} if config.get("model_type") == "cohere2" and short_window(graph, max_context) else set()
    named = tuple(name.format(wrapper=config.get(WRAPPER)) for mark, name in _UNSERVED.items() if mark in marks)
    return named or (() if engines_of(config) else (f"the architecture {config.get('model_type')}",))


def engines_of(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Those whose plugins take the model's family."""
    taking = (engine for engine, families in FAMILIES.items() if config.get("model_type") in families)
    return tuple(engine for engine in taking if engine == "vllm" or not config.get(WRAPPER))


def short_window(graph: Graph, max_context: int) -> int | None:
    """The shortest that a row can outgrow. Beyond it, TensorRT-LLM may reuse the row's pages."""
    return min((state.window for state in graph.states.values() if 0 < state.window < max_context), default=None)


def engine_cache_bytes(artifact: Artifact) -> int:
    """The planned KV cache as an engine holds it. Under a plugin, even a layer with a window keeps every token."""
    whole = artifact.cache_pages * artifact.page_tokens * cost.token_bytes(artifact.graph)
    return max(artifact.plan.memory.cache_bytes, whole)


def serving_engines(artifact: Artifact) -> tuple[str, ...]:
    return () if _unserved_features(artifact) else engines_of(artifact.model_config)


def require_servable(artifact: Artifact, engine: str | None = None) -> None:
    """Without `engine`, by any."""
    require_taken(_unserved_features(artifact), engines_of(artifact.model_config), engine)


def require_taken(declined: Sequence[str], engines: Sequence[str], engine: str | None) -> None:
    if declined:
        raise InputError(
            f"The model has {' and '.join(declined)}, which the engine plugins do not serve. "
            "Use `adamk serve` without --engine."
        )
    if engine and engine not in engines:
        others = "".join(f"with --engine {other}, or " for other in engines)
        raise InputError(f"That engine's plugin does not serve this model. Use `adamk serve` {others}without --engine.")


def _unserved_features(artifact: Artifact) -> tuple[str, ...]:
    model = artifact.record.deployment.model
    return declined_features(artifact.graph, artifact.model_config, model, artifact.max_context)


def has_plugin(artifact: Artifact) -> bool:
    return SHIM in artifact.folder.blobs and OPTIONS in artifact.folder.blobs


def read_options(artifact: Artifact) -> dict[str, Any]:
    """Keyword arguments of TensorRT-LLM's `LLM`."""
    if not has_plugin(artifact):
        raise InputError(
            f"{artifact.path} has no files for TensorRT-LLM. Add adamk.passes.trtllm.TrtLlm to its pipeline, and "
            "deploy again."
        )
    try:
        options = yaml.safe_load(artifact.read(OPTIONS))
    except (yaml.YAMLError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise CheckError(f"{OPTIONS} in {artifact.path} is not a YAML mapping. Deploy again.")
    if unknown := _unknown(options, _KNOWN_OPTIONS):
        raise CheckError(f"{OPTIONS} in {artifact.path} sets {unknown[0]}, which this adamk never does. Deploy again.")
    return options


def check_plugin(artifact: Artifact) -> None:
    """Before the engine imports from the artifact: all that it can find there is adamk's own shim."""
    read_options(artifact)
    if artifact.read(SHIM) != SHIM_TEXT:
        raise CheckError(f"{SHIM} in {artifact.path} is not adamk's shim, and would run as code. Deploy again.")
    # An earlier import leaves bytecode, which Python would run in place of the text.
    if not any(name.startswith(f"{PACKAGE}/__pycache__/") for name in artifact.folder.blobs):
        shutil.rmtree(artifact.path / PACKAGE / "__pycache__", ignore_errors=True)
    for folder in (FOLDER, PACKAGE):
        for path in sorted((artifact.path / folder).iterdir()):
            if (name := f"{folder}/{path.name}") not in (PACKAGE, SHIM, OPTIONS) and not path.name.startswith("."):
                raise CheckError(f"TensorRT-LLM could import {name} from {artifact.path}, and it is not adamk's.")


def folder_of_shim(file: str) -> Path:
    return Path(file).absolute().parents[SHIM.count("/")]


def _unknown(options: Any, known: dict[str, Any]) -> list[str]:
    if not isinstance(options, dict):
        return []
    inner = [f"{key}.{name}" for key in known for name in _unknown(options.get(key), known[key])]
    return [str(key) for key in options if key not in known] + inner
