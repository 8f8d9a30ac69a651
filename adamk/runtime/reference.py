"""Quantised weights as the 16-bit model would hold them, for references to compute with."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from adamk.artifact.graph import Graph
from adamk.artifact.quantised import linears, orderings, unquantised
from adamk.runtime.packing import unpack


class Dequantised(Mapping[str, Tensor]):
    """The tensors of `self.graph`, under a checkpoint's names and in its order of columns.

    Each is worked out in `dtype` when it is asked for, and none is kept. A packed tied head is `lm_head.weight`.
    """

    def __init__(self, graph: Graph, weights: Mapping[str, Tensor], dtype: torch.dtype = torch.float32) -> None:
        self.graph = unquantised(graph, untie=True)
        self._weights = weights
        self._dtype = dtype
        self._shapes = self.graph.tensors()
        self._formats = graph.formats()
        self._names = {name: weight.name for name, weight, layer in linears(graph) if layer is None}
        self._orders = {name: order for order, it in orderings(graph).items() for name in (*it.gains, *it.matrices)}

    def __getitem__(self, name: str) -> Tensor:
        shape, name = self._shapes[name], self._names.get(name, name)
        tensor, form = self._weights[name], self._formats.get(name)
        values = unpack(tensor, form, shape, self._dtype) if form else tensor.to(self._dtype)
        return values[..., self._weights[self._orders[name]].argsort()] if name in self._orders else values

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
