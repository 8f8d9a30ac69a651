"""Importing this module registers the plugin's Qwen2 MoE with TensorRT-LLM."""

from adamk.runtime.plugins.trtllm.models import register

register("Qwen2MoeForCausalLM")
