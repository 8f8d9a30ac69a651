"""How fast the device's memory can be read, measured rather than taken from a datasheet."""

from importlib.resources import files

import torch

from adamk.measure.timing import median_ms
from adamk.passes.codegen.nvrtc import compile_cubin
from adamk.runtime.device.driver import Function

_THREADS, _LOADS, _LOAD_BYTES = 256, 8, 16
_BLOCK_BYTES = _THREADS * _LOADS * _LOAD_BYTES

# Far more than the last cache holds, and on a GPU long enough to hide a launch's ramp and tail.
_GPU_BUFFER_BYTES, _CPU_BUFFER_BYTES = 8 << 30, 256 << 20


def read_bytes_per_ms(device: torch.device) -> float:
    if device.type != "cuda":
        data = torch.ones(_CPU_BUFFER_BYTES // 4)
        return data.nbytes / median_ms(data.sum, device)
    major, minor = torch.cuda.get_device_capability(device)
    kernel = Function(compile_reader(f"sm_{major}{minor}"), "read_all", device)
    blocks = min(_GPU_BUFFER_BYTES, torch.cuda.mem_get_info(device)[0] // 2) // _BLOCK_BYTES
    # Random, because zeros cost less power and can be read faster than weights.
    data = torch.randn(blocks * _BLOCK_BYTES // 4, dtype=torch.float32, device=device)
    sink = torch.zeros(1, dtype=torch.int32, device=device)
    return data.nbytes / median_ms(lambda: kernel.launch(blocks, _THREADS, [data.data_ptr(), sink.data_ptr()]), device)


def compile_reader(arch: str) -> bytes:
    source = files("adamk.bench").joinpath("read.cu").read_text(encoding="utf-8")
    return compile_cubin(f"constexpr int LOADS = {_LOADS};\n{source}", {}, arch).cubin
