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

log = logging.getLogger("adamk.plugin")

_POLL_S = 0.1


def show_log() -> None:
    """Engines give handlers to their own loggers alone."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [adamk] %(message)s", "%m-%d %H:%M:%S"))
        log.addHandler(handler)


def write_report(path: Path, report: Mapping[str, Any]) -> None:
    """A reader sees the old file or the new one. Serving goes on where it cannot be written."""
    draft = path.with_name(f".{path.name}.{threading.get_native_id()}")
    try:
        draft.write_text(json.dumps(report, indent=2) + "\n")
        draft.replace(path)
    except OSError as error:
        log.warning("Cannot write the report %s: %s.", path, error.strerror)


def watch(method: Callable[[bool], None]) -> None:
    """Calls an object's method while the object lives, since replayed graphs run no Python; at exit, with True."""
    reference = weakref.WeakMethod(method)

    def call(last: bool) -> bool:
        if alive := reference():
            alive(last)
        return alive is not None

    def poll() -> None:
        while call(False):
            time.sleep(_POLL_S)

    threading.Thread(target=poll, name="adamk-plugin", daemon=True).start()
    atexit.register(call, True)
