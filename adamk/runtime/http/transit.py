"""The time that a request and its first token spend waiting for the event loop, which the engine cannot see."""

from collections import deque

_TURNS = 6
"""To accept a connection, start to read, read, and start the answer's task; then to take a token, and send it."""
_SAMPLES, _SLOWEST, _MEMORY_S = 40, 4, 2
"""A turn is taken to be as long as the shortest of the slowest so many, of those that are not older than that."""


class Transit:
    """Only the event loop touches it."""

    def __init__(self) -> None:
        self._turns: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # when each ended, and how long it took

    def seconds(self, now_s: float) -> float:
        recent = sorted(turn_s for ended_s, turn_s in self._turns if now_s - ended_s < _MEMORY_S)
        return _TURNS * recent[-_SLOWEST] if len(recent) >= _SLOWEST else 0

    def note(self, called_s: float, now_s: float) -> None:
        """Another thread has called the loop. All the calls that one stall held up count as one."""
        if not self._turns or called_s >= self._turns[-1][0]:
            self._turns.append((now_s, now_s - called_s))
