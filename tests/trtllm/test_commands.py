"""The commands that `deploy` and `inspect` print, and `adamk serve --engine`. TensorRT-LLM is the stand-in."""

import json
import os
import shlex
import shutil
import sys
import tomllib
from argparse import ArgumentParser
from dataclasses import replace
from importlib.metadata import EntryPoints
from pathlib import Path

import pytest

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import SHIM
from adamk.cli.host import engines
from adamk.cli.host.engines import serve_command
from adamk.cli.host.serve import add_arguments
from adamk.cli.main import main
from adamk.errors import CheckError
from adamk.runtime.plugins import settings
from tests.artifact.samples import sample_bundle, write_sample
from tests.models import FAMILIES, save_tiny

ROOT = Path(__file__).parents[2]


class Started(BaseException):
    """The process would now be the engine's."""


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Runs `adamk serve` as if both engines were installed. Gives the engine's words and its new variables."""

    def execve(_, words, environment):
        raise Started(words, {name: text for name, text in environment.items() if os.environ.get(name) != text})

    def run(*words):
        with pytest.raises(Started) as started:
            main(["serve", *map(str, words)])
        return started.value.args

    for name in ("ADAMK_API_KEY", "CUDA_VISIBLE_DEVICES", "VLLM_PLUGINS", "ADAMK_STRICT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(engines, "find_spec", lambda _: object())
    monkeypatch.setattr(shutil, "which", lambda name, path=None: name)
    monkeypatch.setattr(os, "execve", execve)
    return run


def printed(artifact, capsys):
    assert main(["inspect", str(artifact.path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["serve_commands"]


def test_the_printed_command_loads_the_plugin_through_the_shim(trtllm, built, capsys, monkeypatch):
    from tensorrt_llm.commands import serve

    model = built()
    monkeypatch.chdir(model.artifact.path.parent)
    assert main(["inspect", model.artifact.path.name]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("ADAMK_STRICT=1 trtllm-serve "))
    assert str(model.checkpoint.parent) not in line
    delegate = serve.main(shlex.split(line)[2:], device="cpu").model.adamk.delegate
    assert (delegate.artifact.digest, delegate.report()["batch_sizes"]) == (model.artifact.digest, [1, 4])


def test_a_changed_file_stops_the_shim(trtllm, built, tmp_path):
    folder = shutil.copytree(built().artifact.path, tmp_path / "copy")
    with (folder / SHIM).open("a") as shim:
        shim.write("# edited\n")
    sys.path.insert(0, str(folder / "trtllm"))
    with pytest.raises(CheckError, match=SHIM):
        __import__("adamk_trtllm")


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
def test_serve_runs_what_is_printed(built, serve, capsys, engine):
    artifact = built().artifact
    words, environment = serve(artifact.path, "--engine", engine)
    assert shlex.split(printed(artifact, capsys)[engine]) == [*map("=".join, environment.items()), *words]
    assert environment.get(settings.ARTIFACT) == (str(artifact.path) if engine == "vllm" else None)


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
def test_a_plugin_that_declines_stops_the_engine_unless_the_operator_says_otherwise(built, serve, monkeypatch, engine):
    def strict(*words):
        _, environment = serve(built().artifact.path, "--engine", engine, *words)
        return settings.Settings.from_environment({settings.ARTIFACT: "x", **os.environ, **environment}).strict

    assert strict() and not strict("--allow-fallback")
    monkeypatch.setenv(settings.STRICT, "")
    assert strict()
    monkeypatch.setenv(settings.STRICT, "0")
    assert not strict()


def test_vllm_is_not_started_where_it_would_not_find_the_plugin(built, serve, monkeypatch, capsys):
    monkeypatch.setattr(engines, "entry_points", lambda group: EntryPoints())
    assert main(["serve", str(built().artifact.path), "--engine=vllm"]) == 5
    assert "would not find the plugin" in " ".join(capsys.readouterr().err.split())


def test_flags_are_passed_on(built, serve, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    flags = "--host 0.0.0.0 --port 9 --served-model-name a --served-model-name b --api-key sesame --device cuda:1"
    words, environment = serve(built().artifact.path, "--engine=vllm", *flags.split(), "--engine-arg=--seed=1")
    assert " ".join(words).endswith(" --served-model-name a b --host 0.0.0.0 --port 9 --seed=1")
    assert " --dtype bfloat16 --max-model-len 48 --block-size 16 --max-num-seqs 4 " in " ".join(words)
    assert "--no-enable-prefix-caching" in words
    assert (environment["VLLM_API_KEY"], environment["CUDA_VISIBLE_DEVICES"]) == ("sesame", "6")
    assert "sesame" not in capsys.readouterr().err + " ".join(words)


@pytest.mark.parametrize(
    ("flags", "variables", "code", "message"),
    [
        ("--engine=trtllm --api-key=sesame", {}, 2, "checks no API key"),
        ("--engine=trtllm", {"ADAMK_API_KEY": "sesame"}, 2, "checks no API key"),
        ("--engine=trtllm --served-model-name=a --served-model-name=b", {}, 2, "no aliases"),
        ("--engine=vllm --served-model-name=a --served-model-name=-b", {}, 2, "dash"),
        ("--engine=vllm --max-queue=256", {}, 2, "--max-queue is for the built-in engine"),
        ("--engine=vllm --drain-seconds=0", {}, 2, "--drain-seconds is for"),
        ("--engine=vllm --choice-list=a=b", {}, 2, "--choice-list is for"),
        ("--engine=trtllm --no-cuda-graphs", {}, 2, "--no-cuda-graphs is for"),
        ("--engine=vllm --weights=random", {}, 2, "--weights random"),
        ("--engine=vllm --device=cpu", {}, 2, "--device"),
        ("--engine=vllm --device=cuda:1", {"CUDA_VISIBLE_DEVICES": "3"}, 5, "no cuda:1"),
        ("--engine=vllm", {"VLLM_PLUGINS": "other"}, 2, "VLLM_PLUGINS"),
        ("--engine=sglang", {}, 2, "invalid choice"),
        ("--engine-arg=--seed=1", {}, 2, "Add --engine"),
        ("--allow-fallback", {}, 2, "Add --engine"),
    ],
)
def test_what_cannot_be_passed_on_is_refused(built, serve, capsys, monkeypatch, flags, variables, code, message):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    assert main(["serve", str(built().artifact.path), *flags.split()]) == code
    assert message in capsys.readouterr().err


def test_every_flag_of_serve_is_either_passed_on_or_refused():

    add_arguments(parser := ArgumentParser())
    used = "artifact weights device key ca_file plain_http host port served_model_name api_key engine engine_arg"
    assert set(vars(parser.parse_args(["ARTIFACT"]))) == {*used.split(), "allow_fallback", *engines._BUILT_IN_ONLY}


def test_other_weights_are_refused_before_the_engine_starts(built, serve, capsys, tmp_path):
    other = save_tiny(tmp_path, FAMILIES["llama3"], seed=1)
    words = ["serve", str(built().artifact.path), "--engine=vllm", "--weights", str(other)]
    assert main(words) == 4 and "other weights" in capsys.readouterr().err


@pytest.mark.parametrize(("engine", "package"), [("trtllm", "tensorrt_llm"), ("vllm", "vllm")])
def test_a_missing_engine_exits_5(monkeypatch, capsys, engine, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["serve", "nowhere", "--engine", engine]) == 5
    (requirement,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][package]
    assert f"pip install '{requirement}'" in " ".join(capsys.readouterr().err.split())


def test_a_hub_model_is_pinned_and_a_name_is_never_a_flag(tmp_path):

    bundle = sample_bundle("--trust-remote-code")
    deployment = bundle.record.deployment
    deployment = replace(deployment, model=replace(deployment.model, revision="e" * 40))
    artifact = Artifact.from_folder(
        write_sample(tmp_path, replace(bundle, record=replace(bundle.record, deployment=deployment)))
    )
    for engine, start in (("trtllm", "trtllm-serve org/tiny --hf_revision"), ("vllm", "serve org/tiny --revision")):
        command = serve_command(engine, artifact)
        assert f"{start} {'e' * 40} " in str(command) and "--trust-remote-code" not in command.words
