"""Refuses requests without reading them, while the engine is known to be too busy for their like.

Parsing and tokenising take the GIL from the engine's thread, and under overload nearly all of that would be in vain.
"""

from time import perf_counter
from typing import NamedTuple

from adamk.runtime.serving.api import QueueFullError

_ALIKE = 0.9
"""A body of this share of another's size is taken to need as much prefill."""


class _Refusal(NamedTuple):
    least_bytes: float
    until_s: float
    message: str


class Shedder:
    """Only the event loop changes it. Any thread may check."""

    def __init__(self) -> None:
        self._refusals: list[_Refusal] = []

    @property
    def is_shedding(self) -> bool:
        return any(perf_counter() < refusal.until_s for refusal in self._refusals)

    def check(self, body_bytes: int) -> None:
        for refusal in self._refusals:
            if body_bytes >= refusal.least_bytes and perf_counter() < refusal.until_s:
                raise QueueFullError(refusal.message)

    def note(self, body_bytes: int, error: QueueFullError) -> None:
        """The engine has refused a request of that size."""
        now_s = perf_counter()
        own = _Refusal(_ALIKE * body_bytes, now_s + error.busy_s, str(error))
        self._refusals = [it for it in (*self._refusals, own) if it.until_s > now_s]

    def forget(self) -> None:
        """A sequence has ended, perhaps sooner than the engine foresaw."""
        self._refusals = []
