"""The adapter for vLLM. Its modules import vLLM only inside functions, so they load without it."""
