"""The KV cache: each new entry is written once, none is read in the same launch, and every head sees all in view.

A launch reads only what earlier ones wrote. That is why the loaders may fetch cached tokens without waiting. A tree's
rows get their ancestors' keys and values by hand-over, and the launch refuses a slot among the cached tokens.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from adamk.graph.op import require
from adamk.ir.layout import TILE_TOKENS
from adamk.ir.schedule import AttendPhase, Schedule


@dataclass(frozen=True)
class Unit:
    """One item of attention, as kernels/ops/attention.cuh numbers them."""

    row: int
    kv_head: int
    heads: range
    split: int
    splits: int
    leads: bool
    """Whether its heads are the first of their KV head."""

    @classmethod
    def of(cls, phase: AttendPhase, number: int) -> Self:
        stage, tiling = phase.stage, phase.tiling
        number, split = divmod(number, tiling.splits)
        number, head_set = divmod(number, phase.head_sets)
        row, kv_head = divmod(number, stage.kv_heads)
        first = kv_head * stage.group + head_set * tiling.unit_heads
        heads = range(first, min(first + tiling.unit_heads, (kv_head + 1) * stage.group))
        return cls(row, kv_head, heads, split, tiling.splits, head_set == 0)

    @property
    def has_new_token(self) -> bool:
        return self.split == self.splits - 1

    @property
    def writes(self) -> bool:
        """The new token's key and value, unless its row is idle."""
        return self.has_new_token and self.leads

    def reads(self, length: int, window: int, ancestors: int = 0, later: int = 0) -> range:
        """The positions that it loads, in whole tiles as far as the first that is a row of the step."""
        new = max(length, 1) - 1
        first = (max(new + 1 - window, 0) if window else 0) // TILE_TOKENS
        count = (new + later) // TILE_TOKENS + 1 - first
        begin, end = (TILE_TOKENS * (first + count * split // self.splits) for split in (self.split, self.split + 1))
        return range(min(begin, new - ancestors), min(end, new - ancestors))


def check_cache(schedule: Schedule) -> None:
    for phase in schedule.phases:
        if isinstance(phase, AttendPhase):
            units = [Unit.of(phase, number) for span in pairwise(phase.bounds) for number in range(*span)]
            wanted = {(row, head): 1 for row in range(schedule.batch) for head in range(phase.stage.kv_heads)}
            once = Counter((unit.row, unit.kv_head) for unit in units if unit.writes) == wanted
            require(once, f"{phase.stage.name} does not add each row's key and value to the cache exactly once")
            for window in set(phase.stage.windows):
                for length in {1, min(TILE_TOKENS + 1, schedule.context), schedule.context}:
                    for ancestors in {0, (min(schedule.batch, length) - 1) * schedule.takes_trees}:
                        for later in {0, (schedule.batch - 1 - ancestors) * bool(phase.stage.bidirectional)}:
                            _check_view(phase, units, length, window, ancestors, later)


def _check_view(phase: AttendPhase, units: list[Unit], length: int, window: int, ancestors: int, later: int) -> None:
    spans = defaultdict(list)
    for unit in units:
        spans[unit.row, unit.heads].append(unit.reads(length, window, ancestors, later))
    oldest = max(length - window, 0) if window else 0
    for own in spans.values():
        joined = all(one.stop == other.start for one, other in pairwise(own))
        covered = joined and own[0].start <= oldest and own[-1].stop == length - 1 - ancestors
        require(covered, f"the splits of {phase.stage.name} do not read each cached token in view exactly once")
