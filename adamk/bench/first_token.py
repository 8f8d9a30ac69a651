"""A lone prompt's first token, through the serving engine and without HTTP, beside eager transformers and a peer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.plan import Chains
from adamk.bench.kernel import format_name, release_memory
from adamk.bench.paper.requests import likeliest_error
from adamk.bench.peers.rows import beside_vllm
from adamk.bench.peers.steps import repeated_ms
from adamk.bench.peers.vllm_run import Job
from adamk.bench.results import as_json
from adamk.compiler import Progress
from adamk.errors import InputError
from adamk.measure.local import build_in_cache, local_deployment, with_default_model
from adamk.measure.prompts import prompting, weights_of
from adamk.measure.reference import MAX_ERROR
from adamk.runtime.serving.admission import prefill_cost
from adamk.runtime.serving.api import MAX_LOGPROBS, Event, Sampling
from adamk.spec import Deployment
from adamk.verify.upstream import Upstream

MODEL = "qwen3-8b"
PROMPTS = (512, 4096, 8192, 30000)
_MOST_ERROR = round(MAX_ERROR * 2**0.5, 3)
"""Both sides round to 16 bits, each in its own way."""


@dataclass(frozen=True)
class FirstToken:
    model: str
    format: str
    prompt_tokens: int
    first_token_ms: float
    predicted_ms: float
    error: float | None = None
    """Of the logits from transformers', by relative L2. A mixture has none, as near-ties send the two apart."""
    transformers_ms: float | None = None
    peers: Mapping[str, float] = field(default_factory=dict)
    peer_failures: tuple[str, ...] = ()

    @property
    def shape(self) -> str:
        return f"{self.prompt_tokens:,} tokens"

    def job(self, config: dict[str, Any], mixture: bool) -> Job:
        return Job(config, mixture, self.prompt_tokens + 1, [self.prompt_tokens], timed="first token")

    @property
    def faults(self) -> list[str]:
        if self.error is None or self.error < _MOST_ERROR:
            return []
        return [
            f"{self.model}, {self.prompt_tokens:,} tokens: the logits are {self.error:.3g} from transformers', and a "
            f"row counts only below {_MOST_ERROR}."
        ]

    def to_json(self) -> dict[str, Any]:
        return as_json(self)


def deployment_of(overrides: Sequence[str], prompt: int | None, device: torch.device) -> tuple[Deployment, list[int]]:
    """With the prompts' lengths: the one that is named, or those of `PROMPTS` that the model's context holds."""
    words, wanted = with_default_model(overrides, MODEL), [prompt] if prompt else PROMPTS
    deployment = local_deployment(words, max(wanted) + 1, device, exact=False)
    context = deployment.batch.max_context or 0
    if not (prompts := [tokens for tokens in wanted if tokens < context]):
        raise InputError(
            f"A context of {context:,} cannot hold a prompt of {min(wanted):,}. Name a shorter one with --context."
        )
    return deployment, prompts


def run_first_tokens(
    deployment: Deployment,
    prompts: Sequence[int],
    device: torch.device,
    baseline: bool,
    peer: str | None,
    progress: Progress,
    on_result: Callable[[FirstToken], None],
) -> None:
    """The peer starts once adamk's weights have left the card. However it ends, every line reaches `on_result`."""
    artifact = build_in_cache(deployment, progress)
    with beside_vllm(peer, device, progress, on_result) as finish:
        for line in time_prompts(artifact, prompts, device, baseline):
            finish(artifact, line)


def time_prompts(artifact: Artifact, lengths: Sequence[int], device: torch.device, baseline: bool) -> list[FirstToken]:
    graph, lines = artifact.graph, []
    weights, tokens = weights_of(graph, device), np.random.default_rng(0).integers(graph.vocabulary, size=max(lengths))
    prompts = [tokens[:length].tolist() for length in lengths]
    served = _serve(artifact, weights, prompts, device)
    release_memory()
    upstream = None if graph.route else Upstream.on_weights(artifact, weights, device).caching(graph.states)
    cost, chains = prefill_cost(artifact), artifact.plan.chains or Chains()
    for prompt, (event, ms) in zip(prompts, served, strict=True):
        predicted_ms = cost.first_token_ms(len(prompt), chains.ms_for(len(prompt)))
        line = FirstToken(artifact.model_name, format_name(graph), len(prompt), ms, predicted_ms)
        if upstream:
            line = replace(line, error=likeliest_error([event], upstream.next_logits(prompt)[None]))
            if baseline and upstream.is_plain:
                line = replace(line, transformers_ms=repeated_ms(partial(_greedy, upstream, prompt)))
        lines.append(line)
    return lines


def _greedy(upstream: Upstream, prompt: Sequence[int]) -> int:
    return int(upstream.next_logits(prompt).argmax())


def _serve(
    artifact: Artifact, weights: Mapping[str, Tensor], prompts: Sequence[Sequence[int]], device: torch.device
) -> list[tuple[Event, float]]:
    """For each prompt, its first token with the likeliest ones' log probabilities, and the time of a greedy one."""
    with prompting(artifact, weights, device) as prompter:
        first = prompter.first_token
        return [(first(it, Sampling(logprobs=MAX_LOGPROBS)), repeated_ms(partial(first, it))) for it in prompts]
