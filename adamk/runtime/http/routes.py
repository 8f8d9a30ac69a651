"""The routes, and what they share.

This is a plain ASGI endpoint: a token's way to the socket has no generator, task group or middleware to pass.
"""

import asyncio
import re
import time
from collections.abc import Sequence
from functools import cache
from hmac import compare_digest
from time import perf_counter
from typing import Any, Literal
from uuid import uuid4

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from adamk.artifact.artifact import Artifact
from adamk.errors import UnavailableError
from adamk.runtime.http.apis.encoder import Encoder
from adamk.runtime.http.apis.openapi import openapi
from adamk.runtime.http.apis.table import ENDPOINTS, Endpoint, Generating
from adamk.runtime.http.dispatcher import Dispatcher
from adamk.runtime.http.metrics import Metrics
from adamk.runtime.http.problems import Problem, disconnected, invalid, log_bug, requests_logger, unavailable
from adamk.runtime.http.reply import Reply
from adamk.runtime.http.settings import Settings
from adamk.runtime.http.uploads import Uploads
from adamk.runtime.http.validation import parse
from adamk.runtime.serving.api import NotServingError, ParameterError, QueueFullError
from adamk.version import __version__

Status = Literal["starting", "ready", "draining", "failed"]
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_REFUSALS = {
    "starting": "The server is still loading the model.",
    "draining": "The server is shutting down.",
    "failed": "The engine has failed, and the server is shutting down.",
}
# The last keeps nginx from collecting tokens before it passes them on.
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_GENERATING = {endpoint.path: endpoint for endpoint in ENDPOINTS if isinstance(endpoint, Generating)}
_QUICK_PIECES = 256
"""A longer answer, or one with a prompt's log probabilities, is put together on a thread."""
_REQUEST_ID = re.compile(r"[!-~]{1,200}")
"""A client's own goes into the log, where it must not pass for other words or lines."""


class AppState:
    def __init__(self, artifact: Artifact, settings: Settings) -> None:
        self.artifact = artifact
        self.settings = settings
        self.metrics = Metrics(artifact, settings.names[0], lambda: self.status == "ready")
        self.uploads = Uploads(settings)
        self.dispatcher: Dispatcher | None = None
        self.draining = False
        self.failure: Exception | None = None
        self.open_requests = 0
        """From their first byte to their answer's last."""

    @property
    def status(self) -> Status:
        if self.failure:
            return "failed"
        return "draining" if self.draining else "ready" if self.dispatcher else "starting"

    def ready_dispatcher(self) -> Dispatcher:
        if (status := self.status) != "ready":
            raise unavailable(_REFUSALS[status])
        assert self.dispatcher
        return self.dispatcher


def make_app(state: AppState) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for endpoint in ENDPOINTS:
        app.router.routes.append(Route(endpoint.path, _Post(state, endpoint), methods=["POST"]))
    _add_models(app, state)
    _add_probes(app, state)

    @app.exception_handler(Problem)
    @app.exception_handler(UnavailableError)
    async def refuse(request: Request, error: Exception) -> Response:
        return _as_problem(error).response()

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"There is no route {request.method} {request.url.path}. GET /openapi.json lists the routes."
        problem = Problem(error.status_code, "no_route", message)
        endpoint = next((each for each in ENDPOINTS if request.url.path.startswith(each.path)), ENDPOINTS[0])
        return JSONResponse(endpoint.error(problem), error.status_code, error.headers)

    described = cache(lambda: openapi(app))

    @app.get("/openapi.json", summary="This description")
    def description(request: Request) -> Response:  # Not async, so that it runs on a thread: it takes milliseconds.
        _check_key(request, state.settings.api_keys)
        return JSONResponse(described())

    return app


def _add_models(app: FastAPI, state: AppState) -> None:
    created = int(time.time())

    def card(name: str) -> dict[str, Any]:
        own = {"max_model_len": state.artifact.max_context, "digest": state.artifact.digest}
        return {"id": name, "object": "model", "created": created, "owned_by": "adamk", **own}

    @app.get("/v1/models", summary="The model's names")
    async def models(request: Request) -> Response:
        _check_key(request, state.settings.api_keys)
        state.ready_dispatcher()  # Many scripts wait for this route in place of /health.
        return JSONResponse({"object": "list", "data": [card(name) for name in state.settings.names]})

    @app.get("/v1/models/{name:path}", summary="One of the model's names")
    async def model(request: Request, name: str) -> Response:
        _check_key(request, state.settings.api_keys)
        state.ready_dispatcher().parser.check_model(name)
        return JSONResponse(card(name))


def _add_probes(app: FastAPI, state: AppState) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"], summary="Whether the server is ready")
    async def health() -> Response:
        return JSONResponse({"status": (status := state.status)}, 200 if status == "ready" else 503)

    @app.api_route("/health_generate", methods=["GET", "HEAD"], summary="Whether the engine makes tokens")
    async def health_generate() -> Response:
        if state.status == "ready":
            await state.ready_dispatcher().prove_alive()
        return await health()

    @app.get("/version", summary="The version of adamk, and the digests of what it serves")
    async def version() -> Response:
        named = state.dispatcher.parser.choices.catalogues if state.dispatcher else {}
        catalogues = {name: catalogue.digest for name, catalogue in named.items()}
        return JSONResponse({"version": __version__, "digest": state.artifact.digest, "catalogues": catalogues})

    @app.get("/metrics", summary="Prometheus metrics")
    def metrics() -> Response:  # Not async, so that it runs on a thread: it takes milliseconds.
        return Response(state.metrics.text(), media_type=_PROMETHEUS_TEXT)


def _check_key(request: Request, keys: Sequence[str]) -> int:
    """Gives the number of the request's key, from 1, or 0 if the server has none."""
    if not keys:
        return 0
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    for given in (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
        matches = [compare_digest(given.strip().encode("latin-1"), key.encode()) for key in keys]
        if any(matches):
            return matches.index(True) + 1
    message = "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
    raise Problem(401, "invalid_api_key", message)


def shed(state: AppState, path: str, headers: Sequence[tuple[bytes, bytes]], body_bytes: int) -> Response | None:
    """The app's answer to a POST, if that is a 429 for which it would not read the body. It is counted and logged."""
    if endpoint := _GENERATING.get(path):
        return _Call(state, endpoint, Request({"type": "http", "headers": headers})).shed(body_bytes)
    return None


class _Post:
    def __init__(self, state: AppState, endpoint: Endpoint) -> None:
        self._state = state
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._state.open_requests += 1
        try:
            await _Call(self._state, self._endpoint, Request(scope, receive)).run(send)
        finally:
            self._state.open_requests -= 1


class _Call:
    def __init__(self, state: AppState, endpoint: Endpoint, request: Request) -> None:
        self._state, self._endpoint, self._request = state, endpoint, request
        self._arrival_s = perf_counter()
        self._name = f"{endpoint.prefix}{uuid4().hex}"
        """Never the client's id, since it names the engine's requests and their cache scope."""
        given = request.headers.get("x-request-id", "")
        self._id = given if _REQUEST_ID.fullmatch(given) else self._name
        self._reply: Reply | None = None
        self._stream_encoder: Encoder | None = None
        """Set once a stream has begun."""

    async def run(self, send: Send) -> None:
        self._send, problem = send, None
        try:
            await self._answer()
        except Exception as error:
            problem = self._counted(error)
            if self._stream_encoder:
                await self._write(self._stream_encoder.failure(problem), more=False)
            else:
                await self._respond(problem.response(self._endpoint.error(problem)))
        self._log(problem)

    def shed(self, body_bytes: int) -> Response | None:
        try:
            _check_key(self._request, self._state.settings.api_keys)
            self._state.ready_dispatcher().shedder.check(body_bytes)
        except QueueFullError as error:
            self._log(problem := self._counted(error))
            return self._named(problem.response(self._endpoint.error(problem)))
        except Problem:
            pass
        return None

    def _counted(self, error: Exception) -> Problem:
        problem = _as_problem(error)
        self._state.metrics.failed(problem.status)
        return problem

    async def _answer(self) -> None:
        settings, endpoint = self._state.settings, self._endpoint
        key = _check_key(self._request, settings.api_keys)
        # The body first: a 503 closes the connection, and unread bytes would make that a reset.
        content = await self._state.uploads.read(self._request)
        dispatcher = self._state.ready_dispatcher()
        parser = dispatcher.parser
        if not isinstance(endpoint, Generating):
            answer = await dispatcher.read(content, lambda it: JSONResponse(endpoint.answer(parser, it)))
            return await self._respond(answer)
        received = await dispatcher.received(content, lambda it: parser.read(self._name, parse(it, endpoint.body), key))
        del content
        if received.parsed.grammar:
            received = await dispatcher.compiled(received)
        parsed = received.parsed
        with dispatcher.submitted(received, self._arrival_s) as self._reply:
            encoder = endpoint.encoder(self._name, settings.names[0], parsed, self._reply.usage)
            watcher = asyncio.create_task(self._watch(dispatcher, self._reply))
            try:
                await (self._stream if parsed.body.stream else self._collect)(self._reply, encoder)
            finally:
                watcher.cancel()

    async def _watch(self, dispatcher: Dispatcher, reply: Reply) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        dispatcher.fail(reply, disconnected())

    async def _stream(self, reply: Reply, encoder: Encoder) -> None:
        headers = [*_STREAM_HEADERS, *self._id_headers]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._stream_encoder = encoder
        is_slow = reply.parsed.scores_prompt
        while True:
            chunking, is_over = map(encoder.chunk, await reply.pieces()), reply.is_over
            chunks = await asyncio.to_thread("".join, chunking) if is_slow else "".join(chunking)
            if is_over:
                break
            await self._write(chunks, more=True)
        if reply.problem:
            await self._write(chunks, more=True)
            raise reply.problem
        await self._write(chunks + encoder.ending(), more=False)

    async def _collect(self, reply: Reply, encoder: Encoder) -> None:
        pieces = await reply.pieces()
        if reply.problem:
            raise reply.problem
        if len(pieces) > _QUICK_PIECES or reply.parsed.scores_prompt:
            content = await asyncio.to_thread(encoder.whole, pieces)
        else:
            content = encoder.whole(pieces)
        await self._respond(Response(content, media_type="application/json"))

    async def _write(self, text: str, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    async def _respond(self, response: Response) -> None:
        await self._named(response)(self._request.scope, self._request.receive, self._send)

    def _named(self, response: Response) -> Response:
        response.raw_headers += self._id_headers
        return response

    @property
    def _id_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode(), self._id.encode()) for name in self._endpoint.id_headers]

    def _log(self, problem: Problem | None) -> None:
        words = [self._name, f"status={problem.status} code={problem.code}" if problem else "status=200"]
        if self._id != self._name:
            words.append(f"request_id={self._id}")
        if reply := self._reply:
            words += [f"{key}={getattr(reply.usage, key)}" for key in ("prompt_tokens", "completion_tokens")]
            if reply.first_token_s is not None:
                words.append(f"first_token_ms={reply.first_token_s * 1e3:.2f}")
        requests_logger.info("%s total_ms=%.2f", " ".join(words), (perf_counter() - self._arrival_s) * 1e3)


def _as_problem(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case ParameterError(parameter="width"):
            return invalid("n", f"n is the width of the beam. {error}")
        case ParameterError():
            return invalid(error.parameter, str(error))
        case QueueFullError():
            return Problem(429, "queue_full", str(error))
        case NotServingError():
            return unavailable(str(error))
    return log_bug(error)
