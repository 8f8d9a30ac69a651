"""`adamk serve` as a child process, and an HTTP client that adds little to what it times."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

import h11

from adamk.errors import AdamkError, CheckError

SILENCE_S = 120
_START_S, _STOP_S = 900, 40
_POLL_S = 0.01
_QUOTED_LINES = 30


@dataclass
class Reply:
    sent_s: float
    status: int = 0
    parts: list[tuple[float, bytes]] = field(default_factory=list)
    """The body, and when each part of it came."""

    @property
    def text(self) -> str:
        return b"".join(part for _, part in self.parts).decode()

    def events(self) -> list[tuple[float, Any]]:
        """A stream's events, but for its closing [DONE]."""
        events, rest = [], b""
        for arrival_s, part in self.parts:
            *whole, rest = (rest + part).split(b"\n\n")
            events += [(arrival_s, json.loads(each[len("data: ") :])) for each in whole if each != b"data: [DONE]"]
        return events


class Connection:
    def __init__(self, host: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._host, self._reader, self._writer = host, reader, writer
        self._http = h11.Connection(h11.CLIENT)

    async def post(self, path: str, body: Mapping[str, Any], parts: int | None = None) -> Reply:
        """With `parts`, it returns early, once that many have come."""
        content, http = json.dumps(body).encode(), self._http
        headers = [("host", self._host), ("content-type", "application/json"), ("content-length", str(len(content)))]
        request = http.send(h11.Request(method="POST", target=path, headers=headers))
        request += http.send(h11.Data(content)) + http.send(h11.EndOfMessage())
        reply = Reply(perf_counter())
        self._writer.write(request)
        return await self.receive(reply, parts)

    async def receive(self, reply: Reply, parts: int | None = None) -> Reply:
        """Goes on with a reply that came back early."""
        http, arrival_s = self._http, perf_counter()
        try:
            while parts is None or len(reply.parts) < parts:
                event = http.next_event()
                if event is h11.NEED_DATA:
                    async with asyncio.timeout(SILENCE_S):
                        received = await self._reader.read(2**16)
                    arrival_s = perf_counter()
                    http.receive_data(received)
                elif isinstance(event, h11.Data):
                    reply.parts.append((arrival_s, bytes(event.data)))
                elif isinstance(event, h11.Response):
                    reply.status = event.status_code
                else:
                    if http.their_state is h11.DONE:  # Else the server closes the connection.
                        http.start_next_cycle()
                    break
        except (OSError, h11.ProtocolError) as error:
            raise CheckError(f"The server's answer broke off: {error!r}.") from None
        return reply


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Connection]:
    address = urlsplit(url)
    try:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
    except OSError as error:
        raise CheckError(f"The server at {url} takes no connection: {error!r}.") from None
    try:
        yield Connection(address.netloc, reader, writer)
    finally:
        writer.close()


@dataclass(frozen=True)
class ServerProcess:
    process: "subprocess.Popen[bytes]"
    log: Path
    url: str
    start_s: float
    """From the command to readiness."""


@contextmanager
def serving(arguments: Sequence[str]) -> Iterator[ServerProcess]:
    """Gives the server once it is ready, on a free port of loopback, and stops it afterwards."""
    environment = {name: value for name, value in os.environ.items() if name != "ADAMK_API_KEY"}
    # This very adamk, also where it is not installed.
    search = (os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3]))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    command = [sys.executable, "-P", "-m", "adamk", "serve", "--port", "0", *arguments]
    with TemporaryDirectory(prefix="adamk-") as folder, (log := Path(folder, "log")).open("wb") as output:
        begun = perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
        try:
            yield ServerProcess(process, log, _await_ready(process, log), perf_counter() - begun)
        except AdamkError as error:
            error.add_note("\n  ".join(["The server's log ends:", *_read(log).splitlines()[-_QUOTED_LINES:]]))
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_S)
            process.kill()
            process.wait()


def _await_ready(process: "subprocess.Popen[bytes]", log: Path) -> str:
    deadline = time.monotonic() + _START_S
    while not (ready := re.search(r"Ready at (http://\S+),", _read(log))):
        if (code := process.poll()) is not None:
            kinds = {kind.exit_code: kind for kind in AdamkError.__subclasses__()}
            raise kinds.get(code, CheckError)(f"The server ended with exit code {code} before it was ready.")
        if time.monotonic() > deadline:
            raise CheckError(f"The server was not ready after {_START_S} s.")
        time.sleep(_POLL_S)
    return ready[1]


def _read(log: Path) -> str:
    return log.read_text(errors="replace")
