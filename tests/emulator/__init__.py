"""Runs generated kernels on the CPU: the real source and headers, with a host version of ptx.cuh."""

import atexit
import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from itertools import chain, count
from pathlib import Path

import numpy as np
import pytest

from adamk.runtime.device.megakernel import Megakernel

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-Og", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-w"]


@cache
def _precompiled():
    """A folder with machine.h, whose standard headers would take a third of each compile. It goes with the process."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    shutil.copy(HERE / "machine.h", folder.name)
    subprocess.run(["g++", *FLAGS, "-x", "c++-header", "machine.h"], cwd=folder.name, check=True)
    return folder.name


def compile_for_host(program):
    if not shutil.which("g++"):
        pytest.skip("the kernel emulator needs g++")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for header, text in program.headers.items():
            (folder / header).parent.mkdir(exist_ok=True)
            (folder / header).write_text(text)
        shutil.copy(HERE / "ptx.cuh", folder / "core")
        (folder / "decode.cpp").write_text(program.source)
        machine = "-I.", "-I", _precompiled(), "-include", "machine.h"
        subprocess.run(["g++", *FLAGS, *machine, "-shared", "decode.cpp", "-o", "decode.so"], cwd=folder, check=True)
        return ctypes.CDLL(str(folder / "decode.so"))


class EmulatedLauncher:
    def __init__(self, library, smem_bytes):
        self._library, self._smem_bytes, self._seeds = library, smem_bytes, count()
        self._queued, self.ranks = [], 1

    def resident_blocks(self, threads):
        return 1024

    def launch(self, blocks, threads, arguments, cooperative=False):
        """Waits, as a card's queue does, until every rank's launch is there."""
        self._queued.append(arguments)
        if len(self._queued) == self.ranks:
            structs = (ctypes.c_uint64 * (self.ranks * len(arguments)))(*chain(*self._queued))
            self._queued.clear()
            self._library.launch(structs, blocks, threads, self._smem_bytes, next(self._seeds), self.ranks)

    def log(self, tensors, run):
        """Rows of address, SM, phase and whether it writes, for what `run` does to the tensors' storage."""
        storages = {(it.untyped_storage().data_ptr(), it.untyped_storage().nbytes()) for it in tensors}
        bounds = [bound for start, size in storages for bound in (start, start + size)]
        self._library.watch((ctypes.c_int64 * len(bounds))(*bounds), len(storages))
        run()
        count = ctypes.c_int64()
        self._library.logged.restype = ctypes.POINTER(ctypes.c_int64)
        rows = np.ctypeslib.as_array(self._library.logged(ctypes.byref(count)), (count.value, 4)).copy()
        self._library.watch(None, 0)
        return rows


class EmulatedKernel(Megakernel):
    """Takes `compile_for_host`'s result in place of a cubin. Every launch has another interleaving."""

    def _load(self, cubin):
        return EmulatedLauncher(cubin, self.info.smem_bytes)


def run_together(kernels):
    """The kernels' launches then run as the ranks of one."""
    launcher = kernels[0]._launcher
    launcher.ranks = len(kernels)
    for kernel in kernels:
        kernel._launcher = launcher
