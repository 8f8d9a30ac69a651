"""The pattern of rope: x * cos + partner(x) * sin, where the tables follow from the position."""

import torch
from torch.fx import Node

from adamk.capture.frequencies import Frequencies
from adamk.capture.trace import Match, NearMiss, Trace, either_way, shape_of
from adamk.capture.view import view_of

TOLERANCE = 1e-5
"""Relative. transformers blends scaled frequencies in float32, which costs a few of its 6e-8 steps times the factor."""


def rope(trace: Trace, node: Node) -> Match | NearMiss | None:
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
    if partners.numbers.equal(torch.cat([-high, low], dim=-1)):
        for each in trace.ropes:
            frequencies, scale = each.turns(head_dim)
            positions = {0, 1, 2, 97, 5003, max(each.max_positions - 1, 0)}
            if all(_tables_agree(trace, cos, sin, position, frequencies, scale) for position in positions):
                return Match("rope", (x,), attrs=each.attrs(head_dim))
        return NearMiss("rope with angles that rope_parameters does not describe", (x,))
    if partners.numbers.equal(torch.stack([-odd, even], dim=-1).flatten(-2)):
        return NearMiss("interleaved rope", (x,))
    return None


def _tables_agree(trace: Trace, cos: Node, sin: Node, position: int, frequencies: Frequencies, scale: float) -> bool:
    """At position 1 the sine of a slow pair is its frequency, so a relative tolerance tests even the slowest."""
    angles = position * torch.tensor(frequencies * 2, dtype=torch.float64)
    for table, wanted in ((cos, angles.cos()), (sin, angles.sin())):
        found = trace.evaluate(table, position)
        allowed = TOLERANCE * scale * (angles + wanted.abs())
        if found.shape[-1:] != angles.shape or not ((found - scale * wanted).abs() <= allowed).all():
            return False
    return True
