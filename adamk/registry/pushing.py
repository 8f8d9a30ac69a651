"""Pushes an artifact: the blobs that the registry lacks, then the manifest, which makes it visible."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from adamk.artifact.artifact import Artifact
from adamk.artifact.content import Blob, Content, blob_of, chunks
from adamk.artifact.encoding import digest_of
from adamk.artifact.manifest import MANIFEST, MODELPACK
from adamk.errors import CheckError, InputError, UnavailableError
from adamk.registry.access import Access
from adamk.registry.client import Backoff, Response, TransientError
from adamk.registry.reference import Reference, is_tag
from adamk.registry.repository import Repository
from adamk.registry.session import ForbiddenError, RefusedError, Session, with_query
from adamk.registry.signatures import Signature, as_files, kept_signatures, signature_tag
from adamk.registry.transfers import Reached, TransferProgress, move_all

_BYTES = "application/octet-stream"


def push(
    artifact: Artifact,
    reference: Reference | str,
    access: Access | None = None,
    *,
    move_tag: bool = False,
    chunk_bytes: int | None = None,
    progress: TransferProgress | None = None,
) -> Reference:
    """Gives the reference with the digest, and with the tag that was written, if any.

    Without a tag or a digest, the tag is the artifact's version. Signatures that came with the artifact go too.
    """
    reference = _destination(artifact, Reference.parse(reference) if isinstance(reference, str) else reference)
    progress = progress or TransferProgress()
    signatures = kept_signatures(artifact.path, artifact.digest)
    files = {name: content for name, content in artifact.folder.contents().items() if name != MANIFEST}
    files |= {name: data for name, data in as_files(signatures).items() if not name.endswith(".json")}
    names = {blob_of(content): name for name, content in files.items()}

    def send(blob: Blob, sent: Reached) -> None:
        if not repository.has(blob):
            Upload(repository.session, names[blob], files[names[blob]], sent).run(chunk_bytes)

    with closing(Repository(reference, access or Access(), "pull,push")) as repository:
        _guard_tag(repository, reference, move_tag, None)
        move_all(f"Pushing to {repository.label}", names, send, progress)
        present = blob_of(files[MODELPACK])
        before = _guard_tag(repository, reference, move_tag, present)  # Again: an upload takes minutes.
        if before != artifact.digest:
            stays = reference.tag not in (None, "latest") and not move_tag
            repository.put_manifest(reference.tag or artifact.digest, artifact.folder.manifest, only_if_free=stays)
            if stays:
                _guard_tag(repository, reference, move_tag, present)
            if before:
                progress.note(f"The tag {reference.tag} has been moved. It named {before}.")
        _attach(repository, artifact.digest, signatures, present)
    return reference


def version_tag(artifact: Artifact) -> str | None:
    tag = artifact.record.deployment.version.replace("+", "_")  # As Helm spells a version's build metadata.
    return tag if is_tag(tag) else None


def _destination(artifact: Artifact, reference: Reference) -> Reference:
    if reference.digest not in (None, artifact.digest):
        raise CheckError(f"Cannot push to {reference}: the artifact's digest is {artifact.digest}.")
    tag = reference.tag or (None if reference.digest else version_tag(artifact))
    if not tag and not reference.digest:
        version = artifact.record.deployment.version
        raise InputError(f"The artifact's version, {version!r}, cannot be a tag. Give one: {reference}:TAG")
    return replace(reference, tag=tag, digest=artifact.digest)


def _guard_tag(repository: Repository, reference: Reference, move_tag: bool, present: Blob | None) -> str | None:
    """What the tag names now."""
    manifest = repository.before_writing(reference.tag, present) if reference.tag else None
    current = None if manifest is None else digest_of(manifest)
    if current not in (None, reference.digest) and not move_tag and reference.tag != "latest":
        raise CheckError(
            f"The tag {reference.tag} in {repository.label} already names other content, {current}. "
            "Give the deployment a new version, push to another tag, or add --move-tag."
        )
    return current


def _attach(repository: Repository, digest: str, signatures: list[Signature], present: Blob) -> None:
    tag = signature_tag(digest)
    for signature in reversed(signatures):
        if signature.is_referrer:
            repository.add_referrer(digest, signature.manifest, signature.entry(), present)
        elif (merged := signature.merged_into(held := repository.before_writing(tag, present))) != held:
            repository.put_manifest(tag, merged)


class Upload:
    def __init__(self, session: Session, name: str, content: Content, sent: Reached) -> None:
        """`sent` gets the position and the size of each piece as it leaves."""
        self._session = session
        self._name = name
        self._content = content
        self._blob = blob_of(content)
        self._sent = sent
        self._location: str | None = None
        self._confirmed = 0
        self._least_chunk = 0

    def run(self, chunk_bytes: int | None) -> None:
        """With `chunk_bytes`, a cut connection costs one chunk instead of the blob."""
        try:
            self._run(chunk_bytes)
        except Exception:
            self._cancel()
            raise

    def _run(self, chunk_bytes: int | None) -> None:
        backoff, furthest = Backoff(self._session.host), 0
        while True:
            try:
                if chunk_bytes and self._blob.size > chunk_bytes:
                    self._send_chunks(chunk_bytes)
                else:
                    self._begin()
                self._finish()
                return
            except TransientError as error:
                if self._confirmed > furthest:
                    furthest = self._confirmed
                    backoff.progressed()
                backoff.wait(error)

    def _cancel(self) -> None:
        """Lets the registry free what it holds of the upload. If that fails, it times the upload out."""
        location, self._location, self._confirmed = self._location, None, 0
        if location and self._blob.digest not in location:  # Never the address of the finished blob.
            with suppress(UnavailableError, TransientError):
                self._session.request("DELETE", location, {"Content-Length": "0"}).read()

    def _begin(self) -> None:
        self._cancel()
        response = self._session.request("POST", "blobs/uploads/", {"Content-Length": "0"})
        if not response.header("Location"):
            raise self._session.unexpected(response, f"start the upload of {self._name}")
        self._advance(response)
        self._least_chunk = response.number("OCI-Chunk-Min-Length")

    def _resume(self) -> bool:
        """Asks the registry how much it has."""
        if self._location is None:
            return False
        response = self._session.request("GET", self._location)
        held = re.fullmatch(r"(?:bytes=)?0-([1-9]\d{0,17})", response.header("Range") or "")
        if response.status not in (200, 202, 204) or not held or int(held[1]) >= self._blob.size:
            response.read()
            return False
        self._advance(response)
        self._confirmed = int(held[1]) + 1
        return True

    def _send_chunks(self, chunk_bytes: int) -> None:
        resumed = self._resume()
        if not resumed:
            self._begin()
        reader = _Reader(self._content)
        while (start := self._confirmed) < self._blob.size:
            end = min(start + max(chunk_bytes, self._least_chunk), self._blob.size)
            response = self._send("PATCH", "", reader, end, {"Content-Range": f"{start}-{end - 1}"})
            if resumed and response.status in (400, 404, 416):
                self._location = None
                raise TransientError(f"it lost the upload ({response.complaint()})")
            if response.status == 416:  # The next try asks where to go on.
                raise TransientError(f"it expected another chunk ({response.complaint()})")
            self._advance(response)
            self._confirmed, resumed = end, False

    def _finish(self) -> None:
        query = f"digest={self._blob.digest}"
        self._advance(self._send("PUT", query, _Reader(self._content), self._blob.size, {}))

    def _send(self, method: str, query: str, reader: "_Reader", end: int, headers: dict[str, str]) -> Response:
        assert self._location is not None
        start = self._confirmed

        def body() -> Iterator[bytes]:
            position = start
            for chunk in reader.between(start, end):
                position += len(chunk)
                self._sent(position, len(chunk))
                yield chunk

        url = with_query(self._location, query) if query else self._location
        try:
            return self._session.request(
                method, url, {"Content-Type": _BYTES, "Content-Length": str(end - start), **headers}, body
            )
        except RefusedError as error:
            if isinstance(error, ForbiddenError) or start == end:
                raise
            self._begin()  # Raises if the login really is at fault.
            raise UnavailableError(
                f"Cannot upload {self._name}: {self._session.host} accepts the login, but its token ran out during a "
                f"request of {end - start:,} bytes. Try --chunk-size 64MiB, or a smaller one."
            ) from None

    def _advance(self, response: Response) -> None:
        # ECR answers a chunk with 201 where the specification says 202.
        if response.status not in (200, 201, 202, 204):
            error = self._session.unexpected(response, f"upload {self._name}")
            if response.status == 413:
                error.add_note("It limits the size of a request. Try --chunk-size 64MiB, or a smaller one.")
            elif self._location and self._confirmed < self._blob.size and "digest=" not in response.url:
                error.add_note("Not every registry takes chunks. Try without --chunk-size.")
            raise error
        response.read()
        if location := response.header("Location"):
            self._location = response.resolve(location)


class _Reader:
    """Ranges of a file. While each follows the last, the file is read and hashed only once."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._pieces = chunks(content)
        self._rest = b""
        self._position = 0

    def between(self, start: int, end: int) -> Iterator[bytes]:
        if start != self._position:
            self._pieces, self._rest, self._position = chunks(self._content, start), b"", start
        while self._position < end:
            data, wanted = self._rest or next(self._pieces), end - self._position
            piece, self._rest = data[:wanted], data[wanted:]
            self._position += len(piece)
            yield piece
