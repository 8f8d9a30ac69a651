import os
import shutil
import time
from types import SimpleNamespace

import pytest

from adamk.checkpoint import open_checkpoint
from adamk.compiler import fingerprint
from adamk.compiler.build_cache import BuildCache
from adamk.config import load_deployment
from adamk.store.places import remembered_weights
from adamk.store.sealed import SealedCache
from tests.artifact.samples import read_tree

ALL = ["judge", "pack"]


def test_an_unchanged_build_runs_no_pass_wherever_it_goes(toy):
    first = toy.build()
    assert toy.passes_run() == ALL
    shutil.rmtree(toy.out)
    moved = shutil.copytree(toy.checkpoint, toy.folder / "elsewhere" / "tiny")
    second = toy.build(f"model.source={moved}", out="other")
    assert toy.passes_run() == []
    assert (first.cached, second.cached, second.digest) == (False, True, first.digest)
    assert remembered_weights(second.artifact.digest) == moved


@pytest.mark.parametrize("override", ["version=2", "gpu.sms=90", "batch.sizes=[2]", "search.pin.pages=4"])
def test_a_changed_setting_is_built_anew(toy, override):
    assert toy.build().digest != toy.build(override).digest


@pytest.mark.parametrize(
    "change",
    [
        lambda toy: toy.write_config(rms_norm_eps=0.25),
        lambda toy: toy.write_weights(1),
        lambda toy: (toy.checkpoint / "generation_config.json").write_text('{"eos_token_id": 7}'),
        lambda toy: (toy.folder / "table.txt").write_text("b"),
        lambda toy: toy.write_pipeline(judge={"needed_gib": 2}, pack={"table": "table.txt"}),
    ],
    ids=["config", "weights", "end tokens", "a pass's file", "a pass's option"],
)
def test_a_changed_input_is_built_anew(toy, change):
    (toy.folder / "table.txt").write_text("a")
    toy.write_pipeline(pack={"table": "table.txt"})
    before = toy.build().digest
    change(toy)
    assert toy.build().digest != before


def test_an_edited_pass_is_run_and_a_process_with_the_old_code_poisons_nothing(toy):
    old = toy.build().digest
    source = toy.folder / "plugins/toy_passes.py"
    source.write_text(source.read_text().replace('"first"', '"other"'))
    assert toy.build().digest == old
    assert toy.deploy()["digest"] != old


@pytest.mark.parametrize("package", ["torch", "transformers", "xdsl", "toy_passes"])
def test_another_version_of_a_package_is_a_miss(toy, package):
    toy.build()
    (toy.folder / "plugins" / f"{package}-99.0.dist-info").mkdir()
    assert not toy.build().cached


def test_the_fingerprint_covers_nvrtc_and_adamks_own_device_code(tmp_path, monkeypatch):
    def fingerprint_of(name, header, nvrtc):
        (tmp_path / name / "kernels").mkdir(parents=True)
        (tmp_path / name / "kernels/ring.cuh").write_text(header)
        library = tmp_path / "libnvrtc.so"
        library.write_text(nvrtc)
        monkeypatch.setattr(fingerprint, "_roots", lambda package: (tmp_path / name,))
        monkeypatch.setattr(fingerprint, "load_nvidia_dynamic_lib", lambda _: SimpleNamespace(abs_path=str(library)))
        return fingerprint.toolchain_fingerprint(())

    first = fingerprint_of("a", "x", "13.0.1")
    assert fingerprint_of("b", "x", "13.0.1") == first
    assert len({first, fingerprint_of("c", "y", "13.0.1"), fingerprint_of("d", "x", "13.0.2")}) == 3


def test_damage_to_any_file_in_the_cache_changes_nothing(toy):
    whole = read_tree(toy.build().path)
    files = [path for path in (toy.folder / "cache").rglob("*") if path.is_file()]
    assert len(files) > len(whole)
    for path in files:
        data = path.read_bytes()
        # An entry that still parses is the dangerous kind.
        path.write_bytes(data.replace(b"no-slo", b"misses") if b"no-slo" in data else data[:-2])
        shutil.rmtree(toy.out)
        assert read_tree(toy.build().path) == whole, path
        assert toy.build().cached, path


def test_a_cache_that_cannot_be_written_costs_only_a_note(toy, monkeypatch, caplog):
    digest = toy.build().digest
    monkeypatch.setenv("ADAMK_CACHE", str(toy.file / "below"))
    assert toy.build(out="other").digest == digest
    assert "Cannot write to the cache" in caplog.text


def cache_of(toy):
    deployment = load_deployment([f"model.source={toy.checkpoint}", "gpu=l20"])
    return BuildCache(deployment, open_checkpoint(deployment.model))


def test_an_entry_that_would_run_code_is_a_miss(toy):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(toy.folder / "sprung"),)

    cache = cache_of(toy)
    cache.cached("trap", Trap)
    assert cache.cached("trap", lambda: "anew") == "anew" and not (toy.folder / "sprung").exists()


def test_the_entries_that_went_unused_for_longest_make_room(toy, monkeypatch):
    monkeypatch.setattr("adamk.compiler.build_cache._ENTRIES", SealedCache("builds", 2500))
    cache = cache_of(toy)
    for name in "abac":
        cache.cached(name, lambda: os.urandom(1000))
        time.sleep(0.02)  # The file system's clock is coarse.
    assert [cache.cached(name, lambda: None) is None for name in "acb"] == [False, False, True]
