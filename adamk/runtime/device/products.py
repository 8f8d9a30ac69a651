"""Prefill's matrix products: PyTorch's, or a helper kernel's that unpacks as it reads."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from adamk.artifact.helpers import ExpertArguments, ExpertKernel, ProductArguments, UnpackArguments
from adamk.graph import Graph
from adamk.graph.codecs import ELEMENT_BYTES, SLAB_ROWS, WeightFormat
from adamk.graph.ops import ExpertProduct
from adamk.graph.ops.expert_products import PackedStack, Sorting, Stack, sorted_products
from adamk.runtime.device.helper_kernels import Helpers, address_of
from adamk.runtime.device.library import capability_of
from adamk.runtime.device.megakernel import COPY_ALIGNMENT, Launcher
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.scheduling.memory.workspace import padded_columns, unpack_scratch_bytes, unpacked_experts, unpacked_rows
from adamk.scheduling.prefill_routes import TILED_TOKENS, expert_tile, fuses_experts, fuses_matrix, groups_experts

_LANES = 32
_SIDE_STREAMS = 2


class Linear(NamedTuple):
    name: str
    matrix: Tensor
    bias: Tensor | None = None


class Products:
    """As they share the buffer, its callers must run one after another: on one stream, or in CUDA graphs on one."""

    def __init__(self, graph: Graph, helpers: Helpers, device: torch.device) -> None:
        prefill = helpers.info.prefill
        assert prefill
        self._formats, self._shapes = graph.formats(), graph.tensors()
        unpackers = {WeightFormat.parse(info.format): info for info in prefill.unpackers}
        self._kernels = {form: (helpers.load(info.entry, 0), info.threads) for form, info in unpackers.items()}
        self._products = {
            form: [(it, helpers.load(it.entry, it.smem_bytes)) for it in info.products]
            for form, info in unpackers.items()
        }
        self._tiled = {
            form: (it, helpers.load(it.entry, it.smem_bytes)) for form, info in unpackers.items() if (it := info.tiled)
        }
        self._numbers = torch.arange(TILED_TOKENS + 1, device=device)
        self._experts = dict[WeightFormat | None, list[tuple[ExpertKernel, Launcher]]]()
        for it in prefill.expert_kernels:
            form = WeightFormat.parse(it.format) if it.format else None
            self._experts.setdefault(form, []).append((it, helpers.load(it.entry, it.smem_bytes)))
        products = ((op.weights[0], layer) for op, layer in graph.layer_ops() if op.is_a(ExpertProduct))
        self._stacks = [weight.in_layer(layer) for weight, layer in products]
        self._top = graph.route.attrs["top"] if graph.route else 0
        self._dtype = torch_dtype(graph.dtype)
        self._scratch = torch.empty(unpack_scratch_bytes(graph) // ELEMENT_BYTES, dtype=self._dtype, device=device)
        self._copies: dict[str, Tensor] = {}
        self.unpacked_bytes = 0
        self._joins: dict[str, tuple[Tensor, Tensor | None] | None] = {}
        self._streams: list[torch.cuda.Stream] = []
        self._groups = groups_experts(capability_of(device), graph.dtype)

    def keep_unpacked(self, weights: Mapping[str, Tensor], names: Collection[str]) -> None:
        """Makes 16-bit copies of these packed matrices and stacks, which later passes multiply instead.

        They lie end to end, so that neighbours with one input, such as q, k and v, are also one matrix.
        """
        sizes = [len(weights[name]) * SLAB_ROWS * padded_columns(self._shapes[name][-1]) for name in names]
        for name, room in zip(names, torch.split(self._scratch.new_empty(sum(sizes)), sizes), strict=True):
            *experts, rows, columns = self._shapes[name]
            matrix = self.unpack(weights[name], self._formats[name], (rows * prod(experts), columns), room)
            self._copies[name] = matrix.view(-1, rows, columns) if experts else matrix
            self.unpacked_bytes += room.nbytes

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        """Meanwhile, products with one input take a stream each. That pays only in a CUDA graph."""
        device = self._scratch.device
        self._streams = [torch.get_device_module(device).Stream(device) for _ in range(_SIDE_STREAMS)]
        try:
            yield
        finally:
            self._streams = []

    def linears(self, x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
        """At once where they can be, since a small matrix or a few tokens leave much of a card idle.

        The results may be parts of one tensor's rows.
        """
        if linears[1:] and not self._fuses(linears[0].name, len(x)) and (joined := self._joined(linears)):
            sizes = [self._shapes[it.name][0] for it in linears]
            return list(torch.split(functional.linear(x, *joined), sizes, dim=1))
        sides = self._streams[: len(linears) - 1]
        if not sides or any(self._needs_buffer(it.name, len(x)) for it in linears):
            return [self.linear(it.name, x, it.matrix, it.bias) for it in linears]
        main, results = torch.cuda.current_stream(x.device), []
        for stream in sides:
            stream.wait_stream(main)
        for index, it in enumerate(linears):
            with torch.cuda.stream([main, *sides][index % (1 + len(sides))]):
                results.append(self.linear(it.name, x, it.matrix, it.bias))
        for stream in sides:
            main.wait_stream(stream)
        return results

    def add_linear(self, name: str, x: Tensor, matrix: Tensor, total: Tensor) -> Tensor:
        """Adds the product to `total`, in place."""
        if self._fuses(name, len(x)) or self._needs_buffer(name, len(x)):
            return total.add_(self.linear(name, x, matrix))
        return total.addmm_(x, self._copies.get(name, matrix).T)

    def linear(self, name: str, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """`name` is the matrix's."""
        if (form := self._formats.get(name)) is None:
            return functional.linear(x, matrix, bias)
        rows, columns = self._shapes[name]
        if self._fuses(name, len(x)):
            if not (few := [it for it in self._products[form] if len(x) <= it[0].tokens]):
                # One expert has all the tokens, in order. Its end is read as the low half of that number.
                order, ends = self._numbers[: len(x)], self._numbers[len(x) : len(x) + 1]
                return _by_tiles(*self._tiled[form], x, 1, order, ends, matrix, bias, rows)
            product, kernel = few[0]
            x, result = x.contiguous(), x.new_empty((len(x), rows))
            arguments = ProductArguments._make((*map(address_of, (matrix, x, bias, result)), len(x), rows, columns))
            kernel.launch(-(-rows // product.block_rows), self._kernels[form][1], arguments)
            return result
        if name in self._copies:
            return functional.linear(x, self._copies[name], bias)
        step, pieces = unpacked_rows(columns), []
        for first in range(0, rows, step):
            last = min(first + step, rows)
            piece = self.unpack(matrix[first // SLAB_ROWS : -(-last // SLAB_ROWS)], form, (last - first, columns))
            pieces.append(functional.linear(x, piece, None if bias is None else bias[first:last]))
        return torch.cat(pieces, dim=1) if pieces[1:] else pieces[0]

    def experts(self, name: str, x: Tensor, uses: int, sorting: Sorting, stack: Tensor, bias: Tensor | None) -> Tensor:
        """As `sorted_products`. `name` is the stack's."""
        (experts, rows, _), choices = self._shapes[name], len(sorting.order)
        if not self._fuses_experts(name, choices):
            return sorted_products(x, uses, sorting, self._stack(name, stack), bias)
        info, kernel = self._experts[self._formats.get(name)][expert_tile(choices, experts)]
        return _by_tiles(info, kernel, x, uses, sorting.order, sorting.ends, stack, bias, rows)

    def waits_for_host(self, tokens: int) -> bool:
        """Whether a pass of so many does, which no CUDA graph can hold."""
        return not all(self._is_grouped(name) or self._fuses_experts(name, tokens * self._top) for name in self._stacks)

    def unpack(self, slabs: Tensor, form: WeightFormat, shape: tuple[int, int], into: Tensor | None = None) -> Tensor:
        """A view of `into`, or else of the buffer, which the next call overwrites."""
        (kernel, threads), width = self._kernels[form], padded_columns(shape[1])
        matrix = (self._scratch if into is None else into)[: len(slabs) * SLAB_ROWS * width].view(-1, width)
        records = slabs.numel() // form.record_bytes
        arguments = UnpackArguments(slabs.data_ptr(), matrix.data_ptr(), records, records // len(slabs))
        kernel.launch(-(-records // (threads // _LANES)), threads, arguments)
        return matrix[: shape[0], : shape[1]]

    def _joined(self, linears: Sequence[Linear]) -> tuple[Tensor, Tensor | None] | None:
        """Their copies as one matrix, with its bias, if they are neighbours and each part's rows stay aligned."""
        if (key := linears[0].name) not in self._joins:
            copies = [self._copies[it.name] for it in linears if it.name in self._copies]
            biases, self._joins[key] = [it.bias for it in linears if it.bias is not None], None
            whole = len(copies) == len(linears) and len(biases) in (0, len(linears))
            ends = (a.storage_offset() + len(a) * a.stride(0) == b.storage_offset() for a, b in pairwise(copies))
            if whole and all(ends) and not any(len(it) % SLAB_ROWS for it in copies):
                matrix = copies[0].as_strided((sum(map(len, copies)), copies[0].shape[1]), copies[0].stride())
                self._joins[key] = matrix, torch.cat(biases) if biases else None
        return self._joins[key]

    def _fuses(self, name: str, tokens: int) -> bool:
        if (form := self._formats.get(name)) is None:
            return False
        few = any(tokens <= product.tokens for product, _ in self._products[form])
        able = few or (form in self._tiled and self._shapes[name][0] % SLAB_ROWS == 0)
        return able and self._is_aligned(name) and fuses_matrix(tokens, self._shapes[name][0], name in self._copies)

    def _needs_buffer(self, name: str, tokens: int) -> bool:
        return name in self._formats and name not in self._copies and not self._fuses(name, tokens)

    def _fuses_experts(self, name: str, choices: int) -> bool:
        experts, rows, _ = self._shapes[name]
        able = self._formats.get(name) in self._experts and self._is_aligned(name) and rows % SLAB_ROWS == 0
        return able and fuses_experts(choices, experts, self._is_grouped(name))

    def _is_grouped(self, name: str) -> bool:
        experts, rows, _ = self._shapes[name]
        plain = name not in self._formats or name in self._copies
        return self._groups and plain and experts > 1 and self._is_aligned(name) and rows % SLAB_ROWS == 0

    def _is_aligned(self, name: str) -> bool:
        return self._shapes[name][-1] * ELEMENT_BYTES % COPY_ALIGNMENT == 0

    def _stack(self, name: str, stack: Tensor) -> Stack:
        if (form := self._formats.get(name)) is None or name in self._copies:
            return self._copies.get(name, stack)
        shape = self._shapes[name]
        return PackedStack(stack, shape, lambda slabs, size: self.unpack(slabs, form, size), unpacked_experts(shape))


def _by_tiles(
    info: ExpertKernel,
    kernel: Launcher,
    x: Tensor,
    uses: int,
    order: Tensor,
    ends: Tensor,
    stack: Tensor,
    bias: Tensor | None,
    rows: int,
) -> Tensor:
    x, result = x.contiguous(), x.new_empty((len(order), rows))
    addresses = map(address_of, (stack, x, bias, result, order, ends))
    arguments = ExpertArguments._make((*addresses, uses, rows, x.shape[1], len(ends)))
    kernel.launch((len(order) // info.tokens + len(ends)) * -(-rows // info.block_rows), info.threads, arguments)
    return result
