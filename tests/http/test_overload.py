from tests.checkpoint.samples import read, write_checkpoint
from tests.http.overload import OUTCOMES, overload
from tests.runtime.samples import write_artifact


def test_overloaded_every_request_ends_properly_and_nothing_leaks(tmp_path, monkeypatch):
    # With bf16 instructions, oneDNN and PyTorch each cache a kernel for 1,024 shapes. Filling that looks like a leak.
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8")
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "8")
    checkpoint = read(write_checkpoint(tmp_path / "model", eos_token_id=2))
    artifact = write_artifact(tmp_path, checkpoint, batch_sizes=(1, 4), max_context=64)
    assert set(overload(artifact, "cpu", seconds=2)) == OUTCOMES
