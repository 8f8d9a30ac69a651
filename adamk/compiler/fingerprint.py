"""Identifies the code that a build would run, without importing any of it."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from stat import S_ISREG
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from adamk.artifact.encoding import digest_of, encode
from adamk.passes.pipeline import outside_entries, package_of
from adamk.presets import CONF

_HASHED_BYTES = 1 << 20
"""A larger file is known by its size and times, which keeps a package with big libraries quick to check."""


def toolchain_fingerprint(pipeline: Sequence[Mapping[str, Any]]) -> str | None:
    """None when the source on disk has changed under this process, which may still be running the old code."""
    outside = outside_entries(pipeline)
    sources = {}
    for package in ("adamk", *map(package_of, outside)):
        roots = _roots(package)
        sources[package] = _tree_digest(roots)
        if sources[package] != _first_tree_digest(roots):
            return None
    # A pass may read a file that one of its options names.
    named = [Path(text) for entry in outside for text in _strings(entry) if os.path.isfile(text)]
    # In a checkout, the calibrations and the cards that advice names lie outside the package.
    sources["conf"] = _tree_digest((CONF,))
    parts = [sys.version, _distributions(), _nvrtc(), sources, [_identity(path) for path in named]]
    return digest_of(encode(parts))


def _roots(package: str) -> tuple[Path, ...]:
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return ()
    if spec is None:
        return ()
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin else [])
    return tuple(Path(place).absolute() for place in places)


def _tree_digest(roots: tuple[Path, ...]) -> str:
    return digest_of(
        encode([{path.removeprefix(root): _identity(path) for path in _files(root)} for root in map(str, roots)])
    )


_first_tree_digest = cache(_tree_digest)


def _files(root: str) -> Iterator[str]:
    """As strings: making a Path takes longer than hashing its file."""
    if os.path.isfile(root):
        yield root
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
        yield from (os.path.join(folder, name) for name in names if not name.startswith("."))


def _identity(path: str | Path) -> str:
    try:
        status = os.stat(path)
        if S_ISREG(status.st_mode) and status.st_size <= _HASHED_BYTES:
            with open(path, "rb", buffering=0) as file:
                return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        return "unreadable"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _distributions() -> list[str]:
    """Everything installed, torch, transformers and xDSL among it. The folders' names carry the versions."""
    found = []
    for place in sys.path:
        if os.path.isdir(place) and os.access(place, os.R_OK):
            found += sorted(name for name in os.listdir(place) if name.endswith((".dist-info", ".egg-info")))
    return list(dict.fromkeys(found))


def _nvrtc() -> str | None:
    """The library itself: it may come from a toolkit, and its own version number leaves out the patch level."""
    try:
        path = load_nvidia_dynamic_lib("nvrtc").abs_path
    except (DynamicLibNotFoundError, RuntimeError):
        return None
    return path and _identity(Path(path))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
