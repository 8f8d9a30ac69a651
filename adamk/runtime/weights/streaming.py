"""Loads a checkpoint's tensors as a graph wants them: converted, quantised, repacked and reordered on the device."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from adamk.checkpoint.folder import Folder
from adamk.checkpoint.quantisation.matrices import StoredMatrix, StoredStack, unpacked_on_loading
from adamk.checkpoint.tensors.accounting import Stored, plain_experts
from adamk.checkpoint.tensors.headers import TYPES, StoredTensor, StridedTensor
from adamk.checkpoint.tensors.lora import AdaptedTensor
from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.codecs import WeightFormat
from adamk.graph.codecs.packing import pack, row_pieces, unpack
from adamk.graph.quantised import orderings
from adamk.runtime.weights.converting import quantise, repack
from adamk.runtime.weights.dtypes import tensor_types
from adamk.runtime.weights.merging import merge

# Stored bytes that wait on the device to be packed, or one matrix if that is more. A GPU's keep all readers busy.
_WAITING_BYTES = {"cuda": 128 << 20, "cpu": 8 << 20}
# Each reader has one buffer, and together they are all the host memory that loading to a GPU takes.
_BUFFER_BYTES = 8 << 20
_MAX_READERS = 8


@dataclass(frozen=True)
class _Job:
    parts: Mapping[str, StoredTensor]
    finish: Callable[[Mapping[str, Tensor]], None]


def stream_weights(
    folder: Folder,
    stored: Mapping[str, Stored],
    graph: Graph,
    device: torch.device,
    dtype: torch.dtype,
    names: Collection[str] | None = None,
) -> dict[str, Tensor]:
    """`stored` is from `find_tensors`. It gives all the graph's tensors, or those in `names`."""
    reader, formats = Reader(folder, device), graph.formats()
    wanted = [name for name in graph.tensors() if names is None or name in names]
    weights, columns = _orders(reader, stored, graph)

    plain = {name: it for name in wanted if name not in formats and isinstance(it := stored.get(name), StoredTensor)}
    types = tensor_types(graph, dtype)
    for wanted_type in {types[name][0] for name in plain}:
        alike = {name: it for name, it in plain.items() if types[name][0] == wanted_type}
        weights |= zip(alike, reader.read(list(alike.values()), wanted_type), strict=True)
    for name in plain.keys() & columns.keys():
        weights[name] = weights[name].index_select(-1, columns[name])

    if stacks := {name: own for name in wanted if name not in formats and (own := plain_experts(stored.get(name)))}:
        weights |= zip(stacks, reader.read_stacks(list(stacks.values()), dtype), strict=True)

    def keep(name: str, matrix: StoredMatrix, parts: Mapping[str, Tensor]) -> None:
        weights[name] = repack(matrix, parts, formats[name], columns.get(name), folder.label)

    def fill(place: Tensor, form: WeightFormat, matrix: StoredMatrix, parts: Mapping[str, Tensor]) -> None:
        place.copy_(repack(matrix, parts, form, None, folder.label))

    def widen(name: str, matrix: StoredMatrix, parts: Mapping[str, Tensor]) -> None:
        order = columns.get(name)
        values = unpack(repack(matrix, parts, matrix.form, order, folder.label), matrix.form, matrix.shape, dtype)
        weights[name] = values if order is None else values.index_select(1, order.argsort())

    packed = ((name, it) for name in wanted if name not in formats and isinstance(it := stored.get(name), StoredMatrix))
    jobs, shapes = [_Job(_parts(it), partial(widen, name, it)) for name, it in packed], graph.tensors()
    for name in filter(formats.__contains__, wanted):
        if isinstance(it := stored[name], StoredMatrix):
            jobs.append(_Job(_parts(it), partial(keep, name, it)))
            continue
        form = formats[name]
        weights[name] = torch.empty(form.stored_shape(*shapes[name]), dtype=torch.uint8, device=device)
        sources: Sequence[StoredTensor | StoredMatrix] = it.experts if isinstance(it, StoredStack) else (it,)
        for source, place in zip(sources, weights[name].chunk(len(sources)), strict=True):
            if isinstance(source, StoredMatrix):
                jobs.append(_Job(_parts(source), partial(fill, place, form, source)))
            else:
                jobs += _quantising_jobs(source, form, columns.get(name), place)
    for batch in _batches(jobs, _WAITING_BYTES.get(device.type, 0)):
        _run(reader, batch)
    return {name: weights[name] for name in wanted}


def _parts(matrix: StoredMatrix) -> dict[str, StoredTensor]:
    parts = {"codes": matrix.codes, "scales": matrix.scales, "zeros": matrix.zeros, "blocks": matrix.blocks}
    return {name: part for name, part in parts.items() if part}


def _quantising_jobs(source: StoredTensor, form: WeightFormat, order: Tensor | None, packed: Tensor) -> Iterator[_Job]:
    def finish(slabs: slice, parts: Mapping[str, Tensor]) -> None:
        values = parts["rows"] if order is None else parts["rows"].index_select(1, order)
        packed[slabs] = pack(quantise(values, form), form)

    for rows, slabs in row_pieces(source.shape, packed.device):
        yield _Job({"rows": source.cut(rows)}, partial(finish, slabs))


def _batches(jobs: Sequence[_Job], most_bytes: int) -> Iterator[list[_Job]]:
    batch: list[_Job] = []
    total = 0
    for job in jobs:
        size = sum(part.size for part in job.parts.values())
        if batch and total + size > most_bytes:
            yield batch
            batch, total = [], 0
        batch.append(job)
        total += size
    if batch:
        yield batch


class Reader:
    """While one thread's piece crosses to the device, the others read theirs. It merges an adapter's changes."""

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
            list(pool.map(lambda job: self._read_piece(job[0], job[1], self.folder), jobs))
        self._wait()
        for source, tensor in zip(stored, tensors, strict=True):
            if isinstance(source, AdaptedTensor):
                merge(source, tensor, partial(self._read_wide, source.adapter))

    def _read_wide(self, folder: Folder, stored: StoredTensor) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=torch.float32, device=self.device)
        for piece in _pieces(stored, tensor):
            self._read_piece(*piece, folder)
        return tensor

    def _wait(self) -> None:
        """The threads write on the default stream, and the caller may work on another."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _read_piece(self, piece: StoredTensor, target: Tensor, folder: Folder) -> None:
        if isinstance(piece, StridedTensor):
            span = torch.empty(piece.size // TYPES[piece.dtype][1], dtype=_stored_type(piece), device=self.device)
            for part in _pieces(StoredTensor(piece.file, piece.dtype, span.shape, piece.offset, piece.size), span):
                self._read_piece(*part, folder)
            target.copy_(span.as_strided(piece.shape, piece.strides))
            return
        buffer = self._buffers.get()
        try:
            content = buffer[: piece.size]
            with folder.open(piece.file) as stream:
                stream.seek(piece.offset)
                if stream.readinto(content.numpy().data) != piece.size:
                    path = folder.path / piece.file
                    raise InputError(f"{path} was cut short while it was read. Try again once it is whole.")
            values = content.view(_stored_type(piece))
            # Another type is converted on the device. Either copy returns only when the buffer is free again.
            target.copy_(values if values.dtype == target.dtype else values.to(target.device))
        finally:
            self._buffers.put(buffer)


def _run(reader: Reader, jobs: Sequence[_Job]) -> None:
    tensors = iter(reader.read([part for job in jobs for part in job.parts.values()]))
    for job in jobs:
        job.finish({key: next(tensors) for key in job.parts})


def _orders(reader: Reader, stored: Mapping[str, Stored], graph: Graph) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each `reorder` op's order by its own name, and by the names of the tensors whose columns follow it."""
    matrices = {name: it for name, it in stored.items() if isinstance(it, StoredMatrix)}
    experts = (it for stack in stored.values() if isinstance(stack, StoredStack) for it in stack.experts)
    matrices |= {it.module: it for it in experts if isinstance(it, StoredMatrix)}
    listed = {name: it.groups for name, it in matrices.items() if it.groups}
    groups = dict(zip(listed, reader.read(list(listed.values()), torch.int32), strict=True))

    def in_turn(name: str) -> Tensor:
        width, size = matrices[name].shape[1], matrices[name].storage.form.group
        return torch.arange(width, dtype=torch.int32, device=reader.device) // (size or width)

    def groups_of(name: str) -> Tensor:
        unset = name not in groups or (groups[name] == -1).all()  # compressed-tensors fills an unused one with -1.
        return in_turn(name) if unset else groups[name]

    label, shapes = reader.folder.label, graph.tensors()
    for name in groups:
        if not torch.equal(groups_of(name).sort().values, in_turn(name)):
            raise InputError(
                f"{label}: the g_idx of '{matrices[name].module}' does not give each group the number of columns that "
                "the settings' group size does. Use the weights and the settings of one and the same checkpoint."
            )

    orders: dict[str, Tensor] = {}
    columns: dict[str, Tensor] = {}
    for order_name, ordering in orderings(graph).items():
        order = torch.arange(shapes[order_name][0], dtype=torch.int32, device=reader.device)
        sharing = [name for name in ordering.matrices if name in matrices]
        for name in sharing:  # Stable sorts, one after another, find an order that suits all of them if there is one.
            order = order[groups_of(name)[order].argsort(stable=True)]
        if not all(torch.equal(groups_of(name)[order], in_turn(name)) for name in sharing):
            raise InputError(
                f"{label}: {', '.join(matrices[name].module for name in sharing)} read the same input, but their "
                "g_idx order its columns differently. adamk needs one activation order for them all."
            )
        orders[order_name] = order
        columns |= dict.fromkeys((*ordering.gains, *ordering.matrices), order)

    columns |= {name: groups_of(name).argsort(stable=True) for name in unpacked_on_loading(graph) if name in groups}
    for name in groups:
        if name not in columns and not torch.equal(groups_of(name), in_turn(name)):
            raise InputError(
                f"{label}: the g_idx of '{matrices[name].module}' is in activation order, and the artifact was built "
                "without one. Build from this folder, with 'desc_act' true and 'static_groups' false in its settings "
                "(for compressed-tensors, 'actorder' as \"group\")."
            )
    return orders, columns


def _stored_type(stored: StoredTensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, TYPES[stored.dtype][0])
    return dtype


def _pieces(stored: StoredTensor, target: Tensor) -> Iterator[tuple[StoredTensor, Tensor]]:
    if isinstance(stored, StridedTensor):  # It is read whole, and put in order on the device.
        yield stored, target
        return
    _, value_bytes = TYPES[stored.dtype]
    for number, part in enumerate(torch.split(target.view(-1), _BUFFER_BYTES // value_bytes)):
        offset = stored.offset + number * _BUFFER_BYTES
        yield replace(stored, shape=(len(part),), offset=offset, size=len(part) * value_bytes), part
