"""The embedding, products with matrices and with experts, and the ops that choose their columns and experts."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

from adamk.graph.codecs import ELEMENT_BYTES, FLOAT32, INDICES
from adamk.graph.op import Attr, Definition, Op, Site, require
from adamk.spec import MOST_ROWS

if TYPE_CHECKING:
    from torch import Tensor

    from adamk.graph.ops.expert_products import Stack

MOST_EXPERTS, MOST_CHOSEN = 256, 32
"""An expert's number takes the place of a word's tag, and a lane of one warp holds each choice."""


class Embedding(Definition):
    kind = "embedding"
    inputs = ()
    weights = ("table",)
    divisible = False

    def check(self, op: Op, widths: Sequence[int]) -> None:
        require(op.weights[0].shape[1:] == (op.width,), f"the table must be [vocabulary, {op.width}]")

    def forward(self, op: Op, site: Site, table: Tensor) -> Tensor:
        return table.index_select(0, site.tokens)

    def bytes_read(self, op: Op, weight_bytes: int, rows: int, experts: float) -> int:
        return rows * op.width * ELEMENT_BYTES


class Given(Embedding):
    """A draft's input. Its table is no weight: before each step, the runtime writes a line into it for each row."""

    kind = "given"

    def check(self, op: Op, widths: Sequence[int]) -> None:
        require(op.weights[0].shape == (MOST_ROWS, op.width), f"the table must be [{MOST_ROWS}, {op.width}]")

    def forward(self, op: Op, site: Site, table: Tensor) -> Tensor:
        return table[: len(site.tokens)]


class Product(Definition):
    """It starts a stage, since it needs all of its input. Its first weight may be packed."""

    def flops(self, op: Op, layer: int, tokens: int, experts: float) -> int:
        return 2 * tokens * self.bytes_read(op, prod(op.weights[0].shape), 1, experts)


class Linear(Product):
    kind = "linear"
    weights = ("weight", "bias?")

    def check(self, op: Op, widths: Sequence[int]) -> None:
        matrix, *bias = op.weights
        require(matrix.shape == (op.width, *widths), f"the weight must be {[op.width, *widths]}")
        require(all(it.shape == (op.width,) for it in bias), f"the bias must be [{op.width}]")

    def forward(self, op: Op, site: Site, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        from torch.nn.functional import linear

        return linear(x, weight, bias)


class Selection(Definition):
    """Each of its columns is one of its input's, which another thread may have made."""


class Slice(Selection):
    """Column i is column start + i // run * stride + i % run of x. The kernel takes it as those rows of a matrix."""

    kind = "slice"
    attrs = (Attr("start", int), Attr("run", int), Attr("stride", int))

    def check(self, op: Op, widths: Sequence[int]) -> None:
        start, run, stride = (op.attrs[name] for name in ("start", "run", "stride"))
        fits = 0 < run <= stride and op.width % run == 0
        require(fits, f"runs of {run}, {stride} apart, cannot give width {op.width}")
        inside = 0 <= start <= widths[0] - run - (op.width // run - 1) * stride
        require(inside, f"the slice reaches outside its input of width {widths[0]}")

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        # Of a `cat` of the runs, torch.compile may make a launch for each.
        start, run, stride = (op.attrs[name] for name in ("start", "run", "stride"))
        return x[:, start:].unfold(1, run, stride)[:, : op.width // run].flatten(1)


class Reorder(Selection):
    """Column i is column order[i] of x. It gathers the columns that share a scale in an activation-ordered weight."""

    kind = "reorder"
    weights = ("order",)
    codec = INDICES

    def check(self, op: Op, widths: Sequence[int]) -> None:
        super().check(op, widths)
        require(op.weights[0].shape == (op.width,), f"the order must be [{op.width}]")

    def forward(self, op: Op, site: Site, x: Tensor, order: Tensor) -> Tensor:
        return x.index_select(1, order)


class Route(Definition):
    """From a score for each expert, the numbers of the `top` highest and then their weights.

    The highest comes first, and in a tie the lower number. The weights are the softmax over all scores, or if
    `normalise` is 1, over the chosen ones.

    With a `bias` and a `scale`, it is the sigmoid router. It chooses by sigmoid(score) + bias. The weights are the
    sigmoids alone, divided by their sum if `normalise` is 1, times `scale`.

    With `gains`, its tensor is no bias: each chosen expert's weight is at last multiplied by its entry there.
    """

    kind = "route"
    inputs = ("scores",)
    weights = ("bias?",)
    attrs = (
        Attr("top", int),
        Attr("normalise", int),
        Attr("scale", float, optional=True),
        Attr("gains", int, optional=True),
    )
    codec = FLOAT32
    divisible = False

    def check(self, op: Op, widths: Sequence[int]) -> None:
        top = op.attrs["top"]
        require(0 < top <= widths[0], f"{top} of {widths[0]} experts cannot be chosen")
        require(op.width == 2 * top, f"the result must have width {2 * top}: each expert's number, and its weight")
        require(op.attrs["normalise"] in (0, 1), "normalise must be 0 or 1")
        paired = [it.shape for it in op.weights] == [(widths[0],)] * len(op.attrs.keys() & {"scale", "gains"})
        require(paired, f"a scale and a bias of [{widths[0]}] go together, as do gains and such a tensor")

    def forward(self, op: Op, site: Site, scores: Tensor, bias: Tensor | None = None) -> Tensor:
        from adamk.graph.ops.expert_products import route

        return route(op, scores, bias)


class ExpertProduct(Product):
    """Its weight is a stack, `[experts, out, in]`, which is packed as one matrix of all the experts' rows.

    A bias is `[experts, out]`. It is part of an expert's product, and so comes before the route's weight.
    """

    inputs = ("x", "route")
    weights = ("stack", "bias?")

    def check(self, op: Op, widths: Sequence[int]) -> None:
        require(len(op.weights[0].shape) == 3, "the stack must be [experts, out, in]")
        require(all(it.shape == op.weights[0].shape[:2] for it in op.weights[1:]), "the bias must be [experts, out]")
        wanted = self.widths(widths[1] // 2, *op.weights[0].shape[1:])
        require((widths[0], op.width) == wanted, f"x and the result need widths {list(wanted)}")

    def widths(self, top: int, rows: int, columns: int) -> tuple[int, int]:
        """Of x and of the result."""
        raise NotImplementedError

    def bytes_read(self, op: Op, weight_bytes: int, rows: int, experts: float) -> int:
        return round(weight_bytes * experts / op.weights[0].shape[0])


class ExpertLinear(ExpertProduct):
    """Each chosen expert's product with x, end to end."""

    kind = "expert_linear"

    def widths(self, top: int, rows: int, columns: int) -> tuple[int, int]:
        return columns, top * rows

    def beyond_kernel(self, op: Op) -> str | None:
        count, rows, _ = op.weights[0].shape
        if (top := op.width // rows) > MOST_CHOSEN or count > MOST_EXPERTS:
            return f"the model chooses {top} of {count} experts; the kernel takes up to {MOST_CHOSEN} of {MOST_EXPERTS}"
        return None

    def forward(self, op: Op, site: Site, x: Tensor, route: Tensor, stack: Stack, bias: Tensor | None = None) -> Tensor:
        from adamk.graph.ops.expert_products import expert_linear

        return expert_linear(x, route, stack, bias)


class ExpertSum(ExpertProduct):
    """Takes a part of x for each chosen expert, multiplies it by that expert's matrix, and adds up by the weights."""

    kind = "expert_sum"

    def widths(self, top: int, rows: int, columns: int) -> tuple[int, int]:
        return top * columns, rows

    def forward(self, op: Op, site: Site, x: Tensor, route: Tensor, stack: Stack, bias: Tensor | None = None) -> Tensor:
        from adamk.graph.ops.expert_products import expert_sum

        return expert_sum(x, route, stack, bias)
