"""Prefill's chunked scan on the emulator, and its predicted time."""

from math import inf

import pytest

from adamk.config import load_deployment
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.spec import PrefillRates
from tests.hybrids import scans

CASES = {
    "Gated DeltaNet in fp16, with three blocks to a head": scans.delta("fp16", 2, 1, 96, 96, 3),
    "Mamba-2 in bf16": scans.mamba("bf16", 2, 1, 32, 64),
}


@pytest.mark.parametrize("case", CASES)
def test_contract(case):
    scans.check(scans.ScanRig(CASES[case], "cpu"))


@pytest.mark.parametrize(("gpu", "heads", "waves"), [("h100", 16, 1), ("h100", 48, 1), ("l4", 32, 2)])
def test_a_plan_counts_whole_waves_of_blocks(gpu, heads, waves):
    """An H100 took 510 us more for 8,192 tokens than for 512, with 32 heads."""
    work = PrefillWork(scans.delta("bf16", heads, 16, 128, 128), load_deployment([f"gpu={gpu}", "model=smollm2"]).gpu)
    with_scan, without = (work.padded_ms(7680, rates) for rates in (PrefillRates(), PrefillRates(scans_a_us=inf)))
    assert with_scan - without == pytest.approx(0.51 * waves, rel=0.01)
