"""Starts vLLM's offline engine as an artifact needs it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.vllm import ENVIRONMENT, HOW_TO_INSTALL, engine_options
from adamk.errors import UnavailableError
from adamk.graph import cost
from adamk.runtime.plugins.launched import Launched
from adamk.runtime.plugins.settings import ARTIFACT

_WITHOUT_PLUGIN = ("dtype", "max_model_len", "enable_prefix_caching", "language_model_only")


@contextmanager
def launch(artifact: Artifact, model: str, graphs: bool, cache_tokens: int | None = None) -> Iterator[Launched]:
    """The plugin is in only if the environment names an artifact. Without it, vLLM keeps its own defaults."""
    if find_spec("vllm") is None:
        raise UnavailableError(f"vLLM is not installed beside adamk. {HOW_TO_INSTALL}")
    options: dict[str, Any] = engine_options(artifact)
    if os.environ.get(ARTIFACT):
        os.environ.update(ENVIRONMENT)
    else:
        options = {name: options[name] for name in _WITHOUT_PLUGIN if name in options}
    if cache_tokens:
        # One more sequence makes room for vLLM's null block, and for its rounding of a hybrid's pages.
        tokens, states = cache_tokens + artifact.max_context, 2 * artifact.plan.memory.state_bytes
        options["kv_cache_memory_bytes"] = tokens * cost.token_bytes(artifact.graph) + states
        options["gpu_memory_utilization"] = 0.01  # It would still demand that this share of the card is free.
    from vllm import LLM, SamplingParams

    engine = LLM(model, **options, enforce_eager=not graphs, skip_tokenizer_init=True)

    def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    try:
        yield Launched(engine, generate)
    finally:
        engine.llm_engine.engine_core.shutdown()
