"""Attention whose keys and values all come from one short vector for each token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from adamk.graph.op import Attr, Op, PagedState, Site, Weight, require
from adamk.graph.ops.attention import Attention

if TYPE_CHECKING:
    from torch import Tensor

_UNIT = 16


class LatentSizes(NamedTuple):
    heads: int
    rank: int
    """Of the latent."""
    turned: int
    plain: int
    """These two are a query's columns, with rope and without."""
    value: int


_LARGEST = {"rank": 512, "turned": 128, "plain": 256}
"""What a warp's registers hold."""


class LatentAttention(Attention):
    """Causal attention. For each head, the rows of `expansion` make a key's plain columns of the latent, and a value.

    The key's other columns are `k`, which all heads share. They meet `q`, and the plain ones meet `plain_q`.

    Only the latent and `k` are kept, end to end: their first half in the place of a key, and the second in that of a
    value. Where a value follows its key, that is vLLM's layout. Nothing expands them. The key rows are *absorbed* into
    the query, and the value rows multiply the mean latent.
    """

    kind = "latent_attention"
    inputs = ("q", "k", "latent", "plain_q")
    weights = ("expansion",)
    attrs = (Attr("heads", int), Attr("turned", int), Attr("scale", float))

    @staticmethod
    def sizes(op: Op) -> LatentSizes:
        heads, (rows, rank) = op.attrs["heads"], op.weights[0].shape
        return LatentSizes(heads, rank, op.attrs["turned"], (rows - op.width) // heads, op.width // heads)

    def head_sizes(self, op: Op) -> tuple[int, int, int]:
        sizes = self.sizes(op)
        return sizes.turned, sizes.turned, sizes.rank

    def check(self, op: Op, widths: Sequence[int]) -> None:
        require(op.attrs["heads"] > 0, "heads must be positive")
        require(len(op.weights[0].shape) == 2, "the expansion must be a matrix")
        heads, rank, turned, plain, value = self.sizes(op)
        whole = op.width == heads * value and op.weights[0].shape[0] == heads * (plain + value)
        require(whole and plain > 0, f"each of {heads} heads needs rows of the expansion for a key and for a value")
        wanted = [heads * turned, turned, rank, heads * plain]
        require(list(widths) == wanted, f"q, k, the latent and plain_q must have widths {wanted}")
        require(rank % 2 == turned % 2 == 0, "the latent and k must each have two halves")

    def beyond_kernel(self, op: Op) -> str | None:
        _, rank, turned, plain, value = sizes = self.sizes(op)
        if any(size % _UNIT for size in sizes[1:]) or any(getattr(sizes, it) > most for it, most in _LARGEST.items()):
            return (
                f"latent attention has a latent of {rank} columns, keys of {plain} + {turned} and values of {value}; "
                "the kernel needs multiples of {}, with a latent of up to {rank} and keys of up to {plain} + {turned}"
            ).format(_UNIT, **_LARGEST)
        return None

    def forward(self, op: Op, site: Site, *operands: Tensor) -> Tensor:  # type: ignore[override]
        """Unlike transformers, it rounds the absorbed queries and the mean latents, and no keys or values."""
        import torch

        q, k, latent, plain_q, expansion = operands
        halves = torch.cat((latent, k), -1)[:, None].chunk(2, -1)
        means = site.attend(op, self.absorbed(op, q, plain_q, expansion), *halves)
        return self.expanded(op, means[..., : self.sizes(op).rank], expansion)

    @classmethod
    def absorbed(cls, op: Op, q: Tensor, plain_q: Tensor, expansion: Tensor) -> Tensor:
        """The queries that meet a latent and then k, as `[tokens, heads, rank + turned]`."""
        import torch

        heads, rank, turned, plain, _ = cls.sizes(op)
        own = plain_q.reshape(-1, heads, plain).transpose(0, 1) @ expansion.view(heads, -1, rank)[:, :plain]
        return torch.cat((own.transpose(0, 1), q.reshape(-1, heads, turned)), -1)

    @classmethod
    def expanded(cls, op: Op, means: Tensor, expansion: Tensor) -> Tensor:
        """The result, from each token's mean latent for each head."""
        heads, rank, _, plain, _ = cls.sizes(op)
        values = means.reshape(-1, heads, rank).transpose(0, 1) @ expansion.view(heads, -1, rank)[:, plain:].mT
        return values.transpose(0, 1).flatten(1)

    def state(self, op: Op, layer: int) -> PagedState:
        sizes = self.sizes(op)
        return PagedState(1, (sizes.rank + sizes.turned) // 2, 0)

    def reach(self, op: Op) -> int:
        return self.sizes(op).value

    def input_parts(self, op: Op, parts: int) -> Sequence[int]:
        """Every card keeps the whole latent."""
        heads = op.attrs["heads"]
        require(heads % parts == 0, f"the model's {heads} attention heads do not divide among {parts} cards")
        return parts, 1, 1, parts

    def attrs_of_part(self, op: Op, input_parts: Sequence[int]) -> Mapping[str, Any]:
        return {**op.attrs, "heads": op.attrs["heads"] // input_parts[0]}

    def weight_runs(self, op: Op, input_parts: Sequence[int]) -> Mapping[Weight, Sequence[tuple[int, int]]]:
        return {it: [(it.shape[0], input_parts[0])] for it in op.weights}

    def flops(self, op: Op, layer: int, tokens: int, experts: float) -> int:
        """The fewest, which are those of expanded keys and values."""
        heads, rank, turned, plain, value = self.sizes(op)
        return heads * tokens * (2 * rank * (plain + value) + (plain + turned + value) * (tokens + 1))
