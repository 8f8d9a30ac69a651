"""The two generating routes, from a request's first byte to its line in the log.

This is a plain ASGI endpoint: a token's way to the socket has no generator, task group or middleware to pass.
"""

import asyncio
from time import perf_counter
from uuid import uuid4

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from adamk.runtime.server.desk import Desk
from adamk.runtime.server.exchange import Exchange
from adamk.runtime.server.front import Front
from adamk.runtime.server.guards import check_key
from adamk.runtime.server.log import log_bug, requests_logger
from adamk.runtime.server.problems import Problem, disconnected, invalid, unavailable
from adamk.runtime.server.schema import Body, ChatBody
from adamk.runtime.server.wire import DONE, Wire, event
from adamk.runtime.serving.api import NotServingError, ParameterError, QueueFullError

# The last keeps nginx from collecting tokens before it passes them on.
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_QUICK_PIECES = 256
"""A longer answer is put together on a thread."""


class Generate:
    def __init__(self, front: Front, kind: type[Body]) -> None:
        self._front = front
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._front.open_requests += 1
        try:
            await _Call(self._front, self._kind, Request(scope, receive), send).run()
        finally:
            self._front.open_requests -= 1


class _Call:
    def __init__(self, front: Front, kind: type[Body], request: Request, send: Send) -> None:
        self._front, self._kind, self._request, self._send = front, kind, request, send
        self._arrival_s = perf_counter()
        self._name = f"{'chatcmpl' if kind is ChatBody else 'cmpl'}-{uuid4().hex}"
        self._exchange: Exchange | None = None
        self._streaming = False

    async def run(self) -> None:
        problem = None
        try:
            await self._answer()
        except Exception as error:
            problem = as_problem(error)
            self._front.metrics.failed(problem.status)
            if self._streaming:
                await self._write(event(problem.body()) + DONE, more=False)
            else:
                await self._respond(problem.response())
        self._log(problem)

    async def _answer(self) -> None:
        settings = self._front.settings
        key = check_key(self._request, settings.api_keys)
        # The body first: a 503 closes the connection, and unread bytes would make that a reset.
        content = await self._front.uploads.read(self._request)
        desk = self._front.ready_desk()
        job = await desk.read(self._name, content, self._kind, key)
        del content
        with desk.submitted(job, self._arrival_s) as self._exchange:
            wire = Wire(self._name, settings.names[0], job, desk.tokenizer)
            watcher = asyncio.create_task(self._watch(desk, self._exchange))
            try:
                await (self._stream if job.body.stream else self._collect)(self._exchange, wire)
            finally:
                watcher.cancel()

    async def _watch(self, desk: Desk, exchange: Exchange) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        desk.fail(exchange, disconnected())

    async def _stream(self, exchange: Exchange, wire: Wire) -> None:
        headers = [*_STREAM_HEADERS, (b"x-request-id", self._name.encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._streaming = True
        while True:
            chunks = "".join(map(wire.chunk, await exchange.pieces()))
            if exchange.is_over:
                break
            await self._write(chunks, more=True)
        if exchange.problem:
            await self._write(chunks, more=True)
            raise exchange.problem
        await self._write(chunks + wire.ending(exchange.usage), more=False)

    async def _collect(self, exchange: Exchange, wire: Wire) -> None:
        pieces = await exchange.pieces()
        if exchange.problem:
            raise exchange.problem
        if len(pieces) > _QUICK_PIECES:
            content = await asyncio.to_thread(wire.whole, pieces, exchange.usage)
        else:
            content = wire.whole(pieces, exchange.usage)
        await self._respond(Response(content, media_type="application/json"))

    async def _write(self, text: str, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    async def _respond(self, response: Response) -> None:
        response.headers["x-request-id"] = self._name
        await response(self._request.scope, self._request.receive, self._send)

    def _log(self, problem: Problem | None) -> None:
        words = [self._name, f"status={problem.status} code={problem.code}" if problem else "status=200"]
        if exchange := self._exchange:
            words += [f"{key}={exchange.usage[key]}" for key in ("prompt_tokens", "completion_tokens")]
            if exchange.first_token_s is not None:
                words.append(f"first_token_ms={exchange.first_token_s * 1e3:.2f}")
        requests_logger.info("%s total_ms=%.2f", " ".join(words), (perf_counter() - self._arrival_s) * 1e3)


def as_problem(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case ParameterError():
            return invalid(error.parameter, str(error))
        case QueueFullError():
            return Problem(429, "queue_full", str(error))
        case NotServingError():
            return unavailable(str(error))
    return log_bug(error)
