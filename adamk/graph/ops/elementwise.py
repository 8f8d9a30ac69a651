"""Ops on each number apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from adamk.graph.codecs import FLOAT32
from adamk.graph.op import Attr, Definition, DeviceCode, Op, Site, require

if TYPE_CHECKING:
    from torch import Tensor


class Elementwise(Definition):
    """It joins the epilogue of whatever gives its inputs, as `op_KIND` in kernels/ops/elementwise.cuh."""


class Add(Elementwise):
    kind = "add"
    inputs = ("a", "b")

    def forward(self, op: Op, site: Site, a: Tensor, b: Tensor) -> Tensor:
        return a + b


class Mul(Elementwise):
    kind = "mul"
    inputs = ("a", "b")

    def forward(self, op: Op, site: Site, a: Tensor, b: Tensor) -> Tensor:
        return a * b


class Scale(Elementwise):
    kind = "scale"
    attrs = (Attr("factor", float),)
    on_heads = True

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        return x * float(op.attrs["factor"])


class LearnedScale(Elementwise):
    """Multiplies by one number from the checkpoint."""

    kind = "learned_scale"
    weights = ("factor",)
    codec = FLOAT32

    def check(self, op: Op, widths: Sequence[int]) -> None:
        super().check(op, widths)
        require(op.weights[0].shape == (1,), "the factor must be [1]")

    def forward(self, op: Op, site: Site, x: Tensor, factor: Tensor) -> Tensor:
        return (x * factor).to(x.dtype)

    def device_arguments(self, op: Op, code: DeviceCode) -> list[str]:
        return [f"read_only<float>({code.weight(op.weights[0])})"]


class RowScale(Elementwise):
    """Multiplies all of a row by its one factor, as the gate of a shared expert does."""

    kind = "row_scale"
    inputs = ("factor", "x")
    divisible = False

    def check(self, op: Op, widths: Sequence[int]) -> None:
        require(list(widths) == [1, op.width], f"the factor and x must have widths {[1, op.width]}")

    def forward(self, op: Op, site: Site, factor: Tensor, x: Tensor) -> Tensor:
        return factor * x


class Sigmoid(Elementwise):
    kind = "sigmoid"

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        return x.sigmoid()


class Tanh(Elementwise):
    kind = "tanh"

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        return x.tanh()


class Silu(Elementwise):
    kind = "silu"

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        from torch.nn.functional import silu

        return silu(x)


class Gelu(Elementwise):
    kind = "gelu"

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        from torch.nn.functional import gelu

        return gelu(x)


class GeluTanh(Elementwise):
    kind = "gelu_tanh"

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        from torch.nn.functional import gelu

        return gelu(x, approximate="tanh")


class Relu2(Elementwise):
    """Squared ReLU."""

    kind = "relu2"

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        return x.relu().square()


class ClampedSwiglu(Elementwise):
    """(up + 1) * gate * sigmoid(alpha * gate), with the gate at most `limit`, and up within it on both sides."""

    kind = "clamped_swiglu"
    inputs = ("gate", "up")
    attrs = (Attr("alpha", float), Attr("limit", float))

    def forward(self, op: Op, site: Site, gate: Tensor, up: Tensor) -> Tensor:
        alpha, limit = float(op.attrs["alpha"]), float(op.attrs["limit"])
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + 1) * (gate * (gate * alpha).sigmoid())
