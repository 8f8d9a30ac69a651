import json
import os
import socket

import pytest

from adamk.bench.transfer.loopback import Certificate, running_registry
from adamk.cli.main import main
from adamk.registry import client
from tests.registry.mock import serving
from tests.registry.samples import USER, bundled, need, written

BCRYPT_OF_PASSWORD = "$2b$04$DjBa25KQnfjsT.Sfrl7EFu6laCcVbEE5Dv7M4ucANszCsMDaB/4D2"


@pytest.fixture(scope="session")
def dead_host():
    """A port that is ours, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="session")
def unrelated_ca(tmp_path_factory):
    """Stands in for the system's, which are slow to load."""
    return Certificate.make(tmp_path_factory.mktemp("tls")).file


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, empty_cache, dead_host, unrelated_ca):
    """No logins or CAs but the test's, no pauses between tries, and no way out of loopback for any program."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.setenv("TUF_ROOT", str(tmp_path / "tuf"))
    monkeypatch.setenv("SSL_CERT_FILE", str(unrelated_ca))
    monkeypatch.setattr(client, "PAUSES_S", (0,) * len(client.PAUSES_S))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://{dead_host}")


@pytest.fixture
def new_host(tmp_path_factory, monkeypatch):
    """Call it to go on with an empty store."""
    return lambda: monkeypatch.setenv("ADAMK_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def adamk(capsys):
    """Runs a command, and gives its JSON with `stderr` added; or its message, where it `exits` with an error."""

    def adamk(*words, exits=0):
        capsys.readouterr()
        code = main([*map(str, words), "--json"])
        stdout, stderr = capsys.readouterr()
        assert code == exits, stderr
        result = json.loads(stdout)
        return result["error"]["message"] if exits else result | {"stderr": stderr}

    return adamk


@pytest.fixture(scope="session")
def bundle():
    return bundled()


@pytest.fixture
def folder(tmp_path, bundle):
    return written(tmp_path, bundle)


@pytest.fixture
def mock():
    with serving() as registry:
        yield registry


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return Certificate.make(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="session")
def open_registry(tmp_path_factory):
    need("docker-registry")
    with running_registry(tmp_path_factory.mktemp("registry")) as host:
        yield host


@pytest.fixture(scope="session")
def guarded_registry(tmp_path_factory, certificate):
    """With TLS and a password."""
    need("docker-registry")
    folder = tmp_path_factory.mktemp("registry")
    (folder / "htpasswd").write_text(f"{USER}:{BCRYPT_OF_PASSWORD}\n")
    settings = {"auth": {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}}
    with running_registry(folder, certificate, settings) as host:
        yield host


@pytest.fixture
def repository(open_registry):
    """An empty one, in a real registry."""
    return f"{open_registry}/{os.urandom(8).hex()}/tiny"
