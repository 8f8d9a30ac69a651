"""A mixture's prefill between the helper kernels, on the emulator."""

import pytest
import torch

from adamk.artifact import helpers
from adamk.graph.ops.expert_products import route
from adamk.runtime.device import prefill
from adamk.scheduling.rows import Row
from tests.gemma4 import gemma4
from tests.gpt_oss import like_gpt_oss
from tests.graphs import decoder, mixture, packed, sigmoid_routed
from tests.serving.helper_rig import PrefillRig, helpers_for

# Every expert is chosen, so no near-tie can part the results.
GRAPH = mixture(decoder(hidden=72, inner=128, head_dim=16, layers=1), experts=3, top=3, normalise=0)


@pytest.mark.parametrize(
    "graph",
    [
        GRAPH,
        packed(sigmoid_routed(GRAPH), "int4/g32/asym/fp16", router=None),
        packed(like_gpt_oss(GRAPH), "mxfp4", router=None),
        gemma4(decoder(hidden=72, inner=40, head_dim=16, layers=1), experts=3, top=3),
    ],
    ids=["bf16", "packed, sigmoid", "gpt-oss", "gemma4"],
)
def test_prefill_matches_float32(graph, monkeypatch):
    monkeypatch.setattr(helpers, "_PIECE_BYTES", 1)
    assert helpers.unpacked_experts((3, 128, 72)) == 2
    kernels = helpers_for(graph, "cpu")
    assert {"route", "expert_linear", "expert_sum"} <= {step.kind for step in kernels.info.prefill.body}
    PrefillRig(graph, "cpu", kernels, 80).assert_matches([17, 3])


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
