import errno
import hashlib
import json
import os
import re
import shutil
from dataclasses import replace
from functools import reduce
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from adamk.compiler.inputs import Change
from adamk.compiler.lock import lock_of, lock_text, read_lock, write_lock
from adamk.config import load_deployment
from adamk.errors import CheckError
from adamk.version import __version__
from tests.artifact.samples import read_tree
from tests.checkpoint.mock_hub import HUB_ID, serving
from tests.compiler.toy import CONFIG
from tests.config.test_properties import examples

DEPLOY = ("deploy", "-f", "toy.yaml")
AWKWARD = ["adamk_lock: 5", "<<<<<<< ", "\n", "null", "1.10", "${name}", "\u2028", '"', " #", "\\"]


@pytest.fixture
def lock(toy, adamk):
    adamk(*DEPLOY)
    return toy.folder / "toy.lock"


@pytest.fixture
def hub(toy):
    with serving(toy.folder / "downloads") as hub:
        publish(toy, hub, 0)
        edit(toy, model={"source": HUB_ID})
        yield hub


def publish(toy, hub, value):
    toy.write_weights(value)
    return hub.publish(shutil.copytree(toy.checkpoint, toy.folder / f"commit{value}"))


def edit(toy, **changes):
    toy.file.write_text(json.dumps(json.loads(toy.file.read_text()) | changes))


def commit_in(toy):
    return yaml.safe_load((toy.folder / "toy.lock").read_text())["config"]["model"]["revision"]


def repository(toy):
    return {
        path: data for path, data in read_tree(toy.folder).items() if not path.startswith(("cache", "log", "plugins"))
    }


def test_deploy_records_what_it_built_and_no_path(toy, adamk):
    (toy.folder / "table").write_text("1")
    toy.write_pipeline(pack={"table": str(toy.folder / "table")})
    toy.write_config(base_model=str(toy.checkpoint))
    built = adamk(*DEPLOY, "--json")
    text = (toy.folder / "toy.lock").read_text()
    lock = yaml.safe_load(text)
    assert built["lock"] == str(toy.folder / "toy.lock") and str(toy.folder) not in text and "://" not in text
    assert (lock["adamk_lock"], lock["digest"], lock["kernel_digest"]) == (2, built["digest"], built["kernel_digest"])
    assert lock["tools"] == {"adamk": __version__, "nvrtc": version("nvidia-cuda-nvrtc"), "passes": {}}
    assert (lock["config"]["batch"]["max_context"], lock["config"]["model"]["dtype"]) == (256, "fp16")
    weights = hashlib.sha256((toy.checkpoint / "model.safetensors").read_bytes()).hexdigest()
    assert lock["checkpoint"]["files"] == {"model.safetensors": f"sha256:{weights}"}


def test_the_lock_holds_in_another_checkout(toy, adamk, lock, tmp_path_factory, empty_cache):
    other = tmp_path_factory.mktemp("clone")
    shutil.copytree(toy.checkpoint, other / "tiny")
    for file in (toy.file, lock):
        shutil.copy(file, other)
    assert adamk("deploy", "-f", other / "toy.yaml", "--locked", "--json")["digest"] in lock.read_text()


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda toy: edit(toy, slo={"tpot_ms": 25}), "slo.tpot_ms"),
        (lambda toy: edit(toy, version="1.10"), "version"),
        (lambda toy: toy.write_weights(1), "checkpoint.files.model.safetensors"),
        (lambda toy: toy.write_config(rms_norm_eps=1e-3), "checkpoint.config"),
        (
            lambda toy: (toy.checkpoint / "generation_config.json").write_text("{}"),
            "checkpoint.files.generation_config.json",
        ),
        (lambda toy: (toy.checkpoint / "chat_template.jinja").write_text("a"), "checkpoint.files.chat_template.jinja"),
        (lambda toy: toy.write_pipeline(judge={"needed_gib": 2}), "pipeline.passes"),
    ],
)
def test_locked_names_a_changed_input_and_builds_nothing(toy, adamk, lock, change, key):
    change(toy)
    before, _ = repository(toy), toy.passes_run()
    result = adamk(*DEPLOY, "--locked", "--json", code=4)
    assert result["stale"] == [key] and f"toy.lock is stale.\n  {key}: locked " in result["error"]["message"]
    assert repository(toy) == before and toy.passes_run() == []
    assert "written; commit it" in adamk(*DEPLOY).out
    assert "up to date" in adamk(*DEPLOY, "--locked").out


@pytest.mark.parametrize("key", ["tools.nvrtc", "digest", "kernel_digest"])
def test_locked_names_another_toolchain_and_writes_nothing(toy, adamk, lock, key):
    values = yaml.safe_load(lock.read_text())
    values |= {key: "sha256:" + "0" * 64} if "digest" in key else {"tools": values["tools"] | {"nvrtc": "12.9"}}
    lock.write_text(yaml.safe_dump(values))
    shutil.rmtree(toy.out)
    before = repository(toy)
    assert adamk(*DEPLOY, "--locked", "--json", code=4)["stale"] == [key]
    assert repository(toy) == before and not toy.out.exists()


def test_locked_needs_a_lock(toy, adamk):
    assert "toy.lock is missing" in adamk(*DEPLOY, "--locked", code=4).err
    assert "-f FILE" in adamk("deploy", "model=llama7b", "gpu=l20", "--locked", code=2).err
    assert "one of them" in adamk(*DEPLOY, "--locked", "--update", code=2).err
    assert not (toy.folder / "toy.lock").exists()


def test_a_refused_build_leaves_the_lock(toy, adamk, lock):
    before = lock.read_text()
    toy.write_pipeline(judge={"verdict": "misses"})
    adamk(*DEPLOY, code=3)
    assert lock.read_text() == before


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace('"', "'").encode(),
        lambda text: text.replace('"', "").encode(),
        lambda text: json.dumps(yaml.safe_load(text), sort_keys=True, indent=1).encode(),
    ],
    ids=["bom", "utf16-crlf", "other-quotes", "no-quotes", "json"],
)
def test_how_the_lock_was_saved_does_not_matter(adamk, lock, saved):
    lock.write_bytes(data := saved(lock.read_text()))
    adamk(*DEPLOY, "--locked")
    adamk(*DEPLOY)
    assert lock.read_bytes() == data


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda text: text.replace("\ndigest", "\n<<<<<<< HEAD\ndigest"), r"toy.lock:3: .*merge"),
        (lambda text: text.replace('"sha256:', '"', 1), "toy.lock:3: digest"),
        (lambda text: text.replace("adamk_lock: 2", "adamk_lock: one"), "toy.lock:2: adamk_lock"),
        (lambda text: text[: text.index("tools:")], "tools is missing"),
        (lambda text: "", "no adamk_lock"),
    ],
    ids=["conflict", "digest", "format", "cut", "empty"],
)
def test_a_damaged_lock_is_never_passed_over(adamk, lock, damage, says):
    good = lock.read_text()
    lock.write_text(damage(good))
    assert re.search(f"{says}(?s:.*)--update", adamk(*DEPLOY, code=2).err)
    assert lock.read_text() == damage(good)
    adamk(*DEPLOY, "--update")
    assert lock.read_text() == good


def test_update_replaces_a_lock_that_is_no_longer_text(adamk, lock):
    good = lock.read_bytes()
    lock.write_bytes(good[:200] + b"\xe9\0\0")
    assert re.search(r"toy.lock:\d+: .*UTF-8(?s:.*)--update", adamk(*DEPLOY, code=2).err)
    adamk(*DEPLOY, "--update")
    assert lock.read_bytes() == good


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_newer_format_is_refused_and_never_replaced(toy, adamk, encoding):
    (toy.folder / "toy.lock").write_bytes(data := "# Later.\nadamk_lock: 12\nall: !new [\n".encode(encoding))
    for words in (DEPLOY, (*DEPLOY, "--locked"), (*DEPLOY, "--update"), ("diff", "toy.lock", "toy.yaml")):
        error = adamk(*words, code=2).err
        assert re.search("toy.lock:2: a newer adamk .* format 12.* Upgrade", error) and "--update" not in error
    assert (toy.folder / "toy.lock").read_bytes() == data and toy.passes_run() == []


@examples(40)
@given(text=st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), min_size=1, max_size=4).map("".join))
def test_the_operators_text_stays_text(inputs, tmp_path_factory, text):
    named = replace(inputs, deployment=replace(inputs.deployment, name=text, version=text))
    path, digest = tmp_path_factory.getbasetemp() / "text.lock", "sha256:" + "0" * 64
    write_lock(path, lock_text(named, {"digest": digest, "kernel_digest": digest, "tools": {}}))
    lock = read_lock(path)
    assert lock.config["name"] == yaml.safe_load(path.read_bytes())["config"]["version"] == text
    assert lock.stale(named) == [] and lock.stale(inputs)


def test_format_1_stays_readable():
    """Operators have such files in Git. A new format gets a new sample, and this one is never edited."""
    lock = read_lock(Path(__file__).with_name("format1.lock"))
    assert (lock.digest, lock.tools["nvrtc"]) == ("sha256:" + "a" * 64, "13.0")
    assert lock.checkpoint["files"] == {"model.safetensors": "sha256:" + "d" * 64}
    assert (
        lock.pin(load_deployment(["model.source=org/tiny", "model.revision=v1", "gpu=l4"])).model.revision == "e" * 40
    )


def earlier(inputs, change):
    """The lock of a release that differs from this one by `change`."""
    digest = "sha256:" + "0" * 64
    text = lock_text(inputs, {"digest": digest, "kernel_digest": digest, "tools": {"adamk": __version__}})
    change(values := yaml.safe_load(text))
    return lock_of(yaml.safe_dump(values))


def loaded(inputs, *overrides):
    return replace(inputs, deployment=load_deployment(["model=smollm2", "gpu=h100", *overrides]))


def without(*keys):
    def change(values):
        for key in keys:
            *path, name = key.split(".")
            section = reduce(lambda tree, part: tree[int(part) if part.isdigit() else part], path, values["config"])
            del section[int(name) if name.isdigit() else name]

    return change


@pytest.mark.parametrize(
    ("later", "override", "stale"),
    [
        ("batch.page_tokens", "batch.page_tokens=64", ("batch.page_tokens", "32", "64")),
        ("bundle_weights", "bundle_weights=true", ("bundle_weights", "false", "true")),
        ("slo", "slo.output_tokens=1", ("slo.output_tokens", "64", "1")),
        ("gpu.count", "gpu.count=2", ("gpu.count", "1", "2")),
        ("gpu.link_gb_s", "gpu.link_gb_s=7", ("gpu.link_gb_s", "32.0", "7.0")),
        ("model.quantization", "model.quantization=fp8", ("model.quantization", None, "fp8")),
    ],
)
def test_a_later_key_makes_a_lock_stale_only_if_the_operator_sets_it(inputs, later, override, stale):
    lock = earlier(loaded(inputs), without(later))
    assert lock.stale(loaded(inputs)) == []
    assert lock.stale(loaded(inputs, override)) == [Change(*stale)]


def test_a_later_pass_of_a_shipped_pipeline_leaves_an_earlier_releases_lock_current(inputs):
    def older(values):
        without("pipeline.passes.1")(values)
        values["tools"]["adamk"] = "0.0.1"

    now = loaded(inputs)
    assert earlier(now, older).stale(now) == []
    assert earlier(now, without("pipeline.passes.1", "gpu.count")).stale(now) == []
    own = replace(now, deployment=replace(now.deployment, pipeline=(*now.deployment.pipeline, {"_target_": "a.B"})))
    for lock, changed in (
        (earlier(now, without("pipeline.passes.1")), now),  # This release wrote it, so the operator added the pass.
        (earlier(now, older), loaded(inputs, "pipeline=traced")),
        (earlier(now, older), own),
    ):
        assert [change.key for change in lock.stale(changed)] == ["pipeline.passes"]


@pytest.mark.parametrize("data", [b'name = "adamk"', 'name = "adamk"'.encode("utf-16"), "模型".encode()])
def test_another_tools_lock_is_never_replaced(toy, adamk, data):
    (toy.folder / "toy.lock").write_bytes(data)
    assert "not a lock file of adamk" in adamk(*DEPLOY, "--update", code=2).err
    assert (toy.folder / "toy.lock").read_bytes() == data


def test_an_experiment_leaves_the_files_own_lock(adamk, lock):
    before = lock.read_text()
    assert "left as it is" in adamk(*DEPLOY, "gpu=h100").err
    assert adamk(*DEPLOY, "gpu=l20", "--json")["lock"] == str(lock) and lock.read_text() == before
    assert "gpu.name: locked l20, now h100" in adamk(*DEPLOY, "gpu=h100", "--locked", code=4).err
    adamk(*DEPLOY, "version=1", "--update")
    adamk(*DEPLOY, "version=2")
    adamk(*DEPLOY, "version=2", "--locked")
    adamk(*DEPLOY)
    assert lock.read_text() == before


def test_a_lock_that_cannot_be_written_fails_the_command_and_costs_no_build(toy, adamk, monkeypatch):
    def full(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr("adamk.compiler.lock.write_file", full)
    assert "Cannot write toy.lock: Read-only" in adamk(*DEPLOY, code=5).err and any(toy.out.iterdir())


def test_a_file_from_a_pipe_has_no_lock(toy, adamk):
    edit(toy, model={"source": str(toy.checkpoint)})
    with toy.file.open() as file:
        assert adamk("deploy", "-f", f"/dev/fd/{file.fileno()}", "--json")["lock"] is None


def test_builds_keep_to_the_locked_commit_until_asked(toy, adamk, hub):
    first, old = adamk(*DEPLOY, "--json")["digest"], hub.main
    new = publish(toy, hub, 1)
    assert adamk(*DEPLOY, "--json")["digest"] == adamk(*DEPLOY, "--locked", "--json")["digest"] == first
    edit(toy, version="2")
    second = adamk(*DEPLOY, "--json")["digest"]
    assert commit_in(toy) == old
    adamk("config", "-f", "toy.yaml", "--out", "resolved.yaml")
    assert adamk("deploy", "-f", "resolved.yaml", "--json")["digest"] == second

    assert adamk(*DEPLOY, "--update", "--json")["digest"] != second and commit_in(toy) == new
    assert "model.safetensors" not in hub.downloads


def test_a_revision_in_the_file_wins_over_the_lock(toy, adamk, hub):
    old, new = hub.main, publish(toy, hub, 1)
    adamk(*DEPLOY)
    edit(toy, model={"source": HUB_ID, "revision": old})
    assert f"model.revision: locked {new}, now {old}" in adamk(*DEPLOY, "--locked", code=4).err
    adamk(*DEPLOY)
    assert commit_in(toy) == old
    edit(toy, model={"source": HUB_ID})
    adamk(*DEPLOY)
    assert commit_in(toy) == new


def test_a_commit_that_is_gone_is_traced_to_the_lock(toy, adamk, hub):
    adamk(*DEPLOY)
    lock = toy.folder / "toy.lock"
    lock.write_text(lock.read_text().replace(hub.main, "f" * 40))
    assert "toy.lock holds the model at one commit" in adamk("plan", "-f", "toy.yaml", code=2).err


def test_a_bundled_preset_is_pinned_with_its_tokenizer(toy, adamk, hub):
    (hub.commits[hub.main] / "tokenizer.json").write_text("{}")
    edit(toy, model={"source": HUB_ID, "architecture": CONFIG}, bundle_weights=True)
    adamk(*DEPLOY)
    old, _ = hub.main, publish(toy, hub, 1)
    adamk(*DEPLOY, "--locked")
    assert commit_in(toy) == old and "tokenizer.json" in (toy.folder / "toy.lock").read_text()
    edit(toy, bundle_weights=False)
    adamk(*DEPLOY)
    assert commit_in(toy) is None


def test_from_python(toy):
    digest = toy.build().digest
    assert toy.build(locked=True).digest == digest
    toy.write_weights(1)
    with pytest.raises(CheckError, match=r"model\.safetensors"):
        toy.build(locked=True)
