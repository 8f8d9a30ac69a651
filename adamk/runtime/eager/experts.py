"""Which experts a token goes to, and products with them. Tokens are sorted by expert, so each matrix is read once.

Rounding settles a near-tie either way, and the logits then differ by far more than rounding. So a reference takes the
other side's choices, once it has made sure that they are its own or nearly tie with them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from adamk.errors import CheckError
from adamk.graph.codecs import SLAB_ROWS, WeightFormat
from adamk.runtime.weights.packing import piece_weights, unpack

_ALIGNMENT = 16
"""Bytes. `grouped_mm` needs it of every address and stride."""
NEAR_TIE = 0.2
"""In standard deviations of the scores. A 16-bit model's hidden values are up to 3% off, so the gap between two scores
is 4% off, and this is five times that. An expert that is chosen at random lies about 1.5 below."""
_TWO_ROUNDINGS = 2**-7
"""Of bf16 scores, relative to their size."""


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


def expert_linear(x: Tensor, route: Tensor, stack: Stack) -> Tensor:
    top = route.shape[1] // 2
    return _products(x, top, route[:, :top], stack).view(len(x), -1)


def expert_sum(x: Tensor, route: Tensor, stack: Stack) -> Tensor:
    chosen, weights = route.chunk(2, dim=1)
    parts = _products(x.reshape(chosen.numel(), -1), 1, chosen, stack).view(*chosen.shape, -1)
    return (parts * weights[..., None]).sum(1).to(x.dtype)


def _products(x: Tensor, uses: int, chosen: Tensor, stack: Stack) -> Tensor:
    """A row for each choice. Each row of x serves `uses` choices in turn."""
    experts, order = chosen.flatten().int().sort(stable=True)
    numbers = torch.arange(stack.shape[0], dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    rows = x.index_select(0, order // uses)
    products = _grouped(rows, stack, ends) if isinstance(stack, Tensor) else _in_pieces(rows, stack, ends)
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


def route_to(chosen: Tensor, scores: Tensor, normalise: bool) -> Tensor:
    """The value of a `route` op, in float32, which holds any expert's number."""
    wide = scores.float()
    weights = wide.gather(1, chosen).softmax(-1) if normalise else wide.softmax(-1).gather(1, chosen)
    return torch.cat((chosen.float(), weights), dim=1)


def followed(
    given: Tensor, x: Tensor, router: Tensor, scores: Tensor, layer: int, noise: Tensor | None = None
) -> Tensor:
    """`given` is `[tokens, top]`, and `scores` are x times the router. Raises CheckError unless it is a near-tie.

    `noise` is a gap that rounding is known to explain, for each token.
    """
    chosen, scores = given.to(scores.device, torch.long), scores.float()
    ascending = chosen.sort(-1).values
    valid = (ascending[:, 0] >= 0) & (ascending[:, -1] < len(router)) & (ascending.diff() > 0).all(-1)
    if not valid.all():
        token = int(valid.int().argmin())
        raise CheckError(
            f"In layer {layer}, token {token} went to the experts {chosen[token].tolist()}, which are not "
            f"{chosen.shape[1]} different ones of {len(router)}."
        )
    # A few scores can lie close together by chance, so they count as no closer than unrelated directions would give.
    unrelated = x.float().norm(dim=-1) * router.float().square().mean().sqrt()
    spread = torch.maximum(scores.std(-1, correction=0), unrelated)
    lowest, passed_over = scores.gather(1, chosen).amin(-1), scores.scatter(1, chosen, -torch.inf).amax(-1)
    allowed = NEAR_TIE * spread + _TWO_ROUNDINGS * lowest.abs()
    gaps, allowed = passed_over - lowest, allowed if noise is None else torch.maximum(allowed, noise)
    if (wrong := gaps > allowed).any():
        token = int(wrong.int().argmax())
        raise CheckError(
            f"In layer {layer}, token {token} went to the experts {chosen[token].tolist()}, but the reference chooses "
            f"{highest(scores, chosen.shape[1])[token].tolist()}. That is no near-tie: the scores are "
            f"{gaps[token]:.3g} apart, and rounding explains {allowed[token]:.3g}."
        )
    return chosen
