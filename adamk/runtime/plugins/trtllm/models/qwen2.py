"""Importing this module registers the plugin's Qwen2 with TensorRT-LLM."""

from adamk.runtime.plugins.trtllm.models import register

register("Qwen2ForCausalLM")
