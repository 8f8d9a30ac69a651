"""A graph's weights on a device: from a checkpoint, from the caller's tensors, or made up."""

import os
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import torch
from torch import Tensor

from adamk.artifact.graph import PACKED_COPY, Graph
from adamk.checkpoint.accounting import find_tensors
from adamk.checkpoint.files import some
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.headers import FLOATS, StoredTensor
from adamk.errors import InputError
from adamk.runtime.binding import COPY_ALIGNMENT
from adamk.runtime.dtypes import torch_dtype
from adamk.runtime.quantising import quantise_packed

# Each reader has one buffer, and together they are all the host memory that loading to a GPU takes.
_BUFFER_BYTES = 8 << 20
_MAX_READERS = 8
_DENSE = torch.contiguous_format


def random_weights(graph: Graph, device: torch.device | str, seed: int = 0) -> dict[str, Tensor]:
    """Weights that keep activations and logits of order 1. They repeat for a seed on one kind of device.

    A packed matrix is the 16-bit one of the same seed, quantised.
    """
    spreads = {}  # The mean and the standard deviation.
    for op, layer in graph.unrolled():
        for weight in op.weights:
            if op.kind == "rms_norm":
                spread = 1.0, 0.1
            elif op.kind == "embedding":
                spread = 0.0, 1.0
            else:
                spread = 0.0, weight.shape[1] ** -0.5 if len(weight.shape) == 2 else 0.1
            # A tied table ends up with the head's scale. At 1, its logit for the input token would dwarf all others.
            spreads[weight.in_layer(layer).removesuffix(PACKED_COPY)] = spread

    generator = torch.Generator(device)
    formats, orders = graph.formats(), graph.orders()

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        source = name.removesuffix(PACKED_COPY)
        generator.manual_seed(zlib.crc32(f"{seed} {source}".encode()))
        if name in orders:
            return torch.randperm(shape[0], generator=generator, dtype=torch.int32, device=device)
        tensor = torch.empty(shape, dtype=torch_dtype(graph.dtype), device=device)
        tensor.normal_(*spreads[source], generator=generator)
        return quantise_packed(tensor, formats[name]) if name in formats else tensor

    return {name: draw(name, shape) for name, shape in graph.tensors().items()}


def load_weights(
    folder: str | Path, graph: Graph, device: torch.device | str, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Checks a checkpoint folder against the graph, and reads it. `dtype` defaults to the graph's."""
    files = Folder(Path(folder))
    return stream_weights(files, find_tensors(graph, files), torch.device(device), dtype or torch_dtype(graph.dtype))


def stream_weights(
    folder: Folder, stored: Mapping[str, StoredTensor], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Reads the tensors piece by piece. While one reader's piece crosses to the device, the others read theirs."""
    readers = min(_MAX_READERS, os.cpu_count() or 1)
    buffers: SimpleQueue[Tensor] = SimpleQueue()
    with torch.inference_mode(False):  # The caller's mode does not reach the readers, who could not write otherwise.
        weights = {name: torch.empty(tensor.shape, dtype=dtype, device=device) for name, tensor in stored.items()}
        for _ in range(readers):
            buffers.put(torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda"))

    def read(job: tuple[StoredTensor, Tensor]) -> None:
        buffer = buffers.get()
        try:
            _read_piece(folder, *job, buffer)
        finally:
            buffers.put(buffer)

    jobs = [job for name, tensor in stored.items() for job in _pieces(tensor, weights[name])]
    jobs.sort(key=lambda job: (job[0].file, job[0].offset))
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read, jobs))
    return weights


def adopt_weights(given: Mapping[str, Tensor], graph: Graph, device: torch.device) -> dict[str, Tensor]:
    """The caller's tensors, copied only where device, type or layout demand it. On a CPU, float32 stays float32."""
    needed = graph.tensors()
    if others := [name for name, tensor in given.items() if not isinstance(tensor, Tensor) or tensor.is_meta]:
        raise InputError(f"The given weights must be torch tensors that hold values, and {some(others)} is not one.")
    if missing := [name for name in needed if name not in given]:
        raise InputError(f"The given weights lack the tensor {some(missing)}.")
    for name, shape in needed.items():
        if tuple(given[name].shape) != shape or not given[name].is_floating_point():
            raise InputError(
                f"The given tensor '{name}' is {given[name].dtype} {list(given[name].shape)}, "
                f"but the model needs floating-point numbers in the shape {list(shape)}."
            )
    table = given[graph.prologue[0].weights[0].name]
    # A tied model's state_dict lists the table a second time, as the head.
    if extra := sorted(name for name in given.keys() - needed.keys() if not _same(given[name], table)):
        raise InputError(f"The given weights hold the tensor {some(extra)}, which the model does not use.")

    exact = device.type == "cpu" and all(given[name].dtype == torch.float32 for name in needed)
    dtype = torch.float32 if exact else torch_dtype(graph.dtype)
    return {
        name: given[name].detach().to(device, dtype, copy=not usable(given[name], device, dtype), memory_format=_DENSE)
        for name in needed
    }


def usable(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a weight serves as it is. One cut from a flat buffer, as FSDP's are, may start anywhere."""
    aligned = tensor.data_ptr() % COPY_ALIGNMENT == 0
    return (tensor.device, tensor.dtype) == (device, dtype) and tensor.is_contiguous() and aligned


def _same(one: Tensor, other: Tensor) -> bool:
    return (one.device, one.dtype) == (other.device, other.dtype) and torch.equal(one, other)


def _pieces(stored: StoredTensor, target: Tensor) -> Iterator[tuple[StoredTensor, Tensor]]:
    _, value_bytes = FLOATS[stored.dtype]
    for number, part in enumerate(torch.split(target.view(-1), _BUFFER_BYTES // value_bytes)):
        offset = stored.offset + number * _BUFFER_BYTES
        yield replace(stored, shape=(len(part),), offset=offset, size=len(part) * value_bytes), part


def _read_piece(folder: Folder, piece: StoredTensor, target: Tensor, buffer: Tensor) -> None:
    content = buffer[: piece.size]
    with folder.open(piece.file) as stream:
        stream.seek(piece.offset)
        if stream.readinto(content.numpy().data) != piece.size:
            raise InputError(f"{folder.path / piece.file} was cut short while it was read. Try again once it is whole.")
    values = content.view(getattr(torch, FLOATS[piece.dtype][0]))
    # Another type is converted on the device. Either copy returns only when the buffer is free again.
    target.copy_(values if values.dtype == target.dtype else values.to(target.device))
