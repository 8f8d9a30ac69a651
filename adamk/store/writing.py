"""Writes that happen whole or not at all, under errors, kill -9, a full disk and other writers."""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from adamk.artifact.content import LARGE_BYTES, Content, OnDisk, blob_of, chunks, holds, relink, seal
from adamk.artifact.manifest import MANIFEST
from adamk.artifact.record import RECORD
from adamk.errors import AdamkError, InputError, UnavailableError

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STAGING = ".adamk-partial-"


def write_folder(folder: Path, files: Mapping[str, Content]) -> None:
    """Makes `folder` appear with all of `files`. Where it exists, only the files that differ are replaced."""
    if folder.is_dir():
        write_into(folder, files)
        return
    with _staging(folder.parent) as staging:
        if not folder.is_dir():
            for path in _in_order(files):
                _write(staging / path, files[path])
            try:
                staging.rename(folder)
                return
            except OSError:
                if not folder.is_dir():
                    raise
    write_into(folder, files)


def write_into(folder: Path, files: Mapping[str, Content], obsolete: Collection[str] = ()) -> None:
    """File by file, so that `folder` may be a mount point, and whatever else the operator keeps in it survives.

    Nothing is replaced until every new file is written.
    """
    if not obsolete and not differing(folder, files):
        return
    with _staging(folder) as staging:
        paths = differing(folder, files)
        for path in paths:
            _write(staging / path, files[path])
        for path in obsolete:
            _remove(folder, path)
        for path in paths:
            _clear_way(folder, path)
            relink(os.replace, staging / path, folder / path)


def differing(folder: Path, files: Mapping[str, Content]) -> list[str]:
    return [
        path
        for path in _in_order(files)
        if not (_is_inside(folder, path) and holds(folder / path, blob_of(files[path])))
    ]


def write_file(path: Path, content: Content) -> None:
    with new_file(path) as draft:
        _write(draft, content)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A name to write to. The file replaces `path` if all goes well."""
    with _staging(path.parent) as staging:
        yield staging / path.name
        relink(os.replace, staging / path.name, path)


def discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        if not path.name.startswith("."):  # First out of sight, so that nobody opens half of it.
            path = path.rename(path.with_name(f".removed-{os.urandom(8).hex()}"))
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    """Raises the OSError that a write into `folder` would. It creates nothing, not even the folder."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    code = errno.EACCES if os.path.isdir(nearest) else errno.ENOTDIR
    if code == errno.ENOTDIR or not os.access(nearest, os.W_OK | os.X_OK):
        raise OSError(code, os.strerror(code))


def cannot_write(path: Path, option: str, error: OSError, kind: str = "folder") -> AdamkError:
    if error.errno in FULL:
        return UnavailableError(f"Cannot write to {path}: {error.strerror}. Free some space, or change {option}.")
    return InputError(f"Cannot write to {path}: {error.strerror}. Give {option} a {kind} that can be written.")


@contextmanager
def without_writers(folder: Path) -> Iterator[bool]:
    """Makes `folder`, and keeps others from writing into it. False on a network file system that cannot lock one."""
    folder.mkdir(parents=True, exist_ok=True)
    handle, locked = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), False
    try:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX)
            locked = True
        yield locked
    finally:
        os.close(handle)


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """An empty folder in `parent`, so that a rename from it is atomic. It is gone afterwards."""
    staging = parent / (_STAGING + secrets.token_hex(8))
    with without_writers(parent) as locked:
        # Writers hold the lock until they finish or die, so these were left by dead ones. Without the lock, writers
        # are still safe; only this sweep is not.
        for leftover in parent.glob(_STAGING + "*") if locked else ():
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            staging.mkdir()
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _in_order(files: Collection[str]) -> list[str]:
    """The manifest goes last: without it, what a killed process leaves behind cannot be opened."""
    return sorted(files, key=lambda path: (path == MANIFEST, path != RECORD))


def _write(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    large = content if isinstance(content, OnDisk) and content.blob.size >= LARGE_BYTES else None
    if large and large.linkable and holds(large.path, large.blob):
        with suppress(OSError):  # Another file system, or one without hard links.
            relink(os.link, large.path, path)
            return
    with path.open("xb") as file:
        file.writelines(chunks(content))
        file.flush()
        if not large:
            os.fsync(file.fileno())
    if large:
        seal(path, large.blob.digest)


def _is_inside(folder: Path, path: str | Path) -> bool:
    return Path(os.path.realpath(folder / path)).is_relative_to(os.path.realpath(folder))


def _remove(folder: Path, path: str) -> None:
    """With the folders that this leaves empty."""
    if not _is_inside(folder, Path(path).parent) or not os.path.lexists(folder / path):
        return
    _clear_way(folder, path)
    (folder / path).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in Path(path).parents[:-1]:
            (folder / parent).rmdir()


def _clear_way(folder: Path, path: str) -> None:
    """Leaves only real folders above `path`, so that no link leads the write elsewhere, and no folder at it."""
    for part in reversed(Path(path).parents[:-1]):
        parent = folder / part
        if parent.is_symlink() or not parent.is_dir():
            parent.unlink(missing_ok=True)
            parent.mkdir()
    if (folder / path).is_dir() and not (folder / path).is_symlink():
        shutil.rmtree(folder / path)
