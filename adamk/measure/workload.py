"""A measured step: full rows of random keys and values in shuffled pages, and the kernel that decodes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from random import Random
from statistics import fmean

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import KernelInfo
from adamk.errors import CheckError
from adamk.graph import PACKED_COPY, Graph
from adamk.graph.ops import LatentAttention
from adamk.runtime.device.megakernel import Tree
from adamk.runtime.eager.interpreter import Interpreter, greedy
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.runner import Kernel, bind_kernel
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.scheduling.rows import Row

# Wide enough that attention picks out some tokens, so that a wrong key shows in the logits.
_CACHE_DEVIATION = 1.5
_STATE_DEVIATION = 0.1
_DEEP_LAYERS, _DEEP_DEVIATION = 40, 4


@dataclass(frozen=True)
class Workload:
    graph: Graph
    cache: PagedCache
    context: int
    """Tokens in each row, the one being decoded included."""
    tokens: Tensor
    lengths: Tensor
    tables: Tensor
    choices: Tensor | None = None
    """The experts that the measured step chose, [layers, batch, top]. The reference and the baselines use the same."""
    tree: Tree | None = None
    seats: Tensor | None = None
    """With recurrent state."""

    @property
    def batch(self) -> int:
        return len(self.tokens)

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    @property
    def experts(self) -> float | None:
        """How many different ones a layer with experts reads, on average."""
        if self.choices is None:
            return None
        return fmean(len(set(self.choices[layer].flatten().tolist())) for layer in self.graph.routed_layers)

    def as_chain(self) -> "Workload":
        """The rows as one sequence's last tokens, each after the one before. No tree has more ancestors to fetch.

        Where recurrent state allows no chain so long, there are several.
        """
        size, rows = min(self.graph.chain_rows or self.batch, self.batch), torch.arange(self.batch, device=self.device)
        firsts, slots = rows - rows % size, (self.context - size + rows % size).int()
        tree, seats = Tree((1 << rows) - (1 << firsts), slots), None if self.seats is None else self.seats[firsts]
        return replace(self, lengths=slots + 1, tables=self.tables[firsts], choices=None, tree=tree, seats=seats)

    def alone(self, row: int) -> "Workload":
        """One row as a plain step. In a chain, the cache must hold the rows before it."""
        own = slice(row, row + 1)
        choices = None if self.choices is None else self.choices[:, own]
        inputs = self.tokens[own], self.lengths[own], self.tables[own]
        seats = None if self.seats is None else self.seats[own]
        return Workload(self.graph, self.cache, int(self.lengths[row]), *inputs, choices, seats=seats)

    def recurrent_state(self, layer: int) -> tuple[Tensor, Tensor]:
        """Copies of each row's recurrent state in a layer: the one that it starts from, and room for the next."""
        assert self.cache.recurrent and self.seats is not None
        state = self.cache.recurrent.states[layer][self.cache.recurrent.places(self.seats, self.context - 1)]
        return state if self.context > 1 else torch.zeros_like(state), torch.empty_like(state)

    def in_view(self, layer: int) -> tuple[Tensor, ...]:
        """Contiguous copies of the keys and values that a layer sees: [batch, kv_heads, tokens, head_dim].

        Latent attention has one tensor, of its latents and then its keys.
        """
        window, part = self.graph.states[layer].window, self.graph.cache_part(layer)
        first = max(self.context - window, 0) if window else 0
        tables = self.tables.chunk(self.cache.table_count, dim=1)[self.cache.table_of(layer)]

        def gather(pages: Tensor) -> Tensor:
            rows = pages[tables.long()].transpose(1, 2).flatten(2, 3)
            return rows[:, :, first : self.context].clone(memory_format=torch.contiguous_format)

        keys, values = gather(self.cache.keys[part]), gather(self.cache.values[part])
        if fp8 := self.graph.states[layer].fp8:
            dtype = torch_dtype(self.graph.dtype)
            return fp8[0].decode(keys, dtype), fp8[1].decode(values, dtype)
        is_latent = any(op.is_a(LatentAttention) for op in self.graph.layer(layer))
        return (torch.cat((keys, values), -1),) if is_latent else (keys, values)


def random_workload(graph: Graph, cache: PagedCache, batch: int, context: int, max_context: int) -> Workload:
    """Overwrites `cache`. The same shapes give the same input.

    Where it cannot hold `batch` rows of `max_context` tokens, rows share pages, which is good only for timing.
    """
    pages, page_tokens, device = cache.pages, cache.page_tokens, cache.device
    generator = torch.Generator(device).manual_seed(1)
    for side, pools in enumerate((cache.keys, cache.values)):
        for state, pool in zip(graph.states.values(), pools, strict=True):
            drawn = torch.empty_like(pool, dtype=torch.bfloat16) if state.fp8 else pool
            drawn.normal_(0, _CACHE_DEVIATION, generator=generator)
            if state.fp8:
                pool.copy_(state.fp8[side].encode(drawn))
    for recurrent in cache.recurrent.states.values() if cache.recurrent else ():
        recurrent.normal_(0, _STATE_DEVIATION, generator=generator)
    shuffle = torch.Generator().manual_seed(2)
    row_pages = -(-max_context // page_tokens)
    tables = torch.randperm(pages, generator=shuffle)[torch.arange(batch * row_pages) % pages].view(batch, row_pages)
    if window := cache.window:
        order = torch.randperm(window.pages, generator=shuffle)
        tables = torch.cat((tables, order[window.spread(batch, row_pages)]), dim=1)
    tokens = torch.randint(graph.vocabulary, (batch,), generator=shuffle)
    lengths = torch.full((batch,), context)
    tokens, lengths, tables = (tensor.to(device, torch.int32) for tensor in (tokens, lengths, tables))
    seats = cache.recurrent.in_turn(batch) if cache.recurrent else None
    return Workload(graph, cache, context, tokens, lengths, tables, seats=seats)


def own_workload(artifact: Artifact, weights: Mapping[str, Tensor], batch: int, context: int) -> Workload:
    """In a new cache of just its size, beside the weights."""
    table, page_tokens = next(iter(weights.values())), artifact.page_tokens
    pages = batch * -(-context // page_tokens)
    cache = PagedCache(artifact.graph, pages, page_tokens, table.device, table.dtype, seats=batch)
    return random_workload(artifact.graph, cache, batch, context, context)


def scale_embedding(graph: Graph, random_weights: Mapping[str, Tensor]) -> None:
    """Gives the embedding a deviation of 1, in place.

    A tied one is drawn as small as a head. The first layers then drown it, and any bf16 result is 5% from float32.
    The same happens over 80 layers, or where norms or a gate of up + 1 bring branches up to full size, so there the
    table is larger still. One wrong matrix shows all the same.
    """
    name = graph.prologue[0].weights[0].name
    table = random_weights[name]
    if any(weight.name.removesuffix(PACKED_COPY) == name for op in graph.epilogue for weight in op.weights):
        table *= table.shape[1] ** 0.5 / prod(op.attrs["factor"] for op in graph.prologue if op.kind == "scale")
    added = {name for op in graph.body if op.kind == "add" for name in op.inputs}
    strong = (op.kind == "clamped_swiglu" or (op.kind == "rms_norm" and op.output in added) for op in graph.body)
    if graph.layers > _DEEP_LAYERS or any(strong):
        table *= _DEEP_DEVIATION


def prefill(weights: Mapping[str, Tensor], workload: Workload) -> None:
    """Replaces the random keys and values in view with the model's own, for random tokens.

    A trained model leans on what it cached for its first token. Without that, any bf16 result can be 50% from float32.
    """
    interpreter, random = Interpreter(workload.graph, weights, workload.cache), Random(3)
    for seat, (pages, windows) in enumerate(map(workload.cache.split, workload.tables.tolist())):
        if tokens := random.choices(range(workload.graph.vocabulary), k=workload.context - 1):
            interpreter.forward([Row(tokens, 0, pages, seat=seat, window_pages=windows)])


class KernelStep:
    """Every run decodes the same tokens at the same positions."""

    def __init__(self, kernel: Kernel, workload: Workload) -> None:
        self._kernel = kernel
        self._inputs = workload.tokens, workload.lengths, workload.tables
        self._tree, self._seats = workload.tree, workload.seats
        self.expert_choices = kernel.expert_choices

    def launch(self) -> None:
        self._kernel.step(*self._inputs, tree=self._tree, seats=self._seats)

    def logits(self) -> Tensor:
        """Runs a step to its end, and raises CheckError if it or an earlier one went wrong."""
        kernel = self._kernel
        kernel.logits.fill_(torch.nan)  # so that an earlier step's logit cannot pass for this one's
        self.launch()
        kernel.check()
        if (chosen := kernel.next_tokens.tolist()) != (best := greedy(kernel.logits)):
            raise CheckError(f"The megakernel chose the tokens {chosen}, but its own logits favour {best}.")
        return kernel.logits.clone()


def bind_step(artifact: Artifact, info: KernelInfo, weights: Mapping[str, Tensor], workload: Workload) -> KernelStep:
    return KernelStep(bind_kernel(artifact, info, weights, workload.cache), workload)
