from types import SimpleNamespace

import pytest
import torch

from adamk.bench.suite import select
from adamk.config import gpu_presets, load_deployment
from adamk.measure.local import local_deployment, spec_of
from adamk.measure.timing import compile_reader

CPU = torch.device("cpu")


def card_like(preset, **changes):
    """As a driver reports it: under another name, and with figures a little off."""
    figures = {"memory_bytes": int(preset.memory_bytes * 0.99), "bandwidth_gb_s": preset.bandwidth_gb_s * 1.002}
    return SimpleNamespace(**vars(preset) | figures | {"product": "NVIDIA Card"} | changes)


def test_each_card_finds_its_own_preset():
    for preset in gpu_presets().values():
        assert spec_of(card_like(preset)) == preset


@pytest.mark.parametrize(("kin", "sms", "code_path"), [("h100", 66, "bulk"), ("a10", 84, "cp.async")])
def test_an_unknown_card_is_built_for_as_it_is(kin, sms, code_path):
    card = card_like(gpu_presets()[kin], sms=sms)
    spec = spec_of(card)
    assert (spec.name, spec.sms, spec.memory_bytes, spec.code_path) == ("local", sms, card.memory_bytes, code_path)
    assert load_deployment(["+model=smollm2"], default_gpu=spec).gpu == spec


def test_the_suite_puts_the_l20s_path_on_the_card_at_hand():
    cases = select(["llama7b", "llama7b-l20-batch8"])
    first, last = (local_deployment(case.overrides, case.context, CPU) for case in cases)
    assert (last.gpu.code_path, last.gpu.smem_bytes, last.gpu.sms) == ("cp.async", 101376, first.gpu.sms)
    assert (first.gpu.code_path, first.batch.max_context, first.model) == ("bulk", 512, last.model)


def test_the_context_sets_max_context_unless_the_overrides_do():
    def max_context(context, *overrides, exact=True):
        return local_deployment(["+model=llama7b", *overrides], context, CPU, exact).batch.max_context

    assert max_context(100) == 100
    assert max_context(100, "batch.max_context=300") == 300
    assert max_context(5000, exact=False) == 4096


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_the_reading_kernel_compiles(arch):
    cubin = compile_reader(arch)
    assert cubin.startswith(b"\x7fELF")
    assert b"read_all" in cubin
