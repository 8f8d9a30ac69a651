import gzip
import shutil

import pytest

from tests.releases.samples import EXPORT, FEATURED, RELEASES, SHARDED, run


@pytest.fixture(scope="package", params=RELEASES, ids=lambda folder: folder.name)
def unpacked(request, tmp_path_factory):
    """A release's samples as an operator has them: the files of a repository, the checkpoint, and the artifacts."""
    folder = tmp_path_factory.mktemp("release") / "repository"
    shutil.copytree(request.param, folder, ignore=shutil.ignore_patterns("programs"))
    for name, out in ((EXPORT, "artifact"), (SHARDED, "sharded"), (FEATURED, "featured")):
        if name != FEATURED or request.param != RELEASES[0]:
            (folder / name).write_bytes(gzip.decompress((folder / f"{name}.gz").read_bytes()))
            run("pull", folder / name, "--out", folder / out)
    shutil.copytree(folder / "artifact" / "weights", folder / "model")
    return folder


@pytest.fixture
def release(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)
    return unpacked
