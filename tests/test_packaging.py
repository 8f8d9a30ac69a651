"""The wheel, installed away from the checkout, does the main job. Dependencies come from this environment."""

import ast
import json
import re
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest

from tests.installs import ROOT, build_wheel, install, run


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("dist"))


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
    adamk = install(wheel, tmp_path / "venv") / "adamk"
    built = json.loads(run([adamk, "deploy", "+model=llama7b", "+gpu=l20", "--json"], tmp_path))
    artifact = (tmp_path / built["path"]).resolve()
    assert artifact.parent == tmp_path.resolve() / "artifacts"
    assert re.fullmatch("sha256:[0-9a-f]{64}", built["digest"])
    assert built["plan"]["model"]["parameters"] == 6_738_415_616
    assert {cubin.read_bytes()[:4] for cubin in artifact.rglob("*.cubin")} == {b"\x7fELF"}


def test_every_imported_package_is_a_declared_dependency():
    def canonical(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Import contracts keep each of these extras inside the code that asks for it.
    extras = project["optional-dependencies"]
    declared = set(map(canonical, project["dependencies"] + extras["tune"] + extras["parquet"]))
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
    engines = {"tensorrt_llm", "vllm"} & extras.keys()
    outside = imported - sys.stdlib_module_names - {"adamk", "triton"} - engines
    assert {name for name in outside if declared.isdisjoint(map(canonical, providers.get(name, [])))} == set()
