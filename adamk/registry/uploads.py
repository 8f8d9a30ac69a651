"""Uploads one blob. One streamed PUT is the default, since some registries take no chunks."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from adamk.artifact.content import Content, blob_of, chunks
from adamk.errors import UnavailableError
from adamk.registry.login import ForbiddenError, RefusedError, with_query
from adamk.registry.retries import Backoff, TransientError
from adamk.registry.session import Session
from adamk.registry.wire import Response

_BYTES = "application/octet-stream"


class Upload:
    def __init__(self, session: Session, name: str, content: Content, sent: Callable[[int, int], None]) -> None:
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
