"""Pruning keeps what is in use and the one before."""

import errno
import gc
from argparse import Namespace
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.artifact.folder import visible_names
from adamk.cli.options import opened_artifact
from adamk.registry import obtain
from adamk.store.places import mark, place, remember_folder, store_folder
from adamk.store.pruning import Entry, choose
from tests.artifact.samples import edit_manifest, read_tree
from tests.registry.samples import WEIGHTS, bundled, holds_exactly


@pytest.fixture
def versions(adamk, mock):
    """Pulled in order. 1 has weights of its own, and the others share theirs."""
    bundles = {version: bundled(WEIGHTS[:: -1 if version == "1" else 1], version) for version in "12345"}
    for version, bundle in bundles.items():
        adamk("pull", mock.hold(bundle, version))
    return bundles


@pytest.fixture
def prune(adamk):
    def prune(*flags):
        gc.collect()  # An artifact counts as in use for as long as its object lives.
        return {entry["version"]: entry["reason"] for entry in adamk("prune", *flags)["kept"]}

    return prune


@contextmanager
def serving(bundle):
    with opened_artifact(Namespace(artifact=bundle.digest, key=None)):
        mark("served", bundle.digest)
        yield


def test_the_latest_two_stay_whole_and_the_rest_frees_its_room(adamk, prune, versions):
    gc.collect()
    before = read_tree(store_folder() / "artifacts"), visible_names(store_folder() / "blobs")
    planned = adamk("prune", "--dry-run")
    assert (read_tree(store_folder() / "artifacts"), visible_names(store_folder() / "blobs")) == before
    assert sorted(entry["version"] for entry in planned["removed"]) == ["1", "2", "3"]
    assert len(WEIGHTS) < planned["freed_bytes"] < 1.1 * len(WEIGHTS)

    assert prune() == {"4": "recent", "5": "recent"}
    assert all(holds_exactly(place("artifacts", versions[version].digest), versions[version]) for version in "45")
    assert WEIGHTS[::-1] not in read_tree(store_folder()).values()
    adamk("inspect", versions["3"].digest, exits=2)


def test_what_is_served_stays_with_the_one_served_before_it(prune, versions):
    with serving(versions["1"]):
        pass
    with serving(versions["3"]):
        assert prune("--keep", "0") == {"3": "in use", "1": f"the one before {versions['3'].digest[7:19]}"}
    assert set(prune()) == {"1", "3"}
    assert prune("--keep", "0") == {"3": "served last", "1": f"the one before {versions['3'].digest[7:19]}"}


def test_what_was_never_served_can_all_go(prune, versions):
    assert prune("--keep", "0") == {}
    assert not visible_names(store_folder() / "blobs")


@pytest.mark.parametrize("by_folder", [False, True])
def test_another_artifact_in_use_does_not_cost_a_stopped_server_its_own(prune, versions, by_folder):
    for version in "12":
        with serving(versions[version]):
            pass
    opened = obtain(place("artifacts", versions["5"].digest) if by_folder else versions["5"].digest)
    kept = prune("--keep", "0")
    assert (kept["5"], kept["2"]) == ("in use", "served last") and "1" in kept and opened.path.exists()


def test_what_a_pod_has_just_pulled_stays_until_it_is_served(adamk, prune, mock, versions):
    with serving(versions["1"]):
        adamk("pull", mock.reference(":3"))
        assert prune("--keep", "0")["3"] == "next to be served"


def test_the_weights_that_a_kept_artifact_was_built_from_stay(prune, versions):
    remember_folder(versions["5"].digest, place("artifacts", versions["1"].digest) / "weights")
    assert prune("--keep", "1") == {"5": "recent", "1": f"holds the weights of {versions['5'].digest[7:19]}"}


def test_what_cannot_be_judged_is_not_taken_for_damaged(adamk, versions, monkeypatch):
    newer, unreadable = (place("artifacts", versions[version].digest) for version in "12")
    edit_manifest(newer, lambda manifest: manifest["annotations"].update({"adamk.format-version": "99"}))
    (newer / "adamk.json").write_text("{}")

    def read_bytes(path, read=Path.read_bytes):
        if path.parent == unreadable:
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    gc.collect()
    adamk("prune", "--keep", "0")
    assert set(visible_names(store_folder() / "artifacts")) == {newer.name, unreadable.name}


def test_a_rollback_after_pruning_needs_no_registry(adamk, prune, versions, dead_host):
    with serving(versions["2"]):
        assert set(prune("--keep", "0")) == {"1", "2"}
    assert holds_exactly(adamk("pull", f"{dead_host}/tiny@{versions['1'].digest}")["path"], versions["1"])


def test_a_pulled_folder_outlives_the_store(adamk, prune, mock, bundle):
    adamk("pull", mock.hold(bundle), "--out", "out")
    assert prune("--keep", "0") == {}
    assert holds_exactly("out", bundle)


def test_a_damaged_entry_goes_and_no_store_is_no_error(adamk, prune, mock, bundle):
    assert prune() == {} and not store_folder().exists()
    adamk("pull", mock.hold(bundle))
    (place("artifacts", bundle.digest) / "adamk.json").write_text("{")
    assert prune() == {} and not visible_names(store_folder() / "artifacts")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.booleans(), st.booleans()), max_size=8), st.data())
def test_whatever_the_history_a_host_can_restart_and_roll_back(history, data):
    order, blank = data.draw(st.permutations(range(len(history)))), Entry("", "", "", "l20", frozenset(), 0, 0)
    entries = [
        replace(blank, digest=f"sha256:{index}", name=name, arrived=index + 1, served=served * (100 + order[index]))
        for index, (name, served, _) in enumerate(history)
    ]
    busy = {entry.digest for entry, (_, served, running) in zip(entries, history, strict=True) if served and running}
    kept = choose(entries, busy, keep := data.draw(st.integers(0, 2)))
    for name in "ab":
        group = [entry for entry in entries if entry.name == name]
        served = [entry.digest for entry in sorted(group, key=lambda entry: entry.served) if entry.served]
        for position, digest in enumerate(served):
            if digest in busy or digest == served[-1]:
                assert set(served[max(position - 1, 0) : position + 1]) <= set(kept)
        count = sum(entry.digest in kept for entry in group)
        assert min(keep, len(group)) <= count <= keep + 2 * len(busy.intersection(served) | set(served[-1:]))
