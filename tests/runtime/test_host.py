"""An artifact against a card, with the card's answers stood in for."""

import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from adamk.cli.main import main
from adamk.errors import CheckError, DoesNotFitError, InputError, UnavailableError
from adamk.graph import cost
from adamk.runtime import engine, load, model
from adamk.runtime.device import host
from tests.checkpoint.samples import GRAPH, HEAD, TABLE, tensors
from tests.runtime.samples import preset, write_artifact

L20 = host.Card("NVIDIA L20", "8.9", 92, 101376, 65536, 45 << 30, 864, 13)
L4 = host.Card("NVIDIA L4", "8.9", 58, 101376, 65536, 22 << 30, 300, 13)
L40S = host.Card("NVIDIA L40S", "8.9", 142, 101376, 65536, 44 << 30, 864, 13)
H100 = host.Card("NVIDIA H100 80GB HBM3", "9.0", 132, 232448, 65536, 79 << 30, 3352, 13)
H200 = replace(H100, product="NVIDIA H200", memory_bytes=140 << 30)


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    """For the L20."""
    return write_artifact(tmp_path_factory.mktemp("host"), preset("org/tiny"))


def needed(artifact):
    return cost.weight_bytes(GRAPH) + artifact.plan.memory.cache_bytes


def install(monkeypatch, card, free=1 << 30, reserved=0, allocated=0):
    answers = {
        "is_available": True, "current_device": 0, "device_count": 1, "mem_get_info": (free, card.memory_bytes),
        "memory_reserved": reserved, "memory_allocated": allocated,
    }  # fmt: skip
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(host, "describe", lambda _: card)
    cpu = torch.device("cpu")
    monkeypatch.setattr(model, "load_model", lambda artifact, *_: SimpleNamespace(artifact=artifact, device=cpu))
    monkeypatch.setattr(engine, "Engine", lambda *_: "loaded")


@pytest.mark.parametrize(
    ("card", "name"),
    [(H100, "h100"), (H200, "h200"), (L4, "l4"), (L40S, "l40s"), (replace(L4, sms=7), "YOUR_GPU_FILE")],
)
def test_another_card_is_refused_before_any_weights_load(artifact, monkeypatch, capsys, card, name):
    install(monkeypatch, card)
    assert main(["run", str(artifact.path), "--token-ids", "1"]) == 4
    cards, command = capsys.readouterr().err.strip().split("\n")
    assert "NVIDIA L20 (sm_89, 92 SMs" in cards
    assert f"{card.product} ({card.arch}, {card.sms} SMs" in cards
    assert shlex.split(command)[:4] == ["adamk", "deploy", "model.source=org/tiny", f"+gpu={name}"]


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (replace(L4, product="NVIDIA L20 MIG 2g.24gb"), r"MIG slice.*whole card\. Or rebuild it:\n.*YOUR_GPU_FILE"),
        (replace(L20, sms=46, mps=True), r"under MPS.*CUDA_MPS_ACTIVE_THREAD_PERCENTAGE.*Or rebuild it"),
        # Lifting a limit would not help these.
        (replace(H100, sms=66, mps=True), r"bytes\)\. Rebuild it"),
        (replace(L40S, mps=True), r"bytes\)\. Rebuild it"),
        (L4, r"bytes\)\. Rebuild it"),
    ],
)
def test_part_of_a_card_is_named_as_the_cause(artifact, card, cause):
    with pytest.raises(CheckError, match=cause):
        host.check_card(artifact, card)


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (replace(L20, mps=True), "MPS.*CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"),
        (replace(L20, product="NVIDIA L20 MIG 7g.24gb"), "MIG slice"),
        (L20, r"too much\. Stop"),
    ],
)
def test_part_of_a_cards_memory_is_named_as_the_cause(artifact, monkeypatch, card, cause):
    install(monkeypatch, card, free=100)
    with pytest.raises(DoesNotFitError, match=cause):
        load(artifact)


@pytest.mark.parametrize(("version", "enabled", "mps"), [(13000, 1, True), (13000, 0, False), (12020, None, False)])
def test_only_a_driver_that_can_tell_is_asked_about_mps(monkeypatch, version, enabled, mps):
    def call(function, *arguments):
        if function is host.driver.cuDeviceGetAttribute and arguments[0].name.endswith("MPS_ENABLED"):
            return [int(enabled)]
        return [version]

    properties = SimpleNamespace(name="NVIDIA L20", major=8, minor=9, multi_processor_count=92, total_memory=45 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(host, "call", call)
    assert host.describe(torch.device("cuda", 0)).mps is mps


def test_the_right_card_needs_the_shared_memory_and_the_driver(artifact):
    host.check_card(artifact, replace(L20, product="Its twin", smem_bytes=90112))
    with pytest.raises(CheckError, match=r"90,112 bytes.*90,111 bytes"):
        host.check_card(artifact, replace(L20, smem_bytes=90111))
    with pytest.raises(CheckError, match=r"CUDA 13 \(580 or later\); this one is for CUDA 12"):
        host.check_card(artifact, replace(L20, cuda=12))


def test_memory_that_torch_holds_unused_counts_as_free(artifact, monkeypatch):
    install(monkeypatch, L20, free=needed(artifact) - 100, reserved=1100, allocated=1000)
    assert load(artifact) == "loaded"
    install(monkeypatch, L20, free=needed(artifact) - 100, reserved=1099, allocated=1000)
    with pytest.raises(DoesNotFitError, match="too much"):
        load(artifact)


def test_only_tensors_that_are_used_in_place_count_as_resident(artifact, monkeypatch):
    counted = []
    monkeypatch.setattr(host, "select_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(host, "check_host", lambda *_, resident_bytes: counted.append(resident_bytes))
    given = tensors()
    load(artifact, given)
    load(artifact, given | {HEAD: given[HEAD].float(), TABLE: given[TABLE].T.contiguous().T})
    whole = sum(tensor.nbytes for tensor in given.values())
    assert counted == [whole, whole - given[HEAD].nbytes - given[TABLE].nbytes]


def test_resident_weights_need_no_room_a_second_time(artifact, monkeypatch):
    install(monkeypatch, L20, free=artifact.plan.memory.cache_bytes)
    host.check_host(artifact, torch.device("cuda", 0), resident_bytes=cost.weight_bytes(GRAPH))
    with pytest.raises(DoesNotFitError):
        host.check_host(artifact, torch.device("cuda", 0))


def test_a_device_is_never_replaced_by_another(monkeypatch):
    install(monkeypatch, L20)
    assert host.select_device("cuda") == host.select_device("cuda:0") == torch.device("cuda", 0)
    with pytest.raises(UnavailableError, match="no cuda:1"):
        host.select_device("cuda:1")
    for name in ("gpu", "cuda:", "cuda:-1", "0", ""):
        with pytest.raises(InputError, match="must be cuda, cuda:N or cpu"):
            host.select_device(name)
