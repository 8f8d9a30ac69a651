"""Snapshots of recurrent state. Cached pages serve a hybrid's later prompt only up to where there is one."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Snapshots:
    """Each is the state at the end of a page, and goes by that page's key. The one longest unused gives way."""

    def __init__(self, count: int) -> None:
        self._blank = list(reversed(range(count)))
        self._kept: OrderedDict[bytes, int] = OrderedDict()
        self._held: set[int] = set()
        """Those that the next pass reads. It must not write them."""
        self._coming: dict[bytes, int] = {}
        """Those that it writes. It must not read them."""

    def reach(self, keys: Sequence[bytes]) -> int:
        """The most of these pages that end in a snapshot."""
        return next((pages for pages in range(len(keys), 0, -1) if keys[pages - 1] in self._kept), 0)

    def hold(self, key: bytes) -> int:
        self._kept.move_to_end(key)
        self._held.add(self._kept[key])
        return self._kept[key]

    def take(self, key: bytes) -> int | None:
        """For the next pass to write. None if the key has one already, or none can be spared."""
        if key in self._kept or key in self._coming:
            return None
        if not self._blank and (oldest := next((it for it in self._kept if self._kept[it] not in self._held), None)):
            self.withdraw([oldest])
        if self._blank:
            self._coming[key] = self._blank.pop()
        return self._coming.get(key)

    def publish(self) -> None:
        """Call once a pass is planned: whoever finds its snapshots is queued behind it."""
        self._kept.update(self._coming)
        self._coming.clear()
        self._held.clear()

    def withdraw(self, keys: Iterable[bytes]) -> None:
        """Nobody finds these again. One that the next pass is to read stays."""
        for key in keys:
            if key in self._kept and self._kept[key] not in self._held:
                self._blank.append(self._kept.pop(key))
