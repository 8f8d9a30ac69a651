"""Finds cosign's signatures of an artifact, and carries them along with it. Nothing here trusts them."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adamk.artifact.content import Blob, blob_of, read_at_most
from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.folder import visible_names
from adamk.artifact.manifest import MANIFEST_TYPE, described_blob, descriptor
from adamk.errors import CheckError
from adamk.registry.session import ForbiddenError
from adamk.registry.sources import MissingBlobError, Source, media_type

BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
"""What cosign 3 writes, as a referrer."""
SIMPLE_TYPE = "application/vnd.dev.cosign.simplesigning.v1+json"
"""What cosign 2 writes, under the tag sha256-DIGEST.sig."""
SIGN_PREDICATE = "https://sigstore.dev/cosign/sign/v1"

FOLDER = ".signatures"
"""Inside an artifact's folder: the signatures' manifests and blobs. No layer's path can start with a dot."""

_EMPTY_TYPE = "application/vnd.oci.empty.v1+json"
_MAX_BYTES = 1 << 20
_MOST = 100
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Signature:
    manifest: bytes
    document: Mapping[str, Any]
    blobs: Mapping[str, bytes]
    """By digest."""

    @property
    def is_referrer(self) -> bool:
        return "subject" in self.document

    def merged_into(self, manifest: bytes | None) -> bytes:
        """The manifest under cosign 2's tag, with these signatures too. Each is a layer, so none replaces another."""
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            document = json.loads(manifest or b"")
            added = [layer for layer in self.document["layers"] if layer not in document["layers"]]
            return encode(document | {"layers": document["layers"] + added}) if added else manifest or b""
        return self.manifest

    def entry(self) -> dict[str, Any]:
        """For an image index."""
        shown = {key: self.document[key] for key in ("artifactType", "annotations") if key in self.document}
        if self.is_referrer and not shown.get("artifactType"):
            shown["artifactType"] = self.document["config"].get("mediaType", _EMPTY_TYPE)
        return descriptor(media_type(self.manifest) or MANIFEST_TYPE, blob_of(self.manifest)) | shown


def referrers_tag(digest: str) -> str:
    return digest.replace(":", "-")


def signature_tag(digest: str) -> str:
    return f"{referrers_tag(digest)}.sig"


def may_be_signature(entry: Mapping[str, Any]) -> bool:
    """Judges a manifest or its entry in an index, where cosign gives the type of the empty config instead."""
    annotations = entry.get("annotations")
    predicate = annotations.get("dev.sigstore.bundle.predicateType") if isinstance(annotations, dict) else None
    kind = str(entry.get("artifactType") or _EMPTY_TYPE)
    known = kind == _EMPTY_TYPE or kind.startswith(("application/vnd.dev.sigstore.", "application/vnd.dev.cosign."))
    return known and predicate in (None, SIGN_PREDICATE)


def find_signatures(source: Source, digest: str) -> list[Signature]:
    manifests = []
    for name in (signature_tag(digest), *source.referrers(digest)[-_MOST:]):
        with suppress(CheckError, ForbiddenError):
            manifests.append(source.manifest(name))
    return _assemble(digest, manifests, lambda blob: read_at_most(source.read(blob, 0), blob.size))


def kept_signatures(folder: Path, digest: str) -> list[Signature]:
    """The latest last."""
    paths = [folder / FOLDER / name for name in visible_names(folder / FOLDER) if name.endswith(".json")]
    return _assemble(digest, map(_read, paths), lambda blob: _read(folder / FOLDER / referrers_tag(blob.digest)))


def as_files(signatures: Iterable[Signature]) -> dict[str, bytes]:
    """By path in the artifact's folder."""
    files: dict[str, bytes] = {}
    for signature in signatures:
        files |= {f"{FOLDER}/{referrers_tag(digest)}": data for digest, data in signature.blobs.items()}
        files[f"{FOLDER}/{referrers_tag(digest_of(signature.manifest))}.json"] = signature.manifest
    return files


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _MAX_BYTES:
            return path.read_bytes()
    return None


def _assemble(digest: str, manifests: Iterable[bytes | None], read: Callable[[Blob], bytes | None]) -> list[Signature]:
    """Passes over whatever is not a whole signature of `digest`: one bad entry must not hide the good ones."""
    found = {}
    for manifest in filter(None, manifests):
        with suppress(*MALFORMED, MissingBlobError, ForbiddenError):
            document = json.loads(manifest)
            layers = document["layers"]
            if not may_be_signature(document) or document.get("subject", {"digest": digest})["digest"] != digest:
                continue
            if not 0 < len(layers) <= _MOST or any(
                layer["mediaType"] not in (BUNDLE_TYPE, SIMPLE_TYPE) for layer in layers
            ):
                continue
            listed = {described_blob(item, "a signature") for item in (document["config"], *layers)}
            if sum(blob.size for blob in listed) <= _MAX_BYTES:
                blobs = {blob.digest: read(blob) or b"" for blob in listed}
                if all(blob_of(blobs[blob.digest]) == blob for blob in listed):
                    found[manifest] = Signature(manifest, document, blobs)
    # cosign 2 adds a signature by adding a layer, so of two manifests under its tag the longer is the later.
    return sorted(found.values(), key=lambda signature: (len(signature.document["layers"]), signature.manifest))
