"""CUDA source to machine code, with no GPU, driver or toolkit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import nvrtc

from adamk.errors import InputError, UnavailableError

# Nothing here may depend on the machine: -lineinfo, for one, puts the working folder into the cubin.
_OPTIONS = ("--std=c++20", "--ptxas-options=-v", "--no-source-include")


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    registers: int
    """For each thread."""
    local_bytes: int
    """The stack frame, spilled registers included."""


@cache
def nvrtc_version() -> str:
    """Such as 13.0.88. The API leaves out the last part, though a patch release can change the machine code."""
    release = _release()
    arch = f"sm_{max(_call(nvrtc.nvrtcGetSupportedArchs)[0])}"
    exact = re.search(rb", V(\d+\.\d+\.\d+)", compile_ptx("", {}, arch))
    return exact[1].decode() if exact else release


def _release() -> str:
    try:
        major, minor = _call(nvrtc.nvrtcVersion)
    except RuntimeError as error:
        raise UnavailableError(f"NVRTC did not load: install the nvidia-cuda-nvrtc package. ({error})") from error
    return f"{major}.{minor}"


def compile_cubin(source: str, headers: Mapping[str, str], arch: str, thrifty: bool = False) -> Compiled:
    """`arch` is a real architecture, such as `sm_89`. `thrifty` leaves out optimisations that cost registers."""
    options = ["--ptxas-options=--register-usage-level=0"] * thrifty
    cubin, log = _compile(source, headers, arch, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, *options)
    if emulated := re.search(rb"__cuda_syscall\w*", cubin):
        raise RuntimeError(
            f"For {arch}, NVRTC {nvrtc_version()} turned an instruction into a call of {emulated[0].decode()}. "
            "The driver would reserve gigabytes of the GPU's memory for that call's stack."
        )
    registers, local_bytes = (
        max(map(int, re.findall(pattern, log))) for pattern in (r"Used (\d+) registers", r"(\d+) bytes stack frame")
    )
    return Compiled(cubin, registers, local_bytes)


def compile_ptx(source: str, headers: Mapping[str, str], arch: str) -> bytes:
    """PTX, which the driver compiles for any later card: the way to run one card's code on another."""
    virtual = arch.replace("sm_", "compute_")
    return _compile(source, headers, virtual, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)[0]


def _compile(
    source: str, headers: Mapping[str, str], arch: str, get_size: Any, get: Any, *extra: str
) -> tuple[bytes, str]:
    version = _release()
    if int(arch.split("_")[1].removesuffix("a")) not in _call(nvrtc.nvrtcGetSupportedArchs)[0]:
        raise InputError(f"NVRTC {version} cannot compile for {arch}: check gpu.compute_capability, or upgrade NVRTC.")
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    (program,) = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"decode.cu", len(names), texts, names)
    try:
        # Where a driver is installed, a hit in its compile cache would skip ptxas and leave the log empty.
        uncached = ("--no-cache",) if tuple(map(int, version.split("."))) >= (12, 9) else ()
        options = [option.encode() for option in (f"--gpu-architecture={arch}", *_OPTIONS, *extra, *uncached)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC {version} rejected the source for {arch}:\n{log}")
        return _read(program, get_size, get), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_call(get_size, program)[0])
    _call(get, program, buffer)
    return bytes(buffer)


def _call(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return list(results)
