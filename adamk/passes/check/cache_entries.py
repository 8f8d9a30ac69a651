"""The KV cache: each new entry is written once, none is read in the same launch, and every head sees all in view.

A launch reads only what earlier ones wrote. That is why the loaders may fetch cached tokens without waiting. A tree's
rows get their ancestors' keys and values by hand-over, and the launch refuses a slot among the cached tokens.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self

from adamk.graph.op import require
from adamk.ir.layout import TILE_TOKENS, ceil_div
from adamk.ir.schedule import AttendPhase, Schedule


@dataclass(frozen=True)
class Unit:
    """One item of attention, as kernels/ops/attention_unit.cuh numbers them."""

    rows: range
    kv_head: int
    heads: range
    split: int
    splits: int
    leads: bool
    """Whether its heads are the first of their KV head."""
    interleaved: bool
    """Whether tiles are dealt to the splits in turn, as in a tree's kernel. Otherwise each split has a run of them."""

    @classmethod
    def of(cls, phase: AttendPhase, number: int, batch: int) -> Self:
        stage, tiling = phase.stage, phase.tiling
        number, split = divmod(number, tiling.splits)
        number, head_set = divmod(number, phase.head_sets)
        row_set, kv_head = divmod(number, stage.kv_heads)
        rows = range(batch)[row_set * tiling.unit_rows :][: tiling.unit_rows]
        first = kv_head * stage.group + head_set * tiling.unit_heads
        heads = range(first, min(first + tiling.unit_heads, (kv_head + 1) * stage.group))
        return cls(rows, kv_head, heads, split, tiling.splits, head_set == 0, tiling.takes_trees)

    @property
    def has_new_token(self) -> bool:
        return self.split == self.splits - 1

    @property
    def writes(self) -> bool:
        """The new key and value of each row that is not idle."""
        return self.has_new_token and self.leads

    def tiles(self, length: int, window: int, ancestors: int = 0) -> range:
        """Those that it needs for a row from the cache, whose tokens end before the row's first ancestor."""
        new = max(length, 1) - 1
        first, end = (max(new + 1 - window, 0) if window else 0) // TILE_TOKENS, ceil_div(new - ancestors, TILE_TOKENS)
        if self.interleaved:
            return range(first + (self.split - first) % self.splits, end, self.splits)
        count = new // TILE_TOKENS + 1 - first
        return range(*(min(first + count * split // self.splits, end) for split in (self.split, self.split + 1)))


def check_cache(schedule: Schedule) -> None:
    for phase in schedule.phases:
        if isinstance(phase, AttendPhase):
            units = [
                Unit.of(phase, number, schedule.batch) for span in pairwise(phase.bounds) for number in range(*span)
            ]
            wanted = {(row, head): 1 for row in range(schedule.batch) for head in range(phase.stage.kv_heads)}
            once = Counter((row, unit.kv_head) for unit in units if unit.writes for row in unit.rows) == wanted
            require(once, f"{phase.stage.name} does not add each row's key and value to the cache exactly once")
            for window in set(phase.stage.windows):
                for length in {1, min(TILE_TOKENS + 1, schedule.context), schedule.context}:
                    for ancestors in {0, (min(schedule.batch, length) - 1) * schedule.takes_trees}:
                        _check_view(phase, units, length, window, ancestors)


def _check_view(phase: AttendPhase, units: list[Unit], length: int, window: int, ancestors: int) -> None:
    spans = defaultdict(list)
    for unit in units:
        spans[unit.rows, unit.heads].append(unit.tiles(length, window, ancestors))
    oldest = max(length - window, 0) if window else 0
    in_view = list(range(oldest // TILE_TOKENS, ceil_div(length - 1 - ancestors, TILE_TOKENS)))
    for own in set(map(tuple, spans.values())):
        covered = sorted(chain(*own)) == in_view
        require(covered, f"the splits of {phase.stage.name} do not read each cached token in view exactly once")
