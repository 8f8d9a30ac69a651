"""Single HTTP exchanges, over TLS or a proxy. It follows no redirect and repeats nothing."""

import json
import logging
import re
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from adamk.artifact.content import read_at_most
from adamk.errors import InputError, UnavailableError
from adamk.registry.parallel import WORKERS
from adamk.registry.proxies import proxy_for
from adamk.registry.retries import TransientError
from adamk.version import __version__

Body = bytes | Callable[[], Iterable[bytes]] | None
"""A function, so that a stream can be sent again."""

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


class Wire:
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
