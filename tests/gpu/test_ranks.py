"""A process for each rank. One GPU is enough for NCCL's calls and for CUDA IPC; the rest needs two."""

import os
import pickle
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import adamk
from adamk.errors import CheckError
from adamk.measure.local import spec_of
from adamk.runtime.device.host import describe, select_device
from adamk.runtime.ranks.collectives import Collectives, host_store, join_store
from adamk.runtime.ranks.peers import export
from tests.ranks import built
from tests.ranks.samples import is_running

pytestmark = pytest.mark.gpu

WRITER = """
import pickle, sys, torch
from cuda.bindings import driver
from adamk.runtime.device.cuda import call
from adamk.runtime.ranks.peers import PeerMemory

memory = PeerMemory(torch.device("cuda", 0))
for number, exported in enumerate(pickle.load(sys.stdin.buffer), 1):
    call(driver.cuMemsetD32, memory.address(exported) + 4, number, 2)
memory.close()
"""


def test_another_process_writes_into_exported_tensors():
    tensors = [torch.zeros(size, dtype=torch.int32, device="cuda:0") for size in (4, 4, 8 << 20)]
    exported = list(map(export, tensors))
    assert any(it.offset for it in exported)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    subprocess.run(
        [sys.executable, "-c", WRITER], input=pickle.dumps(exported), env=environment, check=True, timeout=120
    )
    assert [tensor[:4].tolist() for tensor in tensors] == [[0, number, number, 0] for number in (1, 2, 3)]


def test_nccl_takes_every_call_in_a_group_of_one():
    store, before = host_store(), dict(os.environ)
    collectives = Collectives(join_store(store.port), 0, 1, torch.device("cuda", 0))
    x = torch.randn(3, 64, device="cuda:0").bfloat16()
    assert torch.equal(collectives.all_reduce(x), x) and torch.equal(collectives.all_gather(x), x)
    tokens = torch.arange(5, dtype=torch.int32, device="cuda:0")
    collectives.broadcast(tokens)
    assert tokens.tolist() == [0, 1, 2, 3, 4] and dict(os.environ) == before
    collectives.abort()


@pytest.fixture(scope="module", params=built.CONFIGS)
def artifact(request, tmp_path_factory):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    card = asdict(spec_of(describe(select_device("cuda:0"))))
    words = [f"gpu.{name}={value}" for name, value in card.items() if name != "count"]
    return built.build(tmp_path_factory.mktemp("ranks"), request.param, "batch.sizes=[1,2]", *words)


def test_verify_passes(artifact, capsys):
    built.check_verify(artifact, "cuda", capsys)


def test_the_service_repeats_its_samples(artifact):
    built.check_service(artifact, "cuda")


def test_a_rank_that_stalls_faults_the_step_and_one_that_dies_ends_the_engine(artifact):
    with adamk.load(artifact) as engine:
        wanted, (follower,) = engine.generate([1, 2, 3], 8, ignore_eos=True), engine.runner.group.followers.processes
        inputs = [torch.tensor(it, dtype=torch.int32, device="cuda:0") for it in ([1], [1], [[0]])]
        engine.runner.group.leader.runner.kernels[1].step(*inputs)  # No other rank joins it.
        with pytest.raises(CheckError, match=r"Rank 0 \(cuda:0\): The kernel gave up"):
            engine.runner.kernels[1].check()
        engine.runner.kernels[1].reset()
        assert engine.generate([1, 2, 3], 8, ignore_eos=True) == wanted

        os.kill(follower.pid, signal.SIGKILL)
        with pytest.raises(CheckError, match=r"rank 1 \(cuda:1\) was ended by signal 9"):
            engine.generate([1, 2, 3], 8)
    assert not is_running(follower.pid)
