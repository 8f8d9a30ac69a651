"""The guide in docs/retrieval.md, with a tiny model in SmolLM2's place. adamk's commands run in this process."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from adamk.artifact.store import open_artifact
from adamk.cli.main import main
from tests.checkpoint.samples import write_tokenizer
from tests.compiler.test_speculation import CONFIG
from tests.http.harness import running
from tests.models import save_tiny
from tests.registry.samples import need

PAGE = (Path(__file__).parents[1] / "docs" / "retrieval.md").read_text(encoding="utf-8")
QUICK = ("search.pin.page_bytes=16384", "search.pin.loader_warps=4", "batch.max_context=128", "batch.sizes=[20]")
"""A short search for one kernel."""


def shell(commands):
    return subprocess.run(["bash", "-euc", commands], check=True, capture_output=True, text=True, timeout=90).stdout


def test_a_catalogue_and_a_small_model_become_a_served_top_20(tmp_path, monkeypatch, capsys):
    need("curl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    write_tokenizer(save_tiny(tmp_path / "model", CONFIG), "bytes")
    page = PAGE.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "./model").replace("\\\n", "")
    catalogue, deployment, run, serve = re.findall(r"```sh\n(.*?)\n```", page, re.DOTALL)
    writing, deploy = deployment.split("\nadamk ")
    shell(f"{catalogue}\n{writing}")
    assert main([*shlex.split(deploy), *QUICK]) == 0
    (folder,) = tmp_path.glob("artifacts/ranker-*")

    capsys.readouterr()
    assert main(shlex.split(run.replace("artifacts/ranker-*", str(folder)))[1:]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert len({name for *_, name in lines}) == 20
    assert all(json.loads(text) == " " + name.replace("-", " ") for _, text, name in lines)

    start, curl, _ = serve.splitlines()
    assert start == "adamk serve artifacts/ranker-* --device cpu --port 8000 &"
    with running(open_artifact(folder)) as served:
        choices = json.loads(shell(curl.replace("localhost:8000", served.url)))["choices"]
    assert [choice["item_ids"] for choice in choices] == [[name] for *_, name in lines]
    assert [choice["score"] for choice in choices] == pytest.approx([float(line[0]) for line in lines], abs=1e-4)
