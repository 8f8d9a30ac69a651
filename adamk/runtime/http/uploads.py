"""Reads requests' bodies, within limits on their size, their time, their number and their memory together.

At a limit, the upload that has been silent for longest gives way. Refusing the newest would let one client that stalls
lock all others out.
"""

import asyncio
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request

from adamk.runtime.http.problems import Problem, disconnected
from adamk.runtime.http.settings import Settings

_SPARE_UPLOADS = 64
"""Beyond `--max-queue`: a batch's worth."""
LARGEST_BODIES = 16
"""All uploads together may hold as much as this many of `--max-body-bytes`."""


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    content: bytearray = field(default_factory=bytearray)
    problem: Problem | None = None


class Uploads:
    """Only the event loop touches it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._open: dict[_Upload, int] = {}  # With their bytes, the longest silent first.
        self._bytes = 0

    async def read(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Problem(400, "invalid_json", "The body has a Content-Encoding. Send it uncompressed.")
        declared = int(request.headers.get("content-length", 0))
        self._check_size(declared)
        upload = _Upload(asyncio.timeout(self._settings.upload_s))
        try:
            async with upload.deadline:
                self._open[upload] = 0
                asyncio.get_running_loop().call_soon(self._make_room)  # A body that came whole is gone by then.
                async for part in request.stream():
                    upload.content += part
                    self._check_size(len(upload.content))
                    if upload in self._open and part and len(upload.content) != declared:
                        self._bytes += len(part)
                        self._open[upload] = self._open.pop(upload) + len(part)
                        self._make_room()
            return bytes(upload.content)
        except ClientDisconnect:
            raise disconnected() from None
        except TimeoutError:
            message = f"The body did not arrive within {self._settings.upload_s:g} s (--upload-seconds)."
            raise upload.problem or Problem(408, "upload_timeout", message) from None
        finally:
            self._bytes -= self._open.pop(upload, 0)
            upload.content.clear()  # An error's traceback would hold it until the next collection.

    def fail_all(self, problem: Problem) -> None:
        while self._open:
            self._fail_oldest(problem)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise Problem(
                413, "body_too_large", f"The body is larger than the limit of {limit} bytes (--max-body-bytes)."
            )

    def _make_room(self) -> None:
        most, most_bytes = self._settings.max_queue + _SPARE_UPLOADS, LARGEST_BODIES * self._settings.max_body_bytes
        while len(self._open) > most or self._bytes > most_bytes:
            self._fail_oldest(Problem(429, "queue_full", "Too many uploads are open, and this one was the slowest."))

    def _fail_oldest(self, problem: Problem) -> None:
        upload = next(iter(self._open))
        self._bytes -= self._open.pop(upload)
        upload.problem = problem
        if not upload.deadline.expired():
            upload.deadline.reschedule(0)
