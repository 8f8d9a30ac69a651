"""An artifact's files on disk, checked against its manifest before any of them is used."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar

from adamk.artifact.content import Blob, Content, OnDisk, file_digest
from adamk.artifact.encoding import digest_of
from adamk.artifact.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    WEIGHTS,
    format_version,
    is_adamk_manifest,
    is_bundled,
    is_own_weight,
    listed_files,
)
from adamk.artifact.record import RECORD
from adamk.errors import CheckError, InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Folder:
    path: Path
    manifest: bytes
    format_version: int
    blobs: Mapping[str, Blob]
    """Every file but the manifest, by path."""
    whole: bool = True
    """False for a description, which may lack the bundled weights and tokenizer."""

    @property
    def digest(self) -> str:
        return digest_of(self.manifest)

    def read(self, name: str) -> bytes:
        """Checked again: the file may have changed since the folder was opened."""
        if name not in self.blobs:
            raise damaged(self.path, name, "is not listed in the manifest")
        with _opened(self.path, name) as file:
            self._check_size(name, file)
            data = file.read()
        self._check_digest(name, digest_of(data))
        return data

    def parse(self, name: str, build: Callable[[Any], T], object_hook: Callable[[Any], Any] | None = None) -> T:
        """A JSON file. `build` raises a ValueError for anything amiss."""
        try:
            return build(json.loads(self.read(name), object_hook=object_hook))
        except (ValueError, OverflowError, RecursionError) as error:
            raise damaged(self.path, name, f"is not valid ({error})") from error
        except InputError as error:
            raise InputError(f"{self.path / name}: {error}") from None

    def contents(self) -> dict[str, Content]:
        """What another folder, an archive or a registry needs to hold the same artifact."""
        files: dict[str, Content] = {
            name: OnDisk(Path(os.path.realpath(self.path / name)), blob, True) if is_bundled(name) else self.read(name)
            for name, blob in self.blobs.items()
        }
        return {**files, MANIFEST: self.manifest}

    def verify(self) -> None:
        for name in self.blobs:
            if not is_bundled(name):
                self._verify(name)
        if self.whole and (bundled := list(filter(is_bundled, self.blobs))):
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._verify, bundled))
            # transformers would pick up a stray chat template or tokenizer file.
            for name in strays(self.path, self.blobs):
                raise CheckError(
                    f"{name} is not listed in the manifest of {self.path}, and could change what is loaded. "
                    "Move it out, or add it to the checkpoint and deploy again."
                )

    def _verify(self, name: str) -> None:
        with _opened(self.path, name) as file:
            self._check_size(name, file)
            self._check_digest(name, file_digest(Path(file.name)))

    def _check_size(self, name: str, file: BufferedReader) -> None:
        size, listed = os.fstat(file.fileno()).st_size, self.blobs[name].size
        if size != listed:
            raise damaged(self.path, name, f"has {size} bytes where the manifest says {listed}")

    def _check_digest(self, name: str, digest: str) -> None:
        if digest != self.blobs[name].digest:
            raise damaged(self.path, name, "does not match its digest in the manifest")


def open_folder(path: Path, whole: bool = True) -> Folder:
    with _opened(path, MANIFEST) as file:
        manifest = file.read(MAX_MANIFEST_BYTES + 1)
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise damaged(path, MANIFEST, f"is larger than {MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        document = json.loads(manifest)
        if not is_adamk_manifest(document) and not os.path.exists(path / RECORD):
            raise InputError(f"{path} is not an adamk artifact: another tool wrote its {MANIFEST}.")
        folder = Folder(path, manifest, format_version(document, str(path)), listed_files(document), whole)
    except (ValueError, RecursionError) as error:
        raise damaged(path, MANIFEST, f"is not valid ({error})") from error
    folder.verify()
    return folder


def strays(folder: Path, listed: Collection[str]) -> list[str]:
    """What lies among the bundled files without being one of them."""
    known = {path.split("/")[1] for path in listed if is_own_weight(path)}
    return [f"{WEIGHTS}/{name}" for name in visible_names(folder / WEIGHTS) if known and name not in known]


class DamagedError(CheckError):
    fault: str


def damaged(folder: Path, name: str, fault: str) -> DamagedError:
    error = DamagedError(
        f"The artifact {folder} is damaged: {name} {fault}. "
        "Copy it again, or repeat its `adamk deploy` or `adamk pull` to repair it."
    )
    error.fault = f"{name} {fault}"
    return error


@contextmanager
def _opened(folder: Path, name: str) -> Iterator[BufferedReader]:
    # Links within the folder are fine: that is how Kubernetes lays out a volume.
    real = Path(os.path.realpath(folder / name))
    if not real.is_relative_to(os.path.realpath(folder)):
        raise damaged(folder, name, "is a link that leads out of the folder")
    try:
        if not real.is_file():
            raise damaged(folder, name, "is not a plain file" if real.exists() else "is missing")
        with real.open("rb") as file:
            yield file
    except OSError as error:
        raise CheckError(f"Cannot read {name} in the artifact {folder}: {error.strerror}.") from error


def visible_names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []
