"""Chains of rows over recurrent state, on the emulator."""

import pytest

from tests.hybrids import contract


@pytest.fixture(scope="module")
def rig():
    return contract.rig_on("cpu")


@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(rig, check):
    check(rig)
