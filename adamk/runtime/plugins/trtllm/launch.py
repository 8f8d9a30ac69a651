"""Starts the engine's offline API, for `adamk verify --engine trtllm`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import read_options
from adamk.runtime.plugins.launched import Launched
from adamk.runtime.plugins.settings import ARTIFACT
from adamk.runtime.plugins.trtllm import import_engine, install


@contextmanager
def launch(artifact: Artifact, model: str, graphs: bool, cache_tokens: int | None = None) -> Iterator[Launched]:
    """The plugin is in only if the environment names an artifact."""
    engine = import_engine()
    options = install(artifact) if os.environ.get(ARTIFACT) else read_options(artifact)
    options.setdefault("kv_cache_config", {})["enable_block_reuse"] = False
    if cache_tokens:
        options["kv_cache_config"]["max_tokens"] = cache_tokens + artifact.max_context
    if not graphs:
        options["cuda_graph_config"] = None
    llm = engine.LLM(model, skip_tokenizer_init=True, **options)

    def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        # Without a tokenizer, the engine has to be told the end token.
        sampling = engine.SamplingParams(max_tokens=tokens, temperature=0, end_id=-1, ignore_eos=True, detokenize=False)
        return [list(result.outputs[0].token_ids) for result in llm.generate(prompts, sampling, use_tqdm=False)]

    try:
        yield Launched(llm, generate)
    finally:
        llm.shutdown()
