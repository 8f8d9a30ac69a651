"""All the ranks, as one prefill and one set of kernels. The leader alone schedules and samples."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.errors import AdamkError, CheckError, InputError
from adamk.runtime.device.megakernel import Tree
from adamk.runtime.model import Given, Model, model_of
from adamk.runtime.ranks.collectives import LinkError, host_store, require_backend
from adamk.runtime.ranks.parts import WholeWeights, parts_of
from adamk.runtime.ranks.processes import CAUSE_S, Followers
from adamk.runtime.ranks.rank import Rank
from adamk.runtime.runner import Capacity, Kernel, ModelRunner
from adamk.runtime.weights.given import adopt_weights
from adamk.runtime.weights.lossless import NO_ROOM, beside_weights
from adamk.runtime.weights.sources import find_weights
from adamk.scheduling.rows import Row


class RankGroup:
    """For one thread at a time. Ranks that a failure has put out of step stay so: the artifact must be loaded again."""

    def __init__(self, artifact: Artifact, devices: Sequence[torch.device], whole: Mapping[str, Tensor]) -> None:
        self.whole_weights = whole
        """Those of the artifact's `whole_graph`, for a reference to compute with. Each is read when it is asked for."""
        self.names = [f"Rank {number} ({device})" for number, device in enumerate(devices)]
        self.leader = Rank(artifact, 0, str(devices[0]))
        self.followers = Followers(self.names[1:])
        self.followers.watch(self.leader.abort)
        self.close: Callable[[], object] = weakref.finalize(self, _disband, self.leader, self.followers)
        """Also called when the group is collected, and when the interpreter ends."""
        with self._in_step():
            for number, device in enumerate(devices[1:], 1):
                self.followers.send((artifact, number, str(device), torch.get_num_threads()), number - 1)
            self.followers.answers()

    def call(self, method: Callable[..., Any], *arguments: object) -> list[Any]:
        """Runs a method of `Rank` on every rank, and gives their results. So it is also a barrier."""
        with self._in_step():
            self.followers.send((method.__name__, arguments, True))
            return [method(self.leader, *arguments), *self.followers.answers()]

    def queue(self, method: Callable[..., Any], *arguments: object, **for_leader: object) -> Any:
        """As `call`, without waiting for the followers. Gives the leader's result."""
        with self._in_step():
            self.followers.send((method.__name__, arguments, False))
            return method(self.leader, *arguments, **for_leader)

    def join(self) -> None:
        self._store = host_store()
        with _printing_to_standard_error():
            self.call(Rank.join, self._store.port)

    def room(self) -> tuple[int, int]:
        """As `room_for_cache`, on the rank that has the least."""
        most, spare = map(min, zip(*self.call(Rank.room), strict=True))
        return most, spare

    def runner(self, capacity: Capacity) -> ModelRunner:
        self.call(Rank.connect, self.call(Rank.prepare, capacity))
        kernels = {batch: _SharedKernel(self, batch) for batch in self.leader.runner.kernels}
        return replace(self.leader.runner, kernels=kernels, prefill=self, group=self)

    def wide_passes(self) -> dict[int, Kernel]:
        """As `wide_passes`, for the runner that was made last."""
        return {size: _SharedKernel(self, size) for size in self.call(Rank.widen)[0]}

    def copy_pages(self, sources: Tensor, targets: Tensor, slots: range, table: int = 0) -> None:
        """As `copy_pages`. The pages are int32."""
        self.queue(Rank.copy_pages, (len(sources), len(targets)), slots, table, pages=(sources, targets))

    def copy_states(self, sources: Tensor, targets: Tensor, position: int) -> None:
        """As `RecurrentCache.copy`. The seats are int32."""
        self.queue(Rank.copy_states, len(sources), position, seats=(sources, targets))

    def fork(self, lengths: Sequence[int], tables: Sequence[range]) -> None:
        """As `PagedCache.fork`."""
        self.call(Rank.fork, lengths, tables)

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """Prefill. An aborted collective leaves any numbers behind, so check `followers` before they are used."""
        logits: Tensor = self.queue(Rank.prefill, rows)
        return logits

    def score(self, row: Row) -> Tensor:
        """As `PromptScorer.score`."""
        logits: Tensor = self.queue(Rank.score, row)
        return logits

    def expert_choices(self) -> Tensor:
        """All ranks choose alike."""
        return self.leader.runner.prefill.expert_choices()

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, LinkError):
                self.followers.failed.wait(CAUSE_S)
            cause, reason = self.followers.failure, str(error) or type(error).__name__
            self.followers.stop(CheckError(f"The ranks have stopped, so load the artifact again. The cause: {reason}"))
            self.followers.wait()
            if cause and isinstance(error, Exception):
                raise type(cause)(*cause.args) from None
            raise


class _SharedKernel:
    """A `Kernel` that runs on every rank. The leader's results are everyone's."""

    def __init__(self, group: RankGroup, batch: int) -> None:
        self._group = group
        self._batch = batch
        own = group.leader.runner.kernels[batch]
        self.logits, self.next_tokens, self.expert_choices = own.logits, own.next_tokens, own.expert_choices

    def step(
        self,
        tokens: Tensor,
        lengths: Tensor,
        tables: Tensor,
        advance: bool = False,
        *,
        tree: Tree | None = None,
        seats: Tensor | None = None,
    ) -> None:
        inputs = [*(tree or ()), tokens, lengths, tables]
        if recurrent := self._group.leader.runner.cache.recurrent:
            inputs.append(recurrent.seats_of(len(tokens), seats))
        self._group.queue(Rank.step, self._batch, tuple(tables.shape), advance, bool(tree), inputs=inputs)

    def replay(self, lasts: Tensor | None = None) -> None:
        if self._group.leader.runner.cache.recurrent:
            given = () if lasts is None else (lasts,)
            self._group.queue(Rank.replay, self._batch, None if lasts is None else len(lasts), lasts=given)

    def check(self) -> None:
        faults = zip(self._group.names, self._group.call(Rank.fault, self._batch), strict=True)
        if lines := [f"{name}: {fault}" for name, fault in faults if fault]:
            raise CheckError("\n".join(lines))

    def reset(self) -> None:
        self._group.call(Rank.settle)  # A rank that still ran would write into what another has cleared.
        self._group.call(Rank.reset, self._batch)


@contextmanager
def _printing_to_standard_error() -> Iterator[None]:
    """As they connect, NCCL and some versions of gloo write to the standard output, which is the command's own."""
    with ExitStack() as restoring:
        with suppress(OSError):  # A daemon may have closed either.
            saved = os.dup(1)
            restoring.callback(os.close, saved)
            restoring.callback(os.dup2, saved, 1)
            os.dup2(2, 1)
        yield


def _disband(leader: Rank, followers: Followers) -> None:
    # Memory must be unmapped before its owner frees it. A device that has failed cannot, and need not.
    with suppress(AdamkError, RuntimeError):
        if not followers.failure:
            leader.unmap()
    followers.stop(InputError("The engine is closed. Load the artifact again."))
    followers.wait()


def open_ranks(artifact: Artifact, given: Given, device: str, cache_tokens: int | None = None) -> Model:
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
        model = replace(model_of(artifact, group.leader.weights, found, is_random=not (whole or found)), group=group)
        if all(group.call(Rank.pack, beside_weights(artifact, cache_tokens))):
            return model
        group.call(Rank.drop_copies)
        return replace(model, artifact=artifact.without_copies(), notes=(*model.notes, NO_ROOM))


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
