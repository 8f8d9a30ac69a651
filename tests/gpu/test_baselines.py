"""The benchmarks' PyTorch baselines for packed weights, on tiny graphs. Nothing is built, and no test needs another."""

import pytest
import torch

from adamk.bench.paper import rivals
from adamk.bench.warm import taking_turns
from adamk.graph.codecs import WeightFormat
from adamk.graph.codecs.packing import dequantise
from adamk.measure import baseline
from adamk.measure.products import joined, times
from adamk.measure.reference import distance, float32_logits
from adamk.measure.workload import random_workload
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.converting import quantise_packed
from adamk.runtime.weights.given import random_weights
from tests.graphs import decoder, packed

pytestmark = pytest.mark.gpu

DEVICE = torch.device("cuda", 0)
W4 = "int4/g128/sym/fp16"


@pytest.mark.parametrize("spelling", [W4, "int4/g32/asym/bf16", "int4/row/asym/fp32"])
def test_the_int4_product_is_that_of_the_dequantised_matrix(spelling):
    form, generator = WeightFormat.parse(spelling), torch.Generator().manual_seed(0)
    for columns in (300, 8960):
        shapes = [(rows, columns) for rows in (41, 256)]
        parts = [(quantise_packed(torch.randn(shape, generator=generator), form, DEVICE), shape) for shape in shapes]
        x = torch.randn(17, columns, generator=generator).to(DEVICE, torch.bfloat16)
        whole = torch.cat([dequantise(each, form, shape, torch.float32) for each, shape in parts])
        assert distance(times(x, joined(parts, form, len(x), torch.bfloat16)), x.float() @ whole.T) < 0.01


def test_a_step_with_int4_int8_and_fp8_compiles_and_replays(monkeypatch):
    monkeypatch.setattr(baseline, "COMPILER_OPTIONS", {"cuBLAS": {}})  # Tuning takes much longer, on the same code.
    graph = packed(decoder(dtype="fp16", bias=True), W4, o_proj="int8/g128/sym/fp16", down_proj="fp8/g128/sym/fp32")
    weights, workload = (
        random_weights(graph, DEVICE),
        random_workload(graph, PagedCache(graph, 4, 16, DEVICE), 1, 40, 64),
    )
    found = baseline.time_baselines(weights, workload, float32_logits(weights, workload), consume=True)
    print(found)
    assert found.failures == ()
    assert [time.error < 0.02 for time in found.times] == [True]


def test_a_request_compiles_and_replays(tmp_path):
    graph = packed(decoder(bias=True, tied=True, head_dim=128), W4)
    with taking_turns(tmp_path / "lock", DEVICE) as turn:
        run, error = rivals._prepare(graph, 2, DEVICE, turn)
    torch.cuda.empty_cache()
    assert error < 0.02
    assert run()[0] == run()[0]
