"""Builds what a benchmark's overrides describe, for the card at hand."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from adamk.artifact.artifact import Artifact
from adamk.artifact.sharding import require_one_card
from adamk.bench.card import spec_of
from adamk.cache import cache_folder
from adamk.checkpoint import open_checkpoint
from adamk.compiler import Progress, build_deployment
from adamk.config import gpu_presets, load_deployment
from adamk.runtime.host import describe
from adamk.spec import Deployment


def local_deployment(overrides: Sequence[str], context: int, device: torch.device, exact: bool = True) -> Deployment:
    """Unless the overrides say otherwise, for this card and with room for `context` tokens and no more.

    A context that is not `exact` gives way to a model with fewer positions.
    """
    # The CPU runs only the graph, which is the same for every card.
    gpu = spec_of(describe(device)) if device.type == "cuda" else gpu_presets()["h200"]
    deployment = load_deployment(overrides, default_gpu=gpu)
    require_one_card(deployment.gpu, "adamk bench")
    if deployment.batch.max_context is not None:
        return deployment
    if deployment.search.record:
        context = deployment.search.record.max_context
    elif not exact:
        context = min(context, open_checkpoint(deployment.model).max_positions)
    return replace(deployment, batch=replace(deployment.batch, max_context=context))


def build_in_cache(deployment: Deployment, progress: Progress | None = None) -> Artifact:
    # A missed SLO is a prediction, and a benchmark is how to find out.
    return build_deployment(deployment, cache_folder() / "bench", allow_miss=True, progress=progress).artifact
