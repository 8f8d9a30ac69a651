"""What the kernel trusts is checked on the host."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from adamk.artifact.kernel import cache_pointer_names
from adamk.errors import CheckError, InputError
from adamk.runtime.device.megakernel import Megakernel, bind, check_inputs
from adamk.runtime.kv_cache import PagedCache
from tests.artifact.samples import sample_bundle
from tests.checkpoint.samples import GRAPH, HEAD, TIED, tensors

CPU = torch.device("cpu")
POINTERS = (*cache_pointer_names(1), *GRAPH.tensors(), *cache_pointer_names(0))
INFO = replace(sample_bundle().record.kernels[0], batch=2, pointers=POINTERS)
WEIGHTS = tensors()
CACHE = PagedCache(GRAPH, 3, INFO.page_tokens, CPU)
PAGES, HEADS, TOKENS, SIZE = CACHE.keys[0].shape


def pools(*shape):
    return [torch.zeros(shape, dtype=torch.bfloat16) for _ in range(GRAPH.layers)]


def shifted(tensor):
    return torch.zeros(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape)


def test_addresses_come_in_the_kernels_order_and_strides_in_bytes():
    keys, values = ([pool.transpose(1, 2) for pool in pools(PAGES, TOKENS, HEADS, SIZE)] for _ in range(2))
    binding = bind(INFO, GRAPH, WEIGHTS, keys, values)
    expected = [keys[1], values[1], *(WEIGHTS[name] for name in GRAPH.tensors()), keys[0], values[0]]
    assert binding.pointers.tolist() == [tensor.data_ptr() for tensor in expected]
    strides = binding.page_stride, binding.head_stride, binding.token_stride
    assert strides == (2 * TOKENS * HEADS * SIZE, 2 * SIZE, 2 * HEADS * SIZE)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (tensors(TIED), f"lack {HEAD}"),
        (WEIGHTS | {HEAD: WEIGHTS[HEAD].half()}, f"{HEAD} is torch.float16"),
        (WEIGHTS | {HEAD: WEIGHTS[HEAD][1:]}, r"\[319, 128\].*needs.*\[320, 128\]"),
        (WEIGHTS | {HEAD: WEIGHTS[HEAD].to("meta")}, "on meta"),
        (WEIGHTS | {HEAD: WEIGHTS[HEAD].T.contiguous().T}, "not contiguous"),
        (WEIGHTS | {HEAD: shifted(WEIGHTS[HEAD])}, "16-byte boundary"),
    ],
)
def test_a_weight_that_the_kernel_would_misread_is_refused(weights, message):
    with pytest.raises(InputError, match=message):
        bind(INFO, GRAPH, weights, CACHE.keys, CACHE.values)


@pytest.mark.parametrize(
    ("keys", "values", "message"),
    [
        (CACHE.keys[:1], None, "has 1 layers"),
        (pools(PAGES, HEADS, TOKENS // 2, SIZE), None, "the kernel needs"),
        (CACHE.keys, [pool[:2] for pool in CACHE.values], "cache.0.values is"),
        (CACHE.keys, [pool.transpose(1, 2) for pool in pools(PAGES, TOKENS, HEADS, SIZE)], "has strides"),
        ([pool.transpose(2, 3) for pool in pools(PAGES, HEADS, SIZE, TOKENS)], None, "one aligned run"),
        ([pool[..., :SIZE] for pool in pools(PAGES, HEADS, TOKENS, SIZE + 4)], None, "one aligned run"),
        ([shifted(pool) for pool in CACHE.keys], None, "16-byte boundary"),
    ],
)
def test_a_pool_that_the_kernel_would_misread_is_refused(keys, values, message):
    with pytest.raises(InputError, match=message):
        bind(INFO, GRAPH, WEIGHTS, keys, values or keys)


def test_a_steps_inputs_are_checked():
    row, table = torch.ones(2, dtype=torch.int32), torch.zeros((2, 4), dtype=torch.int32)
    check_inputs(INFO.batch, CPU, row, row, table[:, :2])
    for inputs, message in [
        ((row.long(), row, table), "tokens must be int32"),
        ((row, row.to("meta"), table), "lengths must be int32 on cpu"),
        ((row, row, row), "with 2 axes"),
        ((row, table[:, 0], table), "lengths must be contiguous"),
        ((row, row, table[:1]), "tables has 1 rows"),
        ((row.repeat(2), row.repeat(2), table.repeat(2, 1)), "and the kernel 2"),
    ]:
        with pytest.raises(InputError, match=message):
            check_inputs(INFO.batch, CPU, *inputs)


def test_a_grid_that_cannot_be_resident_is_refused_before_any_launch(monkeypatch):
    def kernel_on(resident):
        monkeypatch.setattr(Megakernel, "_load", lambda *_: SimpleNamespace(resident_blocks=lambda _: resident))
        return Megakernel(INFO, b"", GRAPH, WEIGHTS, CACHE.keys, CACHE.values)

    kernel_on(92).check()
    with pytest.raises(CheckError, match="needs 92 resident blocks, and this GPU holds 91"):
        kernel_on(91)
