"""Norms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from adamk.graph.op import Attr, Definition, DeviceCode, Op, Site, Weight, require

if TYPE_CHECKING:
    from torch import Tensor

_MOST_GROUPS = 8


class Norm(Definition):
    """Its first weight is a gain, as wide as its reach. Over a whole value, it can be a stage of its own."""

    def reach(self, op: Op) -> int:
        return op.weights[0].shape[0]

    def check(self, op: Op, widths: Sequence[int]) -> None:
        super().check(op, widths)
        gain = op.weights[0].shape
        require(len(gain) == 1 and op.width % gain[0] == 0, f"a gain of {list(gain)} does not divide width {op.width}")
        require(op.attrs["eps"] >= 0, "eps must not be negative")


class RmsNorm(Norm):
    """Each run of as many columns as the gain has is normed apart. `offset` is added to the gain."""

    kind = "rms_norm"
    weights = ("gain",)
    attrs = (Attr("eps", float), Attr("offset", float, optional=True))
    on_heads = True

    def forward(self, op: Op, site: Site, x: Tensor, gain: Tensor) -> Tensor:
        runs = x.reshape(len(x), -1, len(gain)).float()
        normed = runs * (runs.pow(2).mean(-1, keepdim=True) + float(op.attrs["eps"])).rsqrt()
        if "offset" in op.attrs:  # In 16 bits the sum would lose most of a small gain.
            return (normed * gain.float().add(op.attrs["offset"])).to(x.dtype).flatten(1)
        return (gain * normed.to(x.dtype)).flatten(1)


class GroupRmsNorm(Norm):
    """Each of `groups` equal parts is normed apart, and every column has a gain of its own."""

    kind = "group_rms_norm"
    weights = ("gain",)
    attrs = (Attr("eps", float), Attr("groups", int))

    def check(self, op: Op, widths: Sequence[int]) -> None:
        super().check(op, widths)
        require(self.reach(op) == op.width, f"the gain must be [{op.width}]")
        require(op.attrs["groups"] > 0 and op.width % op.attrs["groups"] == 0, "the groups must divide the width")

    def beyond_kernel(self, op: Op) -> str | None:
        if (groups := op.attrs["groups"]) > _MOST_GROUPS or op.width % (4 * groups):
            return (
                f"{op.weights[0].name} is in {groups} groups of {op.width // groups}; the kernel takes up to "
                f"{_MOST_GROUPS}, of a multiple of 4 columns"
            )
        return None

    def forward(self, op: Op, site: Site, x: Tensor, gain: Tensor) -> Tensor:
        runs = x.reshape(len(x), op.attrs["groups"], -1).float()
        normed = runs * (runs.pow(2).mean(-1, keepdim=True) + float(op.attrs["eps"])).rsqrt()
        return gain * normed.to(x.dtype).flatten(1)

    def input_parts(self, op: Op, parts: int) -> Sequence[int]:
        groups = op.attrs["groups"]
        require(groups % parts == 0, f"the {groups} groups of `{op.output}` do not divide among {parts} cards")
        return [parts]

    def attrs_of_part(self, op: Op, input_parts: Sequence[int]) -> Mapping[str, Any]:
        return {**op.attrs, "groups": op.attrs["groups"] // input_parts[0]}

    def weight_runs(self, op: Op, input_parts: Sequence[int]) -> Mapping[Weight, Sequence[tuple[int, int]]]:
        return {op.weights[0]: [(op.width, input_parts[0])]}

    def device_arguments(self, op: Op, code: DeviceCode) -> list[str]:
        return [code.weight(op.weights[0]), code.real(op.attrs["eps"]), str(op.attrs["groups"])]


class PlainRmsNorm(Definition):
    """An RMS norm without a gain, of each head of `size` columns."""

    kind = "plain_rms_norm"
    attrs = (Attr("size", int), Attr("eps", float))
    on_heads = True

    def check(self, op: Op, widths: Sequence[int]) -> None:
        super().check(op, widths)
        size = op.attrs["size"]
        require(size > 0 and op.width % size == 0, f"a size of {size} does not divide width {op.width}")
        require(op.attrs["eps"] >= 0, "eps must not be negative")

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        runs = x.reshape(len(x), -1, op.attrs["size"]).float()
        return (runs * (runs.pow(2).mean(-1, keepdim=True) + float(op.attrs["eps"])).rsqrt()).to(x.dtype).flatten(1)

    def reach(self, op: Op) -> int:
        return int(op.attrs["size"])

    def device_arguments(self, op: Op, code: DeviceCode) -> list[str]:
        return [code.real(op.attrs["eps"])]


class LayerNorm(Norm):
    """`offset` is added to the gain."""

    kind = "layer_norm"
    weights = ("gain", "bias?")
    attrs = (Attr("eps", float), Attr("offset", float, optional=True))
    divisible = False

    def check(self, op: Op, widths: Sequence[int]) -> None:
        require(all(it.shape == (op.width,) for it in op.weights), f"the gain and the bias must be [{op.width}]")
        super().check(op, widths)

    def forward(self, op: Op, site: Site, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
        from torch.nn.functional import layer_norm

        gain = gain + op.attrs["offset"] if "offset" in op.attrs else gain
        return layer_norm(x, (op.width,), gain, bias, op.attrs["eps"])
