"""Tree steps on the emulator, and in the PyTorch engine that stands for the kernel on a CPU."""

from random import Random

import pytest

from adamk.errors import InputError
from adamk.runtime.eager.interpreter import InterpretedKernel, Interpreter
from tests.graphs import decoder
from tests.kernels import trees
from tests.kernels.accesses import assert_proof_matches
from tests.kernels.rig import Rig


@pytest.mark.parametrize("case", trees.CASES)
def test_rows_match_their_paths_and_accesses_match_the_proof(case):
    graph, options = trees.CASES[case]
    rig = Rig(graph, trees=True, **options)
    assert len(rig.schedules) == 1
    trees.assert_random_forests_match(rig, count=2)
    if "ranks" not in options:
        trees.assert_shared_pages_change_nothing(rig, count=16 // rig.batch)
        for forest in (trees.chain(rig.batch, 14), trees.draw_forest(Random(1), rig)):
            assert_proof_matches(rig, forest.lengths, forest)


@pytest.fixture(scope="module")
def emulated():
    return Rig(decoder(layers=1), batch=4, trees=True, attention_splits=2, max_context=64)


@pytest.fixture(scope="module")
def interpreted():
    rig = Rig(decoder(windows=[0, 5]), batch=9, trees=True, max_context=64)
    rig.schedules *= 2  # PyTorch's bits depend on the other rows.
    rig.kernel = InterpretedKernel(Interpreter(rig.graph, rig.weights, rig.cache), 9, 64, takes_trees=True)
    return rig


def test_the_pytorch_engine_takes_the_same_steps(interpreted):
    trees.assert_random_forests_match(interpreted, count=20)


@pytest.mark.parametrize("check", trees.CHECKS)
@pytest.mark.parametrize("rig", ["emulated", "interpreted"])
def test_contract(rig, check, request):
    check(request.getfixturevalue(rig))


def test_a_checker_that_forgets_the_ancestors_is_found_out(emulated, monkeypatch):
    forest = trees.chain(4, 14)
    monkeypatch.setattr("adamk.ir.schedule.Schedule.takes_trees", False)
    with pytest.raises(AssertionError, match="the reads of"):
        assert_proof_matches(emulated, forest.lengths, forest)


def test_a_plain_kernel_refuses_a_tree():
    with pytest.raises(InputError, match="one row for each sequence"):
        trees.chain(2, 3).step(Rig(decoder(layers=1), batch=2))
