"""Starts vLLM's offline engine as an artifact needs it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from adamk.artifact.artifact import Artifact
from adamk.artifact.vllm import ENVIRONMENT, HOW_TO_INSTALL, engine_options
from adamk.errors import UnavailableError


@contextmanager
def launch(artifact: Artifact, model: str, graphs: bool) -> Iterator[Callable[[list[list[int]], int], list[list[int]]]]:
    """Gives a function from prompts and a count to that many greedy tokens for each."""
    if find_spec("vllm") is None:
        raise UnavailableError(f"vLLM is not installed beside adamk. {HOW_TO_INSTALL}")
    os.environ.update(ENVIRONMENT)
    from vllm import LLM, SamplingParams

    engine = LLM(model, **engine_options(artifact), enforce_eager=not graphs, skip_tokenizer_init=True)

    def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    try:
        yield generate
    finally:
        engine.llm_engine.engine_core.shutdown()
