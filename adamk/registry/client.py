"""Single HTTP requests, over TLS or a proxy, and how long to wait after a failure that may pass."""

import json
import logging
import random
import re
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from adamk.artifact.content import read_at_most
from adamk.errors import InputError, UnavailableError
from adamk.registry.access import proxy_for
from adamk.registry.transfers import WORKERS
from adamk.version import __version__

T = TypeVar("T")

PAUSES_S = (0.25, 0.5, 1.0, 2.0, 4.0)
_THROTTLED_FACTOR = 16
"""The pauses then add up to over a minute, which is what most limits on a rate count in."""
_LONGEST_PAUSE_S = 300
_TIMEOUT = urllib3.Timeout(connect=10, read=60)
_UPLOAD_TIMEOUT = urllib3.Timeout(connect=60, read=900)
"""urllib3 sends under the first limit. A registry may copy a whole blob before it answers."""
_PASSING = (408, 429, 500, 502, 503, 504)
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")
_WARNING = re.compile(r'299 - "((?:[ !#-\[\]-~]|\\[ -~])+)"')
"""As the distribution specification has it, in printable characters only."""
_SMALL_BYTES = 1 << 20
_READ_BYTES = 1 << 18
"""Larger reads were measured to cost the kernel more time, and smaller ones Python."""


class TransientError(Exception):
    def __init__(self, reason: str, asked_s: float = 0, throttled: bool = False) -> None:
        super().__init__(reason)
        self.asked_s = asked_s
        self.throttled = throttled


class Backoff:
    """Counts the failures in a row of one operation."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._failures = 0

    def progressed(self) -> None:
        self._failures = 0

    def wait(self, error: TransientError) -> None:
        """Raises UnavailableError once the tries are used up."""
        if self._failures == len(PAUSES_S):
            raise UnavailableError(
                f"Cannot reach the registry {self._host}: {error}. Gave up after {len(PAUSES_S) + 1} tries; "
                "repeating the command goes on where it stopped."
            ) from None
        pause_s = PAUSES_S[self._failures] * (_THROTTLED_FACTOR if error.throttled and not error.asked_s else 1)
        # The jitter keeps the hosts of one rollout from coming back all at once.
        time.sleep(max(pause_s * random.uniform(0.5, 1), min(error.asked_s, _LONGEST_PAUSE_S)))
        self._failures += 1


def retried(host: str, operation: Callable[[], T]) -> T:
    backoff = Backoff(host)
    while True:
        try:
            return operation()
        except TransientError as error:
            backoff.wait(error)


Body = bytes | Callable[[], Iterable[bytes]] | None
"""A function, so that a stream can be sent again."""


class NotTlsError(UnavailableError):
    """The server answered, but not in TLS."""


@dataclass(frozen=True)
class Response:
    url: str
    raw: urllib3.BaseHTTPResponse

    @property
    def status(self) -> int:
        return self.raw.status

    def header(self, name: str) -> str | None:
        return self.raw.headers.get(name)

    def number(self, name: str) -> int:
        """0 unless the header holds one."""
        return int(text) if re.fullmatch(r"[0-9]{1,18}", text := self.header(name) or "") else 0

    def retry_after_s(self) -> float:
        """The header gives seconds or a date."""
        with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            return urllib3.Retry().parse_retry_after(self.header("Retry-After") or "0")
        return 0

    def resolve(self, link: str) -> str:
        try:
            return urljoin(self.url, link)
        except ValueError:
            raise UnavailableError(f"{host_of(self.url)} pointed to an address that is not valid.") from None

    def stream(self) -> Iterator[bytes]:
        try:
            while chunk := self.raw.read(_READ_BYTES, decode_content=False):
                yield chunk
        except urllib3.exceptions.HTTPError as error:
            raise TransientError(_reason(error)) from None
        finally:
            self.raw.close()  # Leaves the connection alone if the body was read to its end.
            self.raw.release_conn()

    def read(self, limit: int = _SMALL_BYTES) -> bytes | None:
        """None if the body is longer."""
        return read_at_most(self.stream(), limit)

    def complaint(self) -> str:
        """The status, and what the server gives as the reason."""
        said = ""
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, TransientError):
            errors = json.loads(self.read() or b"")["errors"]
            said = "; ".join(dict.fromkeys(str(error.get("message") or error["code"]) for error in errors))
        return f"HTTP {self.status}, {said or self.raw.reason}"[:300]


class HttpClient:
    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        self._pools: dict[str | None, urllib3.PoolManager] = {}
        self._warned: set[str] = set()

    def exchange(self, method: str, url: str, headers: Mapping[str, str], body: Body = None) -> Response:
        """Raises TransientError where another try may help."""
        try:
            raw = self._pool(url).urlopen(
                method,
                url,
                headers={"User-Agent": f"adamk/{__version__}", **headers},
                body=body() if callable(body) else body,
                timeout=_UPLOAD_TIMEOUT if method in ("PUT", "PATCH") else _TIMEOUT,
                redirect=False,
                retries=False,
                preload_content=False,
                decode_content=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise _failure(error, host_of(url)) from None
        response = Response(url, raw)
        for warning in _WARNING.findall(response.header("Warning") or ""):
            if warning not in self._warned:
                self._warned.add(warning)
                logging.getLogger("adamk").warning("%s warns: %s", host_of(url), warning)
        if raw.status in _PASSING:
            raise TransientError(response.complaint(), response.retry_after_s(), throttled=raw.status == 429)
        return response

    def close(self) -> None:
        for pool in self._pools.values():
            pool.clear()

    def _pool(self, url: str) -> urllib3.PoolManager:
        if (proxy := proxy_for(url)) not in self._pools:
            self._pools[proxy] = self._new_pool(proxy)
        return self._pools[proxy]

    def _new_pool(self, proxy: str | None) -> urllib3.PoolManager:
        if proxy is None:
            return urllib3.PoolManager(maxsize=WORKERS, ssl_context=self._context)
        try:
            address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
            login = urllib3.make_headers(proxy_basic_auth=unquote(address.auth)) if address.auth else None
            return urllib3.ProxyManager(address.url, proxy_headers=login, maxsize=WORKERS, ssl_context=self._context)
        except ValueError:
            raise InputError("HTTPS_PROXY and HTTP_PROXY must be http:// or https:// addresses.") from None


def host_of(url: str) -> str:
    """All that a message may show of a URL: the rest can hold a signed grant."""
    return urlsplit(url).netloc.rpartition("@")[2]


def _failure(error: Exception, host: str) -> Exception:
    cause = _root(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return UnavailableError(
            f"The certificate of {host} is not trusted: {cause.verify_message.rstrip('.')}. "
            f"For a private CA, give its certificate with --ca-file, or put it in /etc/docker/certs.d/{host}/ca.crt."
        )
    if isinstance(cause, ssl.SSLError) and getattr(cause, "reason", None) in _NOT_TLS:
        return NotTlsError(f"{host} does not speak HTTPS. If it is meant to be unencrypted, add --plain-http.")
    if isinstance(error, urllib3.exceptions.LocationValueError):
        return UnavailableError(f"{host!r} is not a valid host.")
    return TransientError(
        ("through the proxy: " if isinstance(error, urllib3.exceptions.ProxyError) else "") + _reason(error)
    )


def _reason(error: BaseException) -> str:
    cause = _root(error)
    if isinstance(cause, urllib3.exceptions.IncompleteRead):
        return "the connection was cut"
    return str(getattr(cause, "strerror", None) or cause)[:200]


def _root(error: BaseException) -> BaseException:
    inner = next((argument for argument in error.args if isinstance(argument, BaseException)), error.__cause__)
    return error if inner is None or isinstance(error, OSError) else _root(inner)
