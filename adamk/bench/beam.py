"""Whole beam searches of a large catalogue, through the serving engine and without HTTP."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import format_name, release_memory
from adamk.bench.paper.requests import round_ms
from adamk.bench.peers.rows import beside_vllm
from adamk.bench.peers.vllm_run import CODES, Job
from adamk.bench.prepare import prepare
from adamk.bench.results import as_json, logit_faults, measure_each
from adamk.catalogue.tree import PrefixTree
from adamk.compiler import Progress
from adamk.errors import CheckError, InputError
from adamk.graph import Graph
from adamk.measure.local import local_deployment, with_default_model
from adamk.measure.prompts import weights_of
from adamk.measure.reference import without_tf32
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import Beam, Event, Options, Ranked, Request
from adamk.scheduling.rows import Row
from adamk.spec import BeamSpec, Deployment
from adamk.verify.upstream import Dequantised

MODEL = "qwen3-1.7b"
SHAPES = ((20, 64), (256, 1000))
"""Each line's width, and the tokens of its prompt."""
ITEMS, ITEM_TOKENS = 1_000_000, 3
_CHECKED_OUTPUTS = 20


@dataclass(frozen=True)
class SearchTime:
    model: str
    format: str
    width: int
    prompt_tokens: int
    items: int
    steps: int
    request_ms: float
    error: float
    """Of some outputs' scores from float32, for each token and relative to the size of the logits."""
    peers: Mapping[str, float] = field(default_factory=dict)
    peer_failures: tuple[str, ...] = ()

    @property
    def shape(self) -> str:
        return f"width {self.width}"

    def job(self, config: dict[str, Any], mixture: bool) -> Job:
        context, lengths = self.prompt_tokens + ITEM_TOKENS + 1, [(self.width, self.prompt_tokens, ITEM_TOKENS)]
        return Job(config, mixture, context, [self.width], timed="search", lengths=lengths)

    @property
    def faults(self) -> list[str]:
        return [f"{self.model}, width {self.width}: {fault}." for fault in logit_faults((), self.error)]

    def to_json(self) -> dict[str, Any]:
        return as_json(self)


def deployments_of(overrides: Sequence[str], prompt_tokens: int | None, device: torch.device) -> list[Deployment]:
    """One for each line. Its SLO's request is the one that is timed."""
    words, lines = with_default_model(overrides, MODEL), []
    for width, usual in SHAPES:
        tokens = prompt_tokens or usual
        line = local_deployment(words, tokens + ITEM_TOKENS, device)
        slo = replace(line.slo, prompt_tokens=tokens, output_tokens=ITEM_TOKENS)
        lines.append(replace(line, beam=BeamSpec(line.beam.width or width), slo=slo))
        if line.beam.width:
            break
    return lines


def run_searches(
    lines: Sequence[Deployment],
    items: int,
    device: torch.device,
    peer: str | None,
    progress: Progress,
    on_result: Callable[[SearchTime], None],
) -> None:
    """A line that fails is raised once the others have been measured."""

    def measure(artifact: Artifact, _: Deployment) -> None:
        release_memory()
        finish(artifact, time_search(artifact, items, device))

    built = prepare(lines, device, False, progress)
    named = [(f"{line.model.name}, width {line.beam.width}", line) for line in lines]
    with beside_vllm(peer, device, progress, on_result) as finish:
        measure_each(named, built, measure, progress.note)


def random_catalogue(items: int, vocabulary: int, end_tokens: frozenset[int]) -> PrefixTree:
    """Of distinct items. Each place has tokens of its own."""
    usable = np.setdiff1d(np.arange(vocabulary, dtype=np.int32), list(end_tokens))
    codes = min(CODES, len(usable) // ITEM_TOKENS)
    if items > codes**ITEM_TOKENS:
        raise InputError(f"This model's vocabulary makes at most {codes**ITEM_TOKENS:,} items. Lower --items.")
    numbers = np.random.default_rng(0).choice(codes**ITEM_TOKENS, items, replace=False)
    places = np.stack(np.unravel_index(numbers, [codes] * ITEM_TOKENS), axis=1) + codes * np.arange(ITEM_TOKENS)
    return PrefixTree.of_joined(usable[places].ravel(), np.full(items, ITEM_TOKENS, np.int32), end_tokens)


def time_search(artifact: Artifact, items: int, device: torch.device) -> SearchTime:
    graph, width, count = artifact.graph, artifact.record.deployment.beam.width, artifact.slo.prompt_tokens
    assert width
    weights, prompt = (
        weights_of(graph, device),
        np.random.default_rng(0).integers(graph.vocabulary, size=count).tolist(),
    )
    # Every round has the same prompt, and must really prefill it.
    service = open_service(artifact, weights, device, Options(prefix_reuse=False))
    delivered: SimpleQueue[Sequence[Event]] = SimpleQueue()

    def search() -> Event:
        service.submit([request])
        (event,) = delivered.get()
        if event.error:
            raise CheckError(f"A search of {artifact.model_name} at width {width} failed. {event.error}")
        return event

    try:
        tree = random_catalogue(items, graph.vocabulary, service.end_tokens)
        request = Request("search", prompt, ITEM_TOKENS, choices=tree, beam=Beam(width))
        service.start(delivered.put)
        event = search()  # It also takes the tree to the device.
        request_ms = round_ms(search, device)
    finally:
        service.close()
    error = _error(graph, weights, prompt, event.ranked[:: -(-len(event.ranked) // _CHECKED_OUTPUTS)])
    return SearchTime(artifact.model_name, format_name(graph), width, count, items, event.steps, request_ms, error)


def _error(graph: Graph, weights: Mapping[str, Tensor], prompt: Sequence[int], outputs: Sequence[Ranked]) -> float:
    """Comparable with the relative L2 distance of one row of logits."""
    wide, device = Dequantised(graph, weights), next(iter(weights.values())).device
    model = Interpreter(wide.graph, wide, PagedCache(wide.graph, 1, len(prompt) + ITEM_TOKENS, device, torch.float32))
    errors = []
    with without_tf32():
        first = model.forward([Row(prompt, 0, [0])])
        for each in outputs:
            later = [Row([token], at, [0]) for at, token in enumerate(each.token_ids[:-1], len(prompt))]
            logits = torch.cat((first, model.forward(later))).cpu()
            score = logits.log_softmax(-1)[range(ITEM_TOKENS), each.token_ids].sum()
            errors.append((score - each.score) / logits.square().mean().sqrt())
    return float((torch.stack(errors).square().mean() / ITEM_TOKENS).sqrt())
