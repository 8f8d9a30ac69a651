"""The card at hand as a target, and builds for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from adamk.artifact.artifact import Artifact
from adamk.cache import cache_folder
from adamk.checkpoint import open_checkpoint
from adamk.compiler import Progress, build_deployment
from adamk.config import gpu_presets, load_deployment
from adamk.config.cards import best_code_path
from adamk.graph.sharding import require_one_card
from adamk.runtime.device.host import Card, describe
from adamk.spec import Deployment, GpuSpec, SloSpec

# Drivers differ by about 1% in what they report; cards that share a chip, by far more.
_MEMORY_TOLERANCE = 0.05


def spec_of(card: Card) -> GpuSpec:
    """The preset that describes the card, else a spec of its own."""
    presets = gpu_presets().values()
    alike = [
        preset
        for preset in presets
        if (preset.compute_capability, preset.sms) == (card.compute_capability, card.sms)
        and abs(preset.memory_bytes / card.memory_bytes - 1) < _MEMORY_TOLERANCE
    ]
    if alike:
        return min(alike, key=lambda preset: abs(preset.bandwidth_gb_s - card.bandwidth_gb_s))
    # No driver reports the tensor cores' rate, so it is scaled from the nearest architecture.
    kin = min(presets, key=lambda preset: abs(float(preset.compute_capability) - float(card.compute_capability)))
    return GpuSpec(
        name="local",
        product=card.product,
        compute_capability=card.compute_capability,
        sms=card.sms,
        smem_bytes=card.smem_bytes,
        registers=card.registers,
        memory_bytes=card.memory_bytes,
        bandwidth_gb_s=card.bandwidth_gb_s,
        tensor_tflops=round(kin.tensor_tflops * card.sms / kin.sms, 1),
        code_path=best_code_path(card.compute_capability),
    )


def with_default_model(overrides: Sequence[str], preset: str) -> list[str]:
    """The preset counts only if the overrides name no model."""
    named = any(word.lstrip("+").partition("=")[0] in ("model", "model.source") for word in overrides)
    return list(overrides) if named else [f"+model={preset}", *overrides]


def local_deployment(
    overrides: Sequence[str], context: int | Callable[[SloSpec], int], device: torch.device, exact: bool = True
) -> Deployment:
    """Unless the overrides say otherwise, for this card and with room for `context` tokens and no more.

    A context that is not `exact` gives way to a model with fewer positions.
    """
    # The CPU runs only the graph, which is the same for every card.
    gpu = spec_of(describe(device)) if device.type == "cuda" else gpu_presets()["h200"]
    deployment = load_deployment(overrides, default_gpu=gpu)
    require_one_card(deployment.gpu, "adamk bench")
    if deployment.batch.max_context is not None:
        return deployment
    context = context(deployment.slo) if callable(context) else context
    if deployment.search.record:
        context = deployment.search.record.max_context
    elif not exact:
        context = min(context, open_checkpoint(deployment.model).max_positions)
    return replace(deployment, batch=replace(deployment.batch, max_context=context))


def build_in_cache(deployment: Deployment, progress: Progress | None = None) -> Artifact:
    # A missed SLO is a prediction, and a benchmark is how to find out.
    return build_deployment(deployment, cache_folder() / "bench", allow_miss=True, progress=progress).artifact
