"""Tells the operator what a plugin does: in the engine's log, and in a JSON file if one is asked for."""

import atexit
import json
import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from adamk.runtime.plugins.counters import Share

log = logging.getLogger("adamk.plugin")

NOT_FINITE = "Its logits are not finite. If the model runs in fp16, build and serve it in bf16."

Report = Callable[[], Mapping[str, Any]]

_POLL_S, _LOG_EVERY_S, _REPORT_EVERY_S = 0.1, 60, 1


class Reporter:
    """Says things once, or at a pace that a log can bear. The engine's thread and the watching one both use it."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._said: set[str] = set()
        self._lock = threading.Lock()
        self._logged = self._written = (time.monotonic(), Share(0, 0))

    def once(self, level: int, message: str) -> bool:
        """Whether the message is new."""
        if new := message not in self._said:
            self._said.add(message)
            log.log(level, message)
        return new

    def follow(self, share: Share, report: Report, last: bool) -> None:
        """Logs the share of steps and writes the report, each if the share has moved and its time has come."""
        now = time.monotonic()
        if share != self._logged[1] and (last or now - self._logged[0] >= _LOG_EVERY_S):
            self._logged = now, share
            log.info("adamk has run %s.", share)
        if share != self._written[1] and (last or now - self._written[0] >= _REPORT_EVERY_S):
            self._written = now, share
            self.write(report)

    def write(self, report: Report) -> None:
        """A reader sees the old file or the new one. Serving goes on where it cannot be written."""
        if not (path := self._path):
            return
        draft = path.with_name(f".{path.name}.{threading.get_native_id()}")
        with self._lock:  # Taken before the report is, so that an older one never replaces a newer.
            try:
                draft.write_text(json.dumps(report(), indent=2) + "\n")
                draft.replace(path)
            except OSError as error:
                log.warning("Cannot write the report %s: %s.", path, error.strerror)


def show_log() -> None:
    """Engines give handlers to their own loggers alone."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [adamk] %(message)s", "%m-%d %H:%M:%S"))
        log.addHandler(handler)


def watch(method: Callable[[bool], None]) -> None:
    """Calls an object's method while the object lives, since replayed graphs run no Python; at exit, with True."""
    reference = weakref.WeakMethod(method)

    def call(last: bool) -> bool:
        if alive := reference():
            alive(last)
        return alive is not None

    def poll() -> None:
        while call(False) and not ending.wait(_POLL_S):
            pass

    def end() -> None:
        ending.set()
        thread.join()  # A daemon that is inside PyTorch when the interpreter ends aborts the process.
        call(True)

    ending = threading.Event()
    thread = threading.Thread(target=poll, name="adamk-plugin", daemon=True)
    thread.start()
    atexit.register(end)
