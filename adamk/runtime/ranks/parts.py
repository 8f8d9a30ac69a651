"""Loads one rank's weights. Beside them, it holds no more than a batch of whole tensors that wait to be cut."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from adamk.artifact.cost import tensor_bytes
from adamk.artifact.graph import Graph
from adamk.artifact.sharding import Sharding
from adamk.checkpoint.headers import StoredTensor
from adamk.runtime.dtypes import torch_dtype
from adamk.runtime.ranks.cutting import Part, parts_of
from adamk.runtime.sources import FoundWeights
from adamk.runtime.streaming import stream_weights
from adamk.runtime.weights import random_weights

_BATCH_BYTES = 512 << 20


class WholeWeights(Mapping[str, Tensor]):
    """The model's tensors on a device, one at a time: from `given` ones, else a checkpoint, else random."""

    def __init__(
        self, whole: Graph, found: FoundWeights | None, device: torch.device, given: Mapping[str, Tensor] | None
    ) -> None:
        self._shapes = whole.tensors()
        self._read = partial(_read_whole, whole, found, device)
        self._device = device
        self._given = given

    def __getitem__(self, name: str) -> Tensor:
        return self._given[name].to(self._device) if self._given else self._read({name})[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def load_parts(sharding: Sharding, found: FoundWeights | None, device: torch.device, rank: int) -> dict[str, Tensor]:
    """From a checkpoint, or without one the rank's part of the whole model's random weights."""
    parts, dtype = parts_of(sharding), torch_dtype(sharding.graph.dtype)
    weights = {}
    if found and not sharding.whole.orders():
        own = {name: it for name, part in parts.items() if (it := _own_rows(part, found, rank))}
        weights = stream_weights(found.folder, own, sharding.graph, device, dtype, own.keys())
    for batch in _batches({name: part for name, part in parts.items() if name not in weights}, sharding.whole):
        whole = _read_whole(sharding.whole, found, device, {name for part in batch.values() for name in part.needs})
        weights |= {name: part.take(whole, rank, dtype) for name, part in batch.items()}
        del whole
    return {name: weights[name] for name in parts}


def _read_whole(
    whole: Graph, found: FoundWeights | None, device: torch.device, names: Collection[str]
) -> dict[str, Tensor]:
    if found is None:
        return random_weights(whole, device, names=names)
    return stream_weights(found.folder, found.tensors, whole, device, torch_dtype(whole.dtype), names)


def _own_rows(part: Part, found: FoundWeights, rank: int) -> StoredTensor | None:
    """Where the rank's part is one run of the file, so that no more need be read."""
    stored = found.tensors[part.source]
    if not (isinstance(stored, StoredTensor) and len(stored.shape) == 2 and part.cut and len(part.cut.spans) == 1):
        return None
    (span,), (rows, columns) = part.cut.spans, stored.shape
    if span.run != rows:
        return None
    size = stored.size // span.parts
    offset = stored.offset + span.part_of(rank, part.ranks) * size
    return replace(stored, shape=(rows // span.parts, columns), offset=offset, size=size)


def _batches(parts: Mapping[str, Part], whole: Graph) -> Iterator[dict[str, Part]]:
    sizes, total = tensor_bytes(whole), 0
    batch: dict[str, Part] = {}
    for name, part in parts.items():
        if batch and total + sizes[part.source] > _BATCH_BYTES:
            yield batch
            batch, total = {}, 0
        batch[name] = part
        total += sizes[part.source]
    if batch:
        yield batch
