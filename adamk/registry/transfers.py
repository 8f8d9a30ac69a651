"""Runs the transfers of several blobs side by side, and reports their progress."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from adamk.artifact.content import Blob

WORKERS = 4
Reached = Callable[[int, int], None]
"""Takes a blob's position and the bytes just moved. It raises once another blob has failed."""


class TransferProgress:
    """Counts bytes, and gives notes to the `adamk` logger. The command line's display draws the counts."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self.moved_bytes = 0
        """What was really transferred: not what was there, and twice what was sent twice."""
        self._positions: dict[str, int] = {}
        self._lock = threading.Lock()

    @property
    def done_bytes(self) -> int:
        with self._lock:
            return sum(self._positions.values())

    def begin(self, action: str, blobs: Iterable[Blob]) -> None:
        with self._lock:
            self.total_bytes, self.moved_bytes = sum(blob.size for blob in set(blobs)), 0
            self._positions.clear()
        logging.getLogger("adamk").info("%s...", action)

    def reached(self, blob: Blob, position: int, moved: int = 0) -> None:
        """Called from several threads."""
        with self._lock:
            self._positions[blob.digest] = position
            self.moved_bytes += moved

    def end(self) -> None:
        """Every blob has arrived."""

    def note(self, text: str) -> None:
        logging.getLogger("adamk").warning("%s", text)


class _StoppedError(Exception):
    pass


def move_all(
    what: str, blobs: Iterable[Blob], move: Callable[[Blob, Reached], None], progress: TransferProgress
) -> None:
    """The largest first. A ThreadPoolExecutor would make Ctrl-C wait for every stalled connection."""
    queue = deque(sorted(blobs, key=lambda blob: -blob.size))
    failures: list[BaseException] = []

    def reached(blob: Blob, position: int, moved: int) -> None:
        if failures:
            raise _StoppedError
        progress.reached(blob, position, moved)

    def drain() -> None:
        while not failures:
            try:
                blob = queue.popleft()
            except IndexError:
                return
            try:
                move(blob, partial(reached, blob))
                progress.reached(blob, blob.size)
            except BaseException as error:
                failures.append(error)

    progress.begin(what, queue)
    threads = [threading.Thread(target=drain, daemon=True) for _ in range(min(WORKERS, len(queue)))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as error:
        failures.append(error)
        raise
    if failures:
        raise failures[0]
    progress.end()
