"""A rank's weights from a checkpoint, against the whole model's once they are cut."""

import pytest
import torch

from adamk.passes.shard import sharding_of
from adamk.runtime.ranks import parts
from adamk.runtime.weights import streaming
from adamk.runtime.weights.given import random_weights
from adamk.runtime.weights.sources import find_weights
from tests.checkpoint.samples import GRAPH, TIED, read, tensors, write_checkpoint
from tests.loading import load_weights
from tests.quantised import write_awq, write_gptq
from tests.ranks.cutting import cut_weights
from tests.ranks.samples import CPU
from tests.runtime.samples import write_artifact


def assert_same(found, wanted):
    assert list(found) == list(wanted)
    assert [name for name in wanted if not torch.equal(found[name], wanted[name])] == []


@pytest.mark.parametrize(
    ("graph", "convert", "settings"),
    [
        (GRAPH, None, {}),
        (TIED, None, {}),
        (TIED, None, {"quantization": "w4a16", "head_quantization": "w8a16"}),
        (GRAPH, write_gptq, {}),
        (GRAPH, write_awq, {}),
    ],
    ids=["plain", "tied", "rounded", "gptq in activation order", "awq"],
)
def test_each_rank_loads_its_part(tmp_path, monkeypatch, graph, convert, settings):
    monkeypatch.setattr(parts, "_BATCH_BYTES", 100_000)
    folder = write_checkpoint(tmp_path / "plain", tensors(graph), shards=2, tie_word_embeddings=graph is TIED)
    if convert:
        convert(folder, folder := tmp_path / "packed", group=32)
    checkpoint = read(folder, **settings)
    graph = checkpoint.quantised(graph)
    found, sharding = find_weights(write_artifact(tmp_path, checkpoint, graph), None), sharding_of(graph, 4)
    whole = load_weights(folder, graph, CPU)
    for rank in (0, 3):
        assert_same(parts.load_parts(sharding, found, CPU, rank), cut_weights(sharding, whole, rank))
    assert_same(parts.WholeWeights(graph, found, CPU, None), whole)


def test_a_rank_reads_only_its_own_rows(tmp_path, monkeypatch):
    found, sizes = find_weights(write_artifact(tmp_path, read(write_checkpoint(tmp_path / "plain"))), None), []
    read_piece = streaming.Reader._read_piece
    monkeypatch.setattr(streaming.Reader, "_read_piece", lambda *it: sizes.append(it[1].size) or read_piece(*it))
    held = parts.load_parts(sharding_of(GRAPH, 2), found, CPU, 1)
    by_columns = [name for name in held if name.endswith(("o_proj.weight", "down_proj.weight"))]
    assert sum(sizes) == sum(it.nbytes for it in held.values()) + sum(held[name].nbytes for name in by_columns)


def test_random_weights_are_those_of_one_card():
    sharding = sharding_of(TIED, 2)
    assert_same(parts.load_parts(sharding, None, CPU, 1), cut_weights(sharding, random_weights(TIED, CPU), 1))
