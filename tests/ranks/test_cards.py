"""The checks of a host's cards and the mapping of their memory, with the driver's answers stood in for."""

import ctypes
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

from adamk.cli.main import main
from adamk.errors import CheckError
from adamk.runtime.device import host
from adamk.runtime.ranks import peers
from adamk.runtime.ranks.rank import Rank
from tests.ranks.samples import divided
from tests.runtime.samples import write_artifact

L20 = host.Card("NVIDIA L20", "8.9", 92, 101376, 65536, 45 << 30, 864, 13)
L4 = replace(L20, product="NVIDIA L4", sms=58, memory_bytes=22 << 30)
SUCCESS = driver.CUresult.CUDA_SUCCESS


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    """For two L20s."""
    return divided(write_artifact(tmp_path_factory.mktemp("cards")), 2)


def install(monkeypatch, cards, apart=()):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda one, other: (one.index, other.index) != apart)
    monkeypatch.setattr(host, "describe", lambda device: cards[device.index])


@pytest.mark.parametrize(
    ("cards", "device", "apart", "code", "words"),
    [
        ([L20], "cuda", (), 5, ["runs on 2 GPUs, cuda:0 to cuda:1, and this host shows 1"]),
        ([L20] * 4, "cuda:3", (), 5, ["cuda:3 to cuda:4, and this host shows 4"]),
        ([L20, L4], "cuda", (), 4, ["this GPU is NVIDIA L4", "+gpu=l4", "gpu.count=2"]),
        ([L20] * 2, "cuda", (1, 0), 4, ["cuda:1 has no peer access to cuda:0"]),
    ],
)
def test_a_host_that_cannot_run_it_is_refused_first(artifact, monkeypatch, capsys, cards, device, apart, code, words):
    install(monkeypatch, cards, apart)
    assert main(["run", str(artifact.path), "--token-ids", "1", "--device", device]) == code
    message = capsys.readouterr().err
    assert all(word in message for word in words), message


def test_the_ranks_take_the_named_card_and_the_next_ones(artifact, monkeypatch):
    install(monkeypatch, [L4, L4, L20, L20], apart=(0, 1))
    assert list(map(str, peers.select_cards(artifact, "cuda:2"))) == ["cuda:2", "cuda:3"]


@pytest.fixture
def mapped(monkeypatch):
    """A driver with allocations of 4096 bytes, which another process sees a million bytes further on."""
    bases = []

    def get_handle(base):
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), int(base).to_bytes(64), 64)
        return SUCCESS, handle

    def open_handle(handle, flags):
        assert flags == 1  # peer access
        bases.append(int.from_bytes(ctypes.string_at(handle.getPtr(), 64)) + 10**6)
        return SUCCESS, driver.CUdeviceptr(bases[-1])

    monkeypatch.setattr(peers, "_in_context", nullcontext)
    monkeypatch.setattr(driver, "cuMemGetAddressRange", lambda at: (SUCCESS, driver.CUdeviceptr(at - at % 4096), 4096))
    monkeypatch.setattr(driver, "cuIpcGetMemHandle", get_handle)
    monkeypatch.setattr(driver, "cuIpcOpenMemHandle", open_handle)
    monkeypatch.setattr(driver, "cuIpcCloseMemHandle", lambda base: bases.remove(base) or (SUCCESS,))
    return bases


def tensor_at(address):
    return SimpleNamespace(device="cuda:0", data_ptr=lambda: address)


def test_tensors_of_one_allocation_share_a_mapping(mapped):
    memory, addresses = peers.PeerMemory("cuda:1"), [4096 + 512, 4096 + 1024, 8192]
    assert [memory.address(peers.export(tensor_at(at))) - 10**6 for at in addresses] == addresses
    assert len(mapped) == 2
    memory.close()
    assert mapped == []


def test_each_kernel_is_connected_to_the_same_kernel_of_every_rank(artifact, mapped):
    addresses = [[(4096, 4608), (8192, 8704)], [(12288, 12800), (16384, 16896)]]
    exposed = [[[peers.export(tensor_at(at)) for at in pair] for pair in rank] for rank in addresses]
    rank, calls = Rank(artifact, 1, "cpu"), []
    rank._megakernels = [
        SimpleNamespace(exposed=tuple(map(tensor_at, pair)), connect=lambda *given: calls.append(given))
        for pair in addresses[1]
    ]
    rank.connect(exposed)
    assert calls == [(1, [(1004096, 1004608), (12288, 12800)]), (1, [(1008192, 1008704), (16384, 16896)])]


def test_memory_that_has_no_handle_names_the_allocator_s_setting(mapped, monkeypatch):
    monkeypatch.setattr(driver, "cuIpcGetMemHandle", lambda _: (driver.CUresult.CUDA_ERROR_INVALID_VALUE, None))
    with pytest.raises(CheckError, match=r"CUDA_ERROR_INVALID_VALUE.*expandable_segments"):
        peers.export(tensor_at(4096))
