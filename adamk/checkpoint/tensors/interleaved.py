"""Experts with biases, as gpt-oss's are stored: gate and up take turns in one tensor, and so do their biases.

In 16 bits a tensor is `[experts, in, out]`. In MXFP4 it is `[experts, out, in / 32, 16]` bytes of codes, and a byte
for each 16 of those as their scale. Capture accepts biased experts in no other layout.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from adamk.checkpoint.tensors.headers import TYPES, StoredTensor, StridedTensor
from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.codecs import MXFP4
from adamk.graph.ops import ExpertProduct

T = TypeVar("T")
_View = tuple[tuple[int, ...], tuple[int, ...], int]
"""A shape, its strides and the first value's place."""

FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""The matrices that make up each expert of a fused tensor."""
_NAME = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(|_bias|_blocks|_scales)")
_GROUP_BYTES = MXFP4.group * MXFP4.bits // 8


def biased_stacks(graph: Graph) -> dict[str, tuple[int, ...]]:
    """Their shapes, by name."""
    ops = ((op, layer) for op, layer in graph.layer_ops() if op.is_a(ExpertProduct) and op.weights[1:])
    return {op.weights[0].in_layer(layer): op.weights[0].shape for op, layer in ops}


def deinterleaved(graph: Graph, tensors: Mapping[str, T], label: str) -> dict[str, T]:
    """With a view for each expert's matrix, and for each stack's biases. They are stored tensors, or torch's."""
    found, stacks = dict(tensors), biased_stacks(graph)
    for name, tensor in tensors.items() if stacks else ():
        if not (fused := _NAME.fullmatch(name)):
            continue
        stem, matrix, suffix = fused.groups()
        if stack := stacks.get(f"{stem}.{FUSED[matrix][0]}.weight"):
            _check(name, tensor, _stored_shape(stack, len(FUSED[matrix]), suffix), label)
            whole = tensor if isinstance(tensor, StoredTensor) else tensor.flatten()  # type: ignore[attr-defined]
            apart = {f"{stem}.{own}": _viewed(whole, view) for own, view in _views(stack, FUSED[matrix], suffix)}
            if twice := apart.keys() & found.keys():
                raise InputError(f"{label} holds '{min(twice)}' twice, once in '{name}'. Keep one form of the experts.")
            del found[name]
            found.update(apart)
    return found


def _stored_shape(stack: tuple[int, ...], parts: int, suffix: str) -> list[int]:
    experts, rows, columns = stack
    groups = MXFP4.groups(columns)
    inner = {"_bias": [], "_blocks": [groups, _GROUP_BYTES], "_scales": [groups]}
    return [experts, parts * rows, *inner[suffix]] if suffix else [experts, columns, parts * rows]


def _check(name: str, tensor: Any, needed: list[int], label: str) -> None:
    if list(tensor.shape) != needed:
        raise InputError(
            f"{label} has '{name}' in the shape {list(tensor.shape)}, but the model needs {needed}. "
            "Use the weights and the config.json of one and the same model."
        )
    if isinstance(tensor, StoredTensor) and tensor.dtype not in TYPES:
        raise InputError(
            f"{label} stores '{name}' as {tensor.dtype}, which adamk does not read. Use the published files."
        )


def _views(stack: tuple[int, ...], parts: tuple[str, ...], suffix: str) -> Iterator[tuple[str, _View]]:
    (experts, rows, columns), count = stack, len(parts)
    width = {"_blocks": MXFP4.groups(columns) * _GROUP_BYTES, "_scales": MXFP4.groups(columns)}.get(suffix, columns)
    row_stride, column_stride = (width, 1) if suffix else (1, count * rows)
    for number, part in enumerate(parts):
        if suffix == "_bias":
            yield f"{part}.bias", ((experts, rows), (count * rows, count), number)
            continue
        for expert in range(experts):
            first = expert * count * rows * width + number * row_stride
            name = f"{expert}.{part}.weight{'_scale' * (suffix == '_scales')}"
            yield name, ((rows, width), (count * row_stride, column_stride), first)


def _viewed(tensor: Any, view: _View) -> Any:
    if isinstance(tensor, StoredTensor):
        return StridedTensor.of(tensor, *view)
    shape, strides, first = view
    return tensor[first:].as_strided(shape, strides)
