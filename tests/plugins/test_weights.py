"""Writes into an engine's parameters, while the plugin has packed copies of them."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.runtime.plugins.copies import WOULD_GO_STALE
from adamk.runtime.weights.watch import Watch, checksums
from tests import vllm_stand_in
from tests.plugins.packed_copies import reading_copies
from tests.plugins.samples import engine, plugin_of

NAME = "model.layers.1.mlp.down_proj.weight"
TEXT = [5, 6, 7, 8]
WRITES = {
    "copy": lambda weight: weight.data.copy_(-weight),
    "one number": lambda weight: weight.data[3, 4].fill_(50),
    "optimiser": lambda weight: torch._foreach_mul_([weight.detach()], 3),
    "out": lambda weight: torch.neg(weight.clone(), out=weight.data),
    "storage": lambda weight: weight.untyped_storage().fill_(0),
    "numpy": lambda weight: weight.numpy().fill(0),
    "dlpack": lambda weight: torch.from_dlpack(weight.data).neg_(),
}


def assert_decodes(sample, runner, request):
    """With the weight that the engine has now."""
    steps = plugin_of(runner).share.kernel_steps
    runner.step({request: TEXT[:-1]})
    now = replace(sample, weights=sample.weights | {NAME: runner.model.get_parameter(NAME).clone()})
    torch.testing.assert_close(runner.step({request: TEXT[-1:]})[0], now.logits(TEXT), atol=1e-4, rtol=0)
    assert plugin_of(runner).share.kernel_steps == steps + 1


@pytest.mark.parametrize("write", WRITES)
def test_any_write_takes_effect_in_the_graphs_that_were_captured(sample, caplog, write):
    with reading_copies(), engine(sample, ADAMK_STRICT="1") as runner:
        WRITES[write](runner.model.get_parameter(NAME))
        assert_decodes(sample, runner, "a")
        runner.replace_cache(20)
        assert_decodes(sample, runner, "b")
    assert caplog.messages.count(WOULD_GO_STALE) == 1


def test_a_write_between_two_replays_takes_effect_in_the_second(sample):
    with reading_copies(), engine(sample) as runner:
        runner.step({"a": TEXT[:-1]})
        runner.model.model.embed_tokens.weight.data[100].zero_()
        plugin_of(runner).reading_weights = nullcontext  # A real replay does not call the model.
        assert runner.step({"a": TEXT[-1:]})[0, 100] == 0


def test_reads_and_the_engines_own_kernels_keep_the_copies(sample, monkeypatch):
    def linear(x, weight, real=vllm_stand_in.linear):
        weight.data_ptr()
        return real(x, weight)

    monkeypatch.setattr(vllm_stand_in, "linear", linear)
    with reading_copies(), engine(sample) as runner:
        assert sum(tensor.double().norm() for tensor in runner.model.state_dict().values()) != 0
        for request in "ab":
            assert_decodes(sample, runner, request)
        assert plugin_of(runner).report()["packed_bytes"] > 0


def test_memory_that_another_process_can_reach_is_never_trusted():
    own, shared = torch.ones(4), torch.ones(4).share_memory_()
    address, watch = own.data_ptr(), Watch({"own": own[1:], "shared": shared})
    assert watch.touched() == ["shared"]
    own.data[0] = 2
    assert watch.touched() == ["own", "shared"]
    watch.renew()
    assert watch.touched() == ["shared"] and own.data_ptr() == address


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([torch.bfloat16, torch.uint8, torch.float32]), st.integers(2, 99), st.integers(0, 3), st.data())
def test_a_checksum_shows_flipped_bits_and_swapped_values(dtype, size, offset, data):
    tensor = torch.arange(offset + size).to(dtype)[offset:]
    (before,) = checksums({"": tensor}).values()
    flipped, swapped = tensor.clone(), tensor.clone()
    flipped.view(torch.uint8)[data.draw(st.lists(st.integers(0, size - 1), min_size=1, unique=True))] ^= 0x80
    pair = data.draw(st.lists(st.integers(0, size - 1), min_size=2, max_size=2, unique=True))
    swapped[pair] = tensor[pair[::-1]]
    after = checksums({"same": tensor, "flipped": flipped, "swapped": swapped})
    assert [name for name, found in after.items() if torch.equal(found, before)] == ["same"]
