"""Checkpoints that GPTQModel calibrated and wrote, against what its own modules compute from them."""

import json

import pytest
import torch

from adamk.verify.upstream import Dequantised
from tests.checkpoint.samples import read
from tests.graphs import decoder
from tests.loading import load_weights
from tests.runtime.gptqmodel.make import HERE, digest
from tests.runtime.test_weights import DEVICES

GRAPH = decoder(hidden=64, inner=128, heads=4, kv_heads=4, head_dim=16, vocabulary=288, dtype="fp16")


def assert_as_in_gptqmodel(name, graph, device):
    values = Dequantised(graph, load_weights(HERE / name, graph, device), torch.float16)
    expected = json.loads((HERE / name / "digests.json").read_text())
    assert {matrix: digest(values[matrix].cpu()) for matrix in graph.formats()} == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "matrices", "orders"),
    [("v1-ordered", 14, 8), ("v1-asymmetric", 14, 0), ("v2-asymmetric", 14, 8), ("awq", 14, 0)],
)
def test_adamk_reads_the_bits_that_gptqmodel_reads(device, name, matrices, orders):
    graph = read(HERE / name).quantised(GRAPH)
    assert (len(graph.formats()), len(graph.orders())) == (matrices, orders)
    assert_as_in_gptqmodel(name, graph, device)


@pytest.mark.parametrize("name", ["v1-ordered", "v1-asymmetric", "v2-asymmetric", "awq"])
@pytest.mark.parametrize("source", ["config.json", "quantize_config.json"])
def test_either_file_of_settings_builds_a_graph_that_takes_the_weights(tmp_path, name, source):
    config = json.loads((HERE / name / "config.json").read_text())
    if source != "config.json":
        del config["quantization_config"]
        (tmp_path / source).write_bytes((HERE / name / source).read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_as_in_gptqmodel(name, read(tmp_path).quantised(GRAPH), "cpu")
