"""Loads one rank's weights. Beside them, it holds no more than a batch of whole tensors that wait to be cut."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from adamk.checkpoint.tensors.headers import StoredTensor
from adamk.graph import LAYER, Graph
from adamk.graph.codecs import BLOCK_COLUMNS, WeightFormat
from adamk.graph.codecs.packing import Quantised, pack, row_pieces, unpack, unpack_codes
from adamk.graph.cost import tensor_bytes
from adamk.graph.sharding import Cut, Sharding, Span
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.runtime.weights.given import random_weights
from adamk.runtime.weights.sources import FoundWeights
from adamk.runtime.weights.streaming import stream_weights

_BATCH_BYTES = 512 << 20


class WholeWeights(Mapping[str, Tensor]):
    """The model's tensors on a device, one at a time: from `given` ones, else a checkpoint, else random."""

    def __init__(
        self, whole: Graph, found: FoundWeights | None, device: torch.device, given: Mapping[str, Tensor] | None
    ) -> None:
        self._shapes = whole.tensors()
        self._read = partial(_read_whole, whole, found, device)
        self._device = device
        self._given = given

    def __getitem__(self, name: str) -> Tensor:
        return self._given[name].to(self._device) if self._given else self._read({name})[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def load_parts(sharding: Sharding, found: FoundWeights | None, device: torch.device, rank: int) -> dict[str, Tensor]:
    """From a checkpoint, or without one the rank's part of the whole model's random weights."""
    parts, dtype = parts_of(sharding), torch_dtype(sharding.graph.dtype)
    weights = {}
    if found and not sharding.whole.orders():
        own = {name: it for name, part in parts.items() if (it := _own_rows(part, found, rank))}
        weights = stream_weights(found.folder, own, sharding.graph, device, dtype, own.keys())
    for batch in _batches({name: part for name, part in parts.items() if name not in weights}, sharding.whole):
        whole = _read_whole(sharding.whole, found, device, {name for part in batch.values() for name in part.needs})
        weights |= {name: part.take(whole, rank, dtype) for name, part in batch.items()}
        del whole
    return {name: weights[name] for name in parts}


def _read_whole(
    whole: Graph, found: FoundWeights | None, device: torch.device, names: Collection[str]
) -> dict[str, Tensor]:
    if found is None:
        return random_weights(whole, device, names=names)
    return stream_weights(found.folder, found.tensors, whole, device, torch_dtype(whole.dtype), names)


@dataclass(frozen=True)
class Part:
    """One tensor of the ranks' graph."""

    source: str
    cut: Cut | None
    """With the layer's number in its names."""
    ranks: int
    whole_shape: tuple[int, ...]
    whole_form: WeightFormat | None
    form: WeightFormat | None
    shape: tuple[int, ...]

    @property
    def needs(self) -> set[str]:
        """The whole tensors that `take` reads."""
        orders = (self.cut.order, *(span.order for span in self.cut.spans)) if self.cut else ()
        return {self.source, *filter(None, orders)}

    def take(self, weights: Mapping[str, Tensor], rank: int, dtype: torch.dtype) -> Tensor:
        """`dtype` is for a matrix that cannot stay packed."""
        tensor, cut = weights[self.source], self.cut
        if cut is None:
            return tensor
        if cut.kind == "once":
            return torch.zeros_like(tensor) if rank else tensor
        if cut.spans:
            rows = torch.cat([self._rows(span, weights, rank, tensor.device) for span in cut.spans])
            if cut.kind == "filters":
                return tensor.index_select(0, rows)
            rows.clamp_(max=self.whole_shape[-2:][0] - 1)
            if self.whole_form is None:
                return tensor.index_select(max(tensor.dim() - 2, 0), rows)
            starts = torch.arange(0, prod(self.whole_shape[:-1]), self.whole_shape[-2], device=tensor.device)
            return self._repacked(tensor, (starts[:, None] + rows).flatten(), range(self.whole_shape[-1]))

        kept = self.shape[-1]
        columns = range(rank * kept, (rank + 1) * kept)
        if self.form:
            return self._repacked(tensor, torch.arange(prod(self.whole_shape[:-1]), device=tensor.device), columns)
        if self.whole_form:
            tensor = unpack(tensor, self.whole_form, self.whole_shape, dtype)
        if cut.order:
            return tensor.index_select(-1, weights[cut.order].argsort()[columns.start : columns.stop])
        return _columns_of(tensor, columns)

    def _rows(self, span: Span, weights: Mapping[str, Tensor], rank: int, device: torch.device) -> Tensor:
        numbers = weights[span.order].long() if span.order else torch.arange(span.size, device=device)
        own = numbers.view(span.parts, -1)[span.part_of(rank, self.ranks)]
        return span.start + own // span.run * span.stride + own % span.run

    def _repacked(self, packed: Tensor, rows: Tensor, columns: range) -> Tensor:
        assert self.whole_form and self.form
        whole = unpack_codes(packed, self.whole_form)
        firsts = torch.tensor(columns[:: self.form.group or len(columns)], device=packed.device)
        width = self.whole_shape[-1]
        groups = firsts.clamp(max=width - 1) // self.whole_form.scale_columns
        own_blocks = range(columns.start // BLOCK_COLUMNS, -(-columns.stop // BLOCK_COLUMNS))
        result = packed.new_empty(self.form.stored_shape(len(rows), len(columns)))
        for some, slabs in row_pieces((len(rows), len(columns)), packed.device):
            at = rows[some]
            zeros = None if whole.zeros is None else whole.zeros[at][:, groups]
            blocks = None if whole.blocks is None else _columns_of(whole.blocks[at], own_blocks)
            scales = whole.scales[at][:, groups] * (firsts < width)
            piece = Quantised(_columns_of(whole.codes[at, :width], columns), scales, zeros, blocks)
            result[slabs] = pack(piece, self.form)
        return result


def _columns_of(tensor: Tensor, columns: range) -> Tensor:
    """A copy, with zeros past the tensor's end."""
    own = tensor[..., columns.start : columns.stop]
    return functional.pad(own, (0, len(columns) - own.shape[-1])).clone(memory_format=torch.contiguous_format)


def _own_rows(part: Part, found: FoundWeights, rank: int) -> StoredTensor | None:
    """Where the rank's part is one run of the file, so that no more need be read."""
    stored = found.tensors[part.source]
    if not (isinstance(stored, StoredTensor) and len(stored.shape) == 2 and part.cut and len(part.cut.spans) == 1):
        return None
    (span,), rows = part.cut.spans, stored.shape[0]
    if span.run != rows:
        return None
    first = span.part_of(rank, part.ranks) * rows // span.parts
    return stored.cut(slice(first, first + rows // span.parts))


def _batches(parts: Mapping[str, Part], whole: Graph) -> Iterator[dict[str, Part]]:
    sizes, total = tensor_bytes(whole), 0
    batch: dict[str, Part] = {}
    for name, part in parts.items():
        if batch and total + sizes[part.source] > _BATCH_BYTES:
            yield batch
            batch, total = {}, 0
        batch[name] = part
        total += sizes[part.source]
    if batch:
        yield batch


def parts_of(sharding: Sharding) -> dict[str, Part]:
    """In the order of `sharding.graph.tensors()`."""
    graph, whole = sharding.graph, sharding.whole
    shapes, formats = whole.tensors(), whole.formats()
    parts = {}
    for op, layer in graph.unrolled():
        for weight in op.weights:
            name = weight.in_layer(layer)
            cut = _in_layer(general, layer) if (general := sharding.cut_of(weight, layer)) else None
            source = cut.source if cut else name
            form = weight.format_in(layer)
            parts[name] = Part(source, cut, graph.ranks, shapes[source], formats.get(source), form, weight.shape)
    return parts


def _in_layer(cut: Cut, layer: int) -> Cut:
    def named(name: str | None) -> str | None:
        return name and name.replace(LAYER, str(layer))

    spans = tuple(replace(span, order=named(span.order)) for span in cut.spans)
    return Cut(cut.source.replace(LAYER, str(layer)), cut.kind, spans, named(cut.order))
