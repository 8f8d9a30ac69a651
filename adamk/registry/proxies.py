"""Which proxy a URL goes through. NO_PROXY exempts whatever either Go or curl would exempt."""

import re
from contextlib import suppress
from ipaddress import IPv6Address, ip_address, ip_network
from urllib.request import getproxies_environment

from adamk.registry.access import is_loopback, origin

_WITH_PORT = re.compile(r"(?:\[(?P<address>.+)\]|(?P<name>[^:]+))(?::(?P<port>[0-9]+))?")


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
