"""Importing this module registers the plugin's Mixtral with TensorRT-LLM."""

from adamk.runtime.plugins.trtllm.models import register

register("MixtralForCausalLM")
