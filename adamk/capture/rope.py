"""The patterns of the ops that follow the position. Rope is x * cos + partner(x) * sin, with tables of the position."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch.fx import Node

from adamk.capture.frequencies import Frequencies
from adamk.capture.trace import Match, NearMiss, Trace, bare, beside, call, either_way, name_of, shape_of
from adamk.capture.view import is_plain, numbered, view_of

TOLERANCE = 1e-5
"""Relative. transformers blends scaled frequencies in float32, which costs a few of its 6e-8 steps times the factor."""


def rope(trace: Trace, node: Node) -> Match | NearMiss | None:
    match call(node):
        case ("cat", [Node() as turned, Node() as passed], axis) if axis in (-1, len(shape_of(node)) - 1):
            return _in_halves(trace, turned, passed) or _partial(trace, bare(turned), passed)
    return _whole(trace, node)


def _in_halves(trace: Trace, first: Node, second: Node) -> Match | NearMiss | None:
    """low * cos - high * sin, and then high * cos + low * sin, with tables for half a head."""

    def factors(product: Any) -> tuple[Any, Any] | None:
        ways = either_way(product, "mul")
        return next(((x, table) for x, table in ways if trace.is_activation(x) and trace.is_table(table)), None)

    match call(first):
        case ("sub", straight, crossed, 1) if (left := factors(straight)) and (right := factors(crossed)):
            (low, cos), (high, sin) = left, right
            turns = any((factors(a), factors(b)) == ((high, cos), (low, sin)) for a, b in either_way(second, "add"))
            if turns and shape_of(low) == shape_of(first) and (x := _halved(low, high)):
                return _with_angles(trace, x, cos, sin, lambda pairs: pairs, {})
    return None


def _halved(low: Node, high: Node) -> Node | None:
    """What these are the two halves of."""
    match call(low), call(high):
        case ("getitem", halves, 0), ("getitem", same, 1) if halves is same and shape_of(low) == shape_of(high):
            x, parts = cast(Node, bare(halves.args[0])), (view_of(low), view_of(high))
            whole = torch.cat([it.numbers for it in parts], dim=-1).equal(view_of(x).numbers)
            return x if whole and parts[0].root is view_of(x).root else None
    return None


def _partial(trace: Trace, turned: Node, passed: Node) -> Match | NearMiss | None:
    """A head's first columns turned, and then its others as they were."""
    found, rest, heads = _whole(trace, turned), view_of(passed), bare(passed)
    while name_of(heads) in ("chunk", "getitem", "narrow", "slice", "split", "split_with_sizes"):
        heads = bare(heads.args[0])
        if is_plain(heads) and shape_of(heads)[-1] > shape_of(passed)[-1]:
            break
    if found is None or (start := view_of(found.inputs[0])).root is not rest.root:
        return None
    if not torch.cat([start.numbers, rest.numbers], dim=-1).equal(view_of(heads).numbers):
        return None
    if isinstance(found, NearMiss):
        return NearMiss(found.name, (heads,))
    sizes = {"head_dim": shape_of(heads)[-1], "turned": shape_of(turned)[-1]}
    return Match("rope", (heads,), attrs={**found.attrs, **sizes})


def _whole(trace: Trace, node: Node) -> Match | NearMiss | None:
    for straight, crossed in either_way(node, "add"):
        for x, cos in either_way(straight, "mul"):
            for partner, sin in either_way(crossed, "mul"):
                if (
                    trace.is_activation(x)
                    and trace.is_activation(partner)
                    and trace.is_table(cos)
                    and trace.is_table(sin)
                ):
                    found = _rotation(trace, x, partner, cos, sin) if shape_of(x) == shape_of(node) else None
                    if found:
                        return found
    return None


def _rotation(trace: Trace, x: Node, partner: Node, cos: Node, sin: Node) -> Match | NearMiss | None:
    columns, partners = view_of(x), view_of(partner)
    head_dim = shape_of(x)[-1]
    if columns.root is not partners.root or head_dim % 2:
        return None
    low, high = columns.numbers.chunk(2, dim=-1)
    even, odd = columns.numbers[..., 0::2], columns.numbers[..., 1::2]
    interleaved = not partners.numbers.equal(torch.cat([-high, low], dim=-1))
    if interleaved and not partners.numbers.equal(torch.stack([-odd, even], dim=-1).flatten(-2)):
        return None
    if interleaved:
        return _with_angles(
            trace, x, cos, sin, lambda pairs: tuple(it for it in pairs for _ in "ab"), {"interleaved": 1}
        )
    return _with_angles(trace, x, cos, sin, lambda pairs: pairs * 2, {})


def _with_angles(
    trace: Trace, x: Node, cos: Node, sin: Node, spread: Callable[[Frequencies], Frequencies], attrs: Mapping[str, int]
) -> Match | NearMiss:
    """`spread` gives the frequency of each of the tables' columns from those of the pairs."""
    head_dim = shape_of(x)[-1]
    for each in trace.ropes or ():
        frequencies, scale = each.turns(head_dim)
        by_column = spread(frequencies)
        positions = {0, 1, 2, 97, 5003, max(each.max_positions - 1, 0)}
        if all(_tables_agree(trace, cos, sin, position, by_column, scale) for position in positions):
            return Match("rope", (x,), attrs={**each.attrs(head_dim), **attrs})
    angles = "that rope_parameters does not describe" if trace.ropes is not None else "of another rope_type"
    return NearMiss(f"rope with angles {angles}", (x,))


def _tables_agree(trace: Trace, cos: Node, sin: Node, position: int, frequencies: Frequencies, scale: float) -> bool:
    """At position 1 the sine of a slow pair is its frequency, so a relative tolerance tests even the slowest."""
    angles = position * torch.tensor(frequencies, dtype=torch.float64)
    for table, wanted in ((cos, angles.cos()), (sin, angles.sin())):
        found = trace.evaluate(table, position)
        allowed = TOLERANCE * scale * (angles + wanted.abs())
        if found.shape[-1:] != angles.shape or not ((found - scale * wanted).abs() <= allowed).all():
            return False
    return True


def position_scale(trace: Trace, node: Node) -> Match | None:
    """x * (1 + growth * log(1 + floor(position / period)))"""
    for x, factor in either_way(node, "mul"):
        if trace.is_activation(x) and trace.is_table(factor) and numbered(factor).numel() == 1:
            for grown, growth in either_way(beside(view_of(factor).root, "add", 1), "mul"):
                match call(grown), trace.number(growth):
                    case ("log", periods), float() as number if period := _period(trace, beside(periods, "add", 1)):
                        return Match("position_scale", (x,), attrs={"growth": number, "period": period})
    return None


def _period(trace: Trace, periods: Node | None) -> int | None:
    match call(periods):
        case ("floor", quotient):
            match call(quotient):
                case ("div", Node() as position, int() as period) if view_of(position).root is trace.position:
                    return period if view_of(position).whole else None
    return None
