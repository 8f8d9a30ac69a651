"""`adamk init` and `adamk config`, and the files that the repository ships for operators."""

import errno
import json
import re
import runpy
from functools import partialmethod
from pathlib import Path

import pytest
import yaml
from jsonschema import validate

from adamk.config import load_deployment
from adamk.config.starter import json_schema
from adamk.gitops.manifests import PORT, USER

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs" / "example"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_init_writes_a_file_that_loads_and_names_its_schema(adamk):
    assert "adamk plan -f deployment.yaml" in adamk("init").out
    text = Path("deployment.yaml").read_text()
    validate(
        yaml.safe_load(text), json.loads(Path(re.match(r"# yaml-language-server: \$schema=(.*)", text)[1]).read_text())
    )
    assert load_deployment(file=Path("deployment.yaml")) == load_deployment(["model=llama7b", "gpu=l20"])
    written = adamk("init", "gpu=h100", "envs/ranker.yaml", "version=1.10", "--json")
    deployment = load_deployment(file=Path(written["path"]))
    assert (deployment.gpu.name, deployment.version, Path(written["schema"]).parent.name) == ("h100", "1.10", "envs")


def test_init_loses_nothing(adamk):
    assert "Did you mean" in adamk("init", "gpu=l200", code=2).err
    assert "ends in .yaml" in adamk("init", "-f", "envs", code=2).err and not any(Path().iterdir())
    Path("deployment.yaml").write_text("mine")
    assert "--force" in adamk("init", code=2).err and Path("deployment.yaml").read_text() == "mine"
    adamk("init", "--force")
    assert "llama7b" in Path("deployment.yaml").read_text()


def test_config_gives_one_result_in_every_form(adamk):
    words = ("config", "+model=qwen3-8b", "+gpu=l20", "slo.tpot_ms=0.025s")
    text, values = adamk(*words).out, adamk(*words, "--json")
    assert yaml.safe_load(text) == values and values["slo"]["tpot_ms"] == 25
    for _ in range(2):
        assert adamk(*words, "--out", "resolved.yaml").out == "" and Path("resolved.yaml").read_text() == text
    Path("resolved.json").write_text(json.dumps(values))
    assert adamk("config", "-f", "resolved.json").out == text
    adamk("config", "--schema", "--out", "schema.json")
    assert json.loads(Path("schema.json").read_text()) == adamk("config", "--schema", "--json")


def test_config_never_replaces_a_file_that_a_person_wrote(adamk):
    Path("base.yaml").write_text("model: llama7b\ngpu: l20")
    assert "did not write it" in adamk("config", "-f", "base.yaml", "--out", "base.yaml", code=2).err
    assert Path("base.yaml").read_text() == "model: llama7b\ngpu: l20"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("words", [["--schema"], ["model=llama7b", "gpu=l20"]], ids=["schema", "resolved"])
def test_config_tells_its_own_file_from_a_persons_however_they_were_saved(adamk, words, encoding):
    path, text = Path("out.yaml"), adamk("config", *words).out
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    adamk("config", *words, "--out", path)
    assert path.read_text() == text
    for own in ("# Our adamk deployment\ngpu: l20", "模型", "\n" * 2000 + "gpu: l20"):
        path.write_bytes(data := own.encode(encoding))
        assert "did not write it" in adamk("config", *words, "--out", path, code=2).err and path.read_bytes() == data


def test_config_never_replaces_a_file_that_it_cannot_read(adamk, monkeypatch):
    Path("base.yaml").write_text("gpu: l20")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", partialmethod(_denied, Path.open))
        assert "Cannot read base.yaml" in adamk("config", "--schema", "--out", "base.yaml", code=2).err
    assert Path("base.yaml").read_text() == "gpu: l20"


def _denied(path, real_open, *arguments, **options):
    """File modes do not stop root."""
    if path.name == "base.yaml":
        raise PermissionError(errno.EACCES, "Permission denied")
    return real_open(path, *arguments, **options)


def test_the_examples_environments_load_and_satisfy_the_schema():
    for path in (EXAMPLE / "deployments").glob("*.yaml"):
        validate(yaml.safe_load(path.read_text()), json_schema(path.parent))
    jobs = yaml.safe_load((EXAMPLE / ".github/workflows/deploy.yml").read_text())["jobs"]
    for job in jobs.values():
        loaded = [
            load_deployment(file=EXAMPLE / f"deployments/{name}.yaml") for name in job["strategy"]["matrix"]["stage"]
        ]
        assert [(each.gpu.name, each.slo.tpot_ms, each.bundle_weights) for each in loaded] == [
            ("l4", 5, True),
            ("l20", 2, True),
        ]


@pytest.mark.parametrize(
    "name", ["example/.github/workflows/deploy.yml", "example/render", "example/release", "gitops.md"]
)
def test_the_documented_commands_have_those_options(adamk, name):
    text = (ROOT / "docs" / name).read_text().replace("\\\n", "")
    commands = re.findall(r"(?:^ *|run: |\$\()adamk (\w+) ([^|\n]*)", text, re.MULTILINE)
    assert commands
    for command, rest in commands:
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", adamk(command, "--help").out))


def test_the_image_and_the_example_have_the_toolchain_of_a_checkout():
    pins, dockerfile = runpy.run_path(str(ROOT / "scripts/install.py")), (ROOT / "Dockerfile").read_text()
    for text in (dockerfile, (EXAMPLE / "requirements.txt").read_text()):
        assert {f"torch=={pins['TORCH']}", f"nvidia-cuda-nvrtc=={pins['NVRTC']}"} <= set(text.split())
    assert f"USER {USER}:{USER}\n" in dockerfile and f"EXPOSE {PORT}\n" in dockerfile
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE) for name in line.split()}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in copied)
