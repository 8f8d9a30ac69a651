"""Prefill in fixed shapes: PyTorch's matrix products between the artifact's helper kernels.

A pass holds any rows, end to end, padded to a bucket of tokens. All else that differs between passes is read on the
device, from one buffer. So a single CUDA graph for each bucket serves every mix of prompts, chunks and reused prefixes.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adamk.artifact.helpers import (
    RUN_STOPS,
    TILE_TOKENS,
    Launch,
    ProductArguments,
    Tile,
    UnpackArguments,
    padded_columns,
    unpack_scratch_bytes,
    unpacked_experts,
    unpacked_rows,
)
from adamk.graph import CARRIED, LAYER, Graph
from adamk.graph.codecs import SLAB_ROWS, WeightFormat
from adamk.graph.ops.expert_products import PackedStack, Stack, choices_of, expert_linear, expert_sum, route
from adamk.runtime.device.helper_kernels import Helpers
from adamk.runtime.device.megakernel import COPY_ALIGNMENT
from adamk.runtime.device.streams import Run, captured, upload_into
from adamk.runtime.eager.interpreter import Collectives
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.scheduling.rows import Row, buckets_up_to

_LANES = 32
_RUN_WORDS = 2 + 2 * RUN_STOPS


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
        self._launches = launches = helpers.info.prefill
        kernels = (launch for launch in (*launches.prologue, *launches.body, *launches.epilogue) if launch.entry)
        self._kernels = {launch.entry: helpers.load(launch.entry, launch.smem_bytes) for launch in kernels}
        self._products = Products(graph, helpers, cache.device)
        self._most_rows = most_rows
        self._routes: dict[int, Tensor] = {}
        self._tokens = 0
        self._tiles_in_block = next(launch for launch in launches.body if launch.kind == "attention").threads // _LANES
        sizes = {
            "tiles": self._tile_groups(most_tokens) * self._tiles_in_block * len(Tile._fields),
            **dict.fromkeys(("tokens", "positions", "lengths", "places"), most_tokens),
            "last": most_rows,
            "runs": most_rows * _RUN_WORDS if cache.recurrent else 0,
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
        self._tokens = self._describe(rows)
        self._runs[bisect_left(self._buckets, self._tokens)]()
        return self._logits[: len(rows)]

    def expert_choices(self) -> Tensor:
        """As `Interpreter.expert_choices`."""
        return choices_of(self._routes, self._graph.layers)[:, : self._tokens]

    def _tile_groups(self, tokens: int) -> int:
        """Each row may end in a part of a tile."""
        return -(-(tokens // TILE_TOKENS + self._most_rows) // self._tiles_in_block)

    def _units(self, launch: Launch, tokens: int) -> int:
        """How many times a kernel needs its `blocks`."""
        return {"attention": self._tile_groups(tokens), "runs": min(self._most_rows, tokens)}.get(launch.kind, tokens)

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
            if self._cache.recurrent:
                start, stops = self._cache.recurrent.route(row, index)
                run = [first, -1 if start is None else start, *chain(*stops)]
                part["runs"].reshape(-1, _RUN_WORDS)[index, : len(run)] = run
            for at in range(0, count, TILE_TOKENS):
                tiles.append(Tile(first + at, min(TILE_TOKENS, count - at), row.start + at, first_page))
            first, first_page = first + count, first_page + len(table)
        # Later tiles see more keys, so they start first.
        part["tiles"][: len(tiles) * len(Tile._fields)] = [field for tile in reversed(tiles) for field in tile]
        upload_into(self._inputs, inputs)
        return first

    def _run(self, tokens: int) -> None:
        hidden = self._section(self._launches.prologue, {}, tokens)
        blocks = [[it for it in self._launches.body if it.block == block] for block in range(len(self._graph.blocks))]
        places = self._inputs[self._parts["places"]][:tokens]
        self._cache.keep(0, places, hidden)
        for layer, block in enumerate(self._graph.layer_blocks):
            hidden = self._section(blocks[block], {CARRIED: hidden}, tokens, layer)
            self._cache.keep(layer + 1, places, hidden)
        last = hidden.index_select(0, self._inputs[self._parts["last"]])
        self._logits.copy_(self._section(self._launches.epilogue, {CARRIED: last}, len(last)))

    def _section(self, launches: Sequence[Launch], values: dict[str, Tensor], tokens: int, layer: int = 0) -> Tensor:
        context = self._addresses | {"layer": layer}
        if state := self._graph.states.get(layer):
            pools = (pool[self._graph.cache_part(layer)].data_ptr() for pool in (self._cache.keys, self._cache.values))
            context |= dict(zip(("keys", "values"), pools, strict=True), window=state.window)
        if self._cache.recurrent and layer in self._cache.recurrent.states:
            context["states"] = self._cache.recurrent.states[layer].data_ptr()
        last_reader = {name: launch for launch in launches for name in launch.inputs}
        for launch in launches:
            names = [name.replace(LAYER, str(layer)) for name in launch.weights]
            operands = [*(values[name] for name in launch.inputs), *(self._weights[name] for name in names)]
            if launch.kind == "linear":
                outputs = [self._products.linear(names[0], *operands)]
            elif launch.kind in self._collectives:
                outputs = [self._collectives[launch.kind](*operands)]
            elif not launch.entry:
                outputs = [self._mixture(launch, names, operands, layer)]
            else:
                # These leave padding unwritten. Routed, stale values would change the experts' rounding.
                make = (
                    torch.zeros
                    if launch.kind in ("attention", "runs", "bundles") and self._graph.route
                    else torch.empty
                )
                dtype, device = torch_dtype(self._graph.dtype), self._cache.device
                outputs = [make((tokens, launch.width), dtype=dtype, device=device) for _ in launch.outputs]
                blocks = launch.blocks * self._units(launch, tokens)
                addresses = [tensor.data_ptr() for tensor in (*operands, *outputs)]
                self._kernels[launch.entry].launch(
                    blocks, launch.threads, [*addresses, *map(context.__getitem__, launch.context)]
                )
            values.update(zip(launch.outputs, outputs, strict=True))
            for name in launch.inputs:
                if last_reader[name] is launch:
                    values.pop(name, None)
        return values[launches[-1].outputs[-1]]

    def _mixture(self, launch: Launch, names: Sequence[str], operands: Sequence[Tensor], layer: int) -> Tensor:
        if launch.kind == "route":
            self._routes[layer] = route(next(op for op in self._graph.layer(layer) if op.kind == "route"), *operands)
            return self._routes[layer]
        product = {"expert_linear": expert_linear, "expert_sum": expert_sum}[launch.kind]
        return product(operands[0], operands[1], self._products.stack(names[0], operands[2]), *operands[3:])


class Products:
    """As they share the buffer, products must run one after another: on one stream, or in one CUDA graph."""

    def __init__(self, graph: Graph, helpers: Helpers, device: torch.device) -> None:
        assert helpers.info.prefill
        self._formats, self._shapes = graph.formats(), graph.tensors()
        self._kernels = {
            WeightFormat.parse(info.format): (helpers.load(info.entry, 0), info.threads)
            for info in helpers.info.prefill.unpackers
        }
        self._products = {
            WeightFormat.parse(info.format): [(it, helpers.load(it.entry, it.smem_bytes)) for it in info.products]
            for info in helpers.info.prefill.unpackers
        }
        dtype = torch_dtype(graph.dtype)
        self._scratch = torch.empty(unpack_scratch_bytes(graph) // dtype.itemsize, dtype=dtype, device=device)

    def linear(self, name: str, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """`name` is the matrix's."""
        if (form := self._formats.get(name)) is None:
            return functional.linear(x, matrix, bias)
        rows, columns = self._shapes[name]
        for product, kernel in self._products[form]:
            if len(x) <= product.tokens and columns * x.element_size() % COPY_ALIGNMENT == 0:
                x, result = x.contiguous(), x.new_empty((len(x), rows))
                addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (matrix, x, bias, result))
                arguments = ProductArguments._make((*addresses, len(x), rows, columns))
                kernel.launch(-(-rows // product.block_rows), self._kernels[form][1], arguments)
                return result
        step, pieces = unpacked_rows(columns), []
        for first in range(0, rows, step):
            last = min(first + step, rows)
            piece = self.unpack(matrix[first // SLAB_ROWS : -(-last // SLAB_ROWS)], form, (last - first, columns))
            pieces.append(functional.linear(x, piece, None if bias is None else bias[first:last]))
        return torch.cat(pieces, dim=1) if pieces[1:] else pieces[0]

    def stack(self, name: str, stack: Tensor) -> Stack:
        if (form := self._formats.get(name)) is None:
            return stack
        shape = self._shapes[name]
        return PackedStack(stack, shape, lambda slabs, size: self.unpack(slabs, form, size), unpacked_experts(shape))

    def unpack(self, slabs: Tensor, form: WeightFormat, shape: tuple[int, int]) -> Tensor:
        """A view of the buffer, which the next call overwrites."""
        (kernel, threads), width = self._kernels[form], padded_columns(shape[1])
        matrix = self._scratch[: len(slabs) * SLAB_ROWS * width].view(len(slabs) * SLAB_ROWS, width)
        records = slabs.numel() // form.record_bytes
        arguments = UnpackArguments(slabs.data_ptr(), matrix.data_ptr(), records, records // len(slabs))
        kernel.launch(-(-records // (threads // _LANES)), threads, arguments)
        return matrix[: shape[0], : shape[1]]
