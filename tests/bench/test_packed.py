"""Benchmarks of packed weights: the reference, PyTorch's own products, and the rows."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.bench import kernel
from adamk.bench.warm import _one_layer_of_each_kind
from adamk.graph.codecs import WeightFormat
from adamk.graph.codecs.packing import dequantise
from adamk.graph.cost import step_bytes
from adamk.graph.quantised import HEAD, with_formats
from adamk.measure import baseline
from adamk.measure.baseline import TorchStep, time_baselines
from adamk.measure.joining import merge_siblings
from adamk.measure.products import joined, times
from adamk.measure.reference import MAX_ERROR, distance, float32_logits
from adamk.measure.workload import scale_embedding
from adamk.runtime.weights.converting import quantise_packed
from adamk.runtime.weights.given import random_weights
from adamk.verify.upstream import Dequantised
from tests.bench.samples import interpreted_step, workload_of, write_artifact
from tests.bench.test_bench import READ_BYTES_PER_MS, bench
from tests.graphs import decoder, packed

W4, W8, FP8 = "int4/g128/sym/fp16", "int8/g128/sym/fp16", "fp8/row/sym/fp32"
GRAPHS = {
    "w4a16 in fp16": packed(decoder(dtype="fp16", bias=True, head_norm=True), W4),
    "8 bits": packed(decoder(hidden=72, inner=300), W8, down_proj=FP8, logits="int8/g32/asym/bf16"),
    "mixed": packed(decoder(bias=True), "int4/g64/asym/fp16", ordered=True, k_proj=[None, W8], up_proj=[W4, FP8]),
}


@pytest.fixture(autouse=True)
def known_rate(monkeypatch):
    monkeypatch.setattr(kernel, "read_bytes_per_ms", lambda device: READ_BYTES_PER_MS)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    codes=st.sampled_from(["int4", "int8", "fp8"]),
    group=st.sampled_from([32, 64, 128, 256, 384, 0]),
    symmetric=st.booleans(),
    rows=st.lists(st.sampled_from([3, 16, 41]), min_size=1, max_size=3),
    columns=st.sampled_from([72, 128, 300, 768]),
    tokens=st.sampled_from([1, 5]),
)
def test_pytorchs_products_are_those_of_the_dequantised_matrices(codes, group, symmetric, rows, columns, tokens):
    form, generator = WeightFormat(codes, group, symmetric or codes == "fp8", "fp16"), torch.Generator().manual_seed(0)
    ramp = torch.linspace(0.2, 3, columns)  # so that a scale of the wrong group shows
    matrices = [(torch.randn(count, columns, generator=generator) + 0.5) * ramp for count in rows]
    parts = [(quantise_packed(matrix, form), matrix.shape) for matrix in matrices]
    x = torch.randn(tokens, columns, generator=generator).bfloat16()
    whole = torch.cat([dequantise(each, form, shape, torch.float32) for each, shape in parts])
    error = times(x, joined(parts, form, tokens, torch.bfloat16)) - x.float() @ whole.T
    assert (error.abs() <= 2**-6 * (x.float().square() @ whole.T.square()).sqrt()).all()


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_reference_baseline_and_interpreter_agree(graph, batch):
    weights, workload = random_weights(graph, "cpu"), workload_of(graph, batch)
    expected, plain = float32_logits(weights, workload), Dequantised(graph, weights)
    assert distance(expected, float32_logits(plain, replace(workload, graph=plain.graph))) < 1e-5
    assert distance(interpreted_step(weights, workload).logits(), expected) < 0.02
    (time,) = time_baselines(weights, workload, expected).times
    assert time.error < 0.02
    assert ("int4pack_mm" in time.name) == any(form.bits == 4 for form in graph.formats().values())


def test_siblings_join_unless_their_formats_differ():
    def linears(graph):
        return [len(call.ops) for call in merge_siblings(graph.body).calls if call.ops[0].kind == "linear"]

    assert (linears(GRAPHS["w4a16 in fp16"]), linears(GRAPHS["mixed"])) == ([3, 1, 2, 1], [2, 1, 1, 1, 1, 1])


def test_a_baseline_can_use_up_the_packed_weights():
    graph = GRAPHS["w4a16 in fp16"]
    weights = random_weights(graph, "cpu")
    TorchStep(weights, workload_of(graph))
    assert weights.keys() == graph.tensors().keys()
    TorchStep(weights, workload_of(graph), consume=True)
    assert weights.keys() == graph.tensors().keys() - graph.formats().keys()


def test_a_warm_up_compiles_what_the_whole_model_does():
    def compiled(graph):
        codes = []
        step = TorchStep(random_weights(graph, "cpu"), workload_of(graph, 1))
        step.bind(backend=lambda module, _: codes.append(module.code) or module)()
        return codes

    graph = packed(decoder(layers=4), W4, down_proj=[W8, W4, W8, W4])
    whole = compiled(graph)
    assert [code.count("aten._weight_int4pack_mm") for code in whole] == [3, 4, 0]
    assert compiled(_one_layer_of_each_kind(graph)) == whole


def test_a_tied_table_is_scaled_when_the_head_is_a_packed_copy():
    graph = with_formats(decoder(tied=True), {HEAD: WeightFormat.parse(W8)})
    weights = random_weights(graph, "cpu")
    scale_embedding(graph, weights)
    assert weights["model.embed_tokens.weight"].float().std() == pytest.approx(1, abs=0.05)


def test_eighty_layers_count_in_bf16_and_not_with_one_wrong_matrix():
    graph = packed(decoder(heads=1, kv_heads=1, head_dim=128, layers=80, dtype="fp16"), W4)
    weights, workload = random_weights(graph, "cpu"), workload_of(graph)
    scale_embedding(graph, weights)
    expected, name = float32_logits(weights, workload), "model.layers.{}.mlp.down_proj.weight"
    assert distance(TorchStep(weights, workload).bind()()[0], expected) < MAX_ERROR
    weights[name.format(79)] = weights[name.format(0)]
    assert distance(float32_logits(weights, workload), expected) > 2 * MAX_ERROR


def test_rows_name_their_formats_and_count_packed_bytes(tmp_path, capsys):
    graph = packed(decoder(), W4, logits=W8)
    code, result, _ = bench(capsys, write_artifact(tmp_path, graph, sizes=(1, 3)), "--weights", "random")
    assert code == 0, result
    for row, product in zip(result["rows"], ("fused unpacking", "16-bit copies"), strict=True):
        assert (row["format"], row["baselines"][0]["name"]) == ("w4a16+w8a16", f"int4pack_mm + {product} + eager")
        assert row["limit_ms"] == step_bytes(graph, row["batch"], 96) / READ_BYTES_PER_MS
        assert step_bytes(graph, 1, 1) < 0.3 * step_bytes(decoder(), 1, 1)


@pytest.mark.parametrize("broken", ["TorchStep", "_time"])
def test_a_baseline_that_fails_costs_no_other_figure(tmp_path, capsys, monkeypatch, broken):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(baseline, broken, fail)
    artifact = write_artifact(tmp_path, GRAPHS["w4a16 in fp16"], sizes=(1, 3))
    code, result, _ = bench(capsys, artifact, "--weights", "random")
    assert code == 5
    assert "OutOfMemoryError: no room" in result["error"]["message"]
    assert [(row["step_ms"] > 0, row["baseline_ms"]) for row in result["rows"]] == [(True, None)] * 2
