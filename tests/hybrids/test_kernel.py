"""Chains of rows over recurrent state, on the emulator."""

import pytest

from tests.hybrids import contract
from tests.kernels.accesses import assert_proof_matches
from tests.kernels.rig import Rig


@pytest.fixture(scope="module", params=contract.CHAINED)
def rig(request):
    return contract.rig_on("cpu", contract.CHAINED[request.param])


@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(rig, check):
    check(rig)


def test_the_proof_has_the_order_of_a_chained_kernels_units(rig):
    assert_proof_matches(rig, [9, 1, 0, 20, 2])


@pytest.mark.parametrize("case", contract.DIVIDED)
def test_two_ranks_keep_their_own_heads(case):
    Rig(contract.DIVIDED[case], batch=2, max_context=32, ranks=2, sms=2).assert_matches([9, 30])
