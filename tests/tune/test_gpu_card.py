"""The code that measures a real card, here on the emulator."""

import pickle
from dataclasses import replace

import pytest
import torch

from adamk.config import gpu_presets
from adamk.errors import CheckError
from adamk.passes.codegen.build import describe
from adamk.passes.codegen.program import generate
from adamk.runtime.device.host import Card
from adamk.tune.gpu import LocalCard, check_is_target
from adamk.tune.lab import Trial, compile_trial
from adamk.tune.measurements import Shape
from tests.emulator import EmulatedKernel, compile_for_host
from tests.kernels.rig import SMALL_CARD
from tests.tune.synthetic import H100, space_of

TINY = Shape(128, 256, 4, 2, 32, 2, 203, head_norm=True)
CPU = torch.device("cpu")


def compile_emulated(trial):
    program = generate(trial.graph, [trial.schedule], trial.target)
    return describe([trial.schedule], program, trial.target, 0), compile_for_host(program)


@pytest.fixture(scope="module")
def trial():
    """Of a range that ends short of the target's context."""
    space = space_of(TINY, 2, 160, gpu=SMALL_CARD)
    return Trial(TINY.graph(), space.target, space.best(2, 72)[0].schedule)


@pytest.fixture(scope="module")
def kernel(trial):
    return compile_emulated(trial)


def test_a_sound_kernel_is_timed_at_any_length(trial, kernel):
    card = LocalCard(CPU, compile_emulated, EmulatedKernel)
    assert all(card.measure(trial, kernel, length) > 0 for length in (72, 9, 72))


class Wrong(EmulatedKernel):
    def step(self, *inputs, tree, seats):
        super().step(*inputs)
        self.logits *= 1.05


class Drifting(EmulatedKernel):
    steps = 0

    def step(self, *inputs, tree, seats):
        super().step(*inputs)
        self.steps += 1
        self.logits.view(torch.int32)[0, 0] += self.steps


@pytest.mark.parametrize(("kind", "reason"), [(Wrong, "from float32"), (Drifting, "different logits")])
def test_wrong_or_unrepeatable_logits_are_refused(trial, kernel, kind, reason):
    with pytest.raises(CheckError, match=reason):
        LocalCard(CPU, compile_emulated, kind).measure(trial, kernel, 72)


def test_a_kernel_that_wrecks_memory_does_not_fail_the_next(trial, kernel):
    wrecked = []

    class Wrecking(EmulatedKernel):
        def step(self, *inputs, tree, seats):
            if not wrecked:
                wrecked.extend(tensor.mul_(2) for tensor in self._binding.tensors)
            super().step(*inputs)

    card = LocalCard(CPU, compile_emulated, Wrecking)
    with pytest.raises(CheckError):
        card.measure(trial, kernel, 72)
    assert card.measure(trial, kernel, 72) > 0


def test_what_crosses_between_processes_pickles(trial):
    compiler, sent = pickle.loads(pickle.dumps((LocalCard(CPU).compiler, trial)))
    assert (compiler, sent) == (compile_trial, trial)
    info, cubin = pickle.loads(pickle.dumps(compiler(sent)))
    assert (info.batch, cubin[:4]) == (2, b"\x7fELF")


def test_only_the_target_card_will_do():
    card = Card("NVIDIA H100 80GB HBM3", "9.0", 132, 232448, 65536, 81007 << 20, 3352, 13)
    check_is_target(H100, card)
    check_is_target(replace(H100, code_path="cp.async", smem_bytes=101376, memory_bytes=40 << 30), card)
    for name in ("h200", "h100-pcie", "l20"):
        with pytest.raises(CheckError, match="this GPU is NVIDIA H100 80GB HBM3"):
            check_is_target(gpu_presets()[name], card)
