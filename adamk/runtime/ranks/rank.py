"""What one rank holds and does. The group calls the same methods on all its ranks, in the same order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.errors import CheckError
from adamk.runtime.device.megakernel import Megakernel, Tree
from adamk.runtime.kv_cache import room_for_cache
from adamk.runtime.model import loading, usable_device
from adamk.runtime.page_copy import copy_pages
from adamk.runtime.ranks.collectives import Collectives, join_store
from adamk.runtime.ranks.parts import Part, load_parts
from adamk.runtime.runner import Capacity, ModelRunner, open_runner
from adamk.runtime.scoring import PromptScorer
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.runtime.weights.lossless import Copies, copies_within, pass_through_codec
from adamk.runtime.weights.sources import FoundWeights
from adamk.runtime.wide import wide_passes
from adamk.scheduling.rows import Row

if TYPE_CHECKING:
    from adamk.runtime.ranks.peers import Exported, PeerMemory


class Rank:
    """The methods are in the order of a rank's life."""

    runner: ModelRunner

    def __init__(self, artifact: Artifact, number: int, device: str) -> None:
        self.device = usable_device(artifact, device, {})
        self.weights: dict[str, Tensor] = {}
        self._artifact = artifact
        self._number = number
        self._copies: Copies | None = None
        self._collectives: Collectives | None = None
        self._megakernels: list[Megakernel] = []
        self._peers: PeerMemory | None = None

    def load(self, found: FoundWeights | None) -> None:
        assert self._artifact.sharding
        with loading(self.device):
            self.weights = load_parts(self._artifact.sharding, found, self.device, self._number)

    def adopt(self, name: str, part: Part, whole: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        """In place of `load`, for each of the caller's tensors. Only a CPU keeps a `dtype` that is not the graph's."""
        dtype = dtype if self.device.type == "cpu" else torch_dtype(self._artifact.graph.dtype)
        tensor = part.take(whole, self._number, dtype)
        with loading(self.device):
            self.weights[name] = tensor.to(self.device, dtype if tensor.is_floating_point() else None)

    def pack(self, later_bytes: int) -> bool:
        """Whether its packed copies leave so much free."""
        with loading(self.device):
            pass_through_codec(self._artifact, self.weights)
            self._copies = copies_within(self._artifact, self.weights, later_bytes)
        return self._copies is not None

    def drop_copies(self) -> None:
        """All ranks must run the same kernels."""
        self._artifact, self._copies = self._artifact.without_copies(), None

    def join(self, port: int) -> None:
        self._collectives = Collectives(join_store(port), self._number, self._artifact.graph.ranks, self.device)

    def room(self) -> tuple[int, int]:
        """As `room_for_cache`. Ranks on a CPU share its memory."""
        sharing = self._artifact.graph.ranks if self.device.type == "cpu" else 1
        most, spare = room_for_cache(self.device)
        return most // sharing, spare // sharing

    def prepare(self, capacity: Capacity) -> list[list[Exported]]:
        """Makes its runner, whose collectives no CUDA graph holds. Gives what each of the kernels exposes."""
        assert self._collectives
        with loading(self.device):
            self.runner = open_runner(
                self._artifact, self.weights, capacity, False, self._collectives.by_kind, self._copies
            )
        self._scorer = PromptScorer(self.runner, self.weights, self._collectives.by_kind)
        self._megakernels = [kernel for kernel in self.runner.kernels.values() if isinstance(kernel, Megakernel)]
        if not self._megakernels:
            return []
        from adamk.runtime.ranks.peers import export  # CUDA's bindings are imported only for a GPU.

        return [list(map(export, kernel.exposed)) for kernel in self._megakernels]

    def connect(self, exposed: Sequence[Sequence[Sequence[Exported]]]) -> None:
        """`exposed` has what `prepare` gave on each rank."""
        if not self._megakernels:
            return
        from adamk.runtime.ranks.peers import PeerMemory

        self._peers = peers = PeerMemory(self.device)
        for index, kernel in enumerate(self._megakernels):
            own = [tensor.data_ptr() for tensor in kernel.exposed]
            each = (own if rank == self._number else map(peers.address, it[index]) for rank, it in enumerate(exposed))
            kernel.connect(self._number, [(scratch, logits) for scratch, logits in each])
        self.settle()

    def widen(self) -> list[int]:
        """Adds any wide passes to its runner's kernels, and gives their sizes."""
        assert self._collectives
        with loading(self.device):
            wide = wide_passes(self.runner, self.weights, False, self._collectives.by_kind)
        self.runner = replace(self.runner, kernels={**self.runner.kernels, **wide})
        return list(wide)

    def prefill(self, rows: Sequence[Row]) -> Tensor:
        return self.runner.prefill.forward(rows)

    def score(self, row: Row) -> Tensor:
        return self._scorer.score(row)

    def fork(self, lengths: Sequence[int], tables: Sequence[range]) -> None:
        self.runner.cache.fork(lengths, tables)

    def copy_pages(self, counts: tuple[int, int], slots: range, table: int, pages: Sequence[Tensor] = ()) -> None:
        """Only the first rank has the `pages`: so many sources, and so many targets."""
        sources, targets = self._shared(pages, counts)
        copy_pages(self.runner.cache, sources, targets, slots, table)

    def copy_states(self, count: int, position: int, seats: Sequence[Tensor] = ()) -> None:
        """Only the first rank has the `seats`: so many sources, and as many targets."""
        assert self.runner.cache.recurrent
        sources, targets = self._shared(seats, (count, count))
        self.runner.cache.recurrent.copy(sources, targets, position)

    def step(
        self, batch: int, shape: tuple[int, int], advance: bool, has_tree: bool, inputs: Sequence[Tensor] = ()
    ) -> None:
        """Only the first rank has the `inputs`: any tree, tokens, lengths, tables and any seats. So only it samples."""
        (rows, width), has_seats = shape, self.runner.cache.recurrent is not None
        parts = list(
            self._shared(inputs, [2 * rows, rows] * has_tree + [rows, rows, rows * width] + [rows] * has_seats)
        )
        seats = parts.pop() if has_seats else None
        *parts, tokens, lengths, tables = parts
        tree = Tree(parts[0].view(torch.int64), parts[1]) if has_tree else None
        self.runner.kernels[batch].step(tokens, lengths, tables.view(shape), advance, tree=tree, seats=seats)

    def replay(self, batch: int, count: int | None, lasts: Sequence[Tensor] = ()) -> None:
        """Only the first rank has the `lasts`: so many rows, if there are any."""
        rows = None if count is None else self._shared(lasts, [2 * count])[0].view(torch.int64)
        self.runner.kernels[batch].replay(rows)

    def _shared(self, tensors: Sequence[Tensor], words: Sequence[int]) -> Sequence[Tensor]:
        """The first rank's tensors, which have so many int32 words each. On the others they are flat copies."""
        assert self._collectives
        if tensors:
            message = torch.cat([tensor.flatten().view(torch.int32) for tensor in tensors])
        else:
            message = torch.zeros(sum(words), dtype=torch.int32, device=self.device)
        self._collectives.broadcast(message)
        return tensors or torch.split(message, list(words))

    def fault(self, batch: int) -> str | None:
        try:
            self.runner.kernels[batch].check()
        except CheckError as error:
            return str(error)
        return None

    def settle(self) -> None:
        """Waits for the work that is queued on the device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def reset(self, batch: int) -> None:
        self.runner.kernels[batch].reset()
        self.settle()

    def unmap(self) -> None:
        if self._peers:
            self._peers.close()

    def abort(self, _: Exception) -> None:
        if self._collectives:
            self._collectives.abort()
