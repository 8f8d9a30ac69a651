"""Lets a stream's tokens share a write, when many streams get them faster than anyone reads.

A write takes the event loop longer than a token does, and all that time the engine's thread may be waiting for the GIL.
"""

import asyncio
from collections.abc import Callable, Collection

_FEWEST_STREAMS = 4
_STREAM_S, _LONGEST_S = 0.0005, 0.004
"""Between writes: for each stream, and at most."""


class Writes:
    """Only the event loop touches it."""

    def __init__(self) -> None:
        self._held: set[Callable[[], None]] = set()
        self._flushed_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, wakes: Collection[Callable[[], None]], now_s: float) -> None:
        """For the streams that a step has given tokens which can wait."""
        self._held.update(wakes)
        streams = len(self._held)
        pause_s = min(streams * _STREAM_S, _LONGEST_S)
        if streams < _FEWEST_STREAMS or now_s >= self._flushed_s + pause_s:
            self._flushed_s = now_s
            self._flush()
        elif not self._timer:  # In case the next step is long in coming.
            self._timer = asyncio.get_running_loop().call_later(2 * pause_s, self._flush)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, set(), None
        for wake in held:
            wake()
