"""Reads a checkpoint's tensors onto a device, piece by piece."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import torch
from torch import Tensor

from adamk.checkpoint.folder import Folder
from adamk.checkpoint.headers import TYPES, StoredTensor
from adamk.errors import InputError

# Each reader has one buffer, and together they are all the host memory that loading to a GPU takes.
_BUFFER_BYTES = 8 << 20
_MAX_READERS = 8


class Reader:
    """While one thread's piece crosses to the device, the others read theirs."""

    def __init__(self, folder: Folder, device: torch.device) -> None:
        self.folder = folder
        self.device = device
        self._threads = min(_MAX_READERS, os.cpu_count() or 1)
        self._buffers: SimpleQueue[Tensor] = SimpleQueue()
        with torch.inference_mode(False):  # The caller's mode does not reach the threads, which must write here.
            for _ in range(self._threads):
                self._buffers.put(torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda"))

    def read(self, stored: Sequence[StoredTensor], dtype: torch.dtype | None = None) -> list[Tensor]:
        """Without `dtype`, each in the type that it is stored in."""
        with torch.inference_mode(False):
            tensors = [torch.empty(it.shape, dtype=dtype or _stored_type(it), device=self.device) for it in stored]
        self._fill(stored, tensors)
        return tensors

    def read_stacks(self, stacks: Sequence[Sequence[StoredTensor]], dtype: torch.dtype) -> list[Tensor]:
        """Each expert's matrix goes straight to its place."""
        with torch.inference_mode(False):
            tensors = [torch.empty((len(it), *it[0].shape), dtype=dtype, device=self.device) for it in stacks]
            places = [place for tensor in tensors for place in tensor]
        self._fill([matrix for stack in stacks for matrix in stack], places)
        return tensors

    def _fill(self, stored: Sequence[StoredTensor], tensors: Sequence[Tensor]) -> None:
        jobs = [job for pair in zip(stored, tensors, strict=True) for job in _pieces(*pair)]
        jobs.sort(key=lambda job: (job[0].file, job[0].offset))
        self._wait()
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(lambda job: self._read_piece(*job), jobs))
        self._wait()

    def _wait(self) -> None:
        """The threads write on the default stream, and the caller may work on another."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _read_piece(self, piece: StoredTensor, target: Tensor) -> None:
        buffer = self._buffers.get()
        try:
            content = buffer[: piece.size]
            with self.folder.open(piece.file) as stream:
                stream.seek(piece.offset)
                if stream.readinto(content.numpy().data) != piece.size:
                    path = self.folder.path / piece.file
                    raise InputError(f"{path} was cut short while it was read. Try again once it is whole.")
            values = content.view(_stored_type(piece))
            # Another type is converted on the device. Either copy returns only when the buffer is free again.
            target.copy_(values if values.dtype == target.dtype else values.to(target.device))
        finally:
            self._buffers.put(buffer)


def _stored_type(stored: StoredTensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, TYPES[stored.dtype][0])
    return dtype


def _pieces(stored: StoredTensor, target: Tensor) -> Iterator[tuple[StoredTensor, Tensor]]:
    _, value_bytes = TYPES[stored.dtype]
    for number, part in enumerate(torch.split(target.view(-1), _BUFFER_BYTES // value_bytes)):
        offset = stored.offset + number * _BUFFER_BYTES
        yield replace(stored, shape=(len(part),), offset=offset, size=len(part) * value_bytes), part
