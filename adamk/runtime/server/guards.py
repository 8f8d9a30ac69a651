"""The API key."""

from collections.abc import Sequence
from hmac import compare_digest

from starlette.requests import Request

from adamk.runtime.server.problems import Problem


def check_key(request: Request, keys: Sequence[str]) -> int:
    """Gives the number of the request's key, from 1, or 0 if the server has none."""
    if not keys:
        return 0
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = [compare_digest(given.strip().encode("latin-1"), key.encode()) for key in keys]
    if scheme.lower() != "bearer" or not any(matches):
        raise Problem(401, "invalid_api_key", "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")
    return matches.index(True) + 1
