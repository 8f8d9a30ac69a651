"""A repository in a registry, by the OCI distribution protocol."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from adamk.artifact.content import Blob
from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.manifest import MANIFEST_TYPE, MAX_MANIFEST_BYTES, is_digest
from adamk.checkpoint.files import some
from adamk.errors import AdamkError, CheckError, UnavailableError
from adamk.registry.access import Access
from adamk.registry.client import Backoff, Response, TransientError, retried
from adamk.registry.reference import Reference
from adamk.registry.session import ForbiddenError, RefusedError, Session
from adamk.registry.signatures import may_be_signature, referrers_tag
from adamk.registry.sources import INDEX_TYPE, MANIFEST_TYPES, MissingBlobError, encode_index, index_entries, media_type

# A registry hides a manifest whose type is not accepted, and a tag that holds an image must not look free.
_ACCEPT = {"Accept": ", ".join(MANIFEST_TYPES)}
_NEXT_PAGE = re.compile(r'<([^>]+)>[^<]*;\s*rel\s*=\s*(?:"[^"]*)?\bnext\b', re.IGNORECASE)
_MOST_PAGES = 100


class Repository:
    def __init__(self, reference: Reference, access: Access, actions: str = "pull") -> None:
        self.label = f"{reference.host}/{reference.repository}"
        self.session = Session(reference, access, actions)

    def close(self) -> None:
        self.session.close()

    def manifest(self, name: str) -> bytes | None:
        response, data = self._get(f"manifests/{name}")
        if response.status == 404:
            return None
        if response.status != 200:
            raise UnavailableError(f"Cannot read {name} in {self.label}: {data.decode()}.")
        claimed = name if is_digest(name) else response.header("Docker-Content-Digest") or ""
        if is_digest(claimed) and digest_of(data) != claimed:
            raise CheckError(f"The manifest that {self.label} sent does not match its digest, {claimed}.")
        served = (response.header("Content-Type") or "").partition(";")[0].strip()
        if served in MANIFEST_TYPES and media_type(data) not in (None, served):
            raise CheckError(f"{self.label} sent {name} as {served}, but it says that it is {media_type(data)}.")
        return data

    def before_writing(self, tag: str, present: Blob | None) -> bytes | None:
        """What a tag holds, which a write would replace.

        A tag that is forbidden is free, unless the registry lists it, or the login cannot even see the blob `present`.
        """
        try:
            return self.manifest(tag)
        except ForbiddenError as error:
            if tag not in self._tags() and (present is None or self.has(present)):
                return None
            error.add_note(f"The tag {tag} must be read before it is written, so that nothing is replaced unseen.")
            raise

    def missing(self, name: str) -> AdamkError:
        tags = []
        with suppress(AdamkError):
            tags = [tag for tag in self._tags() if not tag.startswith("sha256-")]
        hint = f"It has the tags {some(sorted(tags), 8)}." if tags else "Check the name, or push it first."
        return UnavailableError(f"{self.label} has no {'' if is_digest(name) else 'tag '}{name}. {hint}")

    def read(self, blob: Blob, start: int) -> Iterator[bytes]:
        """A cut connection is taken up where it stopped."""
        backoff, position = Backoff(self.session.host), start
        while True:
            try:
                for chunk in self._read_once(blob, position):
                    position += len(chunk)
                    backoff.progressed()
                    yield chunk
                return
            except TransientError as error:
                if position >= blob.size:
                    return
                backoff.wait(error)

    def referrers(self, digest: str) -> list[str]:
        entries = []
        with suppress(RefusedError):  # A gateway may answer a path that it does not know with 401 or 403.
            for page in self._pages(f"referrers/{digest}"):
                entries += index_entries(page)
        # Also where the API exists: the signature may be older than it, or have been copied with its tag.
        try:
            entries += index_entries(self.manifest(referrers_tag(digest)))
        except ForbiddenError:
            self.manifest(digest)  # Raises if all is forbidden, which must not pass for an artifact without signatures.
        return list(dict.fromkeys(entry["digest"] for entry in entries if may_be_signature(entry)))

    def has(self, blob: Blob) -> bool:
        with suppress(ForbiddenError):
            return self._get(f"blobs/{blob.digest}", "HEAD")[0].status == 200
        return False

    def put_manifest(self, name: str, data: bytes, only_if_free: bool = False) -> Response:
        """Even with `only_if_free`, read the tag afterwards: another may have taken it, and not all registries tell."""
        headers = {"Content-Type": media_type(data) or MANIFEST_TYPE} | ({"If-None-Match": "*"} if only_if_free else {})

        def put() -> Response:
            response = self.session.request("PUT", f"manifests/{name}", headers, data)
            if response.status not in (200, 201, 202):
                if only_if_free and response.status == 412 and self.before_writing(name, None):
                    response.read()
                    return response
                raise self.session.unexpected(response, f"write the manifest {name} to {self.label}")
            response.read()
            if is_digest(stored := response.header("Docker-Content-Digest") or "") and stored != digest_of(data):
                raise CheckError(f"{self.label} changed the manifest: it stored {stored}, not {digest_of(data)}.")
            return response

        return retried(self.session.host, put)

    def add_referrer(self, subject: str, data: bytes, entry: dict[str, Any], present: Blob) -> None:
        """Where the registry has no referrers API, the client keeps the list, under a tag."""
        if self.put_manifest(digest_of(data), data).header("OCI-Subject"):
            return
        held = self.before_writing(tag := referrers_tag(subject), present) or encode_index([])
        if all(other["digest"] != entry["digest"] for other in index_entries(held)):
            try:
                index = {"mediaType": INDEX_TYPE} | json.loads(held)
                index["manifests"] = [*(index["manifests"] or ()), entry]
            except (ValueError, LookupError, TypeError, RecursionError):
                raise CheckError(f"Cannot list a signature: the tag {tag} in {self.label} holds no index.") from None
            self.put_manifest(tag, encode(index))

    def _tags(self) -> list[str]:
        """As far as the registry tells."""
        tags: list[str] = []
        with suppress(RefusedError, ValueError, LookupError, TypeError, RecursionError):
            for page in self._pages("tags/list"):
                tags += map(str, json.loads(page)["tags"])
        return tags

    def _pages(self, target: str) -> Iterator[bytes]:
        for _ in range(_MOST_PAGES):
            response, data = self._get(target)
            if response.status != 200:
                return
            yield data
            if not (link := _NEXT_PAGE.search(response.header("Link") or "")):
                return
            target = response.resolve(link[1])

    def _get(self, target: str, method: str = "GET") -> tuple[Response, bytes]:
        """With the body or, unless the status is 200, the complaint."""

        def get() -> tuple[Response, bytes]:
            response = self.session.request(method, target, _ACCEPT)
            if response.status != 200:
                return response, response.complaint().encode(errors="replace")
            if (data := response.read(MAX_MANIFEST_BYTES)) is None:
                raise CheckError(f"{self.label} sent a manifest of over {MAX_MANIFEST_BYTES >> 20} MiB.")
            return response, data

        return retried(self.session.host, get)

    def _read_once(self, blob: Blob, start: int) -> Iterator[bytes]:
        response = self.session.request("GET", f"blobs/{blob.digest}", {"Range": f"bytes={start}-"} if start else {})
        if response.status == 416:  # It is shorter than it should be, which the digest will show.
            response.read()
            return
        if response.status == 404:
            raise MissingBlobError(
                f"{self.label} lacks the blob {blob.digest} ({response.complaint()}). Push it again."
            )
        if response.status not in (200, 206):
            raise self.session.unexpected(response, f"download {blob.digest} from {self.label}")
        # Not every registry honours a range.
        given = re.match(r"bytes (\d{1,18})-", response.header("Content-Range") or "")
        position = int(given[1]) if given and response.status == 206 else 0
        for chunk in response.stream():
            skipped, position = max(start - position, 0), position + len(chunk)
            if position > start:
                yield chunk[skipped:]
        if position < blob.size and (response.status == 206 or response.header("Content-Length") is None):
            raise TransientError("the download stopped short")
