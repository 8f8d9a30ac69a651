import errno
import json
import os
import pickle

import pytest

import adamk
from adamk.artifact.store import open_artifact
from adamk.checkpoint import open_checkpoint
from adamk.compiler import RefusedError, plan_deployment
from adamk.compiler.target import resolve_target
from adamk.config import load_deployment
from adamk.errors import InputError, UnavailableError
from adamk.store.places import remembered_folder, remembered_weights
from tests.artifact.samples import CUBIN, read_tree


def test_a_build_lands_in_artifacts_and_in_the_store(toy):
    result = toy.build()
    assert list(toy.out.iterdir()) == [result.path]
    assert read_tree(open_artifact(result.digest).path) == read_tree(result.path)
    assert remembered_weights(open_artifact(result.path).digest) == toy.checkpoint


def test_a_folder_without_weights_is_remembered_too(toy):
    (toy.checkpoint / "model.safetensors").unlink()
    artifact = toy.build().artifact
    assert (remembered_folder(artifact.digest), remembered_weights(artifact.digest)) == (toy.checkpoint, None)


def test_other_content_overwrites_nothing(toy):
    first = toy.build()
    toy.write_weights(1)
    second = toy.build()
    assert first.digest != second.digest
    assert [open_artifact(result.path).digest for result in (first, second)] == [first.digest, second.digest]


def test_a_rebuild_repairs_the_folder(toy):
    result = toy.build()
    whole = read_tree(result.path)
    (result.path / CUBIN).write_bytes(b"")
    assert read_tree(toy.build().path) == whole


@pytest.mark.parametrize(
    ("verdict", "needed_gib", "allow_miss", "builds"),
    [
        ("meets", 1, False, True),
        ("misses", 1, False, False),
        ("misses", 1, True, True),
        ("impossible", 1, False, False),
        ("impossible", 1, True, True),
        ("impossible", 100, False, False),
        ("impossible", 100, True, False),
    ],
)
def test_the_verdict_stops_the_build_before_the_next_pass(toy, verdict, needed_gib, allow_miss, builds):
    toy.write_pipeline(judge={"verdict": verdict, "needed_gib": needed_gib})
    if builds:
        assert toy.build(allow_miss=allow_miss).plan.verdict == verdict
        return
    for expected in (["judge"], []):
        with pytest.raises(RefusedError, match=r"over by a third.\s+Try a larger card") as caught:
            toy.build(allow_miss=allow_miss)
        assert toy.passes_run() == expected
    assert not toy.out.exists()
    assert pickle.loads(pickle.dumps(caught.value)).plan.verdict == verdict


def test_a_miss_that_was_allowed_once_is_still_refused_later(toy, caplog):
    toy.write_pipeline(judge={"verdict": "misses"})
    toy.build(allow_miss=True)
    assert "misses its SLO" in caplog.text
    with pytest.raises(RefusedError):
        toy.build()


def test_a_plan_runs_no_later_pass_and_writes_no_artifact(toy):
    deployment = load_deployment([], toy.file)
    assert plan_deployment(deployment) == plan_deployment(deployment)
    assert toy.passes_run() == ["judge"]
    assert not toy.out.exists()


def test_dump_writes_each_pass_even_when_the_build_is_cached(toy):
    result = toy.build()
    assert toy.build(dump="dump").digest == result.digest
    assert sorted(os.listdir("dump")) == ["01-judge", "02-pack"]
    assert json.loads((toy.folder / "dump/01-judge/plan.json").read_text())["verdict"] == "no-slo"
    assert read_tree(toy.folder / "dump/02-pack") == read_tree(result.path)


@pytest.mark.parametrize(("option", "work"), [("out", []), ("dump", ["judge"])])
def test_a_folder_that_cannot_be_written_stops_the_build_early(toy, option, work):
    with pytest.raises(InputError, match=f"Not a directory. Give --{option}"):
        toy.build(**{option: toy.file / "below"})
    assert toy.passes_run() == work


def test_a_full_disk_is_reported_and_leaves_nothing(toy, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UnavailableError, match=r"No space left on device. Free some space"):
        toy.build()
    assert os.listdir(toy.out) == []


@pytest.mark.parametrize(("positions", "asked", "context"), [(256, None, 256), (9000, None, 2048), (9000, 9000, 9000)])
def test_max_context_defaults_to_2048_or_the_models_limit(toy, positions, asked, context):
    toy.write_config(max_position_embeddings=positions)
    deployment = load_deployment([f"batch.max_context={asked}"] if asked else [], toy.file)
    assert resolve_target(deployment, open_checkpoint(deployment.model)).max_context == context


def test_max_context_beyond_the_model_is_refused(toy):
    with pytest.raises(InputError, match=r"batch.max_context is 257.*only 256 positions"):
        toy.build("batch.max_context=257")


def test_the_checkpoints_notes_are_shown_on_a_cached_build_too(toy, caplog):
    for cached in (False, True):
        caplog.clear()
        assert toy.build("model.dtype=bf16").cached == cached
        assert "is in float16 and runs in bf16" in caplog.text


def test_overrides_in_a_list_are_explained():
    with pytest.raises(InputError, match="each override as a string"):
        adamk.build(["+model=llama7b"])
