"""What an artifact can be pulled from, and the image index that lists manifests there."""

import json
from collections.abc import Iterator
from typing import Any, Protocol

from adamk.artifact.content import Blob
from adamk.artifact.encoding import encode
from adamk.artifact.manifest import MANIFEST_TYPE, is_digest
from adamk.errors import AdamkError, UnavailableError

INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
MANIFEST_TYPES = (
    MANIFEST_TYPE,
    INDEX_TYPE,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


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
