"""Ops across the ranks of a sharded graph. Every rank runs the same ops, on its own part of the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from adamk.graph.op import Attr, Definition, Op, Site, require

if TYPE_CHECKING:
    from torch import Tensor


class Collective(Definition):
    """It joins the epilogue of the product that it follows."""

    attrs = (Attr("ranks", int),)
    divisible = False

    def check(self, op: Op, widths: Sequence[int]) -> None:
        require(op.attrs["ranks"] > 1, "there must be two ranks or more")
        require(op.width == self.terms(op) * widths[0], f"inputs of width {widths[0]} cannot give width {op.width}")

    def terms(self, op: Op) -> int:
        """The inputs that lie end to end in the result."""
        return 1

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        return site.exchange(op, x)


class AllReduce(Collective):
    """Adds up the ranks' x, in their order."""

    kind = "all_reduce"


class AllGather(Collective):
    kind = "all_gather"

    def terms(self, op: Op) -> int:
        return int(op.attrs["ranks"])
