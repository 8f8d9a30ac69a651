"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Route

from adamk.errors import UnavailableError
from adamk.runtime.server.front import Front
from adamk.runtime.server.generate import Generate, as_problem
from adamk.runtime.server.guards import check_key
from adamk.runtime.server.problems import Problem
from adamk.runtime.server.schema import ChatBody, CompletionBody
from adamk.version import __version__

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def make_app(front: Front) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for path, kind in (("/v1/completions", CompletionBody), ("/v1/chat/completions", ChatBody)):
        app.router.routes.append(Route(path, Generate(front, kind), methods=["POST"]))
    _add_models(app, front)
    _add_probes(app, front)

    @app.exception_handler(Problem)
    @app.exception_handler(UnavailableError)
    async def refuse(request: Request, error: Exception) -> Response:
        return as_problem(error).response()

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"There is no route {request.method} {request.url.path}. "
            "The API is POST /v1/completions, POST /v1/chat/completions and GET /v1/models."
        )
        return JSONResponse(Problem(error.status_code, "no_route", message).body(), error.status_code, error.headers)

    return app


def _add_models(app: FastAPI, front: Front) -> None:
    created = int(time.time())

    def card(name: str) -> dict[str, Any]:
        own = {"max_model_len": front.artifact.max_context, "digest": front.artifact.digest}
        return {"id": name, "object": "model", "created": created, "owned_by": "adamk", **own}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        check_key(request, front.settings.api_keys)
        front.ready_desk()  # Many scripts wait for this route in place of /health.
        return JSONResponse({"object": "list", "data": [card(name) for name in front.settings.names]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        check_key(request, front.settings.api_keys)
        front.ready_desk().jobs.check_model(name)
        return JSONResponse(card(name))


def _add_probes(app: FastAPI, front: Front) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"status": (status := front.status)}, 200 if status == "ready" else 503)

    @app.api_route("/health_generate", methods=["GET", "HEAD"])
    async def health_generate() -> Response:
        if front.status == "ready":
            await front.ready_desk().prove_alive()
        return await health()

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__, "digest": front.artifact.digest})

    @app.get("/metrics")
    def metrics() -> Response:  # Not async, so that it runs on a thread: it takes milliseconds.
        return Response(front.metrics.text(), media_type=_PROMETHEUS_TEXT)
