"""Answers a registry's challenge, with a password or with a bearer token from the service that it names."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from urllib.parse import urlencode

from adamk.errors import UnavailableError
from adamk.registry.client import Body, Response
from adamk.registry.credentials import Credentials, docker_folder, find_credentials

Send = Callable[[str, str, Mapping[str, str], Body, str | None], Response]
"""Method, URL, headers, body, and the authorization for that URL's host alone."""

_ITEM = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')
_TOKEN = re.compile(r"[!-~]+")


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
