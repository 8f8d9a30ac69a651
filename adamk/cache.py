"""Where adamk keeps what it can work out again, and small facts that are slow to find."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any


def cache_folder() -> Path:
    """`ADAMK_CACHE`, else `adamk` in the XDG cache folder. It may not exist yet."""
    if chosen := os.environ.get("ADAMK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "adamk"


def recall(*key: object) -> Any:
    """What `remember` was given for this key, or None. A damaged entry counts as none."""
    try:
        checksum, _, content = _entry(key).read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(content) if checksum == _checksum(content) else None


def remember(value: Any, *key: object) -> None:
    """A cache that cannot be written costs time, never the build."""
    path, content = _entry(key), json.dumps(value).encode()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(_checksum(content) + b"\n" + content)
        os.replace(draft.name, path)


def _entry(key: tuple[object, ...]) -> Path:
    return cache_folder() / "checkpoints" / _checksum(json.dumps(key).encode()).decode()


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
