"""A folder of results that can be worked out again. A damaged entry is a miss, and a failed write costs only time."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from adamk.artifact.encoding import digest_of, encode
from adamk.cache import cache_folder
from adamk.store.writing import write_file


@dataclass(frozen=True)
class SealedCache:
    name: str
    most_bytes: int
    """Beyond this, the entries that have gone unused for longest are deleted."""

    def get(self, key: object) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                seal, data = file.readline(), file.read()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return data if seal == _seal(path, data) else None

    def put(self, key: object, data: bytes) -> None:
        path = self._path(key)
        with suppress(OSError):
            write_file(path, _seal(path, data) + data)
            room, entries = self.most_bytes, [(each.stat(), each) for each in path.parent.glob("[!.]*")]
            for status, each in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
                if (room := room - status.st_size) < 0:
                    each.unlink()

    def _path(self, key: object) -> Path:
        return cache_folder() / self.name / digest_of(encode(key)).removeprefix("sha256:")


def _seal(path: Path, data: bytes) -> bytes:
    """Ties an entry's content to its key."""
    hasher = hashlib.sha256(path.name.encode())
    hasher.update(data)
    return f"sha256:{hasher.hexdigest()}\n".encode()
