"""Why a request gets no answer. Nothing that a client or the model wrote is logged."""

import logging
import traceback
from typing import Any

from starlette.responses import JSONResponse

from adamk.version import __version__

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
# Behind a balancer of connections, such as a Kubernetes Service, a retry on the same one would come here again.
_ELSEWHERE = {"retry-after": "1", "connection": "close"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: _ELSEWHERE, 503: _ELSEWHERE}


class Problem(Exception):
    """The message may quote the request, so only `status` and `code` may be logged."""

    def __init__(self, status: int, code: str, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.parameter = parameter

    def body(self) -> dict[str, Any]:
        """As OpenAI's clients expect it."""
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}

    def response(self, body: dict[str, Any] | None = None) -> JSONResponse:
        return JSONResponse(body or self.body(), self.status, _HEADERS.get(self.status))


def invalid(parameter: str, message: str) -> Problem:
    return Problem(400, "invalid_value", message, parameter)


def missing(parameter: str) -> Problem:
    return Problem(400, "missing_parameter", f"The parameter {parameter} is required.", parameter)


def unsupported(parameter: str, advice: str = "Leave it out.") -> Problem:
    return Problem(400, "unsupported_parameter", f"The parameter {parameter} is not supported. {advice}", parameter)


def unavailable(message: str) -> Problem:
    return Problem(503, "unavailable", message)


def disconnected() -> Problem:
    """Nobody reads it. 499 is what nginx logs for the same."""
    return Problem(499, "disconnected", "The client closed the connection.")


logger = logging.getLogger("adamk.server")
requests_logger = logger.getChild("requests")


def log_bug(error: Exception) -> Problem:
    """Logs where it happened. The message is left out, as it may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s, which is a bug in adamk %s:\n%s", type(error).__name__, __version__, frames)
    return Problem(500, "internal_error", "The request failed through a bug in adamk. The server's log says where.")
