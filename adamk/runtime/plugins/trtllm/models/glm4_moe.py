"""Importing this module registers the plugin's GLM-4.5 with TensorRT-LLM."""

from adamk.runtime.plugins.trtllm.models import register

register("Glm4MoeForCausalLM")
