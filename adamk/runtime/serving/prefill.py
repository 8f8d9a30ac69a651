"""Prefill in fixed shapes: PyTorch's matrix products between the artifact's helper kernels.

A pass holds any rows, end to end, padded to a bucket of tokens. All else that differs between passes is read on the
device, from one buffer. So a single CUDA graph for each bucket serves every mix of prompts, chunks and reused prefixes.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.graph import CARRIED, LAYER, Graph
from adamk.artifact.helpers import TILE_TOKENS, Step, Tile
from adamk.runtime.batch import Row
from adamk.runtime.cache import PagedCache
from adamk.runtime.experts import expert_linear, expert_sum
from adamk.runtime.helpers import Helpers
from adamk.runtime.interpreter import Collectives, Interpreter
from adamk.runtime.routing import highest, route_to
from adamk.runtime.serving.capture import Run, captured
from adamk.runtime.serving.products import Products
from adamk.runtime.serving.transfer import upload_into

_LANES = 32


def buckets_up_to(tokens: int) -> list[int]:
    """Few tokens are bound by reading the weights, so padding them is free. From 512 on, it adds a quarter at most."""
    buckets = [16]
    while (last := buckets[-1]) < tokens:
        buckets.append(last + (last if last < 64 else 64 if last < 256 else max(128, 1 << last.bit_length() - 3)))
    return [*buckets[:-1], tokens]


def open_prefill(
    artifact: Artifact,
    weights: Mapping[str, Tensor],
    cache: PagedCache,
    helpers: Helpers | None,
    most_tokens: int,
    most_rows: int,
    graphs: bool = True,
    collectives: Collectives | None = None,
) -> Callable[[Sequence[Row]], Tensor]:
    """`FusedPrefill.forward` where the helpers cover the graph, else the interpreter's."""
    graph = artifact.graph
    if not (helpers and helpers.info.prefill):
        return Interpreter(graph, weights, cache, collectives).forward
    fused = FusedPrefill(graph, weights, cache, helpers, most_tokens, most_rows, artifact.max_context, collectives)
    # On most cards, and for packed stacks on all, the experts' products wait for the host to read their token counts.
    if graphs and not graph.route:
        fused.capture()
    return fused.forward


class FusedPrefill:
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
    ) -> None:
        assert helpers.info.prefill
        self._graph = graph
        self._weights = weights
        self._cache = cache
        self._collectives = collectives or {}
        self._steps = steps = helpers.info.prefill
        kernels = (step for step in (*steps.prologue, *steps.body, *steps.epilogue) if step.entry)
        self._kernels = {step.entry: helpers.load(step.entry, step.smem_bytes) for step in kernels}
        self._products = Products(graph, helpers, cache.device)
        self._most_rows = most_rows
        self._tiles_in_block = next(step for step in steps.body if step.kind == "attention").threads // _LANES
        sizes = {
            "tiles": self._tile_groups(most_tokens) * self._tiles_in_block * len(Tile._fields),
            **dict.fromkeys(("tokens", "positions", "lengths", "places"), most_tokens),
            "last": most_rows,
            "tables": most_rows * -(-max_context // cache.page_tokens),
        }
        bounds = list(accumulate(sizes.values(), initial=0))
        self._parts = {name: slice(*part) for name, part in zip(sizes, pairwise(bounds), strict=True)}
        self._inputs = torch.zeros(bounds[-1], dtype=torch.int32, device=cache.device)
        self._addresses = {name: self._inputs[part].data_ptr() for name, part in self._parts.items()}
        self._logits = torch.zeros((most_rows, graph.vocabulary), dtype=torch.float32, device=cache.device)
        self._buckets = buckets_up_to(most_tokens)
        self._runs: list[Run] = [partial(self._run, bucket) for bucket in self._buckets]

    def capture(self) -> None:
        self._describe([])  # All padding, which leaves the cache alone.
        self._runs = captured(self._runs[::-1], self._cache.device)[::-1]

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """As `Interpreter.forward`, without waiting for the device. The next pass overwrites the logits."""
        self._runs[bisect_left(self._buckets, self._describe(rows))]()
        return self._logits[: len(rows)]

    def _tile_groups(self, tokens: int) -> int:
        """Each row may end in a part of a tile."""
        return -(-(tokens // TILE_TOKENS + self._most_rows) // self._tiles_in_block)

    def _describe(self, rows: Sequence[Row]) -> int:
        """Uploads what the pass reads, and gives the number of its tokens."""
        page_tokens = self._cache.page_tokens
        tables = [np.array(row.pages[: -(-row.end // page_tokens)], dtype=np.int32) for row in rows]
        inputs = np.zeros(self._parts["tables"].start + sum(map(len, tables)), dtype=np.int32)
        part = {name: inputs[where] for name, where in self._parts.items()}
        part["places"][:] = -1
        tiles = []
        first = first_page = 0
        for index, (row, table) in enumerate(zip(rows, tables, strict=True)):
            count, positions = len(row.tokens), np.arange(row.start, row.end)
            part["tokens"][first : first + count] = row.tokens
            part["positions"][first : first + count] = positions
            part["lengths"][first : first + count] = row.length
            part["places"][first : first + count] = (
                table[positions // page_tokens] * page_tokens + positions % page_tokens
            )
            part["last"][index] = first + count - 1
            part["tables"][first_page : first_page + len(table)] = table
            for at in range(0, count, TILE_TOKENS):
                tiles.append(Tile(first + at, min(TILE_TOKENS, count - at), row.start + at, first_page))
            first, first_page = first + count, first_page + len(table)
        # Later tiles see more keys, so they start first.
        part["tiles"][: len(tiles) * len(Tile._fields)] = [field for tile in reversed(tiles) for field in tile]
        upload_into(self._inputs, inputs)
        return first

    def _run(self, tokens: int) -> None:
        hidden = self._section(self._steps.prologue, {}, tokens)
        for layer in range(self._graph.layers):
            hidden = self._section(self._steps.body, {CARRIED: hidden}, tokens, layer)
        last = hidden.index_select(0, self._inputs[self._parts["last"]])
        self._logits.copy_(self._section(self._steps.epilogue, {CARRIED: last}, len(last)))

    def _section(self, steps: Sequence[Step], values: dict[str, Tensor], tokens: int, layer: int = 0) -> Tensor:
        keys = self._cache.keys[layer]
        context = self._addresses | {
            "keys": keys.data_ptr(),
            "values": self._cache.values[layer].data_ptr(),
            "layer": layer,
            "window": self._graph.attention.attrs["windows"][layer],
        }
        last_reader = {name: step for step in steps for name in step.inputs}
        for step in steps:
            names = [name.replace(LAYER, str(layer)) for name in step.weights]
            operands = [*(values[name] for name in step.inputs), *(self._weights[name] for name in names)]
            if step.kind == "linear":
                outputs = [self._products.linear(names[0], *operands)]
            elif step.kind in self._collectives:
                outputs = [self._collectives[step.kind](*operands)]
            elif not step.entry:
                outputs = [self._mixture(step, names, operands)]
            else:
                # Attention leaves padding unwritten. Routed, stale values would change the experts' rounding.
                make = keys.new_zeros if step.kind == "attention" and self._graph.route else keys.new_empty
                outputs = [make((tokens, step.width)) for _ in step.outputs]
                blocks = step.blocks * (self._tile_groups(tokens) if step.kind == "attention" else tokens)
                addresses = [tensor.data_ptr() for tensor in (*operands, *outputs)]
                self._kernels[step.entry].launch(
                    blocks, step.threads, [*addresses, *map(context.__getitem__, step.context)]
                )
            values.update(zip(step.outputs, outputs, strict=True))
            for name in step.inputs:
                if last_reader[name] is step:
                    values.pop(name, None)
        return values[steps[-1].outputs[-1]]

    def _mixture(self, step: Step, names: Sequence[str], operands: Sequence[Tensor]) -> Tensor:
        route = self._graph.route
        assert route
        if step.kind == "route":
            return route_to(highest(operands[0], route.attrs["top"]), operands[0], route.attrs["normalise"])
        product = {"expert_linear": expert_linear, "expert_sum": expert_sum}[step.kind]
        return product(operands[0], operands[1], self._products.stack(names[0], operands[2]))
