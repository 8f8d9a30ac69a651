"""What the clock has shown of the predictions. One stall of the host must not turn away the requests that follow it."""

from collections import deque
from dataclasses import dataclass

_MEMORY_MS, _FEWEST_STEPS = 400, 20
"""A `Drift` goes by the steps of about so long, or by so many if that is more."""
_WILDEST = 4
"""By how much one step can differ from them."""
_SPELLS, _STALLED_SPELLS = 16, 2
"""How many of the latest count, and how many of them one stall can reach."""


@dataclass
class Drift:
    """Real times over predicted ones, of late. A forecast multiplies it by hundreds of steps, so it must be steady."""

    ratio: float = 1
    count: int = 0

    def note(self, predicted_ms: float, real_ms: float) -> None:
        ratio = min(max(real_ms / predicted_ms, self.ratio / _WILDEST), self.ratio * _WILDEST)
        self.count += 1
        self.ratio += max(min(predicted_ms / _MEMORY_MS, 1 / _FEWEST_STEPS), 1 / self.count) * (ratio - self.ratio)


class Overruns:
    """Requests that wait together are late together, so only the worst of each spell of time counts."""

    def __init__(self, spell_ms: float) -> None:
        self.ms = 0.0
        """How much later than foreseen a first token may come."""
        self._spell_ms, self._began_ms = spell_ms, 0.0
        self._worst: deque[float] = deque(maxlen=_SPELLS)

    def note(self, now_ms: float, overrun_ms: float) -> None:
        if not self._worst or now_ms > self._began_ms + self._spell_ms:
            self._worst.append(0)
            self._began_ms = now_ms
        self._worst[-1] = max(self._worst[-1], overrun_ms)
        self.ms = sorted(self._worst, reverse=True)[min(_STALLED_SPELLS, len(self._worst) // 2)]
