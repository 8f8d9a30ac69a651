"""What the clock has shown of the predictions. One stall of the host must not turn away the requests that follow it."""

from collections import deque
from dataclasses import dataclass

_MEMORY_MS, _FEWEST_STEPS = 400, 20
"""A `Drift` goes by the steps of about so long, or by so many if that is more."""
_WILDEST = 4
"""By how much one step can differ from them."""
_SPELLS, _STALLED_SPELLS = 16, 2
"""How many of the latest count, and how many of them one stall can reach."""
_SPELL_LIFE_MS = 60_000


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
        self._spell_ms = spell_ms
        self._spells: deque[tuple[float, float]] = deque(maxlen=_SPELLS)  # when each began, and its worst

    def ms(self, now_ms: float) -> float:
        """How much later than foreseen a first token may come. Any thread may ask."""
        recent = sorted(worst_ms for began_ms, worst_ms in self._spells.copy() if now_ms - began_ms < _SPELL_LIFE_MS)
        return recent[-1 - min(_STALLED_SPELLS, len(recent) // 2)] if recent else 0

    def note(self, now_ms: float, overrun_ms: float) -> None:
        if not self._spells or now_ms > self._spells[-1][0] + self._spell_ms:
            self._spells.append((now_ms, 0))
        began_ms, worst_ms = self._spells[-1]
        self._spells[-1] = began_ms, max(worst_ms, overrun_ms)
