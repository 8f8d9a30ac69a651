"""The time that a request and its first token spend waiting for the event loop, which the engine cannot see."""

from collections import deque

_TURNS = 6
"""To accept a connection, start to read, read, and start the answer's task; then to take a token, and send it."""
_SAMPLES, _SLOWEST = 40, 4
"""A turn is taken to be as long as the shortest of the slowest so many."""


class Transit:
    """Only the event loop touches it."""

    def __init__(self) -> None:
        self._turns_s = deque([0.0] * _SAMPLES, _SAMPLES)
        self._noted_s = 0.0

    @property
    def seconds(self) -> float:
        return _TURNS * sorted(self._turns_s)[-_SLOWEST]

    def note(self, called_s: float, now_s: float) -> None:
        """Another thread has called the loop. All the calls that one stall held up count as one."""
        if called_s >= self._noted_s:
            self._turns_s.append(now_s - called_s)
            self._noted_s = now_s
