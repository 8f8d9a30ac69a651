"""Importing this module registers the plugin's Phi-3 with TensorRT-LLM."""

from adamk.runtime.plugins.trtllm.models import register

register("Phi3ForCausalLM")
