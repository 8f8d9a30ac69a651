"""One file for a site without a network."""

import gzip
import io
import os
import tarfile
from pathlib import Path

import pytest

from adamk.registry.sources import blob_path
from tests.artifact.samples import write_sample
from tests.registry.samples import WEIGHTS, WEIGHTS_DIGEST, holds_exactly, written


@pytest.fixture
def file(adamk, folder):
    return Path(adamk("export", folder)["path"])


def repacked(file, change):
    """`change` gets each member and its bytes, and gives what stands in their place."""
    with tarfile.open(file) as old, tarfile.open("changed.tar", "w") as new:
        for member in old:
            for entry, data in change(member, old.extractfile(member).read()):
                entry.size = len(data)
                new.addfile(entry, io.BytesIO(data))
    return "changed.tar"


def test_the_file_carries_the_artifact_to_a_store_a_folder_and_a_registry(adamk, file, folder, bundle, mock):
    assert file.name == f"{folder.name}.tar"
    assert adamk("pull", file, "--out", "out")["digest"] == bundle.digest
    assert holds_exactly("out", bundle)
    assert adamk("push", file, mock.reference())["digest"] == adamk("inspect", file)["digest"] == bundle.digest


def test_another_time_folder_and_source_give_the_same_bytes(adamk, file, bundle, mock):
    for path in (elsewhere := written(Path("elsewhere"), bundle)).rglob("*"):
        os.utime(path, (1, 1))
    for source in (elsewhere, mock.hold(bundle), file):
        exported = adamk("export", source, "--out", "again.tar")
        assert Path("again.tar").read_bytes() == file.read_bytes()
        assert exported["bytes"] == file.stat().st_size


def test_a_file_without_weights_says_so(adamk, tmp_path):
    assert "holds no weights" in adamk("export", write_sample(tmp_path))["stderr"]


def test_an_export_does_not_replace_what_it_is_made_from(adamk, folder, bundle):
    assert "would replace" in adamk("export", folder, "--out", folder / "plan.json", exits=2)
    assert holds_exactly(folder, bundle)


@pytest.mark.parametrize("share", [0, 0.0001, 0.001, 0.5, 0.99])
def test_a_copy_that_was_cut_short_is_refused(adamk, file, share):
    os.truncate(file, int(share * file.stat().st_size))
    assert file.name in adamk("pull", file, "--out", "out", exits=4)
    assert not Path("out").exists()


def test_a_changed_byte_is_refused(adamk, file):
    file.write_bytes(file.read_bytes().replace(WEIGHTS[:16], bytes(16)))
    assert "weights/model.safetensors" in adamk("pull", file, exits=4)


def test_a_compressed_file_is_explained(adamk, file):
    Path("file.tar.gz").write_bytes(gzip.compress(file.read_bytes()[:10_000]))
    assert "Decompress it" in adamk("pull", "file.tar.gz", exits=2)


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_in_the_file_is_not_followed_even_to_the_right_bytes(adamk, file, folder, kind):
    def link(member, data):
        if member.name == blob_path(WEIGHTS_DIGEST):
            member.type, member.linkname, data = kind, str(folder / "weights/model.safetensors"), b""
        return [(member, data)]

    assert "weights/model.safetensors" in adamk("pull", repacked(file, link), exits=4)


def test_no_member_is_unpacked_under_its_own_name(adamk, file, bundle, tmp_path):
    strays = [(tarfile.TarInfo(name), b"!") for name in ("../escaped", str(tmp_path / "escaped"), "escaped")]
    adamk("pull", repacked(file, lambda member, data: [(member, data), *strays]), "--out", "site/out")
    assert holds_exactly("site/out", bundle) and not list(tmp_path.rglob("escaped"))
