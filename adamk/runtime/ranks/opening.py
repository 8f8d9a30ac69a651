"""Starts a sharded artifact's ranks, and has each load its weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.runtime.model import Given, Model, model_of
from adamk.runtime.ranks.collectives import require_backend
from adamk.runtime.ranks.group import RankGroup
from adamk.runtime.ranks.parts import WholeWeights, parts_of
from adamk.runtime.ranks.rank import Rank
from adamk.runtime.weights.given import adopt_weights
from adamk.runtime.weights.sources import find_weights


def open_ranks(artifact: Artifact, given: Given, device: str) -> Model:
    devices = _devices(artifact, device)
    require_backend(devices[0])
    whole = found = None
    if isinstance(given, Mapping):
        whole = adopt_weights(given, artifact.whole_graph, torch.device("cpu"))
    elif given != "random":
        found = find_weights(artifact, given)
    group = RankGroup(artifact, devices, WholeWeights(artifact.whole_graph, found, devices[0], whole))
    with _closing_on_error(group):
        if whole:
            _hand_out(group, artifact, whole)
        else:
            group.call(Rank.load, found)
        group.join()
        return replace(model_of(artifact, group.leader.weights, found, is_random=not (whole or found)), group=group)


def _devices(artifact: Artifact, name: str) -> list[torch.device]:
    if name == "cpu":
        return [torch.device(name)] * artifact.gpu.count
    from adamk.runtime.ranks.peers import select_cards  # CUDA's bindings are imported only for a GPU.

    return select_cards(artifact, name)


def _hand_out(group: RankGroup, artifact: Artifact, whole: Mapping[str, Tensor]) -> None:
    assert artifact.sharding
    dtype = next(iter(whole.values())).dtype
    for name, part in parts_of(artifact.sharding).items():
        group.call(Rank.adopt, name, part, {need: whole[need] for need in part.needs}, dtype)


@contextmanager
def _closing_on_error(group: RankGroup) -> Iterator[None]:
    try:
        yield
    except BaseException:
        group.close()
        raise
