"""Losslessly packed copies of an engine's weights: whether there is room for them, and keeping them up to date."""

from collections.abc import Mapping

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import ENGINE_BYTES
from adamk.graph.codecs.lossless_packing import pack
from adamk.runtime.plugins.fit import Host
from adamk.runtime.weights.lossless import NO_ROOM, Copies, copies_within

WOULD_GO_STALE = (
    "The engine may drop or change its weights unannounced, so the kernels read those, and no losslessly packed copy. "
    "A step is slower than the plan predicts."
)


def copies_for(artifact: Artifact, host: Host, weights: Mapping[str, Tensor]) -> Copies | str:
    """Or else why there are none. Call before the engine sizes its cache, which then counts them as weights."""
    if not artifact.record.plain_kernels:
        return {}
    if host.changes_weights:
        return WOULD_GO_STALE
    memory = artifact.plan.memory
    cache_bytes = memory.cache_bytes if host.cache_bytes is None else host.cache_bytes
    copies = copies_within(artifact, weights, cache_bytes + memory.working_bytes + ENGINE_BYTES + _withheld_bytes(host))
    return NO_ROOM if copies is None else copies


def packed_anew(copies: Copies, weights: Mapping[str, Tensor]) -> Copies:
    """The records stay where captured graphs read them."""
    return {name: pack(weights[name], copy.records) for name, copy in copies.items()}


def _withheld_bytes(host: Host) -> int:
    """Those that are free, and beyond the engine's share of the card."""
    if host.share == 1:
        return 0
    free, total = torch.cuda.mem_get_info(host.device)
    return max(free + torch.cuda.memory_reserved(host.device) - int(host.share * total), 0)
