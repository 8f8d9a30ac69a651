"""The store's files by digest. A blob gets its name only after all its bytes have been checked."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from adamk.artifact.content import LARGE_BYTES, Blob, Content, OnDisk, holds, relink, seal
from adamk.store.places import lock, place
from adamk.store.writing import FULL, write_file

_PARTIAL = ".partial"


class WrongContentError(Exception):
    """What arrived is not what its digest and size promise."""


def stored(blob: Blob) -> OnDisk | None:
    path = place("blobs", blob.digest)
    return OnDisk(path, blob, linkable=True) if holds(path, blob) else None


def from_store(content: Content) -> Content:
    """The store's copy of a file if there is one, so that builds of the same weights share them."""
    return stored(content.blob) or content if isinstance(content, OnDisk) else content


def add(content: Content) -> Content:
    """Gives back what an artifact's folder in the store should be made from."""
    if isinstance(content, OnDisk) and content.blob.size >= LARGE_BYTES:
        if not stored(content.blob):
            write_file(place("blobs", content.blob.digest), content)
        return OnDisk(place("blobs", content.blob.digest), content.blob, linkable=True)
    return content


def bytes_at_hand(blob: Blob) -> int:
    """How much room the blob takes already, whole or in part."""
    for path in (place("blobs", blob.digest), _partial(blob)):
        with suppress(OSError):
            return min(path.stat().st_size, blob.size)
    return 0


def receive(blob: Blob, read_from: Callable[[int], Iterable[bytes]], waiting: Callable[[], None]) -> OnDisk:
    """Stores a blob, going on from where an earlier attempt stopped. `read_from` takes the offset.

    One process at a time fetches a blob. The others call `waiting`, which may raise, until it is done.
    """
    partial = _partial(blob)
    while (handle := lock(partial, wait=False)) is None:
        waiting()
        time.sleep(0.05)
    try:
        if found := stored(blob):
            partial.unlink()
            return found
        resumed = os.fstat(handle).st_size > 0
        # The fault may lie in the part that was there, as after a loss of power.
        if not _complete(handle, blob, read_from) and not (resumed and _complete(handle, blob, read_from)):
            partial.unlink()
            raise WrongContentError
        relink(os.replace, partial, place("blobs", blob.digest))
        seal(place("blobs", blob.digest), blob.digest)
        return OnDisk(place("blobs", blob.digest), blob, linkable=True)
    except OSError as error:
        if error.errno in FULL:  # Whatever else runs on the host needs the room more than the next attempt does.
            partial.unlink(missing_ok=True)
        raise
    finally:
        os.close(handle)


def _partial(blob: Blob) -> Path:
    return place("blobs", blob.digest + _PARTIAL)


def _complete(handle: int, blob: Blob, read_from: Callable[[int], Iterable[bytes]]) -> bool:
    """Appends what is missing. If the whole is then wrong, it empties the file."""
    # The handle's duplicate is closed here because a network file system reports a full disk only on closing.
    with open(os.dup(handle), "r+b") as file:
        file.seek(0)
        hasher = hashlib.file_digest(file, "sha256")
        size = file.tell()
        # One chunk is written while the next is read and hashed.
        with ThreadPoolExecutor(1) as writer:
            written = writer.submit(file.write, b"")
            for chunk in read_from(size) if size < blob.size else ():
                if (size := size + len(chunk)) > blob.size:
                    break
                hasher.update(chunk)
                written.result()
                written = writer.submit(file.write, chunk)
            written.result()
        intact = size == blob.size and f"sha256:{hasher.hexdigest()}" == blob.digest
        if not intact:
            file.truncate(0)
    return intact
