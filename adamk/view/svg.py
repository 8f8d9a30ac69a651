"""What the page's figures are made of. Lengths are in the units of the SVG's view box."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import floor, log10
from typing import Literal

WIDTH, LEFT, RIGHT = 1000, 130, 984
"""Names go left of LEFT, and bars between LEFT and RIGHT."""
LETTER = 7.0
"""A generous width for one letter of a label."""


@dataclass(frozen=True)
class Shape:
    outline: str
    """An SVG path."""
    style: str
    """CSS classes."""
    tip: str = ""


@dataclass(frozen=True)
class Label:
    x: float
    y: float
    text: str
    style: str = ""
    anchor: Literal["start", "middle", "end"] = "start"


@dataclass
class Figure:
    description: str
    height: float = 0
    shapes: list[Shape] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)

    def box(self, left: float, right: float, y: float, height: float, style: str, tip: str, *texts: str) -> None:
        """With the first of `texts` that fits inside."""
        self.shapes.append(Shape(rectangle(left, right, y, height), f"box {style}", tip))
        if text := fitting(right - left, *texts):
            self.labels.append(Label((left + right) / 2, y + height / 2, text, "inside", "middle"))

    def name(self, y: float, text: str) -> None:
        most = int((LEFT - 10) / LETTER)
        self.labels.append(Label(LEFT - 10, y, text if len(text) <= most else text[: most - 1] + "…", "", "end"))

    def line(self, x: float, top: float, bottom: float, style: str = "rule") -> None:
        self.shapes.append(Shape(f"M{x:.1f} {top:.1f}V{bottom:.1f}", style))

    def axis(self, scale: "Scale", y: float, unit: float, name: str) -> None:
        """Closes the figure. `unit` is the size of one `name`."""
        self.shapes.append(Shape(f"M{LEFT} {y:.1f}H{RIGHT}", "rule"))
        for tick in _ticks(scale.span / unit):
            x = scale.x(scale.start + tick * unit)
            self.line(x, y, y + 4)
            self.labels.append(Label(x, y + 14, f"{tick:g}", "muted", "middle"))
        self.labels.append(Label(LEFT - 10, y + 14, name, "muted", "end"))
        self.height = y + 26


@dataclass(frozen=True)
class Scale:
    start: float
    span: float

    def x(self, value: float) -> float:
        """Values off the scale land on its ends."""
        return LEFT + (RIGHT - LEFT) * min(max((value - self.start) / (self.span or 1), 0), 1)


def rectangle(left: float, right: float, y: float, height: float) -> str:
    return f"M{left:.1f} {y:.1f}H{right:.1f}V{y + height:.1f}H{left:.1f}z"


def fitting(width: float, *texts: str) -> str | None:
    return next((text for text in texts if len(text) * LETTER + 4 <= width), None)


def spread_out(texts: Sequence[str], middles: Sequence[float]) -> list[float]:
    """Where to centre a line of labels: at `middles`, or as near as they can be without touching."""
    halves = [len(text) * LETTER / 2 + 3 for text in texts]
    places, edge = [], 0.0
    for half, middle in zip(halves, middles, strict=True):
        places.append(max(middle, edge + half))
        edge = places[-1] + half
    edge = WIDTH
    for index in reversed(range(len(places))):
        places[index] = min(places[index], edge - halves[index])
        edge = places[index] - halves[index]
    return places


def _ticks(span: float) -> Iterator[float]:
    """Round numbers from 0, ten at most."""
    if span > 0:
        power = 10.0 ** floor(log10(span / 10))
        gap = next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) < 10)
        yield from (index * gap for index in range(int(span / gap) + 1))
