"""The options that the tests use, under the engine's names. As there, an unknown one is an error."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class CudaGraphConfig(Strict):
    batch_sizes: list[int] = [1, 2, 3, 4]
    enable_padding: bool = False


class KvCacheConfig(Strict):
    tokens_per_block: int = 32
    dtype: str = "auto"
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    max_attention_window: list[int] | None = None
    use_kv_cache_manager_v2: bool = True  # llmapi/llm_utils.py, _resolve_kv_cache_manager_v2_auto


class LlmArgs(Strict):
    max_batch_size: int = 4
    max_num_tokens: int = 8192
    max_seq_len: int = 256
    max_beam_width: int = 1
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    attn_backend: str = "TRTLLM"
    return_perf_metrics: bool = False
    enable_iter_perf_stats: bool = False
    skip_tokenizer_init: bool = False
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    model_kwargs: dict[str, Any] = {}
    env_overrides: dict[str, str] = {}
    speculative_config: Any = None
    lora_config: Any = None
    sparse_attention_config: Any = None
    torch_compile_config: Any = None
