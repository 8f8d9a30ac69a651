import errno
import fcntl
import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from adamk.artifact.store import open_artifact
from adamk.errors import AdamkError
from adamk.store.writing import write_folder
from tests.artifact.samples import CUBIN, read_tree, sample_bundle

FILES = sample_bundle().files()


def failing_at(count, error):
    calls = itertools.count()

    def fsync(_):
        if next(calls) == count:
            raise error

    return fsync


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_a_failure_at_any_file_leaves_nothing(tmp_path, monkeypatch, error):
    for count in range(len(FILES)):
        monkeypatch.setattr(os, "fsync", failing_at(count, error))
        with pytest.raises(type(error)):
            write_folder(tmp_path / "a", FILES)
        assert os.listdir(tmp_path) == []


KILLED = """
import itertools, os, pathlib, signal, sys
from adamk.store.writing import write_folder
from tests.artifact.samples import sample_bundle
calls = itertools.count()
os.fsync = lambda _: next(calls) == int(sys.argv[2]) and os.kill(os.getpid(), signal.SIGKILL)
write_folder(pathlib.Path(sys.argv[1]), sample_bundle().files())
"""


@pytest.mark.parametrize("count", [0, len(FILES) - 2])
def test_what_kill_9_leaves_is_hidden_cannot_be_opened_and_is_swept(tmp_path, count):
    command = [sys.executable, "-c", KILLED, tmp_path / "a", str(count)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    (leftover,) = tmp_path.iterdir()
    assert leftover.name.startswith(".")
    with pytest.raises(AdamkError):
        open_artifact(leftover)
    write_folder(tmp_path / "a", FILES)
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("locks", [True, False])
def test_concurrent_writers_all_succeed(tmp_path, monkeypatch, locks):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def write_and_open(index):
        write_folder(tmp_path / f"a{index // 4}", FILES)
        return open_artifact(tmp_path / f"a{index // 4}").digest

    if not locks:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_open, range(16))) == {sample_bundle().digest}
    assert sorted(os.listdir(tmp_path)) == ["a0", "a1", "a2", "a3"]


def test_a_repair_restores_every_file_and_keeps_the_operators_own(tmp_path):
    folder, elsewhere = tmp_path / "a", tmp_path / "elsewhere"
    write_folder(folder, FILES)
    (folder / "notes.txt").write_bytes(b"mine")
    (folder / "plan.json").write_bytes(b"{}")
    (folder / "manifest.json").unlink()
    (folder / "graph.json").unlink()
    (folder / "graph.json").mkdir()
    shutil.rmtree(folder / "model")
    (folder / "kernels").rename(elsewhere)
    (folder / "kernels").symlink_to(elsewhere)
    (folder / CUBIN).write_bytes(b"not ours")
    write_folder(folder, FILES)
    assert read_tree(folder) == {**FILES, "notes.txt": b"mine"}
    assert list(read_tree(elsewhere).values()) == [b"not ours"]


def test_an_intact_folder_is_not_touched(tmp_path, monkeypatch):
    write_folder(tmp_path / "a", FILES)
    monkeypatch.setattr(os, "fsync", failing_at(0, OSError(errno.ENOSPC, "No space left on device")))
    write_folder(tmp_path / "a", FILES)
    assert read_tree(tmp_path / "a") == FILES


def test_the_folder_is_as_readable_as_any_other(tmp_path):
    write_folder(tmp_path / "a", FILES)
    (tmp_path / "b").mkdir()
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "b").stat().st_mode
