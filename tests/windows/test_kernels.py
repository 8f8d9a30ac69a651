"""Device code over a second pool for the windowed layers, on the emulator."""

import pytest

from tests.windows import contract


@pytest.mark.parametrize("case", contract.KERNELS)
def test_a_step(case):
    contract.assert_two_tables_give_the_same_bits("cpu", case)


def test_prefill_and_a_wide_pass():
    contract.assert_fused_passes_give_the_same_bits("cpu")
