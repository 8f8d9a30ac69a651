"""Prefill's chunked scan on the emulator."""

import pytest

from tests.hybrids import scans

CASES = {
    "Gated DeltaNet in fp16, with three blocks to a head": scans.delta("fp16", 2, 1, 96, 96, 3),
    "Mamba-2 in bf16": scans.mamba("bf16", 2, 1, 32, 64),
}


@pytest.mark.parametrize("case", CASES)
def test_contract(case):
    scans.check(scans.ScanRig(CASES[case], "cpu"))
