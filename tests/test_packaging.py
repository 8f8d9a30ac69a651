"""The wheel, installed away from the checkout, does the main job. Dependencies come from this environment."""

import ast
import json
import os
import re
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def run(command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling", reason="building the wheel needs the dev extra")
    folder = tmp_path_factory.mktemp("dist")
    run([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder], ROOT)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_the_source_the_kernels_and_conf_and_nothing_else(wheel):
    expected = {
        path.relative_to(ROOT).as_posix()
        for glob in ("*.py", "*.cuh", "*.cu", "*.html", "*.css")
        for path in (ROOT / "adamk").rglob(glob)
    }
    expected |= {f"adamk/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "conf").rglob("*.yaml")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected | {"adamk/py.typed"}


def test_the_installed_wheel_does_the_main_job(wheel, tmp_path, empty_cache):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run([sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", wheel], tmp_path)
    # Python reads no .pth files in folders that one adds, so the checkout's editable install stays out of sight.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    # NVRTC is looked for in the environment's own folder only.
    (packages / "nvidia").symlink_to(distribution("nvidia-cuda-nvrtc").locate_file("nvidia"))
    where = run([python, "-c", "from adamk.presets import CONF; print(CONF)"], tmp_path)
    assert Path(where.strip()) == packages.resolve() / "adamk" / "conf"

    built = json.loads(run([home / "bin" / "adamk", "deploy", "+model=llama7b", "+gpu=l20", "--json"], tmp_path))
    artifact = (tmp_path / built["path"]).resolve()
    assert artifact.parent == tmp_path.resolve() / "artifacts"
    assert re.fullmatch("sha256:[0-9a-f]{64}", built["digest"])
    assert built["plan"]["model"]["parameters"] == 6_738_415_616
    assert {cubin.read_bytes()[:4] for cubin in artifact.rglob("*.cubin")} == {b"\x7fELF"}


def test_every_imported_package_is_a_declared_dependency():
    def canonical(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # An import contract keeps the tune extra inside adamk.tune.
    declared = set(map(canonical, project["dependencies"] + project["optional-dependencies"]["tune"]))
    imported = set()
    for path in (ROOT / "adamk").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    # triton comes with each CUDA build of torch, at the version that torch needs.
    # An engine's plugin imports that engine, which has an extra of its name.
    engines = {"tensorrt_llm", "vllm"} & project["optional-dependencies"].keys()
    outside = imported - sys.stdlib_module_names - {"adamk", "triton"} - engines
    assert {name for name in outside if declared.isdisjoint(map(canonical, providers.get(name, [])))} == set()
