"""The local store under concurrent pulls, kill -9, a full disk and a registry that is down."""

import errno
import json
import resource
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from adamk.artifact.content import blob_of
from adamk.artifact.folder import visible_names
from adamk.registry import exporting, obtain
from adamk.store import blobs, writing
from adamk.store.places import place, store_folder
from tests.artifact.samples import CUBIN, read_tree, sample_bundle
from tests.registry.mock import Reply, times
from tests.registry.samples import MIB, TENSORS, WEIGHTS, WEIGHTS_DIGEST, bundled, holds_exactly, start_adamk


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def stalled(mock, bundle):
    """A pull in a process of its own, stuck in the middle of the weights until the event is set."""
    release = threading.Event()
    stall = Reply(200, WEIGHTS, cut_at=2 * MIB, stall=release)
    mock.hooks.append(times(1, lambda request: request.gets(WEIGHTS_DIGEST) and stall))
    with start_adamk("pull", mock.hold(bundle), "--out", "out", "--json") as process:
        try:
            eventually(lambda: blobs.bytes_at_hand(blob_of(WEIGHTS)) == 2 * MIB)
            yield process, release
        finally:
            release.set()
            process.kill()


def test_concurrent_pulls_all_succeed_and_download_the_weights_once(mock, bundle, stalled):
    first, release = stalled
    sibling = bundled(cubin=b"another kernel")
    pulls = [(mock.reference(), "out"), (mock.reference(), "second"), (mock.hold(sibling, "2"), "third")]
    others = [start_adamk("pull", reference, "--out", out, "--json") for reference, out in pulls]
    eventually(lambda: sum("/referrers/" in request.path for request in mock.requests) == 4)
    release.set()
    results = [json.loads(process.communicate()[0]) for process in (first, *others)]
    assert [result.get("digest", result) for result in results] == [bundle.digest] * 3 + [sibling.digest]
    assert holds_exactly("out", bundle) and holds_exactly("second", bundle) and holds_exactly("third", sibling)
    assert mock.downloads(WEIGHTS_DIGEST) == [None, f"bytes={2 * MIB}-"]


def test_a_pull_does_not_take_another_pulls_files_for_the_operators(mock, bundle, monkeypatch):
    """The other starts to fill the folder just after this one has found it empty."""
    artifact, held_files = obtain(mock.hold(bundle)), exporting._held_files
    other = threading.Thread(target=writing.write_into, args=(Path("out"), bundle.contents()))

    def overtaken(*arguments):
        held = held_files(*arguments)
        other.start()
        other.join(0.3)
        return held

    monkeypatch.setattr(exporting, "_held_files", overtaken)
    monkeypatch.setattr(exporting, "differing", lambda _, files: list(files))
    exporting.copy_to(artifact, Path("out"))
    other.join()
    assert holds_exactly("out", bundle)


@pytest.mark.parametrize("rots", [False, True])
def test_after_kill_9_nothing_can_be_opened_and_the_next_pull_goes_on(adamk, mock, bundle, stalled, rots):
    stalled[0].kill()
    stalled[0].wait()
    adamk("inspect", bundle.digest, exits=2)
    assert not Path("out").exists()
    if rots:
        (partial,) = store_folder().glob(f"blobs/{WEIGHTS_DIGEST[7:]}*")
        partial.write_bytes(bytes(2 * MIB))
    assert holds_exactly(adamk("pull", mock.reference(), "--out", "out")["path"], bundle)
    assert mock.downloads(WEIGHTS_DIGEST) == [None, f"bytes={2 * MIB}-", *[None] * rots]


def test_pruning_waits_for_a_pull(bundle, stalled):
    process, release = stalled
    with start_adamk("prune") as pruning:
        assert "Waiting for a pull" in pruning.stderr.readline()
        release.set()
        pruning.communicate()
    assert (process.wait(), pruning.returncode) == (0, 0)
    assert holds_exactly(place("artifacts", bundle.digest), bundle)


def test_a_disk_that_fills_during_a_pull_gets_its_room_back(adamk, mock, bundle):
    older = bundled(b"older weights")
    adamk("pull", mock.hold(older, "0"), "--out", "out")
    with start_adamk("pull", mock.hold(bundle), "--out", "out") as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
        assert "Free some space" in process.communicate()[1]
    assert process.returncode == 5 and blobs.bytes_at_hand(blob_of(WEIGHTS)) == 0
    assert holds_exactly("out", older) and visible_names(store_folder() / "artifacts") == [older.digest[7:]]
    assert holds_exactly(adamk("pull", mock.reference(), "--out", "out")["path"], bundle)


def test_a_full_disk_at_any_file_leaves_the_older_artifact_whole(adamk, mock, bundle, monkeypatch):
    older, write = bundled(b"older weights", "0"), writing._write
    adamk("pull", mock.hold(older, "0"), "--out", "out")
    for where in ("store", "out"):
        for name in ("adamk.json", TENSORS, "manifest.json"):

            def failing(path, content, where=where, name=name):
                if where in path.parts[-6:] and path.match(name):
                    raise OSError(errno.ENOSPC, "No space left on device")
                write(path, content)

            monkeypatch.setattr(writing, "_write", failing)
            assert "Free some space" in adamk("pull", mock.hold(bundle), "--out", "out", exits=5)
            assert holds_exactly("out", older) and not list(store_folder().glob("artifacts/.*"))


def test_what_cannot_fit_is_not_begun(adamk, mock, bundle, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=2 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    message = adamk("pull", mock.hold(bundle), exits=5)
    assert "needs 3 MiB more" in message and "2 MiB are free" in message
    assert not mock.downloads(WEIGHTS_DIGEST)


def test_a_cached_digest_needs_no_registry_but_a_tag_does(adamk, mock, bundle):
    pinned = mock.reference(f"@{bundle.digest}")
    adamk("pull", mock.hold(bundle))
    mock.hooks, mock.requests = [lambda _: Reply(None)], []
    assert holds_exactly(adamk("pull", pinned, "--out", "out")["path"], bundle)
    assert obtain(pinned).digest == bundle.digest
    assert not mock.requests
    assert pinned in adamk("pull", mock.reference(), exits=5)


def test_a_registry_that_is_down(adamk, dead_host, folder):
    for words in (("pull",), ("push", folder), ("inspect",), ("export",)):
        assert f"Cannot reach the registry {dead_host}: Connection refused" in adamk(
            *words, f"{dead_host}/tiny:1", exits=5
        )


@pytest.mark.parametrize("name", [TENSORS, CUBIN, "manifest.json"])
def test_a_pull_repairs_the_store(adamk, mock, bundle, name):
    stored = Path(adamk("pull", mock.hold(bundle))["path"])
    (stored / name).chmod(0o644)
    (stored / name).write_bytes((stored / name).read_bytes()[::-1])
    assert name in adamk("inspect", bundle.digest, exits=4)
    assert holds_exactly(adamk("pull", mock.reference(f"@{bundle.digest}"))["path"], bundle)


def test_weights_take_their_room_once(adamk, mock, bundle):
    adamk("pull", mock.hold(bundle), "--out", "out")
    stored = adamk("pull", mock.hold(bundled(cubin=b"another kernel"), "2"))["path"]
    assert Path("out", TENSORS).samefile(Path(stored, TENSORS))


def test_out_goes_from_one_artifact_to_the_next_and_keeps_the_operators_files(adamk, mock, bundle):
    older = replace(bundled(), bundled={"weights/old.safetensors": b"old"}).with_files({"extra/file": b"old"})
    adamk("pull", mock.hold(older, "0"), "--out", "out")
    Path("out/notes.txt").write_text("mine")
    adamk("pull", mock.hold(bundle), "--out", "out")
    assert read_tree(Path("out")) == bundle.contents() | {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["plan.json", "kernels", TENSORS, "weights/mine.safetensors"])
def test_out_never_costs_a_file_that_no_artifact_brought(adamk, mock, bundle, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert name in adamk("pull", mock.hold(bundle), "--out", "out", exits=2)
    assert read_tree(Path("out")) == {name: b"mine"}


def test_weights_that_the_operator_put_beside_an_artifact_stay(adamk, mock, bundle):
    adamk("pull", mock.hold(sample_bundle(), "0"), "--out", "out")
    Path("out/weights").mkdir()
    Path("out", TENSORS).write_text("mine")
    assert TENSORS in adamk("pull", mock.hold(bundle), "--out", "out", exits=2)
    assert Path("out", TENSORS).read_text() == "mine"


def test_a_pull_that_was_killed_while_it_filled_out_is_finished(adamk, mock, bundle):
    adamk("pull", mock.hold(bundled(b"older", "0"), "0"), "--out", "out")
    Path("out/manifest.json").unlink()
    adamk("inspect", "out", exits=4)
    assert holds_exactly(adamk("pull", mock.hold(bundle), "--out", "out")["path"], bundle)


def test_a_link_in_out_leads_no_write_elsewhere(adamk, mock, bundle):
    adamk("pull", mock.hold(bundled(b"older", cubin=b"older"), "0"), "--out", "out")
    Path("out/kernels").rename("elsewhere")
    Path("out/kernels").symlink_to("../elsewhere")
    assert holds_exactly(adamk("pull", mock.hold(bundle), "--out", "out")["path"], bundle)
    assert read_tree(Path("elsewhere")) == {"batch1.cubin": b"older"}
