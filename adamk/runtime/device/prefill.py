"""Prefill in fixed shapes: PyTorch's matrix products and attention, between the artifact's helper kernels.

A pass holds any rows, end to end, padded to a bucket of tokens. All else that differs between passes is read on the
device. So a few CUDA graphs for each bucket serve every mix of prompts, chunks and reused prefixes. A long pass of a
large model has none, as it takes the device much longer than it takes the host to queue it.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adamk.artifact.helpers import FRESH_CONTEXT, RUN_STOPS, Launch, Prefill
from adamk.graph import CARRIED, LAYER, Graph
from adamk.graph.ops.expert_products import Sorting, route, sort_choices, weighted_sum
from adamk.runtime.device.attention import GatheredAttention, StoredAttention, layer_context, pages_of
from adamk.runtime.device.helper_kernels import Helpers
from adamk.runtime.device.products import Linear, Products
from adamk.runtime.device.streams import Run, Words, captured
from adamk.runtime.eager.interpreter import Collectives
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.scheduling.memory.workspace import workspace_in
from adamk.scheduling.prefill_routes import Form, Sharing, Workspace
from adamk.scheduling.rows import Row, buckets_up_to

_RUN_WORDS = 2 + 2 * RUN_STOPS


class _Step(NamedTuple):
    """A launch in one layer, or several `linear` ones of one input."""

    launch: Launch
    weights: list[list[str]]
    """For each launch."""
    outputs: list[str]
    spent: list[str]
    """The inputs that nothing reads afterwards."""


def _steps(launches: Sequence[Launch], layer: int) -> list[_Step]:
    steps, last_reader = [], {name: launch for launch in launches for name in launch.inputs}
    for _, together in groupby(launches, lambda it: it.inputs if it.kind == "linear" else id(it)):
        first, *_ = group = list(together)
        weights = [[name.replace(LAYER, str(layer)) for name in it.weights] for it in group]
        spent = [name for name in first.inputs if last_reader[name] is group[-1]]
        steps.append(_Step(first, weights, [name for it in group for name in it.outputs], spent))
    return steps


class FusedPass(ABC):
    """Runs the launches on what its `_words` say of the tokens."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Tensor],
        cache: PagedCache,
        helpers: Helpers,
        launches: Prefill,
        most_tokens: int,
        most_rows: int,
        collectives: Collectives | None,
        products: Products | None,
    ) -> None:
        self._graph = graph
        self._weights = weights
        self._cache = cache
        self._collectives = collectives or {}
        self._kernels = {
            entry: helpers.load(entry, launch.smem_bytes)
            for launch in (*launches.prologue, *launches.body, *launches.epilogue)
            for entry in filter(None, (launch.entry, launch.second_entry))
        }
        self.products = products or Products(graph, helpers, cache.device)
        self._most_rows = most_rows
        self._tokens = 0
        self._places = ("places", "window_places")[: cache.table_count]
        """The words that have the tokens' places, by each of a row's tables."""
        sizes = dict.fromkeys(("tokens", "positions", "lengths", *self._places), most_tokens)
        runs = most_rows * _RUN_WORDS if cache.recurrent else 0
        self._words = Words({**sizes, "last": most_rows, "runs": runs}, cache.device)
        self._addresses = self._words.addresses | dict.fromkeys(FRESH_CONTEXT, 0)
        self._contexts = [
            layer_context(graph, cache, layer) | {"places": self._addresses[self._places[cache.table_of(layer)]]}
            for layer in range(graph.layers)
        ]
        self._prologue, self._epilogue = _steps(launches.prologue, 0), _steps(launches.epilogue, 0)
        self._layers = [
            _steps([it for it in launches.body if it.block == block], layer)
            for layer, block in enumerate(graph.layer_blocks)
        ]
        self._logits = torch.zeros((most_rows, graph.vocabulary), dtype=torch.float32, device=cache.device)
        top = graph.route.attrs["top"] if graph.route else 0
        self._choices = torch.zeros((graph.layers, most_tokens, top), dtype=torch.int32, device=cache.device)
        self._sorting: Sorting | None = None
        self._buckets = buckets_up_to(most_tokens)
        self._graphs: dict[tuple[int, Form], Run] = {}

    def capture(self) -> None:
        """The words must describe nothing but padding, which leaves the cache alone."""
        able = [it for it in self._buckets if not self.products.waits_for_host(it)]
        shapes = [(tokens, form) for tokens in able for form in self._forms(tokens)][::-1]
        with self.products.side_by_side():
            replays = captured([partial(self._run, *shape) for shape in shapes], self._cache.device)
        self._graphs = dict(zip(shapes, replays, strict=True))

    def expert_choices(self) -> Tensor:
        """As `Interpreter.expert_choices`."""
        return self._choices[:, : self._tokens].clone()

    @abstractmethod
    def _attend(self, launch: Launch, operands: Sequence[Tensor], layer: int, form: Form) -> Tensor: ...

    def _forms(self, tokens: int) -> list[Form]:
        return [Form()]

    def _bucket(self, tokens: int) -> int:
        return self._buckets[bisect_left(self._buckets, tokens)]

    def _queue(self, tokens: int, form: Form) -> None:
        self._graphs.get((tokens, form), partial(self._run, tokens, form))()

    def _run(self, tokens: int, form: Form) -> None:
        hidden, places = self._section(self._prologue, {}, tokens, form), self._words["places"][:tokens]
        self._cache.keep(0, places, hidden)
        for layer, steps in enumerate(self._layers):
            hidden = self._section(steps, {CARRIED: hidden}, tokens, form, layer)
            self._cache.keep(layer + 1, places, hidden)
        self._score(hidden.index_select(0, self._words["last"]), form)

    def _score(self, last: Tensor, form: Form) -> None:
        self._logits.copy_(self._section(self._epilogue, {CARRIED: last}, len(last), form))

    def _section(
        self, steps: Sequence[_Step], values: dict[str, Tensor], tokens: int, form: Form, layer: int = 0
    ) -> Tensor:
        for step in steps:
            values.update(zip(step.outputs, self._step(step, values, tokens, form, layer), strict=True))
            for name in step.spent:
                values.pop(name, None)
        return values[steps[-1].outputs[-1]]

    def _step(self, step: _Step, values: Mapping[str, Tensor], tokens: int, form: Form, layer: int) -> list[Tensor]:
        launch, names = step.launch, step.weights[0]
        inputs = [
            values[name] if f"pitch{index}" in launch.context else values[name].contiguous()
            for index, name in enumerate(launch.inputs)
        ]
        weights = [self._weights[name] for name in names]
        if launch.kind == "linear" and inputs[1:]:
            return [self.products.add_linear(names[0], inputs[0], weights[0], inputs[1])]
        if launch.kind == "linear":
            linears = [Linear(own[0], *map(self._weights.__getitem__, own)) for own in step.weights]
            return self.products.linears(inputs[0], linears)
        if launch.kind in self._collectives:
            return [self._collectives[launch.kind](*inputs)]
        if launch.kind in ("gathered", "attention", "bundles"):
            return [self._attend(launch, [*inputs, *weights], layer, form)]
        if not launch.entry:
            return [self._mixture(launch, names, inputs, weights, layer)]
        units = min(self._most_rows, tokens) if launch.kind == "runs" else tokens
        return self._launch(launch, [*inputs, *weights], tokens, units, layer)

    def _launch(self, launch: Launch, operands: Sequence[Tensor], tokens: int, units: int, layer: int) -> list[Tensor]:
        """`units` is how many times the kernel needs its `blocks`."""
        # These leave padding unwritten. Routed, stale values would change the experts' rounding.
        make = torch.zeros if launch.kind in ("runs", "bundles") and self._choices.numel() else torch.empty
        # cuDNN's shapes may hold more queries than the pass.
        shape = self._buckets[-1] if launch.kind == "heads" else tokens, launch.width
        dtype, device = torch_dtype(self._graph.dtype), self._cache.device
        outputs = [make(shape, dtype=dtype, device=device)[:tokens] for _ in launch.outputs]
        pitches = {f"pitch{index}": it.stride(0) for index, it in enumerate(operands[: len(launch.inputs)])}
        context = self._addresses | self._contexts[layer] | pitches
        arguments = [*(it.data_ptr() for it in (*operands, *outputs)), *map(context.__getitem__, launch.context)]
        self._kernels[launch.entry].launch(launch.blocks * units, launch.threads, arguments)
        return outputs

    def _mixture(
        self, launch: Launch, names: Sequence[str], inputs: Sequence[Tensor], weights: Sequence[Tensor], layer: int
    ) -> Tensor:
        x, top = inputs[0], self._choices.shape[2]
        if launch.kind == "route":
            routed = route(next(op for op in self._graph.layer(layer) if op.kind == "route"), x, *weights)
            self._sorting = sort_choices(self._choices[layer, : len(x)].copy_(routed[:, :top]), x.shape[1])
            return routed
        assert self._sorting
        stack, bias = weights[0], weights[1] if weights[1:] else None
        if launch.kind == "expert_linear":
            return self.products.experts(names[0], x, top, self._sorting, stack, bias).view(len(x), -1)
        parts = self.products.experts(names[0], x.reshape(len(x) * top, -1), 1, self._sorting, stack, bias)
        return weighted_sum(parts, inputs[1])


class FusedPrefill(FusedPass):
    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Tensor],
        cache: PagedCache,
        helpers: Helpers,
        most_tokens: int,
        most_rows: int,
        max_context: int,
        collectives: Collectives | None = None,
        products: Products | None = None,
        workspace: Workspace | None = None,
    ) -> None:
        launches = helpers.info.prefill
        assert launches
        super().__init__(graph, weights, cache, helpers, launches, most_tokens, most_rows, collectives, products)
        workspace = workspace or workspace_in(graph, most_tokens, most_rows, max_context)
        given = graph, cache, self._kernels, workspace, most_rows, max_context
        stored = next((launch for launch in launches.body if launch.kind == "attention"), None)
        self._attention = StoredAttention(*given, stored.threads) if stored else GatheredAttention(*given)

    def capture(self) -> None:
        self._describe([], Sharing())
        super().capture()

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """As `Interpreter.forward`, without waiting for the device. The next pass overwrites the logits."""
        count, sharing = self._attention.fitting(rows)
        if count < len(rows):
            return self._in_two(rows, count)
        self._queue(*self._describe(rows, sharing))
        return self._logits[: len(rows)]

    def _in_two(self, rows: Sequence[Row], count: int) -> Tensor:
        """Where the rows have more keys than can be gathered at once."""
        seated = [replace(row, seat=index) if row.seat is None else row for index, row in enumerate(rows)]
        logits, choices = [], []
        for part in (seated[:count], seated[count:]):
            logits.append(self.forward(part).clone())
            choices.append(self.expert_choices())
        self._tokens = sum(len(row.tokens) for row in rows)
        self._choices[:, : self._tokens] = torch.cat(choices, dim=1)
        return torch.cat(logits, out=self._logits[: len(rows)])

    def _attend(self, launch: Launch, operands: Sequence[Tensor], layer: int, form: Form) -> Tensor:
        return self._attention.attend(launch, operands, layer, form)

    def _run(self, tokens: int, form: Form) -> None:
        self._addresses |= self._attention.context(form)
        super()._run(tokens, form)

    def _forms(self, tokens: int) -> list[Form]:
        return self._attention.forms(tokens)

    def _describe(self, rows: Sequence[Row], sharing: Sharing) -> tuple[int, Form]:
        """Uploads what the pass reads, and gives its bucket and its form."""
        page_tokens, (words, part) = self._cache.page_tokens, self._words.blank()
        for name in self._places:
            part[name][:] = -1
        first = 0
        for index, row in enumerate(rows):
            own, positions = slice(first, first + len(row.tokens)), np.arange(row.start, row.end)
            for name, pages in zip(self._places, pages_of(row, self._cache), strict=True):
                part[name][own] = pages[positions // page_tokens] * page_tokens + positions % page_tokens
            part["tokens"][own], part["positions"][own], part["lengths"][own] = row.tokens, positions, row.length
            part["last"][index] = own.stop - 1
            if self._cache.recurrent:
                start, stops = self._cache.recurrent.route(row, index)
                run = [first, -1 if start is None else start, *chain(*stops)]
                part["runs"].reshape(-1, _RUN_WORDS)[index, : len(run)] = run
            first = own.stop
        self._words.upload(words)
        self._tokens, bucket = first, self._bucket(first)
        return bucket, self._attention.describe(rows, sharing, bucket)
