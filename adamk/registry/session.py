"""Requests to one repository, and its challenges. Credentials go to the registry and its token service alone."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from urllib.parse import unquote, urlencode, urlsplit

from adamk.errors import UnavailableError
from adamk.registry.access import Access, is_loopback, origin
from adamk.registry.client import Body, HttpClient, NotTlsError, Response, host_of
from adamk.registry.credentials import DOCKER_HUB, Credentials, docker_folder, find_credentials
from adamk.registry.reference import Reference

Send = Callable[[str, str, Mapping[str, str], Body, str | None], Response]
"""Method, URL, headers, body, and the authorization for that URL's host alone."""

_ITEM = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')
_TOKEN = re.compile(r"[!-~]+")
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_REFUSALS = (401, 403)
_IN_REPOSITORY = re.compile(r"/v2/(.+)/(?:manifests|blobs|tags|referrers)/[^/]+")
"""Not an upload's location, which is opaque, and belongs to the repository that gave it out."""


class RefusedError(UnavailableError):
    """The registry answers, but not to this login."""


class ForbiddenError(RefusedError):
    """HTTP 403 from the registry itself. Artifactory answers so for what does not exist."""


class Login:
    """For one repository. Shared by the threads of one transfer."""

    def __init__(self, host: str, repository: str, actions: str, send: Send) -> None:
        self.authorization: str | None = None
        self._host = host
        self._repository = repository
        self._actions = actions
        self._send = send
        self._credentials: Credentials | None = None
        self._schemes: dict[str, dict[str, str]] = {}
        self._lock = threading.Lock()

    def renew(self, refused: str | None, response: Response) -> bool:
        """Whether there is now something else to try than `refused`. Another thread may have seen to that.

        ECR refuses expired credentials with 403 and no challenge. The last challenge then serves, for newer ones.
        """
        with self._lock:
            if self.authorization != refused:
                return True
            challenge = parse_challenges(response.header("WWW-Authenticate") or "")
            self._schemes = challenge or self._schemes
            before, self._credentials = self._credentials, find_credentials(self._host, self._repository)
            if response.status == 403 and self._credentials == before:
                return False
            if "realm" in self._schemes.get("bearer", {}):
                self.authorization = f"Bearer {self._token(self._schemes['bearer'])}"
            elif "basic" in self._schemes and self._credentials:
                self.authorization = self._credentials.basic
            return self.authorization != refused

    def refusal(self, complaint: str) -> str:
        start = f"{self._host} refused to let you {self._actions.split(',')[-1]} {self._repository} ({complaint})."
        if self._credentials is None:
            return (
                f"{start} There are no credentials for that repository in {docker_folder()}. Check the name, "
                f"and log in with `docker login {self._host}` or `oras login {self._host}`."
            )
        user = f" of {self._credentials.user}" if self._credentials.user else ""
        return f"{start} The credentials{user} from {self._credentials.origin} are wrong, expired, or lack that right."

    def _token(self, challenge: Mapping[str, str]) -> str:
        credentials = self._credentials
        token: object = credentials and credentials.registry_token
        if not token:
            response = self._request_token(challenge, credentials)
            if response.status != 200:
                raise RefusedError(self.refusal(response.complaint()))
            try:
                answer = json.loads(response.read() or b"")
                token = answer.get("token") or answer.get("access_token")
            except (ValueError, AttributeError, RecursionError):
                token = None
        if not isinstance(token, str) or not _TOKEN.fullmatch(token):
            raise UnavailableError(f"Logging in to {self._host} gave no valid token.")
        return token

    def _request_token(self, challenge: Mapping[str, str], credentials: Credentials | None) -> Response:
        realm = challenge["realm"]
        scopes = list(
            dict.fromkeys([f"repository:{self._repository}:{self._actions}", *challenge.get("scope", "").split()])
        )
        service = {"service": challenge["service"]} if "service" in challenge else {}
        if credentials and credentials.identity_token:
            form = {"grant_type": "refresh_token", "refresh_token": credentials.identity_token, "client_id": "adamk"}
            body = urlencode({**form, **service, "scope": " ".join(scopes)}).encode()
            return self._send("POST", realm, {"Content-Type": "application/x-www-form-urlencoded"}, body, None)
        url = with_query(realm, urlencode({**service, "scope": scopes}, doseq=True))
        return self._send("GET", url, {}, None, credentials.basic if credentials else None)


def parse_challenges(header: str) -> dict[str, dict[str, str]]:
    """WWW-Authenticate, as the parameters of each scheme."""
    schemes: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for item in _ITEM.finditer(header):
        if item[2] is None and item[3] is None:
            parameters = schemes.setdefault(item[1].lower(), {})
        else:
            parameters[item[1].lower()] = item[3] or re.sub(r"\\(.)", r"\1", item[2] or "")
    return schemes


def with_query(url: str, query: str) -> str:
    """What the URL has already stays as it is spelled, since it may be signed."""
    return f"{url}{'&' if '?' in url else '?'}{query}"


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
