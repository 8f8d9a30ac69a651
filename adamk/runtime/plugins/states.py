"""An engine's recurrent state. It has one copy of each sequence's, in a block that may differ from layer to layer.

The kernel changes the matrices where they lie. It cannot do so with a convolution's tail, which several heads read,
and which engines keep in 16 bits. So the tails are copied out before a step, and back after it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import gcd, prod

import torch
from torch import Tensor

from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.op import STATE_COPIES, RecurrentState
from adamk.runtime.device.megakernel import COPY_ALIGNMENT
from adamk.runtime.plugins.pool import borrow
from adamk.runtime.recurrent_cache import RecurrentCache
from adamk.spec import MOST_ROWS


@dataclass(frozen=True)
class Blocks:
    """One part of every layer's state. As a `Pool`, it is addresses alone."""

    addresses: tuple[int, ...]
    """For each recurrent layer, that of block 0."""
    count: int
    stride_bytes: int
    numbers: int
    dtype: torch.dtype

    @classmethod
    def of(cls, views: Sequence[Tensor], shape: Sequence[int], name: str) -> "Blocks":
        first = views[0]
        if len({(view.shape, view.stride(), view.dtype) for view in views}) > 1:
            raise InputError(f"The layers' {name} differ in shape, strides or type, and the kernel takes one layout.")
        if first.shape[1:] != tuple(shape) or not first[0].is_contiguous():
            found = f"{list(first.shape[1:])} with the strides {first.stride()[1:]}"
            raise InputError(f"The engine's {name} are {found}, and the kernel needs a contiguous {list(shape)}.")
        addresses, stride_bytes = tuple(view.data_ptr() for view in views), first.stride(0) * first.itemsize
        if gcd(*addresses, stride_bytes) % COPY_ALIGNMENT:
            raise InputError(f"The engine's {name} do not all start on {COPY_ALIGNMENT}-byte boundaries.")
        return cls(addresses, len(first), stride_bytes, prod(shape), first.dtype)

    @property
    def unit_bytes(self) -> int:
        """All the blocks of all layers start a whole number of these apart."""
        return gcd(*(address - self.addresses[0] for address in self.addresses), self.stride_bytes)

    def units(self, device: torch.device) -> Tensor:
        """A view with a row at each unit, so that one indexing serves all layers. Most rows are no block."""
        low, high = min(self.addresses), max(self.addresses) + (self.count - 1) * self.stride_bytes
        shape = (high - low) // self.unit_bytes + 1, self.numbers
        return borrow(low, shape, (self.unit_bytes // self.dtype.itemsize, 1), self.dtype, device)

    def block(self, part: int, number: int, device: torch.device) -> Tensor:
        return borrow(self.addresses[part] + number * self.stride_bytes, (self.numbers,), (1,), self.dtype, device)


class HostedStates(RecurrentCache):
    """What the kernels are bound to. Each row has the seat of its own number, whose places hold only tails."""

    matrices: Tensor

    def __init__(self, graph: Graph, rows: int, device: torch.device) -> None:
        (self.shape, *others) = set(graph.recurrences.values())
        if others:
            raise InputError("The model's recurrent layers differ in shape, and a plugin takes only one.")
        self.seats, self.snapshots, layers = rows, 0, list(graph.recurrences)
        self._numbers = torch.arange(rows, dtype=torch.int32, device=device)
        self._layers = torch.tensor(layers, device=device)
        shape = len(layers), rows, STATE_COPIES, prod(self.shape.tail)
        self._tails = torch.zeros(shape, dtype=torch.float32, device=device)
        self.states = dict(zip(layers, self._tails.flatten(1, 2), strict=True))
        self.matrices = torch.zeros((graph.layers, MOST_ROWS), dtype=torch.int64, device=device)
        self._starts: dict[tuple[int, ...], Tensor] = {}  # A captured graph may read any of them.

    @contextmanager
    def staged(self, rows: "RowStates") -> Iterator[None]:
        """Around a step. Nothing is read on the host, so a CUDA graph can replay this with other blocks."""
        blocks, tails, count = rows.blocks, rows.tails, rows.blocks.shape[1]
        addresses = torch.add(self._on_device(rows.matrices.addresses), blocks, alpha=rows.matrices.stride_bytes)
        self.matrices[self._layers, :count] = addresses
        starts = tuple((address - min(tails.addresses)) // tails.unit_bytes for address in tails.addresses)
        places = torch.add(self._on_device(starts), blocks, alpha=tails.stride_bytes // tails.unit_bytes)
        units = tails.units(blocks.device)
        self._tails[:, :count] = units[places][:, :, None]  # Into both places, so that an idle row changes nothing.
        yield
        units[places] = self._tails[:, :count, 1].to(tails.dtype)

    def load(self, layer: int, place: int | None) -> Tensor:
        if place is None:
            return self._tails.new_zeros(self.shape.numbers)
        row = place // STATE_COPIES
        return torch.cat((self._matrices_of(layer, row), self.states[layer][row * STATE_COPIES]))

    def store(self, layer: int, place: int, state: Tensor) -> None:
        row, (matrices, tail) = place // STATE_COPIES, self.shape.parts(state)
        self._matrices_of(layer, row).copy_(matrices.flatten())
        self.states[layer][row * STATE_COPIES + 1] = tail.flatten()

    def _matrices_of(self, layer: int, row: int) -> Tensor:
        shape = (prod(self.shape.matrices),)
        return borrow(int(self.matrices[layer, row]), shape, (1,), torch.float32, self.matrices.device)

    def _on_device(self, starts: tuple[int, ...]) -> Tensor:
        if starts not in self._starts:
            self._starts[starts] = torch.tensor(starts, device=self.matrices.device)[:, None]
        return self._starts[starts]


@dataclass(frozen=True)
class RowStates:
    """Where the rows of a step have theirs."""

    host: HostedStates
    matrices: Blocks
    tails: Blocks
    blocks: Tensor
    """`[recurrent layers, rows]`."""

    @classmethod
    def of(cls, host: HostedStates, matrices: Sequence[Tensor], tails: Sequence[Tensor], blocks: Tensor) -> "RowStates":
        """From a view of all the blocks for each layer."""
        if len(matrices) != len(host.states):
            raise InputError(f"The engine has {len(matrices)} recurrent layers, and the artifact {len(host.states)}.")
        if matrices[0].dtype != torch.float32:
            raise InputError(f"The engine's recurrent state is {matrices[0].dtype}, and the kernel's torch.float32.")
        own = Blocks.of(matrices, host.shape.matrices, "recurrent matrices")
        return cls(host, own, Blocks.of(tails, host.shape.tail, "convolution states"), blocks)

    @property
    def shape(self) -> RecurrentState:
        return self.host.shape

    def read(self, row: int) -> Tensor:
        """A float32 copy, `[recurrent layers, numbers]`. It is on the host, since an engine leaves the device full."""
        return torch.stack([torch.cat((matrices, tail.float())).cpu() for matrices, tail in self._views(row)])

    def write(self, row: int, states: Tensor) -> None:
        for views, *parts in zip(self._views(row), *self.shape.parts(states), strict=True):
            for view, part in zip(views, parts, strict=True):
                view.copy_(part.flatten())

    def _views(self, row: int) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.blocks.device
        for part, number in enumerate(self.blocks[:, row].tolist()):
            yield self.matrices.block(part, number, device), self.tails.block(part, number, device)
