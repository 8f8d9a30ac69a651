"""Whole builds through the real passes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import adamk
from adamk.cli.main import main
from adamk.config import load_deployment
from adamk.errors import InputError
from tests.artifact.samples import read_tree
from tests.models import FAMILIES, save_tiny, tiny_model

REPOSITORY = Path(__file__).parents[2]
CONFIG = FAMILIES["qwen3"]
PROMPT, FORCED = [5, 9, 100], [7, 42, 3]
EPSILON = 4.0
TARGET = ("+gpu=l20", "search.pin.page_bytes=16384", "search.pin.loader_warps=4")
"""The pins only shorten the search."""


def cubin(result):
    return result.artifact.read(result.artifact.kernels[0].cubin)


def logits(result):
    return adamk.load(result, device="cpu").teacher_force(PROMPT, FORCED)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    save_tiny(folder / "tiny", CONFIG)
    return folder


@pytest.fixture(scope="module")
def build(work):
    def build(*overrides, source=work / "tiny", **options):
        return adamk.build(f"model.source={source}", *TARGET, *overrides, out=work / "artifacts", **options)

    return build


@pytest.fixture(scope="module")
def plain(build, work):
    return build(dump=work / "dump")


@pytest.fixture(scope="module")
def rewritten(build, work):
    """Built with two passes from an installed package, through a pipeline file."""
    site = work / "site"
    (site / "acme_passes-1.2.dist-info").mkdir(parents=True)
    (site / "acme_passes-1.2.dist-info/METADATA").write_text("Name: acme-passes\nVersion: 1.2\n")
    shutil.copy(Path(__file__).with_name("acme_passes.py"), site)
    capture, *rest = load_deployment(["+model=llama7b", "+gpu=l20"]).pipeline
    rewrite = {"_target_": "acme_passes.NormEpsilon", "eps": EPSILON}
    notice = {"_target_": "acme_passes.Notice", "text": "Acme only"}
    (work / "conf/pipeline").mkdir(parents=True)
    (work / "conf/pipeline/acme.yaml").write_text(json.dumps({"passes": [capture, rewrite, *rest, notice]}))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.chdir(work)
        return build("+pipeline=acme")


def test_the_artifact_holds_every_part_and_describes_its_host(plain, work):
    files, record = read_tree(plain.path), plain.artifact.record
    assert {"graph.mlir", "graph.json", "plan.json", "model/config.json", "model/weights.json"} <= set(files)
    assert any("schedule" in name for name in files) and any(name.endswith(".cu") for name in files)
    assert cubin(plain).startswith(b"\x7fELF")
    assert (record.host.arch, record.host.sms, record.host.driver) == ("sm_89", 92, 580)
    assert (record.deployment.name, record.deployment.model.dtype, plain.artifact.max_context) == ("tiny", "bf16", 256)
    stored = (work / "tiny/model.safetensors").stat().st_size
    assert {name: file.size for name, file in plain.artifact.weight_files.items()} == {"model.safetensors": stored}


def test_what_leaves_the_kernel_alone_only_repackages_it(plain, build, work, monkeypatch):
    def slow(*_):
        pytest.fail("a slow part of the compiler ran again")

    first, other = build("version=1"), shutil.copytree(work / "tiny", work / "retrained" / "tiny")
    weights = load_file(other / "model.safetensors")
    save_file({name: tensor * 2 for name, tensor in weights.items()}, other / "model.safetensors")
    with monkeypatch.context() as patch:
        for name in ("capture.capture", "passes.smem.Smem.run", "passes.search.Search.run", "passes.check.Check.run"):
            patch.setattr(f"adamk.{name}", slow)
        patch.setattr("adamk.passes.codegen.nvrtc._compile", slow)
        builds = [first, build("version=2"), build("slo.tpot_ms=50"), build(source=other), build("name=x")]
        # The cache spares no check of the new weights.
        save_file({**weights, "model.extra.weight": torch.zeros(1)}, other / "model.safetensors")
        with pytest.raises(InputError, match=r"model\.extra\.weight"):
            build(source=other)
    assert len({it.digest for it in builds}) == 5 and {it.kernel_digest for it in builds} == {plain.kernel_digest}
    assert build("version=2", dump=work / "again").digest == builds[1].digest


def test_no_path_or_framework_version_is_in_the_artifact(plain, work):
    import transformers

    for name, data in read_tree(plain.path).items():
        for text in (str(work), str(REPOSITORY), torch.__version__, f'"{transformers.__version__}"'):
            assert text.encode() not in data, name


def test_inspect_prints_the_commands_of_both_engines(plain, work, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["deploy", f"model.source={work / 'tiny'}", *TARGET, "--out", "my builds"]) == 0
    assert main(["inspect", f"my builds/{plain.path.name}"]) == 0
    lines = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if "my builds" in line]
    (trtllm,), (vllm,) = ([line for line in lines if program in line] for program in ("trtllm-serve", "vllm"))
    assert Path(trtllm[trtllm.index("--custom_module_dirs") + 1], "__init__.py").is_file()
    assert "max_seq_len: 256\n" in Path(trtllm[trtllm.index("--config") + 1]).read_text()
    assert trtllm[0] == vllm[0] == "ADAMK_STRICT=1"
    assert vllm[1:3] == [f"ADAMK_ARTIFACT=my builds/{plain.path.name}", "VLLM_KV_CACHE_LAYOUT=LBHNC"]
    assert vllm[3:6] == ["vllm", "serve", str(work / "tiny")]


def test_dump_has_a_folder_of_files_for_every_pass(plain, work):
    folders = sorted((work / "dump").iterdir())
    assert [folder.name[:2] for folder in folders] == [f"{number:02}" for number in range(1, 12)]
    assert (folders[0].name, folders[-1].name) == ("01-capture", "11-trtllm")
    assert all(read_tree(folder) for folder in folders)


def test_another_folder_hash_seed_and_cache_give_the_same_bytes_and_a_repeat_imports_no_pass(plain, work, tmp_path):
    shutil.copytree(work / "tiny", tmp_path / "deeper" / "tiny")
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    path = os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONHASHSEED": seed, "ADAMK_CACHE": str(tmp_path / "cache"), "PYTHONPATH": path}

    def run(command):
        words = [sys.executable, "-X", "importtime", "-m", "adamk", command, *TARGET, "model.source=deeper/tiny"]
        done = subprocess.run([*words, "--json"], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        heavy = set(re.findall(r"\| +(torch|transformers|xdsl)$", done.stderr, re.MULTILINE))
        return json.loads(done.stdout), heavy

    first, heavy = run("deploy")
    assert heavy == {"torch", "transformers", "xdsl"}
    assert first["digest"] == plain.digest
    assert read_tree(Path(first["path"])) == read_tree(plain.path)
    assert run("deploy") == (first | {"cached": True}, set())
    assert run("plan") == (first["plan"], set())


def test_new_weights_and_a_new_name_keep_the_kernel_digest(plain, build, tmp_path):
    retrained = build("version=2", source=save_tiny(tmp_path / "retrained", CONFIG, seed=1))
    assert retrained.artifact.weight_files != plain.artifact.weight_files
    assert retrained.digest != plain.digest
    assert retrained.kernel_digest == plain.kernel_digest


def test_a_pinned_choice_changes_the_cubin(plain, build):
    pages = 3 if plain.plan.variants[0].choices["pages"] == 4 else 4
    pinned = build(f"search.pin.pages={pages}")
    assert pinned.plan.variants[0].choices["pages"] == pages
    assert cubin(pinned) != cubin(plain)
    assert pinned.kernel_digest != plain.kernel_digest


def test_passes_from_another_package_change_the_artifact_and_are_recorded(rewritten):
    assert rewritten.artifact.read("NOTICE") == b"Acme only"
    assert rewritten.artifact.record.tools.passes == {"acme_passes.NormEpsilon": "1.2", "acme_passes.Notice": "1.2"}


def test_an_altered_graph_changes_the_cubin_and_computes_what_it_says(plain, rewritten):
    assert cubin(rewritten) != cubin(plain)
    model = tiny_model(CONFIG)
    for layer in model.model.layers:
        for name, module in layer.named_modules():
            if name.endswith("norm"):
                module.variance_epsilon = EPSILON
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT + FORCED])).logits[0, len(PROMPT) :]

    def error(result):
        return (logits(result) - expected).norm() / expected.norm()

    assert error(rewritten) < 0.04  # bf16 against float32
    assert error(plain) > 0.4


def test_a_model_that_does_not_fit_says_by_how_much_and_leaves_nothing(tmp_path, capsys):
    words = ["deploy", "+model=llama70b", *TARGET, "search.pin.pages=4", "--out", str(tmp_path / "artifacts")]
    assert main([*words, "--allow-miss", "--json"]) == 3
    text = capsys.readouterr()
    plan = json.loads(text.out)["plan"]
    assert (plan["verdict"], plan["model"]["parameters"]) == ("impossible", 68_976_648_192)
    over = plan["memory"]["needed_bytes"] - plan["memory"]["available_bytes"]
    assert f"{over / 2**30:.2f} GiB too much" in text.err
    assert "codegen" not in text.err
    assert os.listdir(tmp_path) == []
