"""Tiny models of every supported family, as their publishers spell config.json."""

import copy
from pathlib import Path

import torch

_SHAPE = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": 203, "max_position_embeddings": 256, "hidden_act": "silu",
    "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}  # fmt: skip
_LLAMA = _SHAPE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
_MISTRAL = _SHAPE | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
_QWEN2 = _SHAPE | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "rope_theta": 1e6}
_QWEN3 = _SHAPE | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "rope_theta": 1000000}

FAMILIES = {
    "llama2": _LLAMA | {"num_key_value_heads": 4, "torch_dtype": "float16"},
    # The original context is short, so that the kept, the blended and the slowed frequencies all occur.
    "llama3": _LLAMA | {
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "tie_word_embeddings": True,
    },
    "llama-biased": _LLAMA | {
        "attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 4.0},
    },
    "mistral": _MISTRAL | {"sliding_window": 8},
    "qwen2": _QWEN2 | {
        "sliding_window": 4, "use_sliding_window": False, "max_window_layers": 0, "tie_word_embeddings": True,
    },
    "qwen2-windowed": _QWEN2 | {
        "num_hidden_layers": 4, "sliding_window": 4, "use_sliding_window": True, "max_window_layers": 3,
    },
    "qwen3": _QWEN3 | {"head_dim": 32, "rms_norm_eps": 1e-6, "tie_word_embeddings": True},
    "qwen3-yarn": _QWEN3 | {
        "head_dim": 32, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "smollm2": _LLAMA | {
        "hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 3,
        "rope_theta": 100000, "rope_interleaved": False, "tie_word_embeddings": True,
    },
}  # fmt: skip

_FALCON = {
    "model_type": "falcon", "architectures": ["FalconForCausalLM"], "hidden_size": 80, "num_attention_heads": 5,
    "num_hidden_layers": 2, "vocab_size": 203, "layer_norm_epsilon": 1e-5, "alibi": False, "bias": False,
    "parallel_attn": True, "bos_token_id": 1, "eos_token_id": 2, "torch_dtype": "bfloat16",
}  # fmt: skip
_GEMMA = {key: value for key, value in _SHAPE.items() if key not in ("hidden_act", "tie_word_embeddings")} | {
    "head_dim": 32, "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 24, "sliding_window": 8,
    "num_hidden_layers": 3, "pad_token_id": 0,
}  # fmt: skip

OTHER_FAMILIES = {
    "granite": _LLAMA | {
        "model_type": "granite", "architectures": ["GraniteForCausalLM"], "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22, "attention_multiplier": 0.5, "logits_scaling": 8.0,
    },
    "phi3": _SHAPE | {
        "model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "pad_token_id": 0, "sliding_window": 11,
        "max_position_embeddings": 16384, "original_max_position_embeddings": 4096,
        "rope_scaling": {
            "type": "longrope", "short_factor": [1 + pair / 4 for pair in range(8)],
            "long_factor": [2.0 + pair for pair in range(8)],
        },
    },
    "phi4": _SHAPE | {
        "model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "pad_token_id": 0, "partial_rotary_factor": 0.75,
        "max_position_embeddings": 16384, "original_max_position_embeddings": 4096, "tie_word_embeddings": True,
        "rope_scaling": {
            "type": "longrope", "short_factor": [1 + pair / 4 for pair in range(6)],
            "long_factor": [2.0 + pair for pair in range(6)],
        },
    },
    # The queries' scale grows every 6 positions.
    "ministral3": _SHAPE | {
        "model_type": "ministral3", "architectures": ["Ministral3ForCausalLM"], "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 48.0, "original_max_position_embeddings": 6,
            "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4,
        },
    },
    "arcee": _LLAMA | {"model_type": "arcee", "architectures": ["ArceeForCausalLM"], "hidden_act": "relu2"},
    "smollm3": _SHAPE | {
        "model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "num_hidden_layers": 4, "pad_token_id": 0,
        "no_rope_layers": [1, 1, 0, 1], "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2,
    },
    "falcon7b": _FALCON | {"multi_query": True, "new_decoder_architecture": False},
    "falcon40b": _FALCON | {
        "new_decoder_architecture": True, "hidden_size": 96, "num_attention_heads": 6, "num_kv_heads": 2,
    },
    # The caps are low, so that they matter.
    "gemma2": _GEMMA | {
        "model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3": _GEMMA | {
        "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "num_key_value_heads": 1,
        "sliding_window_pattern": 2, "rope_theta": 200000, "rope_local_base_freq": 500,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    # Its full layers have other heads, take their values from the keys, and turn a quarter of their pairs.
    "gemma4": {key: value for key, value in _GEMMA.items() if key != "query_pre_attn_scalar"} | {
        "model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"], "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "attention_k_eq_v": True,
        "global_head_dim": 64, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
        },
    },
}  # fmt: skip
"""The other families, and Llamas with other ops. The GPU tests build each of these in one dtype only."""


def _variation(kind, **settings):
    plain = {key: value for key, value in _SHAPE.items() if key != "hidden_act"}
    return plain | {"model_type": kind, "pad_token_id": 0, **settings}


VARIATIONS = {
    "glm4": _variation("glm4", head_dim=32),  # interleaved rope on half of each head
    "cohere": _variation("cohere"),  # interleaved rope, and a LayerNorm that is written out
    "nemotron": _variation("nemotron"),  # a LayerNorm with a gain of 1 + weight
    "phi2": _variation("phi", partial_rotary_factor=0.375),  # three pairs, and a GELU that is written out
    "olmo2": _variation("olmo2"),  # norms over all heads of q and k, and after attention and the MLP
}
"""Relatives that differ in small ways. Fewer tests take these."""

MIXTURES = {
    "mixtral": _SHAPE | {
        "model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "intermediate_size": 128,
        "num_local_experts": 4, "num_experts_per_tok": 2, "rope_theta": 1e6, "sliding_window": None,
        "output_router_logits": False, "router_aux_loss_coef": 0.02,
    },
    "qwen3-moe": _QWEN3 | {
        "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "head_dim": 32, "hidden_size": 128,
        "moe_intermediate_size": 128, "num_experts": 12, "num_experts_per_tok": 3, "norm_topk_prob": True,
        "decoder_sparse_step": 1, "mlp_only_layers": [],
    },
}  # fmt: skip
"""Their transformers models hold gate and up in one tensor, so their weights must go through `adopt_weights`."""
GLM_MOE = _SHAPE | {
    "model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"], "head_dim": 32, "num_hidden_layers": 3,
    "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 256, "n_shared_experts": 1,
    "first_k_dense_replace": 1, "routed_scaling_factor": 1.8, "partial_rotary_factor": 0.5, "attention_bias": True,
}  # fmt: skip
"""The sigmoid router, a shared expert and a dense first layer."""
GLM_FLASH = _SHAPE | {
    "model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"], "num_key_value_heads": 4,
    "q_lora_rank": 40, "kv_lora_rank": 48, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 64,
    "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 256, "rope_theta": 300.0,
}  # fmt: skip
"""The same with latent attention."""
GPT_OSS = _SHAPE | {
    "model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "head_dim": 32, "intermediate_size": 320,
    "num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 8, "swiglu_limit": 7.0, "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn", "factor": 16.0, "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False,
        "original_max_position_embeddings": 16,
    },
}  # fmt: skip
"""As in the published model, an expert ends inside a packed record, and its columns do not divide among cards."""
_HYBRID = _SHAPE | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4, "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}  # fmt: skip
_SHARED_EXPERT = {
    "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 96,
}  # fmt: skip
HYBRIDS = {
    "qwen3.5": _HYBRID | {"model_type": "qwen3_5_text"},
    "qwen3.5-moe": _HYBRID | _SHARED_EXPERT | {"model_type": "qwen3_5_moe_text"},
    "qwen3-next": _HYBRID | _SHARED_EXPERT | {"model_type": "qwen3_next"},
    "nemotron-3": {key: value for key, value in _SHAPE.items() if key != "num_hidden_layers"} | {
        "model_type": "nemotron_h", "hybrid_override_pattern": "MEM*E-", "head_dim": 32, "mamba_num_heads": 4,
        "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 64, "n_routed_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 96, "routed_scaling_factor": 2.5,
    },
    "mamba2": {key: _SHAPE[key] for key in ("hidden_size", "vocab_size", "torch_dtype")} | {
        "model_type": "mamba2", "num_hidden_layers": 3, "num_heads": 4, "head_dim": 32, "n_groups": 2, "state_size": 64,
        "tie_word_embeddings": True,
    },
}  # fmt: skip
"""Gated DeltaNet or Mamba-2 in some layers, and attention in any others."""
GEMMA_MOE = OTHER_FAMILIES["gemma4"] | {
    "enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 256,
    "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"],
}  # fmt: skip
"""An MLP beside the experts, and a router with a gain for each expert."""
DENSE_FIRST = MIXTURES["qwen3-moe"] | {"num_hidden_layers": 3, "mlp_only_layers": [0], "moe_intermediate_size": 256}


def tiny_model(config, seed=0):
    """The float32 transformers model of a config.json, with seeded random weights.

    transformers starts gains at 1, biases at 0 and matrices so small that attention is uniform, all of which would
    hide mistakes. Here every op keeps its input's size, and every weight matters.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    from adamk.capture.model import as_trained

    with torch.random.fork_rng(devices=[]):
        settings = AutoConfig.for_model(**copy.deepcopy(config))
        eager = {"attn_implementation": "eager"} if config.get("attn_logit_softcapping") else {}  # Others may drop it.
        model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32, **eager)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(".sinks"):
            parameter.data = 1 + noise
        elif name.endswith("_proj_bias"):  # Some of gate and up then pass the limit of 7.
            parameter.data = noise * (3 if "gate_up" in name else 1)
        elif name.endswith("A_log"):  # Some heads forget at once, and others remember the whole text.
            parameter.data = torch.linspace(-5, 0, len(noise)) + 0.3 * noise
        elif parameter.ndim > 1:
            parameter.data = noise * parameter.shape[-1] ** -0.5
        else:
            parameter.data = 0.3 * noise + parameter.data  # 1 for a gain, or 0 if the model adds the 1
        if name.endswith("q_norm.weight") and config["model_type"].startswith("gemma4"):  # Nothing else scales scores.
            parameter.data *= len(parameter) ** -0.5
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):  # bf16 cannot hold these differences.
            buffer.copy_(40 + 0.1 * torch.randn(buffer.shape, generator=generator))
        if name.endswith("layer_scalar"):
            buffer.copy_(0.4 + 0.5 * torch.rand(1, generator=generator))
    return as_trained(model).eval()


def save_tiny(folder, config, seed=0, dtype=None, **options):
    """Has transformers write `tiny_model` to a folder, in the config's dtype unless a torch dtype is given.

    `options` go to `save_pretrained`, such as `max_shard_size="50KB"`.
    """
    dtype = dtype or getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")
    tiny_model(config, seed).to(dtype).save_pretrained(folder, **options)
    return Path(folder)
