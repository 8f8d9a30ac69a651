"""Importing this module registers the plugin's Mistral with TensorRT-LLM."""

from adamk.runtime.plugins.trtllm.models import register

register("MistralForCausalLM")
