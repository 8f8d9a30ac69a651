"""Logins as Docker, podman and Kubernetes keep them: in config.json, or with the helper program that it names."""

import base64
import json
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adamk.artifact.encoding import decode
from adamk.errors import InputError, UnavailableError

DOCKER_HUB = frozenset({"docker.io", "index.docker.io", "registry-1.docker.io"})
_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_CONFIG_NAMES = ("config.json", ".dockerconfigjson")
"""The second is what a Kubernetes pull secret is called when it is mounted."""
_HELPER_SECONDS = 60
_KEY = re.compile(r"(?P<scheme>https?://)?(?P<host>[^/]*)/?(?P<path>.*)", re.DOTALL)
_PORT = re.compile(r":[0-9]+$")


@dataclass(frozen=True)
class Credentials:
    origin: str
    """Where they were found, for messages."""
    user: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)
    """Is exchanged for bearer tokens, as a password is."""
    registry_token: str = field(default="", repr=False)
    """Is itself a bearer token."""

    @property
    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.password}".encode()).decode()


def docker_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("DOCKER_CONFIG") or "~/.docker"))


def find_credentials(host: str, repository: str) -> Credentials | None:
    """It reads the file and asks the helper anew each time, since either may have newer ones by now."""
    path = next((path for name in _CONFIG_NAMES if os.path.isfile(path := docker_folder() / name)), None)
    if path is None:
        return None
    try:
        data = path.read_bytes()
        config = _object(json.loads(data) if data.strip() else None, "the top level")
        return next(filter(None, _candidates(config, host, repository, path)), None)
    except OSError as error:
        raise InputError(f"Cannot read Docker's credentials in {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"Docker's credentials in {path} are not valid: {error}. Log in again.") from None


def _object(value: Any, where: str) -> dict[str, Any]:
    """Unlike `decode`, it does not quote the value, which may be a secret."""
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{where} must be an object")
    return value or {}


def _candidates(config: dict[str, Any], host: str, repository: str, path: Path) -> Iterator[Credentials | None]:
    """The registry's own helper, the entries for a path, the helper for all registries, the entries for the host."""
    helpers, auths = (_object(config.get(name), name) for name in ("credHelpers", "auths"))
    server = _DOCKER_HUB_KEY if host in DOCKER_HUB else host
    own = next((key for key in _keys_for(host, repository, helpers) if helpers[key]), None)
    if own:
        yield _ask_helper(helpers[own], server if "*" in own else own, path)

    def entry(key: str) -> Credentials | None:
        return _from_entry(_object(auths[key], f"the entry for {key}"), f"the entry {key} in {path}")

    keys = _keys_for(host, repository, auths)
    yield from (entry(key) for key in keys if _split(key)[1])
    if not own and (store := config.get("credsStore")):
        yield _ask_helper(store, server, path)
    yield from (entry(key) for key in keys if not _split(key)[1])


def _keys_for(host: str, repository: str, keys: Iterable[str]) -> list[str]:
    """The longest path comes first, and then the most exact host.

    A path matches by whole parts, as for podman. Kubernetes would also give the login of `team` to `team-b`.
    """
    hosts = DOCKER_HUB if host in DOCKER_HUB else {host, host.removesuffix(":443")}
    parts, ranks = repository.split("/"), {}
    for key in keys:
        pattern, path = _split(key)
        if parts[: len(path)] == path and any(_names_host(pattern, each) for each in hosts):
            ranks[key] = (-len(path), pattern.count("*"), -len(pattern), key != host)
    return sorted(ranks, key=ranks.__getitem__)


def _split(key: str) -> tuple[str, list[str]]:
    """A key's host, and the parts of its path. Older tools write a URL, in which /v1/ or /v2/ is the API's."""
    found = _KEY.fullmatch(key.lower())
    assert found is not None
    path = re.sub(r"^v[12](/|$)" if found["scheme"] else r"^v[12]/", "", found["path"])
    return found["host"], [part for part in path.split("/") if part]


def _names_host(pattern: str, host: str) -> bool:
    """A star stays within one label, and never stands for a port."""
    same_port = _PORT.findall(pattern) == _PORT.findall(host)
    return same_port and re.fullmatch(re.escape(pattern).replace(r"\*", "[^.:]*"), host) is not None


def _from_entry(entry: dict[str, Any], origin: str) -> Credentials | None:
    user, password, identity, token = (
        str(entry.get(key) or "") for key in ("username", "password", "identitytoken", "registrytoken")
    )
    if auth := entry.get("auth"):
        user, colon, password = base64.b64decode(f"{auth}==").decode().partition(":")
        if not colon:
            raise ValueError("'auth' must be USER:PASSWORD in base64")
    # `echo user:password | base64` leaves a newline.
    password = password.rstrip("\r\n")
    return Credentials(origin, user, password, identity, token) if password or identity or token else None


def _ask_helper(name: object, server: str, config: Path) -> Credentials | None:
    program = "docker-credential-" + decode(str, name, "a helper's name")
    try:
        done = subprocess.run(
            [program, "get"], input=server, capture_output=True, text=True, errors="replace", timeout=_HELPER_SECONDS
        )
    except OSError as error:
        raise UnavailableError(
            f"Cannot run {program}, which {config} names: {error.strerror}. Install it, or take it out of that file."
        ) from None
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"{program} gave no credentials for {server} in {_HELPER_SECONDS} s.") from None
    if done.returncode:
        said = f"{done.stdout} {done.stderr}".strip()
        if "credentials not found" in said.lower():
            return None
        raise UnavailableError(f"{program} failed for {server}: {said[:300] or f'exit code {done.returncode}'}")
    try:
        answer = json.loads(done.stdout)
        user, secret = str(answer["Username"]), str(answer["Secret"])
    except (ValueError, LookupError, TypeError):
        raise UnavailableError(f"{program} did not answer with a Username and a Secret in JSON.") from None
    if user == "<token>":
        return Credentials(program, identity_token=secret)
    return Credentials(program, user, secret) if secret else None
