"""The step counters' helper kernel, on the emulator and on a GPU, beside its PyTorch version."""

from functools import cache

import pytest
import torch

from adamk.artifact.helpers import STOPPED
from adamk.runtime.plugins.counters import Share, StepCounters
from tests.graphs import decoder
from tests.serving.helper_rig import helpers_for


@cache
def helpers(device):
    return helpers_for(decoder(layers=1), device)


def counters_on(device, fused):
    return StepCounters(torch.device(device), helpers(device) if fused else None)


def count(counters, fault=0, device="cpu"):
    counters.count_kernel_step(torch.tensor(fault, dtype=torch.int32, device=device))
    torch.get_device_module(device).synchronize()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_steps_are_counted(device, fused, capfd):
    counters = counters_on(device, fused)
    for step in range(1, 11):
        count(counters, device=device)
        assert counters.share == Share(step, (step - 1) // 3) and not counters.fault
        if step % 3 == 0:
            counters.count_engine_step()
    assert STOPPED not in capfd.readouterr().err


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", [5 << 22, -(2**31) + 3])
def test_a_failed_step_is_told_and_ends_the_context(fault, fused, capfd):
    """On a GPU that takes a process of its own, in tests/gpu/test_plugins.py."""
    count(counters := counters_on("cpu", fused), fault)
    assert counters.fault == fault and counters.share == Share(1, 0)
    assert (STOPPED in capfd.readouterr().err) == fused
