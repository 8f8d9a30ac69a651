"""Where the local store keeps what, by digest, and who uses it. The system ends a dead holder's locks."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal

from adamk.cache import cache_folder
from adamk.store.writing import write_file

Shelf = Literal["artifacts", "blobs", "descriptions", "leases", "arrived", "served", "weights", "tags"]
Event = Literal["arrived", "served"]


def store_folder() -> Path:
    return cache_folder().absolute() / "store"


def place(shelf: Shelf, digest: str) -> Path:
    return store_folder() / shelf / digest.removeprefix("sha256:")


def remember_folder(digest: str, folder: Path) -> None:
    write_file(place("weights", digest), os.fsencode(folder.absolute()))


def remembered_folder(digest: str) -> Path | None:
    """The checkpoint folder that this machine built the artifact from, if it is still there."""
    try:
        folder = Path(os.fsdecode(place("weights", digest).read_bytes()))
        return folder if folder.is_absolute() and folder.is_dir() else None
    except OSError:
        return None


def remembered_weights(digest: str) -> Path | None:
    """That folder, if it holds weights now. It need not have at the build."""
    folder = remembered_folder(digest)
    return folder if folder and any(folder.glob("*.safetensors")) else None


def lock(path: Path, *, shared: bool = False, wait: bool = True) -> int | None:
    """An open handle that holds the lock until it is closed. None if another holds it and `wait` is false.

    The file is made if need be. The holder of an exclusive lock may rename or remove it.
    """
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
    while True:
        handle = _open(path, shared)
        try:
            _flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(handle), path.stat()):
                    return handle
        except BaseException as error:
            os.close(handle)
            if isinstance(error, BlockingIOError):
                return None
            raise
        os.close(handle)


def _open(path: Path, shared: bool) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        if shared and path.exists():  # A store that is mounted read-only, or another user's.
            return os.open(path, os.O_RDONLY)
        raise


def _flock(handle: int, mode: int) -> None:
    try:
        fcntl.flock(handle, mode)
    except OSError as error:
        # Readers can do without, since nothing can get the exclusive lock that removing needs.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP) or not mode & fcntl.LOCK_SH:
            raise


def in_use(digest: str) -> AbstractContextManager[None]:
    return _sharing(place("leases", digest))


def adding() -> AbstractContextManager[None]:
    """Keeps pruning out while blobs arrive that no stored artifact lists yet."""
    return _sharing(store_lock())


def store_lock() -> Path:
    return store_folder() / "lock"


def mark(event: Event, digest: str) -> None:
    path, now = place(event, digest), time.time_ns()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, ns=(now, now))  # The file system's own clock is too coarse to order by.


def last_time(event: Event, digest: str) -> int:
    """In nanoseconds; 0 for never."""
    try:
        return place(event, digest).stat().st_mtime_ns
    except OSError:
        return 0


@contextmanager
def _sharing(path: Path) -> Iterator[None]:
    handle = None
    with suppress(OSError):
        handle = lock(path, shared=True)
    try:
        yield
    finally:
        if handle is not None:
            os.close(handle)
