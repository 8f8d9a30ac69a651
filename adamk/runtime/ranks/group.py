"""All the ranks, as one prefill and one set of kernels. The leader alone schedules and samples."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.errors import AdamkError, CheckError, InputError
from adamk.runtime.decoders import Kernel
from adamk.runtime.device.megakernel import Megakernel
from adamk.runtime.eager.batch import Row
from adamk.runtime.ranks.collectives import LinkError, host_store
from adamk.runtime.ranks.processes import CAUSE_S, Followers
from adamk.runtime.ranks.rank import Rank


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

    def prepare(self, pages: int, rows: int) -> None:
        """As `Rank.prepare`."""
        self.call(Rank.connect, self.call(Rank.prepare, pages, rows))

    @property
    def kernels(self) -> Mapping[int, Kernel]:
        """By batch size."""
        return {batch: _SharedKernel(self, batch) for batch in self.leader.kernels}

    def serve_prefill(self, most_tokens: int, most_rows: int) -> Callable[[Sequence[Row]], Tensor]:
        """As `open_prefill`. An aborted collective leaves any numbers behind, so watch `followers`."""
        self.call(Rank.open_prefill, most_tokens, most_rows)
        return partial(self.queue, Rank.prefill)

    def fork(self, lengths: Sequence[int], row_pages: int) -> None:
        """As `PagedCache.fork`."""
        self.call(Rank.fork, lengths, row_pages)

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """As `Interpreter.forward`."""
        logits: Tensor = self.queue(Rank.forward, rows)
        self.call(Rank.settle)
        return logits

    def expert_choices(self) -> Tensor:
        """As `Interpreter.expert_choices`. All ranks choose alike."""
        return self.leader.interpreter.expert_choices()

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
        self.logits = group.leader.kernels[batch].logits
        self.next_tokens = group.leader.kernels[batch].next_tokens

    def step(self, tokens: Tensor, lengths: Tensor, tables: Tensor, advance: bool = False) -> None:
        self._group.queue(Rank.step, self._batch, tuple(tables.shape), advance, inputs=(tokens, lengths, tables))

    def expert_choices(self) -> Tensor:
        leader = self._group.leader
        kernel = leader.kernels[self._batch]
        return (kernel if isinstance(kernel, Megakernel) else leader.interpreter).expert_choices()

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
