"""Recurrent state on a real card."""

import pytest
import torch

from tests.graphs import decoder, hybrid
from tests.hybrids import contract, scans
from tests.kernels.rig import Rig

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=contract.CHAINED)
def rig(request):
    return contract.rig_on("cuda", contract.CHAINED[request.param])


@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(rig, check):
    check(rig)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_replay_and_an_engines_state_with_heads_of_full_size(ranks):
    graph = hybrid(decoder(1024, 3072, 8, 2, 256, layers=4), [1, 1, 1, 0], 32, 16, 128, 128)
    rig = contract.rig_on("cuda", graph, ranks=ranks)
    contract.a_replay_leaves_the_state_of_plain_steps(rig)
    if ranks == 1:
        contract.another_engines_state_is_changed_in_place(rig)


SCANS = {
    "Qwen3.5": scans.delta("bf16", 32, 16, 128, 128),
    "Nemotron 3": scans.mamba("bf16", 64, 8, 128, 64),
    "narrow heads in fp16": scans.delta("fp16", 6, 2, 96, 96, 3),
}


@pytest.mark.parametrize("case", SCANS)
def test_the_chunked_scan(case):
    rig = scans.ScanRig(SCANS[case], "cuda")
    scans.check(rig, longest=700)
    given = rig.inputs(4096), rig.states(), [(0, [(1000, 1), (4096, 2)])]
    assert all(map(torch.equal, rig.scanned(*given), rig.scanned(*given)))


@pytest.mark.parametrize("case", contract.DIVIDED)
def test_two_ranks_keep_their_own_heads(case):
    Rig(contract.DIVIDED[case], "cuda", batch=2, max_context=32, ranks=2).assert_matches([9, 30])


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("code_path", ["bulk", "cp.async"])
def test_hundreds_of_steps_repeat_bit_for_bit(code_path, batch):
    """Each step reads what the one before has stored, so one stale read would show in all that follow."""
    graph = hybrid(decoder(1024, 3072, 8, 2, 256, layers=4), [1, 1, 1, 0], 32, 16, 128, 128)
    rig = Rig(graph, "cuda", batch, max_context=600, code_path=code_path)
    rig.assert_matches([600 - 70 * row for row in range(batch)])
    ends = []
    for _ in range(2):
        tokens, lengths, tables = rig.inputs(list(range(batch)), [1] * batch)
        for _ in range(500):
            rig.kernel.step(tokens, lengths, tables, advance=True, seats=rig.seats)
        rig.kernel.check()
        ends.append(rig.kernel.logits.clone())
    assert ends[0].isfinite().all()
    assert torch.equal(*ends)
