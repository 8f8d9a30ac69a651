"""The engine's set-ups that the kernel cannot serve. Each error's message is a reason to decline."""

import re
import sys
from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.errors import InputError

VERSIONS = ("1.3", "1.4")

_PARALLELISM = {"tp_size": "tensor", "pp_size": "pipeline", "cp_size": "context"}
_FEATURES = {
    "spec_config": "speculative decoding (speculative_config)",
    "lora_config": "LoRA (lora_config)",
    "sparse_attention_config": "sparse attention (sparse_attention_config)",
    "kv_cache_compression_config": "KV cache compression (kv_cache_compression_config)",
}


def check_version() -> None:
    version = sys.modules["tensorrt_llm"].__version__
    if ".".join(re.findall(r"\d+", version)[:2]) not in VERSIONS:
        raise InputError(f"This is TensorRT-LLM {version}, and the plugin knows {' and '.join(VERSIONS)}.")


def check_model(artifact: Artifact, model: Any) -> None:
    config = model.model_config
    for name, kind in _PARALLELISM.items():
        if (size := getattr(config.mapping, name)) != 1:
            raise InputError(f"The engine has {kind} parallelism of {size}, and the artifact was built for one GPU.")
    if config.attn_backend.upper() != "TRTLLM":
        raise InputError(f"attn_backend is {config.attn_backend}, and the kernel reads only the pages of TRTLLM.")
    if algorithm := config.quant_config.kv_cache_quant_algo:
        raise InputError(f"The KV cache is quantised ({algorithm}), and the kernel's is 16-bit.")
    for name, feature in _FEATURES.items():
        if getattr(config, name, None) is not None:
            raise InputError(f"The kernel has no {feature}.")
    if hasattr(model.model, "_orig_mod"):
        raise InputError("The model is under torch.compile. Leave torch_compile_config out.")
    if windows := [window for window in artifact.graph.attention.attrs["windows"] if 0 < window < artifact.max_context]:
        raise InputError(
            f"The model attends to a window of {min(windows):,} tokens, beyond which the engine may reuse a row's "
            f"pages. Build with batch.max_context={min(windows)}."
        )


def check_beams(metadata: Any) -> None:
    """Only a batch that decodes shows them."""
    if metadata.beam_width != 1:
        raise InputError(f"The engine searches {metadata.beam_width} beams, and the kernel follows one for each row.")


def check_cache(artifact: Artifact, manager: Any) -> None:
    if manager.max_seq_len > artifact.max_context:
        raise InputError(
            f"The engine's rows can reach {manager.max_seq_len:,} tokens, and the artifact's {artifact.max_context:,}. "
            f"Set max_seq_len to {artifact.max_context}, or build with batch.max_context={manager.max_seq_len}."
        )
    if any(window and window < manager.max_seq_len for window in manager.max_attention_window_vec):
        raise InputError("The KV cache keeps only a window of each row. Leave max_attention_window out.")
