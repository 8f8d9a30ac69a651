"""The reference and the baseline compute the graph's function, and the baseline does so in few calls."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.graph import Op
from adamk.measure.baseline import COMPILER_OPTIONS, TorchStep, time_baselines
from adamk.measure.joining import merge_siblings
from adamk.measure.reference import distance, float32_logits
from adamk.runtime.weights.given import random_weights
from tests.bench.samples import interpreted_step, with_attrs, workload_of
from tests.graphs import decoder


def float32_weights(graph):
    return {name: tensor.float() for name, tensor in random_weights(graph, "cpu").items()}


def assert_all_agree(graph, batch=2, context=40):
    weights, workload = float32_weights(graph), workload_of(graph, batch, context, torch.float32)
    expected = float32_logits(weights, workload)
    logits, tokens = TorchStep(weights, workload).bind()()
    assert distance(logits, expected) < 1e-5
    assert tokens.tolist() == expected.argmax(-1).tolist()
    assert distance(interpreted_step(weights, workload).logits(), expected) < 1e-5


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    heads=st.sampled_from([(1, 1), (4, 4), (4, 1), (9, 3)]),
    features=st.fixed_dictionaries({name: st.booleans() for name in ("bias", "head_norm", "tied")}),
    windows=st.lists(st.sampled_from([0, 1, 16, 17, 100]), min_size=2, max_size=2),
    batch=st.integers(1, 3),
    context=st.sampled_from([1, 2, 16, 17, 33, 64]),
)
def test_reference_baseline_and_interpreter_agree(heads, features, windows, batch, context):
    graph = decoder(hidden=48, inner=80, heads=heads[0], kv_heads=heads[1], head_dim=16, windows=windows, **features)
    assert_all_agree(graph, batch, context)


def test_they_agree_on_scales():
    graph = with_attrs(with_attrs(decoder(), "rope", scale=1.25), "attention", scale=0.3)
    scale = Op("scale", ("embedded",), "scaled", 128, attrs={"factor": 3.0})
    assert_all_agree(replace(graph, prologue=(*graph.prologue, scale)))


@pytest.mark.parametrize(
    ("output", "change"),
    [
        ("self_attn.k_proj", lambda op: replace(op, weights=op.weights[:1])),
        ("k_rope", lambda op: replace(op, attrs={**op.attrs, "scale": 2.0})),
        ("self_attn.k_norm", lambda op: replace(op, attrs={"eps": 0.5})),
        ("self_attn.k_norm", lambda op: replace(op, weights=(replace(op.weights[0], shape=(op.width,)),))),
    ],
)
def test_siblings_that_differ_keep_their_own_maths(output, change):
    graph = decoder(bias=True, head_norm=True)
    assert_all_agree(replace(graph, body=tuple(change(op) if op.output == output else op for op in graph.body)))


def test_siblings_join():
    joined = [(call.ops[0].kind, len(call.ops)) for call in merge_siblings(decoder(head_norm=True).body).calls]
    assert [call for call in joined if call[1] > 1] == [("linear", 3), ("rms_norm", 2), ("rope", 2), ("linear", 2)]


def test_joined_weights_are_not_held_twice():
    graph = decoder()
    weights = random_weights(graph, "cpu")
    before = dict(weights)
    TorchStep(weights, workload_of(graph))
    assert all(torch.equal(weights[name], before[name]) and weights[name].is_contiguous() for name in before)
    projections = [weights[f"model.layers.1.self_attn.{letter}_proj.weight"] for letter in "qkv"]
    assert len({tensor.untyped_storage().data_ptr() for tensor in projections}) == 1


def test_the_error_shows_a_page_out_of_place():
    graph = decoder()
    weights, workload = random_weights(graph, "cpu"), workload_of(graph)
    expected = float32_logits(weights, workload)
    (right,) = time_baselines(weights, workload, expected).times
    (wrong,) = time_baselines(weights, replace(workload, tables=workload.tables.roll(1, 1)), expected).times
    assert right.error < 0.01
    assert wrong.error > 0.04


def test_the_reference_leaves_the_cache_alone():
    graph = decoder()
    workload = workload_of(graph, dtype=torch.float32)
    before = torch.stack(workload.cache.keys)
    float32_logits(float32_weights(graph), workload)
    assert torch.equal(before, torch.stack(workload.cache.keys))


def test_layers_compile_once_for_each_window_without_a_break():
    graph = decoder(layers=4, bias=True, head_norm=True, windows=[0, 8, 0, 8])
    weights, workload = float32_weights(graph), workload_of(graph, dtype=torch.float32)
    compiled = []

    def backend(module, inputs):
        compiled.append(module)
        return module

    logits, _ = TorchStep(weights, workload).bind(backend=backend)()
    assert len(compiled) == 3  # two kinds of layer, and the head
    assert distance(logits, float32_logits(weights, workload)) < 1e-5


@pytest.mark.parametrize("options", COMPILER_OPTIONS.values(), ids=COMPILER_OPTIONS)
def test_the_compiler_knows_the_options(options):
    assert set(options) <= set(torch._inductor.list_options())
