"""Puts an engine together from an artifact, weights and a device."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.registry import obtain
from adamk.runtime.decoders import Decoder, InterpretedDecoder, KernelDecoder
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.engine import Engine
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.model import load_model, loading, usable_device


def load(
    artifact: str | Path | Artifact,
    weights: str | Path | Mapping[str, Tensor] | None = None,
    device: str | torch.device = "cuda",
) -> Engine:
    """Makes an engine for an artifact, given as a folder or as a digest in the local store.

    `weights` is a checkpoint folder, "random", or tensors by name. Without it they come from the folder that the
    artifact was built from, else from the model hub. `device` is "cuda", "cuda:N", or "cpu", which runs the artifact's
    graph with PyTorch and leaves the megakernel out. An artifact for several GPUs takes that card and the next ones,
    and starts a process for each of the others.
    """
    if not isinstance(artifact, Artifact):
        artifact = obtain(artifact)
    if artifact.sharding:
        from adamk.runtime.ranks.opening import open_engine

        return open_engine(artifact, weights, str(device))
    target = usable_device(artifact, str(device), weights if isinstance(weights, Mapping) else {})
    with loading(target):
        return _assemble(artifact, weights, target)


def _assemble(artifact: Artifact, given: str | Path | Mapping[str, Tensor] | None, device: torch.device) -> Engine:
    model = load_model(artifact, given, device)
    rows = max(kernel.batch for kernel in artifact.kernels)
    cache = model.cache(rows * -(-artifact.max_context // artifact.page_tokens))
    decoder: Decoder
    if device.type == "cpu":
        decoder = InterpretedDecoder(Interpreter(artifact.graph, model.weights, cache))
    else:
        decoder = _kernel_decoder(artifact, model.weights, cache)
    return Engine(artifact, model.weights, cache, decoder, model.tokenizers, model.end_tokens, model.notes)


def _kernel_decoder(artifact: Artifact, weights: Mapping[str, Tensor], cache: PagedCache) -> Decoder:
    from adamk.runtime.device.megakernel import Megakernel

    return KernelDecoder(
        artifact.kernels,
        lambda info: Megakernel(info, artifact.read(info.cubin), artifact.graph, weights, cache.keys, cache.values),
        cache.device,
    )
