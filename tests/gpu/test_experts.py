"""What PyTorch does for a mixture on a card: prefill's grouped products, and the benchmark's baseline."""

from dataclasses import replace

import pytest
import torch

from adamk.graph.codecs import WeightFormat
from adamk.graph.ops.expert_products import PackedStack, expert_linear, highest, route_to
from adamk.measure import baseline
from adamk.measure.products import ExactStack
from adamk.measure.reference import distance, float32_logits
from adamk.measure.workload import random_workload
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.converting import quantise_packed
from adamk.runtime.weights.given import random_weights
from tests.bench.samples import interpreted_step
from tests.gpt_oss import like_gpt_oss
from tests.graphs import decoder, mixture, packed
from tests.serving.helper_rig import PrefillRig, assert_experts_need_no_unpacking, helpers_for

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
W4 = "int4/g128/sym/fp16"


def in_format(graph, form):
    return packed(like_gpt_oss(graph) if form == "mxfp4" else graph, form, router=None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("form", [None, WeightFormat.parse(W4)], ids=["plain", "packed"])
def test_grouped_products_match_float32_and_repeat(dtype, form):
    generator, shape = torch.Generator(DEVICE).manual_seed(0), (128, 192, 1024)
    stored = torch.randn(shape, generator=generator, device=DEVICE, dtype=dtype)
    stored = quantise_packed(stored, form) if form else stored
    stack = PackedStack.of(stored, form, shape, dtype) if form else stored
    for tokens in (1, 5, 300):  # With few, most experts get none.
        x, scores = (torch.randn(tokens, size, generator=generator, device=DEVICE, dtype=dtype) for size in (1024, 128))
        chosen = highest(scores, 8)
        found, again = (expert_linear(x, route_to(chosen, scores, True), stack) for _ in range(2))
        assert distance(found, ExactStack(stored, form, shape).times(x[:, None].float(), chosen).flatten(1)) < 0.004
        assert torch.equal(found, again)


@pytest.mark.parametrize(("form", "dtype"), [(None, "bf16"), (None, "fp16"), (W4, "bf16"), ("mxfp4", "bf16")])
def test_fused_prefill_matches_float32_with_and_without_graphs(form, dtype):
    # Every expert is chosen, so no near-tie can part the results.
    graph = in_format(mixture(decoder(layers=1, dtype=dtype), experts=4, top=4), form)
    helpers = helpers_for(graph, DEVICE)
    assert_experts_need_no_unpacking(graph, DEVICE, helpers)
    ways = {}, {"graphed": True}, {"graphed": True, "unpacked": True}
    plain, graphed, copied = (PrefillRig(graph, DEVICE, helpers, 300, **way) for way in ways)
    assert {tokens for tokens, _ in graphed.fused._graphs} == set(graphed.fused._buckets)
    for counts in ([3], [17, 3], [1, 0, 90], [0, 250]):
        assert torch.equal(plain.assert_matches(counts), graphed.assert_matches(counts))
        assert torch.equal(plain.fused.expert_choices(), graphed.fused.expert_choices())
        copied.assert_matches(counts)


@pytest.mark.parametrize(("form", "batch"), [(None, 1), (None, 8), (W4, 1), ("mxfp4", 1)])
def test_the_baseline_compiles_and_replays(form, batch, monkeypatch):
    monkeypatch.setattr(baseline, "COMPILER_OPTIONS", {"cuBLAS": {}})  # Tuning takes much longer, on the same code.
    graph = in_format(mixture(decoder()), form)
    weights = random_weights(graph, DEVICE)
    workload = random_workload(graph, PagedCache(graph, 4 * batch, 16, DEVICE), batch, 40, 64)
    step = interpreted_step(weights, workload)
    step.logits()
    workload = replace(workload, choices=step.expert_choices())
    found = baseline.time_baselines(weights, workload, float32_logits(weights, workload), consume=True)
    assert found.failures == ()
    assert [time.error < 0.02 for time in found.times] == [True]
