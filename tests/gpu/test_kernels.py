"""The kernel's own cases on a real card: odd shapes, page edges, poisoned pages, faults, graph replay."""

import os
import shutil
import subprocess
import sys
from random import Random

import pytest
import torch

from tests.graphs import decoder, packed
from tests.kernels import contract
from tests.kernels.cases import CASES, INT4
from tests.kernels.rig import Rig

pytestmark = pytest.mark.gpu
PATHS = ("bulk", "cp.async")


@pytest.mark.parametrize("sms", [None, 3])
@pytest.mark.parametrize("case", CASES)
def test_logits_tokens_and_cache_match_float32(case, sms):
    graph, options, steps = CASES[case]
    rig = Rig(graph, "cuda", **{**options, "sms": sms and options.get("sms", sms)})
    for seed, lengths in enumerate(steps):
        rig.assert_matches(lengths, seed)


@pytest.fixture(scope="module", params=contract.RIGS)
def rig(request):
    graph, options = contract.RIGS[request.param]
    return Rig(graph, "cuda", **options)


@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(rig, check):
    check(rig)


@pytest.mark.parametrize("code_path", PATHS)
@pytest.mark.parametrize("flaw", contract.STALLS)
def test_a_stall_ends_in_an_error_that_names_the_wait(flaw, code_path):
    contract.assert_stall_is_named(flaw, "cuda", code_path, timeout_us=50_000)


@pytest.mark.parametrize("form", [None, INT4])
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("code_path", PATHS)
def test_thousands_of_replayed_steps_repeat_bit_for_bit(code_path, batch, form):
    """A stale read hides inside any tolerance; only exact comparison finds it. Tags wrap many times here."""
    graph = decoder(1024, 3072, 16, 8, 128, layers=4, vocabulary=32001, head_norm=True)
    graph = packed(graph, form, ordered=form is not None and code_path == "bulk")
    rig = Rig(graph, "cuda", batch, max_context=2100, code_path=code_path)
    start = [1 + 7 * row for row in range(batch)]
    rig.assert_matches([2100 - 263 * row for row in range(batch)])
    tokens, lengths, tables = rig.inputs([5] * batch, start)
    replay = torch.cuda.CUDAGraph()
    with torch.cuda.graph(replay):
        rig.kernel.step(tokens, lengths, tables, advance=True)

    def decode(step):
        rig.fill(start)
        tokens.fill_(5)
        lengths.copy_(torch.tensor(start))
        checksums = []
        for _ in range(2000):
            step()
            checksums.append(rig.kernel.logits.view(torch.int32).sum())
        rig.kernel.check()
        assert lengths.tolist() == [length + 2000 for length in start]
        return torch.stack(checksums).tolist()

    launched = decode(lambda: rig.kernel.step(tokens, lengths, tables, advance=True))
    assert len(set(launched)) > 1900
    assert decode(replay.replay) == launched


@pytest.mark.parametrize("pin", [{"direct": 0}, {"direct": 1}, {"bulk_inputs": 1}], ids=str)
def test_a_page_is_never_refilled_under_its_readers(pin):
    """The prefetcher makes refills quick, and gathering 16 long rows makes reads of shared memory slow.

    Without the loaders' fence, about one step in a hundred of such a kernel had other bits on an H100.
    """
    graph = packed(decoder(2048, 6144, 16, 8, 128, layers=28, vocabulary=2001, head_norm=True), INT4)
    assert_steps_repeat(Rig(graph, "cuda", 16, max_context=512, prefetch_pages=8, **pin))


def test_warpgroups_never_read_a_frame_early_or_late():
    graph = decoder(2048, 6144, 16, 8, 128, layers=8, vocabulary=2001, head_norm=True)
    assert_steps_repeat(Rig(graph, "cuda", 64, max_context=512, prefetch_pages=8, consumer_warps=8))


def assert_steps_repeat(rig):
    for pool in rig.pools(rig.cache):
        pool.normal_()
    inputs, checksums = rig.inputs(list(range(rig.batch)), [512] * rig.batch), []
    for _ in range(2000):
        rig.kernel.step(*inputs)
        checksums.append(rig.kernel.logits.view(torch.int32).sum())
    rig.kernel.check()
    assert rig.kernel.logits.isfinite().all()
    assert len(torch.stack(checksums).unique()) == 1


@pytest.mark.parametrize(("counted", "direct"), [(0, 0), (1, 0), (0, 1)])
def test_100_000_steps_with_rows_joining_and_leaving_do_not_drift(counted, direct):
    """A request's logits depend on its first token and its age alone: not on its row, its neighbours or the hour."""
    rows, burst, oldest = 5, 50, 200
    graph = decoder(512, 1024, 8, 2, 64, vocabulary=2001)
    rig = Rig(graph, "cuda", rows, max_context=oldest + 1, counted=counted, direct=direct, attention_splits=2)
    rig.fill([0] * rows)
    tokens, lengths, tables = rig.inputs([0] * rows, [0] * rows)
    replay = torch.cuda.CUDAGraph()
    with torch.cuda.graph(replay):
        for _ in range(burst):
            rig.kernel.step(tokens, lengths, tables, advance=True)
    random, requests, first_seen, compared = Random(0), [None] * rows, {}, 0
    for _ in range(100_000 // burst):
        for row, request in enumerate(requests):
            if request is None and random.random() < 0.5:
                requests[row] = (random.randrange(8), 0)
                tokens[row], lengths[row] = requests[row][0], 1
            elif request and (request[1] == oldest or random.random() < 0.2):
                requests[row], lengths[row] = None, 0
        replay.replay()
        checksums = rig.kernel.logits.view(torch.int32).sum(1).tolist()
        for row, request in enumerate(requests):
            if request:
                requests[row] = request = (request[0], request[1] + burst)
                assert first_seen.setdefault(request, checksums[row]) == checksums[row]
                compared += 1
    rig.kernel.check()
    assert len(set(first_seen.values())) == 8 * oldest // burst
    assert compared > 3000


@pytest.mark.parametrize("code_path", PATHS)
def test_memcheck_is_clean(code_path):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not on the PATH")
    command = [sanitizer, "--tool=memcheck", "--error-exitcode=9", "--padding=256", "--kernel-name=kne=decode"]
    # CUDA's bindings look up entry points that older drivers lack. Every call that adamk makes checks its own result.
    command.append("--report-api-errors=no")
    # Without PyTorch's pooling, every tensor is an allocation whose bounds the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(
        [*command, sys.executable, "-m", "tests.gpu.small_step", code_path],
        capture_output=True, text=True, env=environment, timeout=240,
    )  # fmt: skip
    assert result.returncode == 0, result.stdout + result.stderr
    assert "matched" in result.stdout
    assert "ERROR SUMMARY: 0 errors" in result.stdout
