"""Frees the local store of what no host needs to restart or to roll back."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from adamk.artifact.folder import visible_names
from adamk.artifact.manifest import MANIFEST, format_version, listed_files
from adamk.artifact.record import RECORD
from adamk.errors import InputError
from adamk.store.places import Shelf, last_time, lock, place, remembered_folder, store_folder, store_lock
from adamk.store.writing import discard

_NOTES: tuple[Shelf, ...] = ("arrived", "served")
_DAMAGE = (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Entry:
    digest: str
    name: str
    version: str
    gpu: str
    blobs: frozenset[str]
    arrived: int
    served: int
    unjudged: str = ""
    """Why it cannot be told whether a host needs it. It then stays."""


@dataclass(frozen=True)
class Pruned:
    kept: Sequence[tuple[Entry, str]]
    """Each with the reason."""
    removed: Sequence[Entry]
    freed_bytes: int
    """Leaves out files that folders outside the store still link to."""


def prune(keep: int, *, dry_run: bool = False, waiting: Callable[[], None] = lambda: None) -> Pruned:
    """`keep` counts the latest artifacts of each name and GPU. `waiting` is called if a pull or a build is at work."""
    if not store_folder().is_dir():
        return Pruned([], [], 0)
    with ExitStack() as locks:
        if not _take(locks, store_lock()):
            waiting()
            _take(locks, store_lock(), wait=True)
        entries = [_entry(name) for name in visible_names(store_folder() / "artifacts")]
        busy = {entry.digest for entry in entries if _is_busy(entry.digest)}
        reasons = choose(entries, busy, keep)
        for entry in entries:
            # The lock is kept, so that nothing starts to use the artifact before it is gone.
            if entry.digest not in reasons and not _take(locks, place("leases", entry.digest)):
                reasons[entry.digest] = "in use"
        reasons = _holders_of_weights(entries, list(reasons)) | reasons
        kept = [entry for entry in entries if entry.digest in reasons]
        removed = [entry for entry in entries if entry.digest not in reasons]
        doomed = _unneeded(kept, removed)
        freed = _bytes_in(doomed)
        if not dry_run:
            for path in doomed:
                discard(path)
        return Pruned([(entry, reasons[entry.digest]) for entry in kept], removed, freed)


def choose(entries: Sequence[Entry], busy: set[str], keep: int) -> dict[str, str]:
    """The reason to keep each digest that stays."""
    deployments = defaultdict(list)
    for entry in entries:
        deployments[entry.name, entry.gpu].append(entry)
    reasons = {entry.digest: entry.unjudged for entry in entries if entry.unjudged} | dict.fromkeys(busy, "in use")
    for (name, _), group in deployments.items():
        # A server may be between two starts while a push or another server keeps a different artifact busy.
        last = max(group, key=lambda entry: entry.served)
        if last.served:
            reasons.setdefault(last.digest, "served last")
        for entry in (entry for entry in group if entry.digest in busy or (entry is last and last.served)):
            if before := _before(entry, group):
                reasons.setdefault(before.digest, f"the one before {entry.digest[7:19]}")
        latest = sorted(group, key=lambda entry: -max(entry.arrived, entry.served))
        for entry in latest[: keep if name else 0]:
            reasons.setdefault(entry.digest, "recent")
        # A pod pulls in one container and serves in the next, which cannot pull again.
        if name and 0 < last.served < latest[0].arrived:
            reasons.setdefault(latest[0].digest, "next to be served")
    return reasons


def _before(entry: Entry, group: Sequence[Entry]) -> Entry | None:
    """What a rollback would go to: the one served before it, else the one that arrived before it."""
    if served := [other for other in group if 0 < other.served < entry.served]:
        return max(served, key=lambda other: other.served)
    earlier = (other for other in group if other.arrived < entry.arrived)
    return max(earlier, key=lambda other: other.arrived, default=None)


def _holders_of_weights(entries: Sequence[Entry], kept: Sequence[str]) -> dict[str, str]:
    """An artifact that was built from another's bundled weights loads them from there."""
    folders = {digest: folder.resolve() for digest in kept if (folder := remembered_folder(digest))}
    return {
        entry.digest: f"holds the weights of {digest[7:19]}"
        for digest, folder in folders.items()
        for entry in entries
        if folder.is_relative_to(place("artifacts", entry.digest).resolve())
    }


def _entry(digits: str) -> Entry:
    """Read leniently, since another version of adamk may have stored it. A damaged one has no name."""
    digest, folder = f"sha256:{digits}", place("artifacts", digits)
    name = version = gpu = unjudged = ""
    blobs: frozenset[str] = frozenset()
    try:
        with suppress(*_DAMAGE):
            manifest = json.loads((folder / MANIFEST).read_bytes())
            format_version(manifest, digest)
            blobs = frozenset(blob.digest for blob in listed_files(manifest).values())
        with suppress(*_DAMAGE):
            deployment = json.loads((folder / RECORD).read_bytes())["deployment"]
            name, version, gpu = str(deployment["name"]), str(deployment["version"]), str(deployment["gpu"]["name"])
    except InputError:
        unjudged = "stored by a newer adamk"
    except OSError as error:
        unjudged = f"cannot be read ({error.strerror})"
    times = last_time("arrived", digest), last_time("served", digest)
    return Entry(digest, name, version, gpu, blobs, *times, unjudged)


def _take(locks: ExitStack, path: Path, wait: bool = False) -> bool:
    if (handle := lock(path, wait=wait)) is not None:
        locks.callback(os.close, handle)
    return handle is not None


def _is_busy(digest: str) -> bool:
    with ExitStack() as locks:
        return not _take(locks, place("leases", digest))


def _unneeded(kept: Sequence[Entry], removed: Sequence[Entry]) -> list[Path]:
    """Artifacts come before their blobs, so that an interrupted prune leaves only what the next one finds."""
    store = store_folder()
    live = {place("blobs", digest) for entry in kept for digest in entry.blobs}
    return [
        *(place(shelf, entry.digest) for entry in removed for shelf in ("artifacts", *_NOTES, "leases")),
        *store.glob("artifacts/.*"),
        *store.glob("descriptions/*"),
        *(path for path in store.glob("blobs/*") if path not in live),
    ]


def _bytes_in(paths: Sequence[Path]) -> int:
    links = defaultdict(list)
    for path in paths:
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file():
                status = file.lstat()
                links[status.st_ino].append(status)
    return sum(found[0].st_size for found in links.values() if len(found) == found[0].st_nlink)
