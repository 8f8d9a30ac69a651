"""The losslessly packed copies that an artifact's kernels read. They are made on the device, from the weights."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import KernelInfo
from adamk.graph import cost
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.codecs.lossless_packing import PackedMatrix, pack, unpack
from adamk.runtime.kv_cache import room_for_cache
from adamk.scheduling.memory.window_size import WindowSize

Copies = Mapping[str, PackedMatrix]
"""By the name of the matrix."""

NO_ROOM = (
    "The GPU has too little free memory for the losslessly packed copy of the weights, so the kernels read the 16-bit "
    "ones. The weights' values are the same, and a step is slower than the plan predicts."
)
MAY_CHANGE = (
    "The given tensors are used in place and can change, so the engine makes no packed or unpacked copies of them. It "
    "is slower than the plan predicts. If nothing will write to them, give adamk.runtime.FrozenWeights(tensors)."
)


class FrozenWeights(dict[str, Tensor]):
    """Tensors by name that nothing will write to while an engine has them, so that it may read copies."""


def packed_copies(kernels: Iterable[KernelInfo], weights: Mapping[str, Tensor], made: Copies | None = None) -> Copies:
    """All that the kernels read. Those that are `made` already are not made again."""
    made = made or {}
    return {name: made[name] if name in made else pack(weights[name]) for name in _matrices(kernels)}


def copies_within(artifact: Artifact, weights: Mapping[str, Tensor], later_bytes: int) -> Copies | None:
    """None if they would not leave `later_bytes` free, unless the deployment insists on them. A CPU needs none."""
    device = next(iter(weights.values())).device
    if not reads_copies(device) or not _matrices(artifact.kernels):
        return {}
    if artifact.record.deployment.model.packing == "lossless":
        return packed_copies(artifact.kernels, weights)
    if room_for_cache(device)[0] < artifact.plan.memory.packed_bytes + later_bytes:
        return None
    try:
        copies = packed_copies(artifact.kernels, weights)
    except torch.OutOfMemoryError:
        return None
    return copies if room_for_cache(device)[0] >= later_bytes else None  # Spills take what no plan can foresee.


def could_go_stale(artifact: Artifact, weights: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> bool:
    """Whether the caller can write to a tensor that the kernels or prefill would read a copy of."""
    if isinstance(given, FrozenWeights):
        return False
    theirs = {tensor.untyped_storage().data_ptr() for tensor in given.values()}
    unpacks = artifact.plan.memory.unpacked_bytes and reads_copies(next(iter(weights.values())).device)
    quantised = ((op, layer) for op, layer in artifact.graph.unrolled() if any(it.formats for it in op.weights))
    unpacked = [weight.in_layer(layer) for op, layer in quantised for weight in op.weights] if unpacks else []
    copied = (*_matrices(artifact.kernels), *unpacked)
    return any(weights[name].untyped_storage().data_ptr() in theirs for name in copied)


def reads_copies(device: torch.device) -> bool:
    """Whether the megakernel runs there."""
    return device.type == "cuda"


def beside_weights(artifact: Artifact, cache_tokens: int | None = None) -> int:
    """The bytes that the plan counts for all else, or would with a KV cache of so many tokens."""
    memory, graph = artifact.plan.memory, artifact.graph
    planned = memory.needed_bytes - memory.weight_bytes - memory.packed_bytes
    if cache_tokens is None or not (own := cost.token_bytes(graph)):
        return planned
    tapped = len(artifact.kernels[0].taps) * graph.prologue[-1].width * ELEMENT_BYTES
    drafted = cost.token_bytes(artifact.draft.graph) if artifact.draft else 0
    size, page_tokens = WindowSize.of(artifact), artifact.page_tokens
    saved = size.saved_bytes(-(-cache_tokens // page_tokens), artifact.largest_batch) if size else 0
    deployment = artifact.record.deployment
    tokens = (artifact.cache_pages + (0 if deployment.batch.cache_tokens else deployment.beam_pages)) * page_tokens
    return planned + cache_tokens * own - saved - memory.cache_bytes + (cache_tokens - tokens) * (tapped + drafted)


def pass_through_codec(artifact: Artifact, weights: dict[str, Tensor]) -> None:
    """On a CPU, replaces each matrix that a GPU would pack with what its copy unpacks to, one at a time."""
    for name in _matrices(artifact.kernels):
        if (weights[name].device.type, weights[name].dtype) == ("cpu", torch.bfloat16):
            weights[name] = unpack(pack(weights[name]))


def _matrices(kernels: Iterable[KernelInfo]) -> dict[str, None]:
    return dict.fromkeys(name for info in kernels for name in info.packed)
