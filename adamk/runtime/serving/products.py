"""Prefill's matrix products. A packed matrix is first unpacked into a buffer that they all share."""

import torch
from torch import Tensor
from torch.nn import functional

from adamk.artifact.formats import SLAB_ROWS, WeightFormat
from adamk.artifact.graph import Graph
from adamk.artifact.helpers import (
    UnpackArguments,
    padded_columns,
    unpack_scratch_bytes,
    unpacked_experts,
    unpacked_rows,
)
from adamk.runtime.dtypes import torch_dtype
from adamk.runtime.experts import PackedStack, Stack
from adamk.runtime.helpers import Helpers

_LANES = 32


class Products:
    """As they share the buffer, products must run one after another: on one stream, or in one CUDA graph."""

    def __init__(self, graph: Graph, helpers: Helpers, device: torch.device) -> None:
        assert helpers.info.prefill
        self._formats, self._shapes = graph.formats(), graph.tensors()
        self._kernels = {
            WeightFormat.parse(info.format): (helpers.load(info.entry, 0), info.threads)
            for info in helpers.info.prefill.unpackers
        }
        dtype = torch_dtype(graph.dtype)
        self._scratch = torch.empty(unpack_scratch_bytes(graph) // dtype.itemsize, dtype=dtype, device=device)

    def linear(self, name: str, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """`name` is the matrix's."""
        if (form := self._formats.get(name)) is None:
            return functional.linear(x, matrix, bias)
        rows, columns = self._shapes[name]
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
