"""Failures that may pass, and how long to wait for that."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from adamk.errors import UnavailableError

T = TypeVar("T")

PAUSES_S = (0.25, 0.5, 1.0, 2.0, 4.0)
_THROTTLED_FACTOR = 16
"""The pauses then add up to over a minute, which is what most limits on a rate count in."""
_LONGEST_PAUSE_S = 300


class TransientError(Exception):
    def __init__(self, reason: str, asked_s: float = 0, throttled: bool = False) -> None:
        super().__init__(reason)
        self.asked_s = asked_s
        self.throttled = throttled


class Backoff:
    """Counts the failures in a row of one operation."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._failures = 0

    def progressed(self) -> None:
        self._failures = 0

    def wait(self, error: TransientError) -> None:
        """Raises UnavailableError once the tries are used up."""
        if self._failures == len(PAUSES_S):
            raise UnavailableError(
                f"Cannot reach the registry {self._host}: {error}. Gave up after {len(PAUSES_S) + 1} tries; "
                "repeating the command goes on where it stopped."
            ) from None
        pause_s = PAUSES_S[self._failures] * (_THROTTLED_FACTOR if error.throttled and not error.asked_s else 1)
        # The jitter keeps the hosts of one rollout from coming back all at once.
        time.sleep(max(pause_s * random.uniform(0.5, 1), min(error.asked_s, _LONGEST_PAUSE_S)))
        self._failures += 1


def retried(host: str, operation: Callable[[], T]) -> T:
    backoff = Backoff(host)
    while True:
        try:
            return operation()
        except TransientError as error:
            backoff.wait(error)
