"""Importing this module registers the plugin's Llama with TensorRT-LLM."""

from adamk.runtime.plugins.trtllm.models import register

register("LlamaForCausalLM")
