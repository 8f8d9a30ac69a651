"""A comparison as one HTML page, which loads nothing and runs no script."""

from collections.abc import Sequence
from math import ceil, floor, log10

from adamk.compiler.compare import Comparison, Offer
from adamk.view import wording
from adamk.view.page import environment
from adamk.view.svg import LEFT, LETTER, RIGHT, Figure, Label, Shape

MARK = '<meta name="generator" content="adamk compare">'
_STYLES = ("work", "finish", "wait", "input")
"""One for each format."""
_TOP, _BOTTOM, _RADIUS = 24, 340, 5


def render_comparison(comparison: Comparison) -> str:
    offers, slo = comparison.offers, comparison.deployment.slo
    styles = dict(zip(sorted({offer.format for offer in offers}), _STYLES, strict=False))
    plots = {wording.TIMES[key]: _plot(offers, key, slo.goals.get(key), styles) for key in ("tpot_ms", "ttft_ms")}
    return environment().get_template("comparison.html").render(comparison=comparison, plots=plots, styles=styles)


def _plot(offers: Sequence[Offer], key: str, goal_ms: float | None, styles: dict[str, str]) -> Figure:
    """Both scales are logarithmic. The cheapest offers are labelled, as far as there is room."""
    points = [(offer.option.per_card, max(getattr(offer.option, key), 1e-3)) for offer in offers]
    across = _marks([x for x, _ in points])
    up = _marks([y for _, y in points] + ([goal_ms] if goal_ms else []))

    def place(per_s: float, ms: float) -> tuple[float, float]:
        x, y = (log10(value / marks[0]) / log10(marks[-1] / marks[0]) for value, marks in ((per_s, across), (ms, up)))
        return LEFT + x * (RIGHT - LEFT), _BOTTOM - y * (_BOTTOM - _TOP)

    figure = Figure(f"The time for {wording.TIMES[key]} against the requests a second of each card", _BOTTOM + 48)
    figure.shapes.append(Shape(f"M{LEFT} {_TOP}V{_BOTTOM}H{RIGHT}", "rule"))
    figure.labels += [Label(place(mark, up[0])[0], _BOTTOM + 14, f"{mark:g}", "muted", "middle") for mark in across]
    figure.labels += [Label(LEFT - 10, place(across[0], mark)[1], f"{mark:g} ms", "muted", "end") for mark in up]
    figure.labels.append(Label((LEFT + RIGHT) / 2, _BOTTOM + 36, "requests a second, for each card", "muted", "middle"))
    if goal_ms:
        figure.shapes.append(Shape(f"M{LEFT} {(y := place(across[0], goal_ms)[1]):.1f}H{RIGHT}", "rule limit"))
        figure.labels.append(Label(LEFT + 6, y - 9, f"SLO: {goal_ms:g} ms", "muted"))
    places = [place(*point) for point in points]
    taken = [(x - _RADIUS, x + _RADIUS, y) for x, y in places]
    for offer, (x, y) in zip(offers, places, strict=True):
        arcs = "".join(f"a{_RADIUS} {_RADIUS} 0 1 0 {side * 2 * _RADIUS} 0" for side in (1, -1))
        tip = f"{' '.join(offer.overrides)}: {offer.option.replicas} replicas"
        figure.shapes.append(Shape(f"M{x - _RADIUS:.1f} {y:.1f}{arcs}", f"box {styles[offer.format]}", tip))
        text = f"{offer.option.count} x " * (offer.option.count > 1) + offer.gpu.name
        left, right = x + _RADIUS + 2, x + _RADIUS + 2 + LETTER * len(text)
        if right < RIGHT and not any(left < end and start < right and abs(y - at) < 11 for start, end, at in taken):
            figure.labels.append(Label(left, y, text))
            taken.append((left, right, y))
    return figure


def _marks(values: Sequence[float]) -> list[float]:
    """Round numbers, from one below the values to one above them."""
    least, most = min(values) / 1.05, max(values) * 1.05
    powers = range(floor(log10(least)), ceil(log10(most)) + 1)
    marks = [float(f"{digit}e{power}") for power in powers for digit in ((1, 2, 5) if len(powers) < 6 else (1,))]
    first, last = max(it for it in marks if it <= least), min(it for it in marks if it >= most)
    return [mark for mark in marks if first <= mark <= last]
