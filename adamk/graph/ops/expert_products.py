"""Which experts a token goes to, and products with them. Tokens are sorted by expert, so each matrix is read once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from adamk.graph.codecs import SLAB_ROWS, WeightFormat
from adamk.graph.codecs.packing import piece_weights, unpack
from adamk.graph.op import Op

_ALIGNMENT = 16
"""Bytes. `grouped_mm` needs it of every address and stride."""


@dataclass(frozen=True)
class PackedStack:
    packed: Tensor
    shape: tuple[int, ...]
    unpack: Callable[[Tensor, tuple[int, int]], Tensor]
    """From some slabs to a matrix of this shape, which need last only until the next call."""
    at_once: int
    """The most experts to unpack."""

    @classmethod
    def of(cls, packed: Tensor, form: WeightFormat, shape: tuple[int, ...], dtype: torch.dtype) -> "PackedStack":
        at_once = max(piece_weights(packed.device) // prod(shape[1:]), 1)
        return cls(packed, shape, lambda slabs, size: unpack(slabs, form, size, dtype), at_once)

    def experts(self, first: int, stop: int) -> Tensor:
        _, rows, columns = self.shape
        slabs = self.packed[first * rows // SLAB_ROWS : stop * rows // SLAB_ROWS]
        return self.unpack(slabs, ((stop - first) * rows, columns)).view(-1, rows, columns)


Stack = Tensor | PackedStack


class Sorting(NamedTuple):
    """A layer's choices, sorted by expert."""

    experts: Tensor
    order: Tensor
    """Each one's number among the tokens' choices, end to end."""
    ends: Tensor
    """For each expert."""


def expert_linear(x: Tensor, route: Tensor, stack: Stack, bias: Tensor | None = None) -> Tensor:
    top = route.shape[1] // 2
    return sorted_products(x, top, sort_choices(route[:, :top], stack.shape[0]), stack, bias).view(len(x), -1)


def expert_sum(x: Tensor, route: Tensor, stack: Stack, bias: Tensor | None = None) -> Tensor:
    sorting = sort_choices(route.chunk(2, dim=1)[0], stack.shape[0])
    return weighted_sum(sorted_products(x.reshape(len(sorting.order), -1), 1, sorting, stack, bias), route)


def weighted_sum(parts: Tensor, route: Tensor) -> Tensor:
    """From a row for each choice to one for each token."""
    weights = route.chunk(2, dim=1)[1]
    return (parts.view(*weights.shape, -1) * weights[..., None]).sum(1).to(parts.dtype)


def sort_choices(chosen: Tensor, count: int) -> Sorting:
    """Among so many experts."""
    experts, order = chosen.flatten().int().sort(stable=True)
    numbers = torch.arange(count, dtype=torch.int32, device=chosen.device)
    return Sorting(experts, order, torch.searchsorted(experts, numbers, right=True, out_int32=True))


def sorted_products(x: Tensor, uses: int, sorting: Sorting, stack: Stack, bias: Tensor | None) -> Tensor:
    """A row for each choice. Each row of x serves `uses` choices in turn."""
    experts, order, ends = sorting
    rows = x.index_select(0, order // uses)
    products = _grouped(rows, stack, ends) if isinstance(stack, Tensor) else _in_pieces(rows, stack, ends)
    if bias is not None:
        products += bias.index_select(0, experts)
    return torch.empty_like(products).index_copy_(0, order, products)


def _in_pieces(rows: Tensor, stack: PackedStack, ends: Tensor) -> Tensor:
    bounds, pieces = [0, *ends.tolist()], []
    waiting = [expert for expert in range(len(ends)) if bounds[expert] < bounds[expert + 1]]
    while waiting:
        first = waiting[0]
        stop = max(expert for expert in waiting if expert < first + stack.at_once) + 1
        own = rows[bounds[first] : bounds[stop]]
        pieces.append(_grouped(own, stack.experts(first, stop), ends[first:stop] - bounds[first]))
        waiting = [expert for expert in waiting if expert >= stop]
    return torch.cat(pieces)


def _grouped(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Each expert's matrix takes the rows from the previous one's end to its own."""
    strides = (*stack.stride()[:2], *stack.shape[1:])
    sizes = (rows.data_ptr(), stack.data_ptr(), *(stride * stack.element_size() for stride in strides))
    if len(stack) > 1 and not any(size % _ALIGNMENT for size in sizes):
        return functional.grouped_mm(rows, stack.mT, offs=ends)
    parts = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([functional.linear(part, matrix) for part, matrix in zip(parts, stack, strict=True)])


def highest(scores: Tensor, top: int) -> Tensor:
    """The lower number wins a tie, which `topk` does not promise."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[:, :top]


def merits(scores: Tensor, bias: Tensor | None) -> Tensor:
    """What a `route` op chooses by."""
    return scores if bias is None else scores.float().sigmoid() + bias


def route(op: Op, scores: Tensor, weight: Tensor | None = None, chosen: Tensor | None = None) -> Tensor:
    """`chosen` are experts to use in place of its own."""
    bias, gains = (None, weight) if "gains" in op.attrs else (weight, None)
    chosen = highest(merits(scores, bias), op.attrs["top"]) if chosen is None else chosen
    return route_to(chosen, scores, op.attrs["normalise"], op.attrs.get("scale"), gains)


def route_to(
    chosen: Tensor, scores: Tensor, normalise: bool, scale: float | None = None, gains: Tensor | None = None
) -> Tensor:
    """The value of a `route` op, in float32, which holds any expert's number. The sigmoid router has a `scale`."""
    wide = scores.float()
    if scale is not None:
        gates = wide.sigmoid().gather(1, chosen)
        weights = (gates / (gates.sum(-1, keepdim=True) + 1e-20) if normalise else gates) * scale
    else:
        weights = wide.gather(1, chosen).softmax(-1) if normalise else wide.softmax(-1).gather(1, chosen)
    return torch.cat((chosen.float(), weights if gains is None else weights * gains[chosen]), dim=1)


def choices_of(routes: Mapping[int, Tensor], layers: int) -> Tensor:
    """From each routed layer's route to int32 `[layers, tokens, top]`, with zeros for a layer without experts."""
    chosen = {layer: route.chunk(2, dim=1)[0] for layer, route in routes.items()}
    none = torch.zeros_like(next(iter(chosen.values())))
    return torch.stack([chosen.get(layer, none) for layer in range(layers)]).int()
