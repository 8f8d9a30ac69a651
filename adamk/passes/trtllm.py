"""Adds what TensorRT-LLM needs to serve the artifact: the plugin's package, and options that suit the kernels."""

from dataclasses import dataclass
from typing import Any, ClassVar

import yaml

from adamk.artifact.bundle import Bundle
from adamk.artifact.engines import OPTIONS, SHIM, SHIM_TEXT
from adamk.spec import Target

_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_DEFAULT_PASS_TOKENS = 8192
"""The engine's own max_num_tokens."""


@dataclass(frozen=True)
class TrtLlm:
    name: ClassVar[str] = "trtllm"
    needs: ClassVar[tuple[type, ...]] = (Bundle, Target)
    gives: ClassVar[type] = Bundle

    def run(self, bundle: Bundle, target: Target) -> Bundle:
        return bundle.with_files({SHIM: SHIM_TEXT, OPTIONS: yaml.safe_dump(engine_options(target)).encode()})


def engine_options(target: Target) -> dict[str, Any]:
    return {
        "max_batch_size": max(target.batch_sizes),
        "max_seq_len": target.max_context,
        # A prompt must fit in one pass.
        "max_num_tokens": max(_DEFAULT_PASS_TOKENS, target.max_context),
        # With padding, every batch that only decodes replays the graph of a compiled size.
        "cuda_graph_config": {"batch_sizes": list(target.batch_sizes), "enable_padding": True},
        # The engine reuses blocks across clients, which tells one what another has sent.
        "kv_cache_config": {"tokens_per_block": target.page_tokens, "enable_block_reuse": False},
        # The engine takes the type of its weights and pages from the model's config.
        "model_kwargs": {"dtype": _DTYPES[target.dtype]},
    }
