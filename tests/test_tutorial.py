"""docs/tutorial.md, run as it stands in one shell, with adamk installed away from the checkout.

A walk takes minutes, so it needs ADAMK_TEST_TUTORIAL=1, which CI sets.
"""

import os
import re
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest

from tests.installs import ROOT, build_wheel, git_url, install, outside_environment
from tests.registry.conftest import dead_host  # noqa: F401
from tests.registry.samples import need

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
PORTS = ("5000", "8000")
MARK = "== step =="


def steps(page):
    """After the installation: each block of commands, and the lines that the page says it prints."""
    return re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?", page[page.index("\n## ") :], re.DOTALL)


def unseen(shown, printed):
    """The lines of `shown` that were not printed. `...` stands for anything, and columns may be wider."""

    def pattern(line):
        return r"^\s*" + r"\s+".join(re.escape(word).replace(r"\.\.\.", ".*") for word in line.split()) + r"\s*$"

    return [line for line in shown.splitlines() if not re.search(pattern(line), printed, re.MULTILINE)]


def on_free_ports(page):
    with ExitStack() as held:
        free = {port: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for port in PORTS}
    return re.sub(rf"\b({'|'.join(PORTS)})\b", lambda found: str(free[found[0]]), page)


def download_base_model():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(re.search(r'base = "(.*)"', PAGE)[1], allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be had: {error}")


def test_every_block_is_a_step_and_is_valid_bash():
    found = steps(PAGE)
    assert len(found) == PAGE.count("```sh") - 1 and sum(bool(shown) for _, shown in found) == PAGE.count("```text")
    subprocess.run(["bash", "-n"], input="".join(commands for commands, _ in found), text=True, check=True)


@pytest.mark.skipif(not os.environ.get("ADAMK_TEST_TUTORIAL"), reason="takes minutes: set ADAMK_TEST_TUTORIAL=1")
@pytest.mark.parametrize("source", [build_wheel, git_url])
def test_an_operators_week(source, tmp_path, tmp_path_factory, dead_host):  # noqa: F811
    need("git", "curl", "jq", "cosign", "docker-registry")
    download_base_model()
    programs, private = install(source(tmp_path_factory.mktemp("source")), tmp_path / "venv"), tmp_path / "private"
    environment = {name: value for name, value in outside_environment().items() if not name.lower().endswith("_proxy")}
    environment |= {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        **{name: str(private / name) for name in ("ADAMK_CACHE", "DOCKER_CONFIG", "TUF_ROOT", "GIT_CONFIG_GLOBAL")},
        **{f"GIT_{role}_{part}": "test@example.com" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")},
        # No way out of loopback.
        **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://{dead_host}"),
        **{"NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "1"},
    }
    walk, folder, log = steps(on_free_ports(PAGE)), tmp_path / "week", tmp_path / "log"
    folder.mkdir()
    # A list such as `stop && start` would not end the shell by itself.
    script = "".join(f"{commands.replace(' && ', '; ')}echo; echo '{MARK}'\n" for commands, _ in walk)
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        command = ["bash", "-euo", "pipefail", "-c", script]
        with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams) as shell:
            try:
                code = shell.wait(1800)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
    *printed, rest = log.read_text(errors="replace").split(MARK)
    assert code == 0, rest
    for (_, shown), text in zip(walk, printed, strict=True):
        assert unseen(shown, text) == [], text
