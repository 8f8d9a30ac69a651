"""What an artifact can be pulled from, and the OCI image layout as one such place. Nothing is unpacked."""

import json
import os
import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from adamk.artifact.content import CHUNK_BYTES, Blob, read_at_most
from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.manifest import MANIFEST_TYPE, MAX_MANIFEST_BYTES, is_adamk_manifest, is_digest
from adamk.checkpoint.files import some
from adamk.errors import AdamkError, CheckError, InputError, UnavailableError

INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
MANIFEST_TYPES = (
    MANIFEST_TYPE,
    INDEX_TYPE,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
MARKER = "oci-layout"
INDEX = "index.json"
NAME_KEY = "org.opencontainers.image.ref.name"


class MissingBlobError(UnavailableError):
    """The source answers, but does not have the blob."""


class Source(Protocol):
    """A registry's repository or an OCI image layout. Nothing that it gives is trusted."""

    @property
    def label(self) -> str: ...

    def manifest(self, name: str) -> bytes | None:
        """By tag or digest."""

    def missing(self, name: str) -> AdamkError:
        """Explains that `manifest` gave None."""

    def read(self, blob: Blob, start: int) -> Iterator[bytes]: ...

    def referrers(self, digest: str) -> list[str]:
        """The digests of manifests that may be signatures of this one."""


def media_type(manifest: bytes) -> str | None:
    """What it says that it is, if that is a type of manifest."""
    try:
        return str(kind) if (kind := json.loads(manifest)["mediaType"]) in MANIFEST_TYPES else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def index_entries(data: bytes | None) -> list[dict[str, Any]]:
    """Those of an image index that are well formed."""
    try:
        entries = json.loads(data or b"")["manifests"]
        return [entry for entry in entries if isinstance(entry, dict) and is_digest(str(entry.get("digest")))]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def encode_index(entries: list[dict[str, Any]]) -> bytes:
    return encode({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": entries})


def blob_path(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def find_layout(text: str) -> tuple["Layout", str] | None:
    """For PATH, PATH:TAG or PATH@DIGEST: the layout, and the tag or digest of the artifact in it."""
    for path, _, name in ((text, "", ""), text.rpartition("@"), text.rpartition(":")):
        if path and _is_layout(path := os.path.expanduser(path)):
            layout = Layout(Path(path))
            return layout, name or layout.only_artifact()
    return None


class Layout:
    def __init__(self, path: Path) -> None:
        self.label = str(path)
        self._path = path
        self._members = None if path.is_dir() else _members(path)
        self._entries = index_entries(self._small(INDEX))
        if not self._entries:
            raise InputError(f"{path} is not an exported artifact: it has no {INDEX} that lists one.")

    def only_artifact(self) -> str:
        found = {entry["digest"]: _tag(entry) for entry in self._entries if self._is_artifact(entry["digest"])}
        if len(found) > 1:
            names = [f"{self.label}{f':{tag}' if tag else f'@{digest}'}" for digest, tag in found.items()]
            raise InputError(f"{self.label} holds several artifacts. Name one: {some(names, 8)}.")
        return str(next(iter(found), self._entries[0]["digest"]))

    def manifest(self, name: str) -> bytes | None:
        digest = name if is_digest(name) else next((e["digest"] for e in self._entries if _tag(e) == name), None)
        data = self._small(blob_path(digest)) if digest else None
        if data is not None and digest_of(data) != digest:
            raise CheckError(f"A manifest in {self.label} does not match its digest, {digest}. Copy it again.")
        return data

    def missing(self, name: str) -> AdamkError:
        if any(name in (entry["digest"], _tag(entry)) for entry in self._entries):
            return CheckError(f"{self.label} is damaged: it lacks the manifest of {name}. Copy it again.")
        return InputError(f"{self.label} does not hold {name}.")

    def read(self, blob: Blob, start: int) -> Iterator[bytes]:
        """Nothing for a blob that is not there, which then fails its check."""
        return self._read(blob_path(blob.digest), start)

    def referrers(self, digest: str) -> list[str]:
        return [entry["digest"] for entry in self._entries if not _tag(entry)]

    def _is_artifact(self, digest: str) -> bool:
        with suppress(ValueError, RecursionError):
            return is_adamk_manifest(json.loads(self.manifest(digest) or b""))
        return False

    def _small(self, name: str) -> bytes | None:
        return read_at_most(self._read(name, 0), MAX_MANIFEST_BYTES) or None

    def _read(self, name: str, start: int) -> Iterator[bytes]:
        try:
            if self._members is not None:
                path, (offset, size) = self._path, self._members.get(name, (0, 0))
            elif (path := self._path / name).is_file() and not path.is_symlink():
                offset, size = 0, path.stat().st_size
            else:
                return
            with path.open("rb") as file:
                file.seek(offset + start)
                while start < size and (chunk := file.read(min(CHUNK_BYTES, size - start))):
                    start += len(chunk)
                    yield chunk
        except OSError as error:
            raise InputError(f"Cannot read {self.label}: {error.strerror}.") from None


def _is_layout(path: str) -> bool:
    if not os.path.isfile(path):
        return os.path.isfile(os.path.join(path, MARKER))
    with suppress(OSError), open(path, "rb") as file:
        if file.read(262)[257:] == b"ustar":
            return True
    return path.endswith((".tar", ".tgz", ".tar.gz", ".tar.zst", ".tar.xz"))


def _members(path: Path) -> dict[str, tuple[int, int]]:
    """Where each plain file starts, and its size. A link is never followed."""
    try:
        with tarfile.open(path, "r:") as archive:
            plain = (member for member in archive if member.isreg() and not member.issparse())
            return {posixpath.normpath(member.name): (member.offset_data, member.size) for member in plain}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (tarfile.TarError, ValueError, OverflowError) as error:
        if path.suffix in (".gz", ".tgz", ".zst", ".xz"):
            raise InputError(f"{path} is compressed. Decompress it to a .tar file first.") from None
        raise CheckError(f"{path} is cut short or is not a tar file ({error}). Copy it again.") from None


def _tag(entry: dict[str, Any]) -> str | None:
    annotations = entry.get("annotations")
    return str(annotations[NAME_KEY]) if isinstance(annotations, dict) and NAME_KEY in annotations else None
