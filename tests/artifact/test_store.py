import json
import os
import re
import shlex
import shutil
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adamk.artifact.encoding import encode
from adamk.artifact.store import keep, open_artifact
from adamk.config import load_deployment
from adamk.errors import AdamkError, CheckError, InputError
from adamk.runtime.rebuild import rebuild_command
from adamk.spec import BatchSpec, ModelSpec, SloSpec
from adamk.store.places import remember_folder, remembered_folder, remembered_weights
from tests.artifact.samples import CUBIN, GPU, edit_manifest, replace_file, sample_bundle, sample_plan, write_sample
from tests.graphs import decoder

FILES = sorted(sample_bundle().files())
PATH_KEYS = ("org.cncf.model.filepath", "org.opencontainers.image.title")


@pytest.fixture
def folder(tmp_path):
    """Under a name of the operator's, so that the manifest can be edited."""
    return write_sample(tmp_path).rename(tmp_path / "current")


def test_an_artifact_reads_back_as_it_was_written(folder):
    artifact, bundle = open_artifact(folder), sample_bundle()
    assert (artifact.digest, artifact.path, artifact.record) == (bundle.digest, folder, bundle.record)
    assert (artifact.graph, artifact.plan, artifact.gpu) == (decoder(), sample_plan(), GPU)
    assert (artifact.max_context, artifact.page_tokens, artifact.end_tokens) == (64, 32, (0, 2))
    assert artifact.weight_files["model.safetensors"].size == 695_040
    assert artifact.read(artifact.kernels[0].cubin) == b"machine code"


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fault", ["flipped", "cut", "missing", "folder", "pipe"])
def test_damage_to_any_file_is_found_and_named(tmp_path, name, fault):
    file = write_sample(tmp_path) / name
    data = file.read_bytes()
    file.unlink()
    if fault == "flipped":
        file.write_bytes(data[:-1] + b" ")  # still valid JSON
    elif fault == "cut":
        file.write_bytes(data[: len(data) // 2])
    elif fault == "folder":
        file.mkdir()
    elif fault == "pipe":
        os.mkfifo(file)
    with pytest.raises(CheckError, match=f"damaged: {re.escape(name)} "):
        open_artifact(next(tmp_path.iterdir()))


def test_a_file_that_changes_after_opening_is_not_served(folder):
    artifact = open_artifact(folder)
    (folder / CUBIN).write_bytes(b"machine c0de")
    with pytest.raises(CheckError, match="does not match its digest"):
        artifact.read(CUBIN)


def test_unlisted_files_are_tolerated_but_never_read(folder):
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(CheckError, match="not listed"):
        open_artifact(folder).read("notes.txt")


@pytest.mark.parametrize("path", ["../outside", "/outside", "model/../../outside", "manifest.json", "plan.json"])
def test_the_manifest_cannot_name_a_file_elsewhere(folder, path):
    edit_manifest(folder, lambda manifest: manifest["layers"][0]["annotations"].update(dict.fromkeys(PATH_KEYS, path)))
    with pytest.raises(CheckError, match=r"not a plain path|listed twice"):
        open_artifact(folder)


def test_links_may_stay_inside_the_folder_but_not_leave_it(folder):
    (folder / "kernels").rename(folder / "..data")
    (folder / "kernels").symlink_to("..data")
    assert open_artifact(folder).read(CUBIN) == b"machine code"
    (folder / "..data").rename(folder.parent / "outside")
    (folder / "..data").symlink_to(folder.parent / "outside")
    with pytest.raises(CheckError, match="leads out of the folder"):
        open_artifact(folder)


def test_a_newer_format_is_refused_before_anything_else_is_read(folder):
    edit_manifest(folder, lambda manifest: manifest.update(annotations={"adamk.format-version": "3"}, layers="new"))
    with pytest.raises(InputError, match=r"format 3.*up to format 2. Upgrade adamk"):
        open_artifact(folder)


def test_added_keys_are_skipped_and_wrong_ones_named(folder):
    record = json.loads((folder / "adamk.json").read_bytes())
    replace_file(folder, "adamk.json", encode(record | {"added_later": 1}))
    assert open_artifact(folder).record == sample_bundle().record
    record["kernels"][0]["blocks"] = "92"
    replace_file(folder, "adamk.json", encode(record))
    with pytest.raises(CheckError, match=r"adamk.json is not valid \(kernels\[0\].blocks cannot be '92'"):
        open_artifact(folder)


@settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=[HealthCheck.too_slow])
@given(st.sampled_from([name for name in FILES if name.endswith(".json") and name != "modelpack.json"]), st.data())
def test_no_edit_of_a_json_file_ends_in_a_traceback(tmp_path_factory, name, data):
    folder = tmp_path_factory.mktemp("edited")
    for path, content in sample_bundle().files().items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(content)
    holder = root = [json.loads((folder / name).read_bytes())]
    key = 0
    for _ in range(data.draw(st.integers(0, 5))):
        if isinstance(holder[key], dict | list) and holder[key]:
            holder = holder[key]
            key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = data.draw(st.sampled_from([None, -1, 10**400, 0.5, True, "", "x", [], [[]], {}, {"a": 1}]))
    if name == "manifest.json":
        (folder / name).write_bytes(encode(root[0]))
    else:
        replace_file(folder, name, encode(root[0]))
    try:
        assert open_artifact(folder).read(CUBIN) == b"machine code"
    except AdamkError as error:
        assert error.exit_code in (2, 4) and str(folder) in str(error)


def test_a_digest_or_a_unique_start_of_one_opens_the_stored_copy(empty_cache):
    by_first_digit = {}
    for version in range(17):
        bundle = sample_bundle(version=str(version))
        keep(bundle.files())
        by_first_digit.setdefault(bundle.digest[:8], []).append(bundle.digest)
    for ref in (bundle.digest, bundle.digest[:19], bundle.digest[7:19], bundle.digest[7:].upper()):
        assert open_artifact(ref).digest == bundle.digest
    shared, digests = max(by_first_digit.items(), key=lambda item: len(item[1]))
    with pytest.raises(InputError, match="Several digests") as caught:
        open_artifact(shared)
    assert all(digest[7:] in str(caught.value) for digest in digests)
    with pytest.raises(InputError, match="No artifact in the local store"):
        open_artifact("sha256:" + "0" * 64)


def test_the_store_never_answers_a_digest_with_other_content(empty_cache, tmp_path):
    bundle = sample_bundle()
    keep(bundle.files())
    other = write_sample(tmp_path, sample_bundle(version="2"))
    shutil.copytree(other, open_artifact(bundle.digest).path, dirs_exist_ok=True)
    with pytest.raises(CheckError, match="does not match the artifact's digest"):
        open_artifact(bundle.digest)


def test_the_weights_folder_is_remembered_while_it_exists(empty_cache, folder, tmp_path):
    artifact, weights = open_artifact(folder), tmp_path / "step=100 模型"
    assert remembered_weights(artifact.digest) is None
    weights.mkdir()
    remember_folder(artifact.digest, weights)
    assert (remembered_folder(artifact.digest), remembered_weights(artifact.digest)) == (weights, None)
    (weights / "model.safetensors").touch()
    assert remembered_weights(artifact.digest) == weights
    shutil.rmtree(weights)
    assert (remembered_folder(artifact.digest), remembered_weights(artifact.digest)) == (None, None)


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        ("", "is empty"),
        ("artifacts", r"a folder of them. Give one:\n  artifacts/tiny-0-l20-"),
        ("artifacts/tiny", r"These exist:\n  artifacts/tiny-0-l20-"),
        ("tiny", r"These exist:\n  artifacts/tiny-0-l20-"),
        ("x" * 300, "There is no artifact"),
        ("checkpoint", "is a checkpoint.*adamk deploy model.source=checkpoint"),
        ("prod.yaml", "adamk deploy -f prod.yaml"),
        ("prod.lock", "is a lock file.*its digest"),
        ("site", "another tool wrote its manifest.json"),
        ("site/manifest.json", "is a file. Give its folder, site"),
        (".", "has no manifest.json"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_path_says_what_was_meant(tmp_path, monkeypatch, ref, message):
    monkeypatch.chdir(tmp_path)
    write_sample(tmp_path / "artifacts")
    for name in ("checkpoint/config.json", "site/manifest.json", "prod.yaml", "prod.lock"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=message):
        open_artifact(ref)


def test_the_rebuild_command_gives_the_same_deployment_on_another_card(tmp_path):
    bundle = sample_bundle("it's mine", "1.10")
    deployment = replace(
        bundle.record.deployment,
        model=ModelSpec("tiny", "org/tiny", "0123456", "fp16"),
        batch=BatchSpec((1, 4), 64, 16),
        slo=SloSpec(tpot_ms=2.5, percentile=95),
    )
    folder = write_sample(tmp_path, replace(bundle, record=replace(bundle.record, deployment=deployment)))
    words = shlex.split(rebuild_command(open_artifact(folder), "h100"))
    assert words[:2] == ["adamk", "deploy"]
    rebuilt = load_deployment(words[2:])
    assert rebuilt.gpu.name == "h100"
    assert replace(rebuilt, gpu=GPU, pipeline=()) == deployment
