"""How often one kind of drafted token has been right of late."""

_PRIOR_WEIGHT, _MEMORY = 2.0, 0.95
_IDLE_MEMORY = 0.997
"""A draft that has been poor is tried again after some tens of steps. Each try costs part of one."""


class Acceptance:
    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = self._trials = 0.0

    @property
    def chance(self) -> float:
        return (self._hits + self._prior * _PRIOR_WEIGHT) / (self._trials + _PRIOR_WEIGHT)

    def note(self, hit: bool) -> None:
        self.fade(_MEMORY)
        self._hits += hit
        self._trials += 1

    def fade(self, memory: float = _IDLE_MEMORY) -> None:
        """Without trials, the chance returns to the prior."""
        self._hits *= memory
        self._trials *= memory
