"""Whether the kernel can serve vLLM as it is set up. Each error's message is a reason to decline."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.ops.attention import Rope
from adamk.graph.quantised import own_copies
from adamk.runtime.plugins.vllm.metadata import BACKENDS

_LOOKUPS = ("ngram", "ngram_gpu", "suffix")
"""The ways to draft that need neither a second model nor the hidden states, which the kernel does not give."""
_PARALLELISM = ("tensor", "pipeline", "data", "prefill_context", "decode_context")
_TABLE_ROUNDING, _FREQUENCY_ROUNDING = 0.02, 1e-5
"""In radians, for 16-bit sines and cosines; and as a share of the angle, for float32 powers and products."""


def check_config(config: Any, graph: Graph, takes_chains: bool) -> None:
    loads_weights = bool(own_copies(graph))
    model, offload, drafts = config.model_config, config.offload_config, config.speculative_config
    for kind in _PARALLELISM:
        if (size := getattr(config.parallel_config, f"{kind}_parallel_size")) > 1:
            raise InputError(f"vLLM has {kind}_parallel_size={size}, and the artifact is built for one GPU.")
    unsupported = {
        "a pooling model": model.runner_type != "generate",
        "prompt embeddings": model.enable_prompt_embeds,
        f"speculative decoding other than by {', '.join(_LOOKUPS)}": drafts and drafts.method not in _LOOKUPS,
        "speculative decoding over latent attention": drafts and graph.caches_latents,
        "LoRA": config.lora_config is not None,
        "a KV connector": config.kv_transfer_config is not None,
        "weights offloaded to the host": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "a quantised KV cache": config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16"),
        "sleep mode with a second copy of weights": loads_weights and model.enable_sleep_mode,
        "weight transfers with a second copy of weights": loads_weights and config.weight_transfer_config,
        "batch invariance": os.environ.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0"),
    }
    if found := [name for name, used in unsupported.items() if used]:
        raise InputError(f"The kernel cannot serve {' or '.join(found)}.")
    if model.supports_multimodal_inputs:
        raise InputError("With images allowed, vLLM gives the model embeddings. Give it --language-model-only.")
    if drafts and not takes_chains:
        raise InputError(
            "vLLM speculates, and the artifact has no kernel for drafts. Build with speculation.draft=lookup."
        )
    if (mode := config.compilation_config.cudagraph_mode.name) in ("PIECEWISE", "FULL"):
        raise InputError(
            f"With cudagraph_mode={mode}, decode steps share their graphs with prompts. "
            "Use FULL_AND_PIECEWISE or FULL_DECODE_ONLY."
        )


def check_layers(layers: Sequence[Any], graph: Graph, longest: int) -> None:
    if others := {layer.get_attn_backend().get_name() for layer in layers} - BACKENDS:
        usual = "TRITON_MLA" if graph.caches_latents else "FLASH_ATTN or TRITON_ATTN"
        raise InputError(f"vLLM's attention backend is {', '.join(others)}. Give it --attention-backend {usual}.")
    # The comparison at start-up is too short to reach a window's end.
    for layer, (number, state) in zip(layers, graph.states.items(), strict=False):
        theirs, ours = (min(window or longest, longest) for window in (layer.sliding_window, state.window))
        if theirs != ours:
            raise InputError(f"Layer {number} sees up to {theirs:,} tokens in vLLM, and {ours:,} in the artifact.")


def check_rope(tables: Sequence[Tensor], graph: Graph, longest: int) -> None:
    """The comparison at start-up is too short to see a slow frequency. With no tables, transformers' own rope runs."""
    needed = {Rope.frequencies(op, layer, longest) for op, layer in graph.layer_ops() if op.is_a(Rope)}
    if tables and not all(any(_turns_by(table, each, longest) for table in tables) for each in needed):
        raise InputError(
            f"Within {longest:,} tokens, vLLM's rope turns by other angles than transformers' and the artifact's."
        )


def _turns_by(table: Tensor, frequencies: Sequence[float], longest: int) -> bool:
    """A row of the table has a position's cosines, and then its sines."""
    if len(table) < longest or table.shape[1] != 2 * len(frequencies):
        return False
    positions = [(longest - 1) >> halvings for halvings in range(longest.bit_length())]
    cos, sin = table[positions].double().chunk(2, -1)
    angles = cos.new_tensor(positions)[:, None] * cos.new_tensor(frequencies)
    apart = torch.remainder(torch.atan2(sin, cos) - angles + torch.pi, 2 * torch.pi) - torch.pi
    return bool((apart.abs() <= _TABLE_ROUNDING + _FREQUENCY_ROUNDING * angles).all())
