"""The content of an artifact's file: bytes, or a file on disk that may be far larger than memory."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path

from adamk.artifact.encoding import digest_of
from adamk.cache import recall, remember
from adamk.errors import CheckError

CHUNK_BYTES = 1 << 20
LARGE_BYTES = 1 << 20
"""From this size on, folders share one read-only file through hard links, and its digest is remembered."""

# File times tick every few milliseconds, so a file younger than this could change again under the same times.
_SETTLED_NS = 1_000_000_000


@dataclass(frozen=True)
class Blob:
    digest: str
    size: int


@dataclass(frozen=True)
class OnDisk:
    path: Path
    blob: Blob
    """What the file should hold. Reading it checks that."""
    linkable: bool = False
    """True within an artifact or the store. A checkpoint is copied: its trainer may write to it again."""


Content = bytes | OnDisk


def blob_of(content: Content) -> Blob:
    return content.blob if isinstance(content, OnDisk) else Blob(digest_of(content), len(content))


def chunks(content: Content, start: int = 0) -> Iterator[bytes]:
    """From byte `start` on. A file that is not what it should be raises CheckError before its last chunk."""
    if not isinstance(content, OnDisk):
        yield content[start:]
        return
    hasher, position, size = hashlib.sha256(), 0, content.blob.size
    try:
        with content.path.open("rb") as file:
            while position < size:
                chunk = file.read(min(CHUNK_BYTES, size - position))
                hasher.update(chunk)
                skipped, position = max(start - position, 0), position + len(chunk)
                if not chunk or (position == size and f"sha256:{hasher.hexdigest()}" != content.blob.digest):
                    raise CheckError(f"{content.path} has changed since its digest was taken. Repeat the command.")
                if position > start:
                    yield chunk[skipped:]
    except OSError as error:
        raise CheckError(f"Cannot read {content.path}: {error.strerror}.") from None


def read_at_most(pieces: Iterable[bytes], limit: int) -> bytes | None:
    """None if there is more."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) > limit:
            return None
    return bytes(data)


def holds(path: Path, blob: Blob) -> bool:
    try:
        return path.is_file() and path.stat().st_size == blob.size and file_digest(path) == blob.digest
    except OSError:
        return False


def file_digest(path: Path) -> str:
    """A large file is read again only after it has changed, or the machine has restarted."""
    status = path.stat()
    if digest := _recalled(status):
        return digest
    settled = time.time_ns() - status.st_mtime_ns >= _SETTLED_NS
    with path.open("rb") as file:
        digest = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        _remember(status, digest)
    return digest


def seal(path: Path, digest: str) -> None:
    """For a file that was hashed as it was written."""
    path.chmod(path.stat().st_mode & ~0o222)
    settled = time.time_ns() - _SETTLED_NS
    os.utime(path, ns=(settled, settled))
    _remember(path.stat(), digest)


def relink(operation: Callable[[Path, Path], None], source: Path, target: Path) -> None:
    """`os.link` or `os.replace`. Both count as a change to the file, which would cost its remembered digest."""
    before = source.stat()
    digest = _recalled(before)
    operation(source, target)
    after, identity = target.stat(), attrgetter("st_ino", "st_size", "st_mtime_ns")
    if digest and identity(after) == identity(before):
        _remember(after, digest)


def _recalled(status: os.stat_result) -> str | None:
    entry = recall("layer", status.st_dev, status.st_ino) if status.st_size >= LARGE_BYTES else None
    return entry[0] if entry and entry[1:] == _state(status) else None


def _remember(status: os.stat_result, digest: str) -> None:
    if status.st_size >= LARGE_BYTES:
        remember([digest, *_state(status)], "layer", status.st_dev, status.st_ino)


def _state(status: os.stat_result) -> list[object]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, _boot()]


@cache
def _boot() -> str:
    """No writer waits for gigabytes to reach the disk, so a digest does not hold beyond a loss of power."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return os.urandom(16).hex()
