"""A graph's number formats as torch types."""

import torch

from adamk.graph import Graph
from adamk.spec import DType


def torch_dtype(dtype: DType) -> torch.dtype:
    return {"fp16": torch.float16, "bf16": torch.bfloat16}[dtype]


def cache_dtype(graph: Graph, dtype: torch.dtype | None = None) -> torch.dtype:
    """`dtype` is the one to compute in, by default the graph's."""
    return torch.float8_e4m3fn if graph.caches_fp8 else dtype or torch_dtype(graph.dtype)


def tensor_types(graph: Graph, dtype: torch.dtype | None = None) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The type and the shape in which the runtime holds each tensor. `dtype` defaults to the graph's."""
    shapes, dtype = graph.tensors(), dtype or torch_dtype(graph.dtype)
    return {name: (it.stored_type(dtype), it.stored_shape(*shapes[name])) for name, it in graph.codecs().items()}
