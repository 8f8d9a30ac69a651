"""The choices that make one schedule differ from another, and the operator's pins on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from adamk.errors import InputError


@dataclass(frozen=True)
class Choice:
    allowed: Sequence[int]
    """What a pin may say."""
    searched: Sequence[int]
    """What is tried without one."""


CHOICES = {
    "page_bytes": Choice(range(4096, 65537, 1024), (16384, 24576, 32768, 8192)),
    "pages": Choice(range(2, 33), range(2, 17)),
    "in_flight": Choice(range(1, 33), range(2, 7)),
    "prefetch_pages": Choice(range(33), (0, 4, 8)),
    "pause_cycles": Choice(range(4001), (500, 250, 800)),
    "consumer_warps": Choice((4, 8), (8, 4)),
    "loader_warps": Choice(range(1, 5), range(1, 5)),
    "arrangement": Choice(range(64), ()),
    "tile_rows": Choice((8, 16, 32), (8, 16, 32)),
    "chunk_columns": Choice(range(256, 2**20, 256), ()),
    "block_rows": Choice(range(8, 257, 8), ()),
    "whole_tiles": Choice((0, 1), (0, 1)),
    "counted": Choice((0, 1), (0, 1)),
    "direct": Choice((0, 1), (0, 1)),
    "bulk_inputs": Choice((0, 1), (0, 1)),
    "warpgroups": Choice((0, 1), (0, 1)),
    "digits": Choice((0, 1), (1, 0)),
    "full_tiles": Choice((0, 1), (0, 1)),
    "batch_splits": Choice((1, 2, 4), (1, 2, 4)),
    "column_splits": Choice((1, 2, 3, 4), (1, 2, 3)),
    "chunk_buffers": Choice(range(2, 9), (2, 3, 4)),
    "attention_heads": Choice(range(1, 9), range(1, 9)),
    "attention_rows": Choice((1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16, 32)),
    "attention_splits": Choice(range(1, 33), (1, 2, 3, 4, 5, 6, 8, 11, 16, 22, 32)),
    "run_ahead": Choice((0, 1), (1,)),
    "page_reuse": Choice((0, 1), (1,)),
}
"""docs/tuning.md says what each means."""

MOST_FEEDER_WARPS = 4
"""Loaders and the prefetcher together. One more would cost every thread a quarter of its registers."""


class Pins:
    """`search.pin`, checked."""

    def __init__(self, pinned: Mapping[str, int]) -> None:
        for name, value in pinned.items():
            if name not in CHOICES:
                hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, CHOICES, 1))
                raise InputError(f"search.pin.{name} is not a choice.{hint} The choices are {', '.join(CHOICES)}.")
            if value not in CHOICES[name].allowed:
                raise InputError(f"search.pin.{name} is {value}; it must be {_spell(CHOICES[name].allowed)}.")
        if pinned.get("prefetch_pages") and pinned.get("loader_warps") == MOST_FEEDER_WARPS:
            raise InputError(
                f"search.pin.prefetch_pages needs a warp, so loader_warps must be under {MOST_FEEDER_WARPS}."
            )
        self._pinned = dict(sorted(pinned.items()))

    def get(self, name: str) -> int | None:
        return self._pinned.get(name)

    def values(self, name: str) -> Sequence[int]:
        return (self._pinned[name],) if name in self._pinned else CHOICES[name].searched

    def __bool__(self) -> bool:
        return bool(self._pinned)

    def __str__(self) -> str:
        return " ".join(f"search.pin.{name}={value}" for name, value in self._pinned.items())


def _spell(values: Sequence[int]) -> str:
    if not isinstance(values, range):
        return "one of " + ", ".join(map(str, values))
    return f"from {values[0]} to {values[-1]}" + (f", in steps of {values.step}" if values.step > 1 else "")
