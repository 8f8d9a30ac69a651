"""The scales for an FP8 KV cache that a calibrated checkpoint stores beside its weights."""

import re
import struct
from collections.abc import Mapping

from adamk.checkpoint.files import Files
from adamk.checkpoint.tensors.headers import StoredTensor
from adamk.errors import InputError

# As compressed-tensors, ModelOpt and AutoFP8 name them.
_NAME = re.compile(r"(?:.*\.)?(\d+)\..*\b(k|v|kv)(?:_scale|_proj\.output_scale)")
_LAYOUTS = {"F16": "<e", "BF16": "<f", "F32": "<f", "F64": "<d"}
_SMALLEST, _LARGEST = 1e-30, 1e30


def cache_scales(layers: int, tensors: Mapping[str, StoredTensor], files: Files | None) -> list[list[float]]:
    """The keys' and the values', for each layer. Without one it is 1. Of one for each head, the largest serves all."""
    scales = {side: [1.0] * layers for side in "kv"}
    for name, tensor in tensors.items():
        if not (files and (match := _NAME.fullmatch(name)) and int(match[1]) < layers):
            continue
        numbers = _numbers(tensor, files)
        if not (numbers and all(_SMALLEST < number < _LARGEST for number in numbers)):
            raise InputError(
                f"{files.label}/{tensor.file} has no usable scale in '{name}': it must hold positive floating-point "
                "numbers. Calibrate the KV cache again, or leave model.cache_quantization out."
            )
        for side in match[2]:
            scales[side][int(match[1])] = max(numbers)
    return list(scales.values())


def _numbers(tensor: StoredTensor, files: Files) -> list[float]:
    if tensor.dtype not in _LAYOUTS or not tensor.size:
        return []
    content = files.content(tensor)
    if tensor.dtype == "BF16":  # The upper half of a float32.
        content = b"".join(bytes(2) + content[at : at + 2] for at in range(0, len(content), 2))
    return [number for (number,) in struct.iter_unpack(_LAYOUTS[tensor.dtype], content)]
