import os
import struct
from importlib.metadata import version
from pathlib import Path

import pytest

from adamk.config.cards import SMEM_BYTES
from adamk.errors import InputError
from adamk.passes.codegen.build import compile_kernel
from adamk.passes.codegen.nvrtc import compile_cubin, compile_ptx, nvrtc_version
from adamk.passes.codegen.program import generate
from adamk.passes.helpers import build as helpers
from tests.graphs import decoder
from tests.passes.shapes import best, target

GOLDEN = Path(__file__).parent / "golden" / "tiny.cu"
GRAPH = decoder(head_dim=16, bias=True, head_norm=True, windows=[0, 8])
# Every choice is pinned, so that a new calibration leaves the golden file alone.
PIN = {
    "page_bytes": 8192, "pages": 4, "in_flight": 2, "prefetch_pages": 0, "pause_cycles": 800, "consumer_warps": 8,
    "loader_warps": 1, "arrangement": 0, "tile_rows": 8, "whole_tiles": 0, "counted": 0, "attention_heads": 2,
    "attention_splits": 2,
}  # fmt: skip


def program(card):
    wanted = target(GRAPH, card, context=64, pin=PIN, sms=2)
    return generate(GRAPH, [best(GRAPH, wanted)], wanted)


def test_the_generated_source_is_the_golden_one():
    """ADAMK_UPDATE_GOLDEN=1 rewrites it."""
    source = program("h100").source
    if os.environ.get("ADAMK_UPDATE_GOLDEN"):
        GOLDEN.write_text(source)
    assert source == GOLDEN.read_text()


def test_each_code_path_uses_its_own_copies():
    hopper, ada = (
        compile_ptx(generated.source, generated.headers, arch)
        for generated, arch in ((program("h100"), "sm_90"), (program("l20"), "sm_89"))
    )
    assert b"cp.async.bulk" in hopper
    assert b"cp.async.bulk" not in ada
    assert b"cp.async.cg" in ada


def undefined_functions(cubin):
    """From the ELF symbol table. The driver supplies these when it loads the cubin."""
    (start,), (size, count) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3A)
    sections = [struct.unpack_from("<4xI16xQQI", cubin, start + index * size) for index in range(count)]
    ((_, offset, length, link),) = (section for section in sections if section[0] == 2)
    names = cubin[sections[link][1] :]
    return {
        names[name : names.index(0, name)].decode()
        for name, kind, section in struct.iter_unpack("<IBxH16x", cubin[offset : offset + length])
        if kind & 15 == 2 and section == 0
    }


@pytest.mark.parametrize("capability", SMEM_BYTES)
def test_no_kernel_calls_into_the_driver_but_to_stop_a_failed_engine(capability):
    arch = "sm_" + capability.replace(".", "")
    megakernel, small = program("h100" if float(capability) >= 9 else "l20"), helpers.generate(GRAPH, 32)
    assert undefined_functions(compile_cubin(megakernel.source, megakernel.headers, arch).cubin) == set()
    # The plugins' step counters fail an assertion, as PyTorch's own kernels do.
    assert undefined_functions(compile_cubin(small.source, small.headers, arch).cubin) == {"__assertfail"}


def test_an_instruction_that_the_driver_emulates_fails_the_build():
    generated = program("h100")
    ptx = generated.headers["core/ptx.cuh"].replace('BULK_TARGET "shared::cta"', 'BULK_TARGET "shared::cluster"')
    with pytest.raises(RuntimeError, match=r"For sm_120, .* __cuda_syscall_cp_async_bulk_unicast"):
        compile_cubin(generated.source, {**generated.headers, "core/ptx.cuh": ptx}, "sm_120")


def test_only_the_ops_in_the_graph_are_included():
    plain = decoder()
    wanted = target(plain, pin=PIN | {"attention_splits": 1})
    headers = generate(plain, [best(plain, wanted)], wanted).headers.keys()
    assert program("h100").headers.keys() - headers == {"ops/join.cuh"}


def test_an_architecture_that_nvrtc_lacks_is_named():
    wanted = target(GRAPH, pin=PIN, compute_capability="9.9")
    with pytest.raises(InputError, match="cannot compile for sm_99"):
        compile_kernel(GRAPH, [best(GRAPH, wanted)], wanted)


def test_nvrtc_is_recorded_down_to_its_patch_release():
    assert nvrtc_version() == version("nvidia-cuda-nvrtc")
