"""Deals a stage's work out to the SMs."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from adamk.ir.layout import AttentionTiling, ProjectionTiling, Tiling, ceil_div
from adamk.ir.schedule import (
    AttendPhase,
    EmbedPhase,
    JoinPhase,
    NormalisePhase,
    Phase,
    ProjectPhase,
    ReorderPhase,
    RoutePhase,
)
from adamk.ir.stages import Attention, Embedding, Normalise, Projection, Reorder, Route, Stage


def phases_of(stage: Stage, tiling: Tiling | None, batch: int, sms: int) -> tuple[Phase, ...]:
    if isinstance(stage, Embedding):
        return (EmbedPhase(stage, _spread(stage.op.width, sms)),)
    if isinstance(stage, Reorder):
        return (ReorderPhase(stage, _spread(stage.op.width, sms)),)
    if isinstance(stage, Projection) and isinstance(tiling, ProjectionTiling):
        return (ProjectPhase(stage, _spread(stage.outputs, sms, tiling.row_granule), tiling),)
    if isinstance(stage, Attention) and isinstance(tiling, AttentionTiling):
        units = batch * stage.kv_heads * ceil_div(stage.group, tiling.unit_heads) * tiling.splits
        attend = AttendPhase(stage, _spread(units, sms), tiling)
        if tiling.splits == 1:
            return (attend,)
        # Only SMs that attend join. An idle one would poll all through attention, and slow the rest.
        outputs = batch * stage.output.width
        return attend, JoinPhase(stage, tuple(outputs * bound // units for bound in attend.bounds), tiling.splits)
    if isinstance(stage, Normalise):
        return (NormalisePhase(stage, _within_rows(stage.width, batch, sms)),)
    if isinstance(stage, Route):
        return (RoutePhase(stage, _spread(sms, sms)),)
    raise TypeError(f"{type(tiling).__name__} does not tile {stage.name}")


def with_routes_placed(phases: Sequence[Phase]) -> tuple[Phase, ...]:
    """Only SMs with work in the experts route. Nothing would show when another was done with the scores."""
    shares = tuple(phase.bounds for phase in phases if isinstance(phase, ProjectPhase) and phase.stage.experts)
    return tuple(RoutePhase(s.stage, _one_where_busy(shares)) if isinstance(s, RoutePhase) else s for s in phases)


@cache
def _one_where_busy(shares: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    busy = (any(begin < end for begin, end in spans) for spans in zip(*map(pairwise, shares), strict=True))
    return tuple(accumulate(busy, initial=0))


def _within_rows(width: int, batch: int, sms: int) -> tuple[int, ...]:
    """Each SM has a part of one row, or where there are too few, whole rows."""
    if sms < batch:
        return _spread(batch * width, sms, width)
    starts = [row * width + start for row in range(batch) for start in _spread(width, sms // batch)[:-1]]
    return (*starts, *[batch * width] * (sms + 1 - len(starts)))


@cache
def _spread(items: int, sms: int, granule: int = 1) -> tuple[int, ...]:
    granules = ceil_div(items, granule)
    return tuple([min(granules * sm // sms * granule, items) for sm in range(sms + 1)])
