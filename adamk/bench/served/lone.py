"""Sends a completion on a connection of its own, and times its first token and its last.

One process must keep up with all of a server's tokens, or its own delay would pass for the server's. So the tokens in
between are not parsed.
"""

import asyncio
import json
from time import perf_counter
from urllib.parse import urlsplit

from adamk.bench.served.client import SILENCE_S
from adamk.bench.served.rounds import Shape, body_of, check_lengths
from adamk.errors import CheckError

_EVENT, _END = b"data: {", b"data: [DONE]"
_OK, _TOO_BUSY = b"200", b"429"


class _Answer(asyncio.Protocol):
    def __init__(self) -> None:
        self.content = bytearray()
        self.first_s: float | None = None
        self.last_s = perf_counter()
        self.closed = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.content += data
        if self.content.find(_END, -len(data) - len(_END)) >= 0 or _EVENT in data:
            self.last_s = perf_counter()
        if self.first_s is None and _EVENT in self.content:
            self.first_s = self.last_s = perf_counter()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


async def complete(url: str, prompt: list[int], tokens: int) -> tuple[float, float] | None:
    """A `clients.Send`, but for the URL."""
    address, shape = urlsplit(url), Shape(len(prompt), tokens)
    body = json.dumps(body_of(prompt, shape), separators=(",", ":"))
    headers = f"host: {address.netloc}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    assert address.hostname and address.port
    try:
        transport, answer = await asyncio.get_running_loop().create_connection(_Answer, address.hostname, address.port)
    except OSError as error:
        raise CheckError(f"The server at {url} takes no connection: {error!r}.") from None
    try:
        transport.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\nconnection: close\r\n\r\n{body}".encode())
        while not (await asyncio.wait([answer.closed], timeout=SILENCE_S))[0]:
            if perf_counter() - answer.last_s > SILENCE_S:
                raise CheckError(f"The server was silent for {SILENCE_S} s.")
    finally:
        transport.close()
    return _times(answer, shape)


def _times(answer: _Answer, shape: Shape) -> tuple[float, float] | None:
    head, _, body = bytes(answer.content).partition(b"\r\n\r\n")
    if (status := head.partition(b" ")[2][: len(_OK)]) == _TOO_BUSY:
        return None
    # The server ends a chunk only between events.
    last = body[max(body.rfind(_EVENT), 0) :].partition(b"\n\n")[0].removeprefix(b"data: ")
    if status != _OK or answer.first_s is None or _END not in body or not (usage := json.loads(last).get("usage")):
        raise CheckError(f"A request of the benchmark failed: {last.decode(errors='replace') or 'no answer came'}")
    check_lengths(shape, usage["prompt_tokens"], usage["completion_tokens"])
    return answer.first_s, answer.last_s
