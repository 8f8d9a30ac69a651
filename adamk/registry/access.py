"""Which connections to a registry are trusted, and which proxy they go through."""

import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

from adamk.errors import InputError
from adamk.registry.credentials import docker_folder

_SYSTEM_CERTIFICATES = (Path("/etc/docker/certs.d"), Path("/etc/containers/certs.d"))
_WITH_PORT = re.compile(r"(?:\[(?P<address>.+)\]|(?P<name>[^:]+))(?::(?P<port>[0-9]+))?")


@dataclass(frozen=True)
class Access:
    ca_file: Path | None = None
    """Certificates to trust beside the system's."""
    plain_http: bool = False

    def tls_context(self, host: str) -> ssl.SSLContext:
        """Also takes the CAs and the client certificate that Docker keeps for `host`."""
        context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 refuses home-made CAs that Docker accepts.
        files = [self.ca_file] if self.ca_file else []
        for folder in (*_SYSTEM_CERTIFICATES, docker_folder() / "certs.d"):
            with suppress(OSError):
                files += sorted(path for path in (folder / host).iterdir() if path.suffix in (".crt", ".cert"))
        for file in files:
            try:
                if file.suffix == ".cert" and file != self.ca_file:
                    context.load_cert_chain(file, file.with_suffix(".key"), password="")
                else:
                    context.load_verify_locations(file)
            except OSError as error:
                fault = "it is not in PEM form, saved as UTF-8" if isinstance(error, ssl.SSLError) else error.strerror
                raise InputError(f"Cannot use the certificate {file}: {fault}.") from None
        return context


def origin(url: str) -> tuple[str, str | None, int]:
    """The scheme, the host's name and the port."""
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return "", None, 0


def is_loopback(hostname: str | None) -> bool:
    try:
        return hostname == "localhost" or ip_address(hostname or "").is_loopback
    except ValueError:
        return False


def proxy_for(url: str) -> str | None:
    scheme, hostname, port = origin(url)
    proxies = getproxies_environment()
    entries = proxies.get("no", "").lower().replace(",", " ").split()
    if is_loopback(hostname) or any(_exempts(entry, hostname or "", port) for entry in entries):
        return None
    return proxies.get(scheme)


def _exempts(entry: str, hostname: str, port: int) -> bool:
    if parts := _WITH_PORT.fullmatch(entry):
        if parts["port"] not in (None, str(port)):
            return False
        entry = parts["address"] or parts["name"]
    if entry == "*":
        return True
    try:
        address = ip_address(hostname)
    except ValueError:
        return _is_within(hostname.removesuffix("."), entry.removesuffix("."))
    with suppress(ValueError):
        network = ip_network(entry, strict=False)
        mapped = address.ipv4_mapped if isinstance(address, IPv6Address) else None
        return address in network or (mapped is not None and mapped in network)
    return False


def _is_within(name: str, domain: str) -> bool:
    """As for curl, `.example.com` takes in example.com itself. As for Go, `*.example.com` does not."""
    with suppress(UnicodeError):
        suffix = "." + domain.removeprefix("*").removeprefix(".").encode("idna").decode()
        if domain.startswith("*"):
            return domain.startswith("*.") and name.endswith(suffix)
        return f".{name}".endswith(suffix)
    return False
