import hashlib
import os
import shutil
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from adamk.artifact.record import WeightFile
from adamk.errors import InputError
from tests.checkpoint.samples import CONFIG, GRAPH, INDEX, read, shard_name, tensors, write_checkpoint, write_json

SHARDS = [shard_name(1, 2), shard_name(2, 2)]


def test_a_config_alone_is_enough(tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    (tmp_path / "training_args.bin").write_bytes(b"pickle")
    checkpoint = read(tmp_path)
    checkpoint.account_for(GRAPH)
    assert (checkpoint.folder, checkpoint.tensors, checkpoint.weight_files()) == (tmp_path, {}, {})


def test_the_index_decides_among_a_trainers_files(tmp_path):
    write_checkpoint(tmp_path, shards=2)
    for stray in ("optimizer.pt", "pytorch_model.bin", "consolidated.safetensors", shard_name(1, 3), "._x.safetensors"):
        (tmp_path / stray).write_bytes(b"never opened")
    checkpoint = read(tmp_path)
    checkpoint.account_for(GRAPH)
    assert list(checkpoint.weight_files()) == SHARDS
    assert f"consolidated.safetensors, {shard_name(1, 3)}" in checkpoint.notes[0]


def test_a_single_file_wins_over_a_stale_index_as_in_transformers(tmp_path):
    write_checkpoint(write_checkpoint(tmp_path, shards=2))
    checkpoint = read(tmp_path)
    assert list(checkpoint.weight_files()) == ["model.safetensors"]
    assert SHARDS[0] in checkpoint.notes[0]


def test_a_whole_series_of_shards_needs_no_index(tmp_path):
    (write_checkpoint(tmp_path, shards=2) / INDEX).unlink()
    assert list(read(tmp_path).weight_files()) == SHARDS
    (write_checkpoint(tmp_path, shards=3) / INDEX).unlink()
    with pytest.raises(InputError, match="to say which belong to the model"):
        read(tmp_path)


@pytest.mark.parametrize("removed", [[SHARDS[1]], [SHARDS[1], INDEX]])
def test_a_missing_shard_is_named(tmp_path, removed):
    write_checkpoint(tmp_path, shards=2)
    for name in removed:
        (tmp_path / name).unlink()
    with pytest.raises(InputError, match=f"lacks the shard {SHARDS[1]}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("index", "message"),
    [({}, "no 'weight_map'"), ({"weight_map": {"a": "../model.safetensors"}}, "must lie beside the index")],
)
def test_a_bad_index_is_named(tmp_path, index, message):
    write_json(write_checkpoint(tmp_path, shards=2) / INDEX, index)
    with pytest.raises(InputError, match=f"{INDEX}.*{message}"):
        read(tmp_path)


def test_links_into_the_hub_cache_are_followed_and_broken_ones_explained(tmp_path):
    blobs, snapshot = write_checkpoint(tmp_path / "blobs", shards=2), tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    assert read(snapshot).weight_files() == read(blobs).weight_files()
    (blobs / SHARDS[0]).unlink()
    with pytest.raises(InputError, match=f"{SHARDS[0]} is a link to .* which does not exist"):
        read(snapshot)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "is cut short: it has"),
        (lambda content: content[:20], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: content + b"0", "is damaged"),
        (lambda content: b"<!DOCTYPE html>" + content, "not a safetensors file"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda content: save({}), "holds no tensors"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, message):
    shard = write_checkpoint(tmp_path, shards=2) / SHARDS[1]
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(InputError, match=f"{SHARDS[1]}.*{message}"):
        read(tmp_path)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(0, 135), st.sampled_from(b'0129-."[]{},xF\x00\xff'))
def test_a_header_with_any_byte_changed_is_refused_or_stays_within_its_file(tmp_path_factory, position, byte):
    folder = tmp_path_factory.getbasetemp() / "changed-header"
    write_json(folder / "config.json", CONFIG)
    content = bytearray(save({"a": torch.ones(2, 3), "b": torch.ones(12, dtype=torch.float16)}))
    content[position] = byte
    (folder / "model.safetensors").write_bytes(content)
    try:
        found = read(folder).tensors.values()
    except InputError:
        return
    assert sum(tensor.size for tensor in found) == 48
    assert max(tensor.offset + tensor.size for tensor in found) == len(content)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["config.json", "pytorch_model.bin"], "pytorch_model.bin. That is a pickle.*save_pretrained"),
        (["config.json", "pytorch_model-00001-of-00002.bin"], "never opens it"),
        (["params.json", "consolidated.00.pth"], "never opens it"),
        (["tiny.Q4_K_M.gguf"], "tiny.Q4_K_M.gguf, which adamk does not read"),
        (["adapter_config.json", "adapter_model.safetensors"], "LoRA.*as model.adapter"),
        (["config.json", "adapter_config.json", "adapter_model.safetensors"], "LoRA.*as model.adapter"),
        (["checkpoint-500/config.json"], "no config.json. Did you mean .*checkpoint-500"),
        (["snapshots/abc/config.json"], "no config.json. Did you mean .*snapshots/abc"),
        (["model.safetensors", "pytorch_model.bin"], "has no config.json"),
    ],
)
def test_a_folder_of_another_kind_is_told_what_to_do(tmp_path, names, message):
    for name in names:
        write_json(tmp_path / name, CONFIG)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("source", ["./runs/tiyn", "runs/tiyn", "tiny", "/no/such/folder", "a/b/c", "~nobody-here/x"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, hub, source):
    write_checkpoint(tmp_path / "runs" / "tiny")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Did you mean runs/tiny" if "tiyn" in source else "does not exist"):
        read(source)
    assert not hub.requests


def test_a_file_in_place_of_its_folder(tmp_path):
    with pytest.raises(InputError, match=f"is a file. Give the checkpoint's folder: {tmp_path}"):
        read(write_checkpoint(tmp_path) / "config.json")


@pytest.mark.parametrize(("stored", "dtype"), [(torch.float16, "fp16"), (torch.float32, "bf16")])
def test_the_headers_say_what_is_stored(tmp_path, stored, dtype):
    mixed = {name: tensor.to(stored if tensor.ndim == 2 else torch.float32) for name, tensor in tensors().items()}
    checkpoint = read(write_checkpoint(tmp_path, mixed))
    assert checkpoint.dtype == dtype
    assert f"says bfloat16, but the weights are stored in {str(stored).removeprefix('torch.')}" in checkpoint.notes[0]


def test_quantised_tensors_are_refused_even_if_the_config_is_silent(tmp_path):
    write_checkpoint(tmp_path, tensors() | {"model.layers.0.mlp.up_proj.qweight": torch.ones(4, dtype=torch.int32)})
    with pytest.raises(InputError, match=r"up_proj\.qweight' as I32.*quantised"):
        read(tmp_path)


def test_a_file_is_hashed_again_only_when_it_has_changed(tmp_path, monkeypatch, empty_cache):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *args: hashed.append(1) or file_digest(*args))

    def check(times_hashed):
        time.sleep(0.05)  # A file that was only just written is not trusted to stay as it is.
        content = path.read_bytes()
        assert read(tmp_path).weight_files() == {
            path.name: WeightFile(hashlib.sha256(content).hexdigest(), len(content))
        }
        assert len(hashed) == times_hashed

    check(1)
    check(1)
    before = path.stat()
    path.write_bytes(save(tensors(seed=1)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    check(2)
    for entry in (empty_cache / "checkpoints").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3] + b'zz"')
    check(3)
    shutil.rmtree(empty_cache)
    empty_cache.write_text("a file where the cache should be")
    check(4)


def test_a_tensor_in_two_shards_is_refused(tmp_path):
    save_file(tensors(), write_checkpoint(tmp_path, shards=2) / SHARDS[1])
    with pytest.raises(InputError, match=f"twice, in {SHARDS[0]} and in {SHARDS[1]}"):
        read(tmp_path)
