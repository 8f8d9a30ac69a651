"""Why a request gets no answer, in the form that OpenAI's clients expect."""

from typing import Any

from starlette.responses import JSONResponse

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
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def invalid(parameter: str, message: str) -> Problem:
    return Problem(400, "invalid_value", message, parameter)


def unsupported(parameter: str, advice: str = "Leave it out.") -> Problem:
    return Problem(400, "unsupported_parameter", f"The parameter {parameter} is not supported. {advice}", parameter)


def unavailable(message: str) -> Problem:
    return Problem(503, "unavailable", message)


def disconnected() -> Problem:
    """Nobody reads it. 499 is what nginx logs for the same."""
    return Problem(499, "disconnected", "The client closed the connection.")
