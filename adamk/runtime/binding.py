"""Turns tensors into a kernel's addresses and strides. The kernel trusts them, so all it assumes is checked here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from adamk.artifact.graph import Graph
from adamk.artifact.kernel import KernelInfo, cache_pointer_names
from adamk.errors import InputError
from adamk.runtime.dtypes import tensor_types, torch_dtype

COPY_ALIGNMENT = 16


@dataclass(frozen=True)
class Binding:
    pointers: Tensor
    page_stride: int
    head_stride: int
    token_stride: int
    tensors: tuple[Tensor, ...]
    """Held so that the addresses stay valid."""


def bind(
    info: KernelInfo, graph: Graph, weights: Mapping[str, Tensor], keys: Sequence[Tensor], values: Sequence[Tensor]
) -> Binding:
    if len(keys) != graph.layers or len(values) != graph.layers:
        raise InputError(f"The KV pool has {len(keys)} layers, and the model {graph.layers}.")
    first, attrs = keys[0], graph.attention.attrs
    pool_shape = (len(first), attrs["kv_heads"], info.page_tokens, attrs["head_dim"])
    tensors: dict[str, Tensor] = {}
    for name, (dtype, shape) in tensor_types(graph).items():
        if name not in weights:
            raise InputError(f"The weights lack {name}.")
        tensors[name] = _checked(name, weights[name], shape, dtype, first.device)
        if not weights[name].is_contiguous():
            raise InputError(f"{name} is not contiguous.")
    for layer, pools in enumerate(zip(keys, values, strict=True)):
        for name, pool in zip(cache_pointer_names(layer), pools, strict=True):
            tensors[name] = _checked(name, pool, pool_shape, torch_dtype(graph.dtype), first.device)
            if pool.stride() != first.stride():
                raise InputError(f"{name} has strides {pool.stride()}, and the first layer's keys {first.stride()}.")
    *strides, last = (stride * first.element_size() for stride in first.stride())
    if last != first.element_size() or any(stride % COPY_ALIGNMENT for stride in strides):
        raise InputError(f"The KV pool's strides are {first.stride()}: each head must be one aligned run of memory.")
    held = tuple(tensors[name] for name in info.pointers)
    pointers = torch.tensor([tensor.data_ptr() for tensor in held], dtype=torch.int64, device=first.device)
    page_stride, head_stride, token_stride = strides
    return Binding(pointers, page_stride, head_stride, token_stride, held)


def check_inputs(info: KernelInfo, device: torch.device, tokens: Tensor, lengths: Tensor, tables: Tensor) -> None:
    """Only what the host can see without waiting for the device. The kernel checks lengths and token ids."""
    for name, tensor, axes in (("tokens", tokens, 1), ("lengths", lengths, 1), ("tables", tables, 2)):
        if tensor.dtype != torch.int32 or tensor.device != device or tensor.dim() != axes:
            raise InputError(f"{name} must be int32 on {device}, with {axes} axes.")
        if tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
            raise InputError(f"{name} must be contiguous along its last axis.")
        if not len(tensor) == len(tokens) <= info.batch:
            raise InputError(f"{name} has {len(tensor)} rows, tokens {len(tokens)}, and the kernel {info.batch}.")


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if (tuple(tensor.shape), tensor.dtype, tensor.device) != (shape, dtype, device):
        raise InputError(
            f"{name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}; "
            f"the kernel needs {dtype} {list(shape)} on {device}."
        )
    if tensor.data_ptr() % COPY_ALIGNMENT:
        raise InputError(f"{name} does not start on a {COPY_ALIGNMENT}-byte boundary.")
    return tensor
