"""The step counters' helper kernel, on the emulator and on a GPU, beside its PyTorch version."""

from functools import cache
from random import Random

import pytest
import torch

from adamk.artifact.helpers import STOPPED
from adamk.runtime.plugins.counters import Share, StepCounters
from tests.graphs import decoder
from tests.serving.helper_rig import helpers_for

ROWS = 16


@cache
def helpers(device):
    return helpers_for(decoder(layers=1), device)


def counters_on(device, fused):
    return StepCounters(torch.device(device), helpers(device) if fused else None)


def count(counters, tokens, fault=0, finite=True, device="cpu"):
    """A -1 lies just past the rows."""
    words = torch.tensor([fault, *tokens, -1], dtype=torch.int32, device=device)
    counters.count_kernel_step(words[0], words[1:-1], finite)
    torch.get_device_module(device).synchronize()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_steps_are_counted_and_a_warm_ups_logits_may_pass(device, fused, capfd):
    counters, random, engine_steps = counters_on(device, fused), Random(0), 0
    for step in range(1, 41):
        finite, warm_up = random.random() < 0.5, random.random() < 0.5
        counters.set_warm_up(warm_up)
        tokens = random.choices([-1, 3] if warm_up and not finite else [0, 7, 2**31 - 1], k=random.randint(1, ROWS))
        count(counters, tokens, finite=finite, device=device)
        assert counters.share == Share(step, engine_steps) and not counters.failed
        if step % 3 == 0:
            counters.count_engine_step()
            engine_steps += 1
    assert STOPPED not in capfd.readouterr().err


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("tokens", "fault", "finite", "warm_up"),
    [
        ([-1], 0, True, True),
        ([*range(15), -1], 0, True, False),
        ([3, -1], 0, False, False),
        ([-1, -1], 5 << 22, True, False),
        ([-1], -(2**31) + 3, False, True),
    ],
)
def test_a_failed_step_is_told_and_ends_the_context(tokens, fault, finite, warm_up, fused, capfd):
    """On a GPU that takes a process of its own, in tests/gpu/test_plugins.py."""
    counters = counters_on("cpu", fused)
    counters.set_warm_up(True)
    counters.set_warm_up(warm_up)
    count(counters, tokens, fault, finite)
    assert counters.failed and counters.fault == fault and counters.share == Share(1, 0)
    assert (STOPPED in capfd.readouterr().err) == fused
