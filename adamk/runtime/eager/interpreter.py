"""Runs an artifact's graph with PyTorch: every step on a CPU, and on a GPU a prefill that no helper kernels cover."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from adamk.artifact.kernel import BAD_LENGTH, BAD_TOKEN, NOT_FINITE
from adamk.errors import CheckError, DoesNotFitError
from adamk.graph import CARRIED, Graph, Op, Weight
from adamk.graph.ops import ExpertProduct
from adamk.graph.ops.expert_products import PackedStack, choices_of, route
from adamk.runtime.device.megakernel import Tree, check_inputs, check_tree
from adamk.runtime.eager.batch import Advance, Batch, attend, recur, replay
from adamk.runtime.eager.near_ties import followed
from adamk.runtime.kv_cache import PagedCache
from adamk.scheduling.rows import Row

# All but cuDNN's, which compiles a plan for every new prompt length.
ATTENTION_KERNELS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)

Collectives = Mapping[str, Callable[[Tensor], Tensor]]
"""By an op's kind: what a rank of a sharded graph exchanges with the others."""


@dataclass(frozen=True)
class _Site:
    """A `Site` in one layer."""

    graph: Graph
    batch: Batch
    layer: int
    collectives: Collectives

    @property
    def tokens(self) -> Tensor:
        return self.batch.tokens

    @property
    def positions(self) -> Tensor:
        return self.batch.positions

    def rotation(self, rope: Op, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.batch.rotation(rope, self.layer, dtype)

    def attend(self, attention: Op, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return attend(self.batch, attention, self.layer, self.graph.cache_part(self.layer), q, k, v, sinks)

    def recur(self, advance: Advance, inputs: Sequence[Tensor]) -> Tensor:
        return recur(self.batch, self.layer, advance, inputs)

    def exchange(self, collective: Op, x: Tensor) -> Tensor:
        return self.collectives[collective.kind](x)


class Interpreter:
    """Computes in the weights' type, which the cache must share. A packed matrix is unpacked for each use."""

    def __init__(
        self, graph: Graph, weights: Mapping[str, Tensor], cache: PagedCache, collectives: Collectives | None = None
    ) -> None:
        self._collectives = collectives or {}
        self.graph = graph
        self._weights = weights
        self.cache = cache
        self._route = graph.route
        self._chosen: dict[int, Tensor] = {}
        self.chains: Batch | None = None
        """The last pass, if it has left a journal."""

    def forward(self, rows: Sequence[Row], choices: Tensor | None = None) -> Tensor:
        """One pass over all the rows' tokens, which join the cache. Gives float32 logits for each row's last token.

        `choices` are experts to use in place of its own, `[layers, tokens, top]`. They must nearly tie with those.
        """
        if choices is not None:
            top = self._route.attrs["top"] if self._route else 0
            if choices.shape != (shape := (self.graph.layers, sum(len(row.tokens) for row in rows), top)):
                raise ValueError(f"the choices of experts must be {list(shape)}, not {list(choices.shape)}")
        try:
            with torch.no_grad(), sdpa_kernel(list(ATTENTION_KERNELS)):
                logits = self._logits(batch := Batch(rows, self.cache), choices)
                self.chains = batch if batch.journal else None
                return logits
        except torch.OutOfMemoryError:
            raise DoesNotFitError(
                f"{self.cache.device} ran out of memory on {sum(len(row.tokens) for row in rows):,} prompt tokens. "
                "Free some of its memory, or shorten the prompt."
            ) from None

    def expert_choices(self) -> Tensor:
        """The last pass's, as int32 `[layers, tokens, top]`."""
        return choices_of(self._chosen, self.graph.layers)

    def _logits(self, batch: Batch, choices: Tensor | None) -> Tensor:
        hidden = self._run(self.graph.prologue, {}, batch)
        places = batch.new_places[0, 0] * self.cache.page_tokens + batch.new_places[0, 2]
        self.cache.keep(0, places, hidden)
        for layer in range(self.graph.layers):
            given = None if choices is None else choices[layer]
            hidden = self._run(self.graph.layer(layer), {CARRIED: hidden}, batch, layer, given)
            self.cache.keep(layer + 1, places, hidden)
        return self._run(self.graph.epilogue, {CARRIED: hidden[batch.last]}, batch).float()

    def _run(
        self, ops: Sequence[Op], values: dict[str, Tensor], batch: Batch, layer: int = 0, given: Tensor | None = None
    ) -> Tensor:
        site = _Site(self.graph, batch, layer, self._collectives)
        last_reader = {name: op for op in ops for name in op.inputs}
        for op in ops:
            operands: list[Any] = [values[name] for name in op.inputs]
            operands += [self._operand(op, weight, layer, operands) for weight in op.weights]
            if given is not None and op.kind == "route":
                values[op.output] = route(op, operands[0], operands[1] if op.weights else None, given)
            else:
                values[op.output] = op.definition.forward(op, site, *operands)
            if op.kind == "route":
                self._chosen[layer] = values[op.output]
            elif given is not None and self._route and op.output in self._route.inputs:
                biases = (
                    self._weights[it.in_layer(layer)] for it in self._route.weights if "scale" in self._route.attrs
                )
                given = followed(given, operands[0], operands[1], values[op.output], layer, *biases)
            for name in op.inputs:
                if last_reader[name] is op:  # A long prompt's values are large.
                    values.pop(name, None)
        return values[ops[-1].output]

    def _operand(self, op: Op, weight: Weight, layer: int, inputs: Sequence[Tensor]) -> Tensor | PackedStack:
        tensor, form = self._weights[weight.in_layer(layer)], weight.format_in(layer)
        if form and op.is_a(ExpertProduct):
            return PackedStack.of(tensor, form, weight.shape, inputs[0].dtype)
        return op.codec(weight, layer).decode(tensor, weight.shape, inputs[0].dtype) if inputs else tensor


def greedy(logits: Tensor) -> list[int]:
    return torch.where(logits.isfinite().all(-1), logits.argmax(-1), NOT_FINITE).tolist()


class InterpretedKernel:
    """Keeps a `Megakernel`'s contract."""

    def __init__(self, interpreter: Interpreter, batch: int, max_context: int, takes_trees: bool = False) -> None:
        self._interpreter, self._max_context, self._takes_trees = interpreter, max_context, takes_trees
        self._device = device = interpreter.cache.device
        self.logits = torch.zeros((batch, interpreter.graph.vocabulary), dtype=torch.float32, device=device)
        self.next_tokens = torch.zeros(batch, dtype=torch.int32, device=device)
        self.fault = torch.zeros((), dtype=torch.int32, device=device)
        self._live: list[int] = []

    def step(
        self,
        tokens: Tensor,
        lengths: Tensor,
        tables: Tensor,
        advance: bool = False,
        value_tables: Tensor | None = None,
        tree: Tree | None = None,
        seats: Tensor | None = None,
    ) -> None:
        check_inputs(len(self.logits), self._device, tokens, lengths, tables)
        if tree:
            check_tree(self._takes_trees, tokens, tree, advance)
        graph, cache, self._interpreter.chains = self._interpreter.graph, self._interpreter.cache, None
        longest = min(self._max_context, tables.shape[1] // cache.table_count * cache.page_tokens)
        if ((lengths < 0) | (lengths > longest)).any() or (tree and not _fits(tree, lengths, longest, graph)):
            self.fault.fill_(BAD_LENGTH)
        elif (((tokens < 0) | (tokens >= self.logits.shape[1])) & (lengths > 0)).any():
            self.fault.fill_(BAD_TOKEN)
        if self.fault:
            self.next_tokens.fill_(NOT_FINITE)
        elif live := [row for row, length in enumerate(lengths.tolist()) if length]:
            rows, self._live = [], live
            for i in live:
                keys, windows = cache.split(tables[i].tolist())
                rest = 0, None if value_tables is None else value_tables[i].tolist(), *_slots(tree, i)
                rows.append(Row([int(tokens[i])], int(lengths[i]) - 1, keys, *rest, window_pages=windows))
            if cache.recurrent:
                own = cache.recurrent.seats_of(len(tokens), seats)[live].tolist()
                rows = [replace(row, seat=seat) for row, seat in zip(rows, own, strict=True)]
            self.logits[live] = logits = self._interpreter.forward(rows)
            self.next_tokens[live] = chosen = tokens.new_tensor(greedy(logits))
            if advance:
                tokens[live] = chosen.clamp(min=0)
                lengths[live] = torch.where(chosen < 0, 0, lengths[live] + 1)

    def replay(self, lasts: Tensor | None = None) -> None:
        batch, self._interpreter.chains = self._interpreter.chains, None
        if batch is None:
            return
        kept = self._live if lasts is None else lasts.tolist()
        rows = enumerate(zip(self._live, batch.rows, strict=True))
        with torch.no_grad():
            for last in {row.seat: at for at, (number, row) in rows if number in kept and row.slots[1:]}.values():
                replay(batch, last)

    def check(self) -> None:
        if word := int(self.fault):
            raise CheckError(self.explain(word))

    def explain(self, word: int) -> str:
        return f"The kernel refused its input: a {'length' if word == BAD_LENGTH else 'token'} is out of range."

    def expert_choices(self) -> Tensor:
        return self._interpreter.expert_choices()

    def reset(self) -> None:
        self.fault.zero_()


def _fits(tree: Tree, lengths: Tensor, longest: int, graph: Graph) -> bool:
    later = [(1 << len(lengths)) - (2 << row) if graph.bidirectional else 0 for row in range(len(lengths))]
    earlier = [seen % 2**64 & ~others for seen, others in zip(tree.ancestors.tolist(), later, strict=True)]
    rows = enumerate(zip(lengths.tolist(), earlier, tree.slots.tolist(), strict=True))
    return all(
        ancestors >> row == 0
        and 0 <= length - 1 - ancestors.bit_count() <= slot < longest
        and (not graph.chain_rows or (ancestors.bit_count() < graph.chain_rows and slot == length - 1))
        for row, (length, ancestors, slot) in rows
        if length
    )


def _slots(tree: Tree | None, row: int) -> tuple[list[int], list[int]]:
    """Of the row's path, and of the later rows that it sees."""
    if tree is None:
        return [], []
    mask = int(tree.ancestors[row]) | 1 << row
    seen = [(other, slot) for other, slot in enumerate(tree.slots.tolist()) if mask >> other & 1]
    return [slot for other, slot in seen if other <= row], [slot for other, slot in seen if other > row]
