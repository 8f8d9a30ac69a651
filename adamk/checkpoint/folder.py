"""A checkpoint in a local folder. A file is hashed again only when it has changed."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

from adamk.artifact.record import WeightFile
from adamk.cache import recall, remember
from adamk.checkpoint.tensors.headers import StoredTensor, parse_object, read_header
from adamk.errors import InputError

_LFS_POINTER = b"version https://git-lfs"
# File times tick every few milliseconds, so a file younger than this could change again under the same times.
_SETTLED_NS = 20_000_000


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def label(self) -> str:
        return str(self.path)

    @cached_property
    def names(self) -> frozenset[str]:
        try:
            return frozenset(os.listdir(self.path))
        except FileNotFoundError:
            raise InputError(f"The folder {self.path} does not exist. Check the path.") from None
        except NotADirectoryError:
            raise InputError(f"{self.path} is a file. Give the checkpoint's folder: {self.path.parent}") from None
        except OSError as error:
            raise InputError(f"Cannot read the folder {self.path}: {error.strerror}.") from None

    def json(self, name: str) -> dict[str, Any]:
        with self.open(name) as stream:
            return parse_object(stream.read(), str(self.path / name))

    def text(self, name: str) -> str:
        with self.open(name) as stream:
            try:
                return stream.read().decode("utf-8-sig")
            except UnicodeDecodeError:
                raise InputError(f"{self.path / name} is not UTF-8. Save it as UTF-8, or fetch it again.") from None

    def header(self, name: str) -> dict[str, StoredTensor]:
        with self.open(name) as stream:
            return read_header(stream, name, os.fstat(stream.fileno()).st_size, str(self.path / name))

    def content(self, tensor: StoredTensor) -> bytes:
        with self.open(tensor.file) as stream:
            stream.seek(tensor.offset)
            return stream.read(tensor.size)

    def hashes(self, names: Sequence[str]) -> dict[str, WeightFile]:
        with ThreadPoolExecutor() as pool:
            return dict(zip(names, pool.map(_hash_file, (self.path / name for name in names)), strict=True))

    def download(self, names: Iterable[str]) -> "Folder":
        return self  # Its files are here already.

    def inner_checkpoints(self) -> list[str]:
        """Checkpoints further down, as in a trainer's output folder or the hub's cache."""
        patterns = ("*/config.json", "snapshots/*/config.json")
        return sorted(str(config.parent) for pattern in patterns for config in self.path.glob(pattern))

    @contextmanager
    def open(self, name: str) -> Iterator[BufferedReader]:
        path = self.path / name
        if path.is_symlink() and not os.path.exists(path):
            raise InputError(
                f"{path} is a link to {path.readlink()}, which does not exist. "
                "Copy a folder out of the hub's cache with `cp -rL`, or download it again."
            )
        try:
            with path.open("rb") as stream:
                if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in {self.path}.")
                stream.seek(0)
                yield stream
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _hash_file(path: Path) -> WeightFile:
    try:
        state = _state(path)
        size, changed_ns, *_ = state
        if (sha256 := recall("sha256", *state)) is None:
            settled = time.time_ns() - changed_ns > _SETTLED_NS
            with path.open("rb") as stream:
                sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
            if _state(path) != state:
                raise InputError(f"{path} changed while it was read. Wait until it is written, and try again.")
            if settled:
                remember(sha256, "sha256", *state)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return WeightFile(sha256, size)


def _state(path: Path) -> tuple[int, ...]:
    # The time of the last status change catches a rewrite that put the modification time back, as `cp -p` does.
    status = path.stat()
    return status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino, status.st_dev
