"""The scales for an FP8 KV cache that a calibrated checkpoint stores beside its weights."""

import re
from collections.abc import Mapping

import numpy as np

from adamk.checkpoint.files import Files
from adamk.checkpoint.headers import FLOATS, StoredTensor
from adamk.errors import InputError

# As compressed-tensors, ModelOpt and AutoFP8 name them.
_NAME = re.compile(r"(?:.*\.)?(\d+)\..*\b(k|v|kv)(?:_scale|_proj\.output_scale)")
_SMALLEST, _LARGEST = 1e-30, 1e30


def cache_scales(layers: int, tensors: Mapping[str, StoredTensor], files: Files | None) -> list[list[float]]:
    """The keys' and the values', for each layer. Without one it is 1. Of one for each head, the largest serves all."""
    scales = {side: [1.0] * layers for side in "kv"}
    for name, tensor in tensors.items():
        if not (files and (match := _NAME.fullmatch(name)) and int(match[1]) < layers):
            continue
        numbers = _numbers(tensor, files)
        if not (numbers.size and numbers.min() > _SMALLEST and numbers.max() < _LARGEST):
            raise InputError(
                f"{files.label}/{tensor.file} has no usable scale in '{name}': it must hold positive floating-point "
                "numbers. Calibrate the KV cache again, or leave model.cache_quantization out."
            )
        for side in match[2]:
            scales[side][int(match[1])] = float(numbers.max())
    return list(scales.values())


def _numbers(tensor: StoredTensor, files: Files) -> np.ndarray:
    if tensor.dtype not in FLOATS or not tensor.size:
        return np.empty(0)
    content = files.content(tensor)
    if tensor.dtype == "BF16":
        return np.asarray(np.frombuffer(content, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(content, f"<f{FLOATS[tensor.dtype][1]}").astype("<f4")
