"""A mixture's prefill between the helper kernels, on the emulator."""

from functools import cache

import pytest
import torch

from adamk.graph.ops.expert_products import route
from adamk.runtime.device import prefill
from adamk.scheduling import prefill_routes
from adamk.scheduling.memory import workspace
from adamk.scheduling.rows import Row
from tests.gemma4 import gemma4
from tests.gpt_oss import like_gpt_oss
from tests.graphs import decoder, mixture, packed, sigmoid_routed
from tests.serving.helper_rig import PrefillRig, assert_experts_need_no_unpacking, helpers_for

# Every expert is chosen, so no near-tie can part the results.
GRAPH = mixture(decoder(hidden=72, inner=128, head_dim=16, layers=1), experts=3, top=3, normalise=0)


GRAPHS = {
    "bf16": GRAPH,
    "packed, sigmoid": packed(sigmoid_routed(GRAPH), "int4/g32/asym/fp16", router=None),
    "gpt-oss": packed(like_gpt_oss(GRAPH), "mxfp4", router=None),
    "gemma4": gemma4(decoder(hidden=72, inner=40, head_dim=16, layers=1), experts=3, top=3),
}


@cache
def helpers_of(case):
    return helpers_for(GRAPHS[case], "cpu")


@pytest.mark.parametrize("case", GRAPHS)
def test_prefill_matches_float32_unpacks_no_expert_and_never_waits_for_the_host(case):
    """The two passes take tiles of both sizes."""
    assert {"route", "expert_linear", "expert_sum"} <= {step.kind for step in helpers_of(case).info.prefill.body}
    rig = PrefillRig(GRAPHS[case], "cpu", helpers_of(case), 80)
    rig.fused.products.unpack = None
    assert not any(map(rig.fused.products.waits_for_host, (16, 32, 1024, 4096)))
    assert [prefill_routes.expert_tile(3 * tokens, 3) for tokens in (16, 32)] == [0, 1]
    for counts in ([4, 3], [17, 3]):
        rig.assert_matches(counts)
        assert torch.equal(rig.fused.expert_choices().sort().values, rig.references[0].expert_choices().sort().values)


def test_where_no_helper_takes_a_stack_it_is_unpacked_in_pieces(monkeypatch):
    monkeypatch.setattr(workspace, "_PIECE_BYTES", 1)
    assert workspace.unpacked_experts((3, 128, 72)) == 2
    rig = PrefillRig(GRAPHS["gpt-oss"], "cpu", helpers_of("gpt-oss"), 80)
    rig.fused.products._experts.clear()
    assert rig.fused.products.waits_for_host(32)
    rig.assert_matches([17, 3])


def test_unpacked_stacks_serve_the_grouped_product():
    rig = PrefillRig(GRAPHS["gpt-oss"], "cpu", helpers_of("gpt-oss"), 80, unpacked=True)
    rig.fused.products.unpack, rig.fused.products._groups = None, True
    rig.assert_matches([17, 3])


@pytest.mark.parametrize("case", ["bf16", "packed, sigmoid", "gpt-oss"])
def test_the_experts_kernel_needs_no_unpacking(case):
    assert_experts_need_no_unpacking(GRAPHS[case], "cpu", helpers_of(case))


def test_padding_is_routed_alike_whatever_fresh_memory_holds(monkeypatch):
    graph = mixture(decoder(hidden=72, inner=64, head_dim=16, layers=1), experts=8, top=2)
    rig, routes = PrefillRig(graph, "cpu", helpers_for(graph, "cpu"), 80), []
    monkeypatch.setattr(prefill, "route", lambda *given: routes.append(route(*given)) or routes[-1])
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, shape: torch.randn(shape).to(self))
    for _ in range(2):
        rig.fused.forward([Row([5, 6, 7], 0, [0])])
    first, second = routes
    assert len(first) > 3
    assert torch.equal(first, second)
