"""The FP8 KV cache, on the emulator and on a GPU."""

import pytest

from tests.kernels import fp8_cache
from tests.kernels.rig import Rig

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", fp8_cache.CASES)
def test_steps_match_float32(case, device):
    graph, options, steps = fp8_cache.CASES[case]
    rig = Rig(graph, device, **options)
    for lengths in steps:
        fp8_cache.assert_matches(rig, lengths)
    fp8_cache.assert_a_cached_nan_fails_its_row(rig)
    if options.get("trees"):
        fp8_cache.assert_a_chain_gives_the_bits_of_plain_steps(rig)


@pytest.mark.parametrize("device", DEVICES)
def test_every_number_is_rounded_as_in_pytorch(device):
    fp8_cache.assert_every_number_is_rounded_as_in_pytorch(device)
