"""Chains of rows over recurrent state, on the emulator."""

import pytest

from tests.hybrids import contract
from tests.kernels.rig import Rig


@pytest.fixture(scope="module")
def rig():
    return contract.rig_on("cpu")


@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(rig, check):
    check(rig)


@pytest.mark.parametrize("case", contract.DIVIDED)
def test_two_ranks_keep_their_own_heads(case):
    Rig(contract.DIVIDED[case], batch=2, max_context=32, ranks=2, sms=2).assert_matches([9, 30])
