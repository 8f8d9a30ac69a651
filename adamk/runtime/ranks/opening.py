"""Starts a sharded artifact's ranks, and has each load its weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.runtime.decoders import KernelDecoder
from adamk.runtime.engine import Engine
from adamk.runtime.model import Model, model_of
from adamk.runtime.ranks.collectives import require_backend
from adamk.runtime.ranks.cutting import parts_of
from adamk.runtime.ranks.parts import WholeWeights
from adamk.runtime.ranks.rank import Rank
from adamk.runtime.ranks.team import Team
from adamk.runtime.sources import find_weights
from adamk.runtime.weights import adopt_weights

Given = str | Path | Mapping[str, Tensor] | None


def open_engine(artifact: Artifact, given: Given, device: str) -> Engine:
    team, model = open_team(artifact, given, device)
    rows = max(kernel.batch for kernel in artifact.kernels)
    team.prepare(rows * -(-artifact.max_context // artifact.page_tokens), rows)
    cache = team.leader.cache
    decoder = KernelDecoder(artifact.kernels, lambda info: team.kernels[info.batch], cache.device)
    return Engine(artifact, model.weights, cache, decoder, model.tokenizers, model.end_tokens, model.notes, team)


def open_team(artifact: Artifact, given: Given, device: str) -> tuple[Team, Model]:
    """The model has the leader's weights."""
    devices = _devices(artifact, device)
    require_backend(devices[0])
    whole = found = None
    if isinstance(given, Mapping):
        whole = adopt_weights(given, artifact.whole_graph, torch.device("cpu"))
    elif given != "random":
        found = find_weights(artifact, given)
    team = Team(artifact, devices, WholeWeights(artifact.whole_graph, found, devices[0], whole))
    with _closing_on_error(team):
        if whole:
            _hand_out(team, artifact, whole)
        else:
            team.call(Rank.load, found)
        team.join()
        return team, model_of(artifact, team.leader.weights, found, is_random=not (whole or found))


def _devices(artifact: Artifact, name: str) -> list[torch.device]:
    if name == "cpu":
        return [torch.device(name)] * artifact.gpu.count
    from adamk.runtime.ranks.peers import select_cards  # CUDA's bindings are imported only for a GPU.

    return select_cards(artifact, name)


def _hand_out(team: Team, artifact: Artifact, whole: Mapping[str, Tensor]) -> None:
    assert artifact.sharding
    dtype = next(iter(whole.values())).dtype
    for name, part in parts_of(artifact.sharding).items():
        team.call(Rank.adopt, name, part, {need: whole[need] for need in part.needs}, dtype)


@contextmanager
def _closing_on_error(team: Team) -> Iterator[None]:
    try:
        yield
    except BaseException:
        team.close()
        raise
