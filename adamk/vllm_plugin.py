"""The entry point that vLLM calls in each of its processes. Until an artifact is named, it imports nothing."""

import os


def register() -> None:
    if os.environ.get("ADAMK_ARTIFACT"):
        from adamk.runtime.plugins.vllm.models import register_models

        register_models()
