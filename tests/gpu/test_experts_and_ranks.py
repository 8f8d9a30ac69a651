"""Routing, and the exchange between ranks, on a real card. The ranks are kernels on disjoint SMs of that one card."""

import pytest
import torch

from tests.graphs import decoder, mixture
from tests.kernels import expert_contract, rank_contract, trees
from tests.kernels.rig import Rig

pytestmark = pytest.mark.gpu
PATHS = ("bulk", "cp.async")
STEPS = 1500
"""Enough for every kind of tag to wrap."""


@pytest.fixture(scope="module", params=expert_contract.OPTIONS)
def experts(request):
    return Rig(expert_contract.GRAPH, "cuda", **expert_contract.OPTIONS[request.param])


@pytest.mark.parametrize("check", expert_contract.CHECKS)
def test_contract_of_experts(experts, check):
    check(experts)


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request):
    return Rig(rank_contract.GRAPH, "cuda", ranks=request.param, **rank_contract.OPTIONS)


@pytest.mark.parametrize("check", rank_contract.CHECKS)
def test_contract_of_ranks(ranks, check):
    check(ranks)


def test_ranks_take_trees():
    graph, options = trees.CASES["two ranks"]
    trees.assert_random_forests_match(Rig(graph, "cuda", trees=True, **options), count=5)


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("code_path", PATHS)
def test_routed_steps_repeat_bit_for_bit(code_path, batch):
    """A loader that took the last layer's expert might do so only once in a while."""
    graph = mixture(decoder(2048, 768, 16, 4, 128, layers=2, vocabulary=32001, head_norm=True), experts=128, top=8)
    rig = Rig(graph, "cuda", batch, max_context=STEPS + 40, code_path=code_path)
    start = [1 + 7 * row for row in range(batch)]
    rig.assert_matches([STEPS - 263 * row for row in range(batch)])

    def decode():
        rig.fill(start)
        inputs, checksums = rig.inputs([5] * batch, start), []
        for _ in range(STEPS):
            rig.kernel.step(*inputs, advance=True)
            checksums.append(rig.kernel.logits.view(torch.int32).sum())
        rig.kernel.check()
        return torch.stack(checksums).tolist()

    first = decode()
    assert len(set(first)) > 0.9 * STEPS
    assert decode() == first


@pytest.mark.parametrize(("count", "batch", "code_path"), [(2, 1, "bulk"), (4, 8, "bulk"), (4, 1, "cp.async")])
def test_ranks_that_run_freely_end_where_they_do_in_step(count, batch, code_path):
    """Layers of Llama 3 8B. Every step feeds the next through the cache, so the last logits stand for all."""
    graph = decoder(4096, 14336, 32, 8, 128, layers=2, vocabulary=32000)
    rig = Rig(graph, "cuda", batch, max_context=STEPS + 60, code_path=code_path, ranks=count)
    start = [1 + 7 * row for row in range(batch)]
    rig.assert_matches([STEPS - 163 * row for row in range(batch)])

    def decode(burst):
        rig.fill(start)
        inputs = [rig.inputs([5] * batch, start)[:2] for _ in range(count)]
        for _ in range(STEPS // burst):
            rig.kernel.step_each(inputs, rig.tables, advance=True, steps=burst)
        rig.kernel.check()
        assert all(lengths.tolist() == [length + STEPS for length in start] for _, lengths in inputs)
        return [kernel.logits.clone() for kernel in rig.kernel.kernels]

    first, *others = *decode(burst=1), *decode(burst=100)
    assert all(torch.equal(logits, first) for logits in others)
