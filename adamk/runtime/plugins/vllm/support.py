"""The settings of vLLM that the kernel cannot serve. Each error's message is a reason to decline."""

import os
from collections.abc import Sequence
from typing import Any

from adamk.errors import InputError

BACKENDS = {"FLASH_ATTN"}
"""Others lay their pages out differently, or keep their tables elsewhere."""

_PARALLELISM = ("tensor", "pipeline", "data", "prefill_context", "decode_context")


def check_config(config: Any, quantised: bool) -> None:
    model, offload = config.model_config, config.offload_config
    for kind in _PARALLELISM:
        if (size := getattr(config.parallel_config, f"{kind}_parallel_size")) > 1:
            raise InputError(f"vLLM has {kind}_parallel_size={size}, and the artifact is built for one GPU.")
    unsupported = {
        "a pooling model": model.runner_type != "generate",
        "prompt embeddings": model.enable_prompt_embeds,
        "speculative decoding": config.speculative_config is not None,
        "LoRA": config.lora_config is not None,
        "a KV connector": config.kv_transfer_config is not None,
        "weights offloaded to the host": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "a quantised KV cache": config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16"),
        "a quantised model in sleep mode": quantised and model.enable_sleep_mode,
        "weight transfers to a quantised model": quantised and config.weight_transfer_config is not None,
        "batch invariance": os.environ.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0"),
    }
    if found := [name for name, used in unsupported.items() if used]:
        raise InputError(f"The kernel cannot serve {' or '.join(found)}.")
    if (mode := config.compilation_config.cudagraph_mode.name) in ("PIECEWISE", "FULL"):
        raise InputError(
            f"With cudagraph_mode={mode}, decode steps share their graphs with prompts. "
            "Use FULL_AND_PIECEWISE or FULL_DECODE_ONLY."
        )


def check_layers(layers: Sequence[Any]) -> None:
    if others := {layer.get_attn_backend().get_name() for layer in layers} - BACKENDS:
        raise InputError(f"vLLM's attention backend is {', '.join(others)}. Give it --attention-backend FLASH_ATTN.")
