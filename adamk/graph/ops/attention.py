"""Attention, and the ops that tell it the positions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from adamk.graph.codecs.fp8_cache import Fp8Cache
from adamk.graph.op import Attr, Definition, DeviceCode, Op, PagedState, Site, Weight, require
from adamk.spec import MOST_ROWS

if TYPE_CHECKING:
    from torch import Tensor

LARGEST_WHOLE_HEAD, HEAD_PART, LARGEST_HEAD = 256, 128, 512
"""A warp holds a head whole up to the first size. A larger one passes through its registers in parts."""


class Positional(Definition):
    """What it does to a head depends on the token's position."""

    on_heads = True


class Rope(Positional):
    """Turns columns i and i + head_dim / 2 of each head by position * frequencies[i], and multiplies by `scale`.

    With `turned`, that many columns at the start of a head stand for the head, and the others pass unchanged. With
    `interleaved`, the pairs are columns 2 i and 2 i + 1.

    The angle is a float32 product, in radians. Where layers differ, `frequencies` has several tables end to end, and
    `tables` has each layer's number among them. With `short_context` (longrope), every position of a sequence that is
    longer than that turns by `long_frequencies`, so a sequence that outgrows it must be prefilled again.
    """

    kind = "rope"
    attrs = (
        Attr("head_dim", int),
        Attr("frequencies", float, "many"),
        Attr("scale", float),
        Attr("tables", int, "per layer", optional=True),
        Attr("long_frequencies", float, "many", optional=True),
        Attr("short_context", int, optional=True),
        Attr("turned", int, optional=True),
        Attr("interleaved", int, optional=True),
    )

    @staticmethod
    def pairing(op: Op) -> tuple[int, int]:
        """How many of a head's columns are turned, and how far apart the two of a pair lie."""
        turned = op.attrs.get("turned", op.attrs["head_dim"])
        return turned, 1 if op.attrs.get("interleaved") else turned // 2

    @staticmethod
    def frequencies(op: Op, layer: int, length: int) -> tuple[float, ...]:
        """One layer's table, for a sequence of `length` tokens."""
        size = Rope.pairing(op)[0] // 2
        first = op.attrs["tables"][layer] * size if "tables" in op.attrs else 0
        name = "long_frequencies" if length > op.attrs.get("short_context", length) else "frequencies"
        return tuple(op.attrs[name][first : first + size])

    def check(self, op: Op, widths: Sequence[int]) -> None:
        super().check(op, widths)
        head_dim, tables, count = op.attrs["head_dim"], op.attrs.get("tables", (0,)), len(op.attrs["frequencies"])
        require(head_dim > 0 and op.width % head_dim == 0, f"head_dim {head_dim} does not divide width {op.width}")
        require(min(tables) >= 0, "tables are numbered from 0")
        turned, _ = self.pairing(op)
        require(0 < turned <= head_dim and turned % 2 == 0, f"{turned} of a head's columns cannot be turned in pairs")
        require(2 * count == turned * (max(tables) + 1), "there must be one frequency for each two columns of a head")
        paired = len(op.attrs.get("long_frequencies", ())) == count * ("short_context" in op.attrs)
        require(paired, "short_context and a long frequency for each frequency go together")

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        return self.turn(op, x, *site.rotation(op, x.dtype))

    @staticmethod
    def turn(op: Op, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The tables end in an axis with a number for each pair."""
        import torch

        turned, distance = Rope.pairing(op)
        heads = x.reshape(len(x), -1, op.attrs["head_dim"])
        a, b = torch.unflatten(heads[..., :turned], -1, (-1, 2, distance)).unbind(-2)
        cos, sin = (torch.unflatten(table, -1, (-1, distance)) for table in (cos, sin))
        pairs = torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-2).flatten(2)
        return (torch.cat((pairs, heads[..., turned:]), dim=-1) if turned < heads.shape[-1] else pairs).flatten(1)

    def reach(self, op: Op) -> int:
        return int(op.attrs["head_dim"])

    def device_name(self, op: Op) -> str:
        return "rope" if self.pairing(op) == (op.attrs["head_dim"], op.attrs["head_dim"] // 2) else "paired_rope"

    def device_arguments(self, op: Op, code: DeviceCode) -> list[str]:
        table = code.table(tuple(map(float, op.attrs["frequencies"])))
        if "short_context" in op.attrs:
            long = code.table(tuple(map(float, op.attrs["long_frequencies"])))
            table = f"({code.length} > {op.attrs['short_context']} ? {long} : {table})"
        if "tables" in op.attrs:
            table += f" + {code.table(op.attrs['tables'])}[{code.layer}] * {self.pairing(op)[0] // 2}"
        pairing = ["Pairing{{{}, {}}}".format(*self.pairing(op))] * (self.device_name(op) != self.kind)
        return [table, code.real(op.attrs["scale"]), code.position, *pairing]


class PositionScale(Positional):
    """Multiplies by 1 + growth * ln(1 + position // period), which keeps attention sharp in a long context."""

    kind = "position_scale"
    attrs = (Attr("growth", float), Attr("period", int))

    @staticmethod
    def factors(op: Op, positions: Tensor) -> Tensor:
        """In float32."""
        factors: Tensor = 1 + op.attrs["growth"] * (1 + positions // op.attrs["period"]).float().log()
        return factors

    def check(self, op: Op, widths: Sequence[int]) -> None:
        super().check(op, widths)
        require(op.attrs["period"] > 0, "period must be positive")

    def forward(self, op: Op, site: Site, x: Tensor) -> Tensor:
        return x * self.factors(op, site.positions)[:, None].to(x.dtype)

    def device_arguments(self, op: Op, code: DeviceCode) -> list[str]:
        return [f"position_factor({code.real(op.attrs['growth'])}, {op.attrs['period']}, {code.position})"]


class Attention(Definition):
    """Causal, over its layer's state. With `cap`, a scaled score s becomes cap * tanh(s / cap).

    In a layer that is `bidirectional`, a row also sees the later rows that its step names, as a block draft's do.
    With `key_scales` and `value_scales`, the state is FP8, and a token sees even its own key and value as stored.
    A head's sink is one more score in its softmax, neither scaled nor capped, whose value is 0.
    """

    kind = "attention"
    inputs: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    weights = ("sinks?",)
    attrs: ClassVar[tuple[Attr, ...]] = (
        Attr("heads", int),
        Attr("kv_heads", int),
        Attr("head_dim", int),
        Attr("scale", float),
        Attr("windows", int, "per layer"),
        Attr("cap", float, optional=True),
        Attr("bidirectional", int, "per layer", optional=True),
        Attr("key_scales", float, "per layer", optional=True),
        Attr("value_scales", float, "per layer", optional=True),
    )

    def head_sizes(self, op: Op) -> tuple[int, int, int]:
        """Of the first three inputs, to whose heads it can apply other ops."""
        return (op.attrs["head_dim"],) * 3

    def check(self, op: Op, widths: Sequence[int]) -> None:
        heads, kv_heads, head_dim = (op.attrs[name] for name in ("heads", "kv_heads", "head_dim"))
        require(min(heads, kv_heads, head_dim) > 0, "heads, kv_heads and head_dim must be positive")
        require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads evenly")
        wanted = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim, heads * head_dim]
        require([*widths, op.width] == wanted, f"q, k, v and the result must have widths {wanted}")
        require(all(it.shape == (heads,) for it in op.weights), f"the sinks must be [{heads}]")
        require(min(op.attrs["windows"]) >= 0, "a window must not be negative")
        require(op.attrs.get("cap", 1) > 0, "cap must be positive")
        require(("key_scales" in op.attrs) == ("value_scales" in op.attrs), "keys and values have scales together")
        require(min((1, *op.attrs.get("key_scales", ()), *op.attrs.get("value_scales", ()))) > 0, "a scale is positive")
        for both_ways, window in zip(op.attrs.get("bidirectional", ()), op.attrs["windows"], strict=False):
            require(both_ways in (0, 1), "bidirectional must be 0 or 1")
            require(not both_ways or not 0 < window < MOST_ROWS, f"a bidirectional window must hold {MOST_ROWS} rows")

    def beyond_kernel(self, op: Op) -> str | None:
        size = op.attrs["head_dim"]
        if size % (HEAD_PART if size > LARGEST_WHOLE_HEAD else 16) or size > LARGEST_HEAD:
            return (
                f"head_dim is {size}; the kernel needs a multiple of 16, up to {LARGEST_WHOLE_HEAD}, "
                f"or of {HEAD_PART}, up to {LARGEST_HEAD}"
            )
        return None

    def forward(self, op: Op, site: Site, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        q, k, v = (x.reshape(len(x), -1, op.attrs["head_dim"]) for x in (q, k, v))
        return site.attend(op, q, k, v, sinks).flatten(1)

    def state(self, op: Op, layer: int) -> PagedState:
        attrs, fp8 = op.attrs, None
        if "key_scales" in attrs:
            fp8 = Fp8Cache(attrs["key_scales"][layer]), Fp8Cache(attrs["value_scales"][layer])
        return PagedState(attrs["kv_heads"], attrs["head_dim"], attrs["windows"][layer], fp8)

    def reach(self, op: Op) -> int:
        return int(op.attrs["head_dim"])

    def input_parts(self, op: Op, parts: int) -> Sequence[int]:
        """With fewer KV heads than cards, neighbouring cards have the same one."""
        heads, kv_heads = op.attrs["heads"], op.attrs["kv_heads"]
        require(heads % parts == 0, f"the model's {heads} attention heads do not divide among {parts} cards")
        even = kv_heads % parts == 0 or parts % kv_heads == 0
        require(even, f"the model's {kv_heads} KV heads can be neither divided among {parts} cards nor copied evenly")
        return parts, min(kv_heads, parts), min(kv_heads, parts)

    def attrs_of_part(self, op: Op, input_parts: Sequence[int]) -> Mapping[str, Any]:
        heads, kv_heads = op.attrs["heads"] // input_parts[0], op.attrs["kv_heads"] // input_parts[1]
        return {**op.attrs, "heads": heads, "kv_heads": kv_heads}

    def weight_runs(self, op: Op, input_parts: Sequence[int]) -> Mapping[Weight, Sequence[tuple[int, int]]]:
        """Each head has its sink."""
        return {sinks: [(op.attrs["heads"], input_parts[0])] for sinks in op.weights}

    def flops(self, op: Op, layer: int, tokens: int, experts: float) -> int:
        seen = self.state(op, layer).tokens_in_view(tokens)
        return 4 * op.width * (seen * (seen + 1) // 2 + (tokens - seen) * seen)
