"""Loads and launches a kernel through the CUDA driver, inside PyTorch's context and on its current stream."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver

from adamk.errors import CheckError


class Function:
    """A kernel whose one parameter is a struct of 64-bit fields."""

    def __init__(self, image: bytes, entry: str, device: torch.device, smem_bytes: int = 0) -> None:
        self._device = device
        self._smem_bytes = smem_bytes
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # makes PyTorch's context current on this thread
            (module,) = call(driver.cuModuleLoadData, image)
            weakref.finalize(self, driver.cuModuleUnload, module).atexit = False
            (self._handle,) = call(driver.cuModuleGetFunction, module, entry.encode())
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, self._handle, limit, smem_bytes)
            (self._context,) = call(driver.cuCtxGetCurrent)

    def resident_blocks(self, threads: int) -> int:
        """How many blocks the device holds at once."""
        occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        (each,) = self._in_context(occupancy, self._handle, threads, self._smem_bytes)
        return int(each * torch.cuda.get_device_properties(self._device).multi_processor_count)

    def launch(self, blocks: int, threads: int, arguments: Sequence[int], cooperative: bool = False) -> None:
        """A cooperative launch starts all blocks together, or fails."""
        struct = (ctypes.c_uint64 * len(arguments))(*arguments)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(struct))
        stream = driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        common = (self._handle, blocks, 1, 1, threads, 1, 1, self._smem_bytes, stream, ctypes.addressof(parameters))
        if cooperative:
            self._in_context(driver.cuLaunchCooperativeKernel, *common)
        else:
            self._in_context(driver.cuLaunchKernel, *common, 0)

    def _in_context(self, function: Any, *arguments: Any) -> list[Any]:
        # The calling thread may have another device's context, or none yet.
        call(driver.cuCtxPushCurrent, self._context)
        try:
            return call(function, *arguments)
        finally:
            driver.cuCtxPopCurrent()


def call(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CheckError(f"The CUDA driver refused {function.__name__}: {status.name}.")
    return list(results)
