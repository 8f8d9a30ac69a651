"""The options under which vLLM schedules only what an artifact's kernels serve. Commands print them without torch."""

from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import WRAPPER

HOW_TO_INSTALL = "Install it: pip install 'vllm>=0.35,<0.36'"

ENVIRONMENT = {"VLLM_KV_CACHE_LAYOUT": "LBHNC"}
"""A head's tokens then lie side by side in a block, and the kernel copies them in one piece."""
_PREFILL_GRAPHS = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
"""Stock vLLM's. Given only the largest, it takes a coarser grid, or refuses decode sizes that are not on this one."""
_IN_TWO_FORMATS = ("ministral3", "mistral", "mixtral")
"""vLLM would prefer Mistral's own files, whose config and names are not those that the artifact was built from."""
_OFTEN_WRAPPED = ("gemma3_text", "gemma4_text", "ministral3", "mistral", "qwen3_5_text", "qwen3_5_moe_text")
"""A preset's config is its text model's, and does not say what the checkpoint has around that."""
_WIDEST_FLASH_HEAD = 256
"""Before FlashAttention 4."""


def engine_options(artifact: Artifact) -> dict[str, Any]:
    """Keywords for `vllm.LLM`."""
    sizes, is_hybrid = list(artifact.record.deployment.batch.sizes), bool(artifact.graph.recurrences)
    kind = artifact.model_config["model_type"]
    graphs: dict[str, Any] = {"decode_cudagraph_capture_request_sizes": sizes}
    if not artifact.gpu.compute_capability.startswith("10."):
        # On these cards they would follow max_num_seqs down, and leave prompts without CUDA graphs.
        graphs["prefill_cudagraph_capture_token_sizes"] = list(_PREFILL_GRAPHS)
    return {
        "dtype": {"fp16": "float16", "bf16": "bfloat16"}[artifact.graph.dtype],
        "max_model_len": artifact.max_context,
        "block_size": artifact.page_tokens,
        "max_num_seqs": sizes[-1],
        **({"attention_backend": backend} if (backend := _backend(artifact)) else {}),
        # The kernel takes one block table for all attention. Recurrent layers need tables of their own.
        **({"mamba_ssm_cache_dtype": "float32"} if is_hybrid else {"disable_hybrid_kv_cache_manager": True}),
        **({"language_model_only": True} if WRAPPER in artifact.model_config or kind in _OFTEN_WRAPPED else {}),
        **({"config_format": "hf", "load_format": "hf"} if kind in _IN_TWO_FORMATS else {}),
        "compilation_config": graphs,
        "enable_prefix_caching": False,  # vLLM reuses blocks across clients, which tells one what another has sent.
    }


def _backend(artifact: Artifact) -> str | None:
    """None for wide heads, to which vLLM gives FlashAttention 4 where it has that, and else Triton's kernels."""
    if artifact.graph.caches_latents:
        return "FLASH_ATTN_MLA" if artifact.gpu.compute_capability.startswith("9.") else "TRITON_MLA"
    is_wide = any(size > _WIDEST_FLASH_HEAD for _, size in artifact.graph.cache_shapes)
    prefers_flashinfer = artifact.gpu.compute_capability.startswith(("10.", "11."))
    return None if is_wide and not prefers_flashinfer else "FLASH_ATTN"
