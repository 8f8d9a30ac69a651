"""The model runner: an artifact's prefill and decode kernels, bound to its weights and a KV cache."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from math import inf
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import KernelInfo
from adamk.artifact.plan import Memory
from adamk.errors import CheckError
from adamk.graph import Graph
from adamk.runtime.device.beam_choice import FusedChoice
from adamk.runtime.device.helper_kernels import Helpers, load_helpers
from adamk.runtime.device.megakernel import Megakernel, Tree
from adamk.runtime.device.prefill import FusedPrefill
from adamk.runtime.device.products import Products
from adamk.runtime.device.streams import upload
from adamk.runtime.eager.interpreter import Collectives, InterpretedKernel, Interpreter
from adamk.runtime.kv_cache import HeldWindow, Paged, PagedCache, room_for_cache
from adamk.runtime.page_copy import copy_pages
from adamk.runtime.weights.lossless import Copies
from adamk.scheduling.memory.workspace import unpacked_copies, workspace_in
from adamk.scheduling.rows import Row
from adamk.spec import MOST_ROWS

if TYPE_CHECKING:
    from adamk.runtime.ranks.group import RankGroup

_TIMED_STEPS, _TIMED_ROUNDS = 3, 2

OwnKernel = Megakernel | InterpretedKernel
"""One that runs in this process alone."""


class Kernel(Protocol):
    """What decoding needs of a `Megakernel`."""

    @property
    def logits(self) -> Tensor: ...

    @property
    def next_tokens(self) -> Tensor: ...

    def step(
        self,
        tokens: Tensor,
        lengths: Tensor,
        tables: Tensor,
        advance: bool = False,
        *,
        tree: Tree | None = None,
        seats: Tensor | None = None,
    ) -> None: ...

    def replay(self, lasts: Tensor | None = None) -> None: ...

    def expert_choices(self) -> Tensor: ...

    def check(self) -> None: ...

    def reset(self) -> None: ...


class Prefill(Protocol):
    """What prefill needs of an `Interpreter`."""

    def forward(self, rows: Sequence[Row]) -> Tensor: ...

    def expert_choices(self) -> Tensor: ...


class StepInputs(NamedTuple):
    tokens: Tensor
    lengths: Tensor
    tables: Tensor
    tree: Tree | None
    seats: Tensor | None = None
    """With recurrent state."""


@dataclass(frozen=True)
class Capacity:
    pages: int
    rows: int
    chunk_tokens: int
    """The most tokens in one pass of prefill."""
    snapshots: int = 0
    """Of recurrent state, for prefixes."""
    window_pages: int = 0
    """Of the layers that hold only their window, by `WindowSize.pool_pages`. With 0, they have `pages` too."""
    room_bytes: float = inf
    """For prefill to work in."""


@dataclass(frozen=True)
class ModelRunner:
    """With a `group` of ranks, the cache is the first one's, and prefill and the kernels run on all."""

    artifact: Artifact
    capacity: Capacity
    cache: PagedCache
    kernels: Mapping[int, Kernel]
    """By batch size, ascending."""
    prefill: Prefill
    helpers: Helpers | None
    group: "RankGroup | None" = None
    copies: Copies | None = None
    """The losslessly packed matrices that its kernels share."""
    beam_choice: FusedChoice | None = None
    products: Products | None = None
    """Prefill's, with any unpacked copies. Its other passes share them."""

    @property
    def row_pages(self) -> int:
        return -(-self.artifact.max_context // self.cache.page_tokens)

    @property
    def table_width(self) -> int:
        """Of a row in a step's tables."""
        return self.cache.table_count * self.row_pages

    def write_tables(self, row: Paged, tables: NDArray[np.int32]) -> None:
        """Into some rows of a step's tables."""
        first, width = 0, tables.shape[-1] // self.cache.table_count
        for pages in self.cache.tables(row):
            tables[..., first : first + min(len(pages), width)] = pages[:width]
            first += width

    def copy_pages(self, sources: Tensor, targets: Tensor, slots: range, table: int = 0) -> None:
        """As `copy_pages`, on every rank."""
        if self.group:
            self.group.copy_pages(sources, targets, slots, table)
        else:
            copy_pages(self.cache, sources, targets, slots, table)

    def copy_states(self, sources: Tensor, targets: Tensor, position: int) -> None:
        """From some seats of recurrent state into others, on every rank."""
        assert self.cache.recurrent
        (self.group.copy_states if self.group else self.cache.recurrent.copy)(sources, targets, position)

    @property
    def tree_rows(self) -> list[int]:
        """The sizes of the kernels that take trees, ascending."""
        return [info.batch for info in self.artifact.engine_kernels if info.takes_trees]

    @property
    def batch_sizes(self) -> list[int]:
        """Those that take plain steps, ascending. The chain kernel was not searched for them."""
        chain = self.artifact.record.chain_kernel
        return [size for size in self.kernels if not chain or size != chain.batch]

    def batch_for(self, rows: int, tree: bool = False) -> int:
        return next(size for size in (self.tree_rows if tree else self.batch_sizes) if size >= rows)

    def chunks(self, row: Row) -> list[Row]:
        size, count = self.capacity.chunk_tokens, len(row.tokens)
        bare = Row((), 0, row.pages, seat=row.seat, window_pages=row.window_pages)
        following = {at: max(count - at - size, 0) + row.following for at in range(0, count, size)}
        return [
            replace(bare, tokens=row.tokens[at : at + size], start=row.start + at, following=left)
            for at, left in following.items()
        ]

    def fill(self, row: Row) -> list[Tensor]:
        """Prefills a row of any length. For a mixture, gives each chunk's experts, `[layers, tokens, top]`."""
        choices = []
        for chunk in self.chunks(row):
            self.prefill.forward([chunk])
            choices += [self.prefill.expert_choices()] if self.artifact.graph.route else []
        return choices

    def inputs(self, rows: Sequence[Row], blocks: bool = False) -> StepInputs:
        """For a step with a row for each token. A row's tokens are a chain, or in `blocks` all see each other."""
        count, width = sum(len(row.tokens) for row in rows), self.table_width
        sizes = [2 * count, count, count, count, count * width, count if self.cache.recurrent else 0]
        words = np.zeros(sum(sizes), dtype=np.int32)
        ancestors, slots, tokens, lengths, tables, seats = np.split(words, list(accumulate(sizes[:-1])))
        first = 0
        for index, row in enumerate(rows):
            own = slice(first, first + len(row.tokens))
            seen = ((1 << own.stop) - (1 << at) if blocks else 1 << at for at in range(own.start, own.stop))
            ancestors.view(np.uint64)[own] = [mask - (1 << first) for mask in seen]
            tokens[own], slots[own] = row.tokens, range(row.start, row.end)
            self.write_tables(row, tables.reshape(count, width)[own])
            seats[own], first = index if row.seat is None else row.seat, own.stop
        lengths[:] = slots + 1
        parts = torch.split(upload(words, self.cache.device), sizes)
        tree = Tree(parts[0].view(torch.int64), parts[1]) if count > len(rows) else None
        return StepInputs(
            parts[2], parts[3], parts[4].view(count, width), tree, parts[5] if self.cache.recurrent else None
        )

    def queue(self, inputs: StepInputs, batch: int | None = None) -> Kernel:
        """Starts a step of that size, or of the smallest that holds it."""
        kernel = self.kernels[batch or self.batch_for(len(inputs.tokens), bool(inputs.tree))]
        kernel.step(inputs.tokens, inputs.lengths, inputs.tables, tree=inputs.tree, seats=inputs.seats)
        return kernel

    def decode(self, rows: Sequence[Row], batch: int | None = None) -> tuple[Tensor, list[Tensor]]:
        """Waits for one step. Gives float32 logits for each token, and experts as `fill` does."""
        count = sum(len(row.tokens) for row in rows)
        kernel = self.queue(self.inputs(rows), batch)
        kernel.replay()
        self.check(kernel)
        choices = [kernel.expert_choices()[:, :count]] if self.artifact.graph.route else []
        return kernel.logits[:count].clone(), choices

    def force(self, prompt: Sequence[int], forced: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """Prefills the prompt into the first pages, and decodes each forced token. The results are as `decode`'s."""
        graph, pages = self.artifact.graph, range(self.row_pages)
        choices = self.fill(Row(prompt, 0, pages))
        logits = torch.empty((len(forced), graph.vocabulary), dtype=torch.float32, device=self.cache.device)
        for index, token in enumerate(forced):
            if len(prompt) + index == graph.short_context:
                choices = self.fill(Row([*prompt, *forced[:index]], 0, pages, following=1))
            logits[index : index + 1], chosen = self.decode([Row([token], len(prompt) + index, pages)])
            choices += chosen
        return logits, choices

    def step_ms(self, batch: int, context: int) -> float:
        """Times a variant with every row at `context`. It overwrites pages, so call it before any is in use."""
        kernel = self.kernels[batch]
        # Tokens that differ go to different experts.
        tokens = torch.arange(batch, dtype=torch.int32, device=self.cache.device) % self.artifact.graph.vocabulary
        pages = torch.arange(batch * self.row_pages, dtype=torch.int32, device=self.cache.device) % self.cache.pages
        tables, shared = pages.view(batch, 1, -1), (context - 1) // self.cache.page_tokens
        if window := self.cache.window:
            tables = torch.cat((tables, window.spread(batch, self.row_pages).to(tables)[:, None]), dim=1)
        if batch > MOST_ROWS:  # So many rows are beams, which share their prompt.
            tables[1:, :, :shared] = tables[0, :, :shared]
        inputs = tokens, torch.full_like(tokens, context), tables.flatten(1)
        seats, rounds = self.cache.recurrent.in_turn(batch) if self.cache.recurrent else None, []
        for _ in range(_TIMED_ROUNDS):
            kernel.check()
            start = time.perf_counter()
            for _ in range(_TIMED_STEPS):
                kernel.step(*inputs, seats=seats)
            kernel.check()
            rounds.append(time.perf_counter() - start)
        return min(rounds) / _TIMED_STEPS * 1000

    def check(self, kernel: Kernel) -> None:
        try:
            kernel.check()
        except CheckError:
            kernel.reset()  # A fault would otherwise fail every later step, too.
            raise


def bind_kernel(
    artifact: Artifact,
    info: KernelInfo,
    weights: Mapping[str, Tensor],
    cache: PagedCache,
    collectives: Collectives | None = None,
    copies: Copies | None = None,
) -> OwnKernel:
    if cache.device.type == "cuda":
        tensors = weights, cache.keys, cache.values, cache.taps
        cubin = artifact.read(info.cubin)
        return Megakernel(info, cubin, artifact.graph, *tensors, copies, cache.recurrent, cache.window)
    interpreter = Interpreter(artifact.graph, weights, cache, collectives)
    return InterpretedKernel(interpreter, info.batch, info.max_context, info.takes_trees)


def open_products(graph: Graph, memory: Memory, weights: Mapping[str, Tensor], helpers: Helpers) -> Products:
    """With the plan's unpacked copies, if they leave room to work in and for a draft."""
    device = next(iter(weights.values())).device
    products, later_bytes = Products(graph, helpers, device), memory.working_bytes + memory.draft_bytes
    if memory.unpacked_bytes and room_for_cache(device)[0] >= memory.unpacked_bytes + later_bytes:
        with suppress(torch.OutOfMemoryError):  # Another process may have been quicker.
            products.keep_unpacked(weights, unpacked_copies(graph, memory.unpacked_bytes))
    return products


def open_runner(
    artifact: Artifact,
    weights: Mapping[str, Tensor],
    capacity: Capacity,
    cuda_graphs: bool,
    collectives: Collectives | None = None,
    copies: Copies | None = None,
) -> ModelRunner:
    """On the weights' device."""
    graph, table, sizes = artifact.graph, next(iter(weights.values())), [info.batch for info in artifact.kernels]
    seats = capacity.rows + (artifact.record.deployment.beam.width or 1) - 1  # A search's first lane has its own seat.
    window = HeldWindow(graph.held_window(artifact.max_context), capacity.window_pages)
    kept = artifact.kernels[0].taps, seats, capacity.snapshots, window if window.pages else None
    cache = PagedCache(graph, capacity.pages, artifact.page_tokens, table.device, table.dtype, *kept)
    largest = min(size for size in sizes if size >= capacity.rows)
    infos = (info for info in artifact.engine_kernels if info.batch <= largest or info.takes_trees)
    kernels = {info.batch: bind_kernel(artifact, info, weights, cache, collectives, copies) for info in infos}
    helpers = load_helpers(artifact, table.device)
    prefill: Prefill = Interpreter(graph, weights, cache, collectives)
    products = None
    if helpers and helpers.info.prefill:
        products = open_products(graph, artifact.plan.memory, weights, helpers)
        shape = capacity.chunk_tokens, capacity.rows, artifact.max_context
        workspace = workspace_in(graph, *shape, capacity.room_bytes)
        prefill = FusedPrefill(graph, weights, cache, helpers, *shape, collectives, products, workspace)
        if cuda_graphs:
            prefill.capture()
    choice = FusedChoice(helpers) if helpers and helpers.info.beams else None
    return ModelRunner(artifact, capacity, cache, kernels, prefill, helpers, None, copies, choice, products)
