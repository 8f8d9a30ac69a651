"""For programs that follow a release's docs, and use no name that those docs do not show. Later releases link to this.

They are frozen: one changes only by an upgrade step that CHANGELOG.md gives. docs/compatibility.md says how to run them
against the release itself. 0.1.0 wrote times.json and trace.json.gz, from simulated times.
"""

import gzip
import json
import os
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import redirect_stdout
from http.client import HTTPConnection
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest

SAMPLES = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def shell():
    """Runs `adamk ...` as `python -m adamk` does, but in this process. Gives its output, parsed if it is `--json`."""

    def run(line, code=0):
        words = shlex.split(line)
        with patch.object(sys, "argv", words), redirect_stdout(StringIO()) as output, pytest.raises(SystemExit) as end:
            runpy.run_module(words[0], run_name="__main__")
        assert (end.value.code or 0) == code, f"{line}\n{output.getvalue()}"
        return json.loads(output.getvalue()) if "--json" in words else output.getvalue()

    return run


@pytest.fixture(scope="module", autouse=True)
def workplace(shell, tmp_path_factory):
    """The working folder. It has the release's samples, their artifact in `artifact`, and its checkpoint in `model`."""
    folder = tmp_path_factory.mktemp("work")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(folder)
        monkeypatch.setenv("ADAMK_CACHE", str(folder / "cache"))
        monkeypatch.setenv("DOCKER_CONFIG", str(folder / "docker"))
        for file in (*SAMPLES.glob("*.*"), *SAMPLES.glob("programs/*.json*")):
            data = file.read_bytes()
            Path(file.name.removesuffix(".gz")).write_bytes(gzip.decompress(data) if file.suffix == ".gz" else data)
        shell("adamk pull sample.tar --out artifact")
        Path("model").mkdir()
        for file in Path("artifact/weights").iterdir():
            Path("model", file.name).write_bytes(file.read_bytes())
        yield folder


@pytest.fixture(scope="module")
def digest(workplace):
    """The sample artifact's."""
    return json.loads(Path("expected.json").read_text())["digest"]


@pytest.fixture(scope="session")
def unlike():
    """Where JSON lacks a key or a type of a pattern. In the pattern, `[x]` is a list of one x or more."""

    def differences(value, pattern, where=""):
        if isinstance(pattern, dict) and isinstance(value, dict):
            absent = [f"{where}.{key} is missing" for key in pattern if key not in value]
            present = [key for key in pattern if key in value]
            return absent + [
                text for key in present for text in differences(value[key], pattern[key], f"{where}.{key}")
            ]
        if isinstance(pattern, list) and isinstance(value, list) and value:
            return [text for item in value for text in differences(item, pattern[0], f"{where}[]")]
        fits = isinstance(value, pattern) if isinstance(pattern, type | type(int | None)) else value == pattern
        return [] if fits else [f"{where} is {value!r}, not {pattern}"]

    return differences


@pytest.fixture(scope="module")
def start_server(workplace):
    """Starts a command, with a free port for its `PORT`. Gives the process and the port once `route` answers 200."""
    processes = []

    def start(words, route, **variables):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        variables = {name: text.replace("PORT", str(port)) for name, text in variables.items()}
        words = [str(port) if word == "PORT" else word for word in words]
        processes.append(process := subprocess.Popen(words, env=os.environ | variables))
        deadline = time.monotonic() + 180
        while process.poll() is None and time.monotonic() < deadline:
            connection = HTTPConnection("127.0.0.1", port, timeout=60)
            try:
                connection.request("GET", route)
                if connection.getresponse().status == 200:
                    return process, port
            except OSError:
                pass
            finally:
                connection.close()
            time.sleep(0.2)
        pytest.fail(f"{shlex.join(words)} did not start.")

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def repository(start_server, workplace):
    """In a registry on loopback, as in tutorial.md."""
    if not shutil.which("docker-registry"):
        (pytest.fail if os.environ.get("ADAMK_TEST_NEED_PROGRAMS") else pytest.skip)("needs docker-registry")
    Path("registry.yml").write_text("version: 0.1\nstorage: {filesystem: {rootdirectory: registry}}\nhttp: {}\n")
    _, port = start_server(["docker-registry", "serve", "registry.yml"], "/v2/", REGISTRY_HTTP_ADDR="127.0.0.1:PORT")
    return f"127.0.0.1:{port}/models/ranker"
