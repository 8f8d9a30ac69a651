"""Importing this module registers the plugin's Nemotron with TensorRT-LLM."""

from adamk.runtime.plugins.trtllm.models import register

register("NemotronForCausalLM")
