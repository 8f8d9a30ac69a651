"""Requests to one repository. Credentials go to the registry and its token service, and nowhere else."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from urllib.parse import unquote, urlsplit

from adamk.errors import UnavailableError
from adamk.registry.access import Access, is_loopback, origin
from adamk.registry.client import Body, HttpClient, NotTlsError, Response, host_of
from adamk.registry.credentials import DOCKER_HUB
from adamk.registry.login import ForbiddenError, Login, RefusedError
from adamk.registry.reference import Reference

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_REFUSALS = (401, 403)
_IN_REPOSITORY = re.compile(r"/v2/(.+)/(?:manifests|blobs|tags|referrers)/[^/]+")
"""Not an upload's location, which is opaque, and belongs to the repository that gave it out."""


class Session:
    """It opens nothing until the first request."""

    def __init__(self, reference: Reference, access: Access, actions: str) -> None:
        self.host = reference.host
        self._access = access
        self._address, self._repository = reference.host, reference.repository
        if reference.host in DOCKER_HUB:
            self._address = "registry-1.docker.io"
            self._repository = self._repository if "/" in self._repository else f"library/{self._repository}"
        self._plain = access.plain_http or reference.plain_http
        self._scheme = "http" if self._plain else "https"
        self._loopback = is_loopback(origin(self.url(""))[1])
        self._actions = actions
        self._logins: dict[str, Login] = {}

    def url(self, path: str) -> str:
        return f"{self._scheme}://{self._address}/v2/{self._repository}/{path}"

    def request(
        self, method: str, target: str, headers: Mapping[str, str] | None = None, body: Body = None
    ) -> Response:
        """One try, with its login and redirects. `target` is a path within the repository, or a whole URL."""
        while True:
            url = target if "://" in target else self.url(target)
            try:
                return self._follow(url, lambda hop: self._exchange(method, hop, headers or {}, body))
            except NotTlsError:
                if not self._loopback or url.startswith("http:") or "://" in target:
                    raise
                self._scheme = "http"

    def unexpected(self, response: Response, doing: str) -> UnavailableError:
        return UnavailableError(f"Cannot {doing}: {host_of(response.url)} answered {response.complaint()}.")

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

    @cached_property
    def _client(self) -> HttpClient:
        return HttpClient(self._access.tls_context(self.host))

    def _exchange(self, method: str, url: str, headers: Mapping[str, str], body: Body) -> Response:
        """With the login of the repository that `url` lies in: a redirect may lead to another team's."""
        if origin(url) != origin(self.url("")):
            return self._client.exchange(method, url, headers, body)
        inside = _IN_REPOSITORY.fullmatch(unquote(urlsplit(url).path))
        repository = inside[1] if inside else self._repository
        login = self._logins.setdefault(repository, Login(self.host, repository, self._actions, self._log_in_at))
        renewed = method == "DELETE"  # Cancelling an upload is not worth a token with the right to delete.
        while True:
            authorization = login.authorization
            response = self._client.exchange(method, url, _with(headers, authorization), body)
            if response.status not in _REFUSALS:
                return response
            complaint = response.complaint()
            if renewed or not login.renew(authorization, response):
                raise (ForbiddenError if response.status == 403 else RefusedError)(login.refusal(complaint))
            renewed = True

    def _log_in_at(
        self, method: str, realm: str, headers: Mapping[str, str], body: Body, authorization: str | None
    ) -> Response:
        def send(url: str) -> Response:
            secret = authorization if origin(url) == origin(realm) else None
            return self._client.exchange(method, url, _with(headers, secret), body)

        if body is None:
            return self._follow(realm, send)
        self._require_safe(realm)
        return send(realm)  # The secret is in the body, so it follows no redirect.

    def _follow(self, url: str, send: Callable[[str], Response]) -> Response:
        for _ in range(_MOST_REDIRECTS):
            self._require_safe(url)
            response = send(url)
            location = response.header("Location")
            if response.status not in _REDIRECTS or not location:
                return response
            response.read()
            url = response.resolve(location)
        raise UnavailableError(f"The registry {self.host} redirects without end.")

    def _require_safe(self, url: str) -> None:
        scheme, hostname, _ = origin(url)
        if scheme not in ("http", "https") or not hostname:
            raise UnavailableError(f"The registry {self.host} pointed to an address that is not HTTP or HTTPS.")
        if scheme == "http" and not self._plain and not (self._loopback and is_loopback(hostname)):
            raise UnavailableError(
                f"The registry {self.host} pointed to {host_of(url)} over plain HTTP, which adamk does not follow. "
                "If a proxy in front of it ends TLS, have the proxy set X-Forwarded-Proto."
            )


def _with(headers: Mapping[str, str], authorization: str | None) -> Mapping[str, str]:
    return {**headers, "Authorization": authorization} if authorization else headers
