"""Other fusions and orders. A projection cut in two gathers twice, but one half's work can hide a hand-over."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from adamk.ir.stages import (
    Attention,
    Normalise,
    Projection,
    Recurrence,
    Route,
    Stage,
    projection_name,
    values_read,
    values_written,
)


def arrangements(stages: tuple[Stage, ...]) -> Iterator[tuple[Stage, ...]]:
    """`stages`, then each cut of one projection, with either half put off to any place before its first reader."""
    yield stages
    for index, stage in enumerate(stages):
        if not isinstance(stage, Projection) or stage.experts:
            continue
        for cut in range(1, len(stage.segments)):
            halves = [
                replace(stage, name=projection_name(segments) + stage.suffix, segments=segments)
                for segments in (stage.segments[:cut], stage.segments[cut:])
            ]
            for first, second in (halves, halves[::-1]):
                made = values_written(second)
                for place in range(index + 1, len(stages)):
                    yield (*stages[:index], first, *stages[index + 1 : place], second, *stages[place:])
                    if made & values_read(stages[place]) or stages[place].section != stage.section:
                        break


def interleaved(stages: Sequence[Stage]) -> list[Stage]:
    """One section's stages by their depth, so that where two branches run side by side, each hides the other's waits.

    At one depth, the branch of attention or of a route goes first: it is the longer. A norm goes last, since it
    takes no frames, and the loaders would stall behind its wait.
    """
    depths: dict[str, int] = {}
    for stage in stages:
        depth = 1 + max((depths.get(value, 0) for value in values_read(stage)), default=0)
        depths |= dict.fromkeys((*values_written(stage), f"[{stage.name}]"), depth)
    urgent: set[str] = set()
    for stage in reversed(stages):
        if isinstance(stage, Attention | Recurrence | Route) or values_written(stage) & urgent:
            urgent |= {*values_read(stage), f"[{stage.name}]"}

    def place(stage: Stage) -> tuple[int, bool, bool]:
        return depths[f"[{stage.name}]"], f"[{stage.name}]" not in urgent, isinstance(stage, Normalise)

    return sorted(stages, key=place)


def merged(blocks: Sequence[Sequence[Stage]]) -> list[Stage]:
    """One order that holds each block's. A stage that blocks have in common is there once, and so compiled once."""
    order: list[tuple[Stage, list[int]]] = []
    for block, stages in enumerate(blocks):
        place = 0
        for stage in stages:
            if (found := next((at for at in range(place, len(order)) if order[at][0] == stage), None)) is None:
                order.insert(found := place, (stage, []))
            order[found][1].append(block)
            place = found + 1
    marked = (stage if len(own) == len(blocks) else replace(stage, blocks=tuple(own)) for stage, own in order)
    return [replace(stage, name=stage.name + stage.suffix) for stage in marked]


def with_own_window(stage: Stage, pattern: Sequence[int]) -> Stage:
    """Where all of an attention stage's layers have one window, other blocks' windows must not count in its cost."""
    if isinstance(stage, Attention):
        own = {window for window, block in zip(stage.windows, pattern, strict=True) if stage.runs_in(block)}
        if len(own) == 1:
            return replace(stage, windows=(*own,) * len(pattern))
    return stage
