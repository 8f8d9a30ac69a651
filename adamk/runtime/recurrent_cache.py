"""The recurrent state that prefill and the megakernel share."""

from typing import NamedTuple

import torch
from torch import Tensor

from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.op import STATE_COPIES
from adamk.scheduling.rows import Row


class Stop(NamedTuple):
    """After so many of a row's tokens, its state goes to this place."""

    tokens: int
    place: int


class RecurrentCache:
    """`states` has a float32 `[places, numbers]` tensor for each of `Graph.recurrences`, by its layer.

    The first places are the seats' copies, seat after seat. Each of the others is a snapshot, kept for a prefix.
    """

    matrices: Tensor | None = None
    """Only over another engine's state. It is as in `Arguments`."""

    def __init__(self, graph: Graph, seats: int, snapshots: int, device: torch.device | str) -> None:
        self.seats, self.snapshots = seats, snapshots
        places = seats * STATE_COPIES + snapshots
        self.states = {
            layer: torch.zeros((places, state.numbers), dtype=torch.float32, device=device)
            for layer, state in graph.recurrences.items()
        }
        self._numbers = torch.arange(seats, dtype=torch.int32, device=device)

    def place(self, seat: int, position: int) -> int:
        """Of the state before that position."""
        if not 0 <= seat < self.seats:
            raise InputError(f"A row has seat {seat}, and the recurrent state has {self.seats} seats.")
        return seat * STATE_COPIES + position % STATE_COPIES

    def places(self, seats: Tensor, positions: Tensor | int) -> Tensor:
        return (seats * STATE_COPIES + positions % STATE_COPIES).long()

    def route(self, row: Row, index: int) -> tuple[int | None, list[Stop]]:
        """For a pass's row: the place that it starts from, unless it starts its sequence, and where it stops."""
        seat, kept = index if row.seat is None else row.seat, self.seats * STATE_COPIES
        start = self.place(seat, row.start) if row.resumes is None else kept + row.resumes
        stops = [Stop(position - row.start, kept + snapshot) for position, snapshot in row.snapshots]
        return start if row.start else None, [*stops, Stop(len(row.tokens), self.place(seat, row.end))]

    def load(self, layer: int, place: int | None) -> Tensor:
        """For PyTorch. With no place, it is zeros."""
        return torch.zeros_like(self.states[layer][0]) if place is None else self.states[layer][place]

    def store(self, layer: int, place: int, state: Tensor) -> None:
        self.states[layer][place] = state

    def seats_of(self, rows: int, given: Tensor | None) -> Tensor:
        """For a step, in which by default each row has the seat of its own number."""
        seats, device = self._numbers[:rows] if given is None else given, self._numbers.device
        if (seats.dtype, seats.device, seats.shape) != (torch.int32, device, (rows,)) or not seats.is_contiguous():
            raise InputError(
                f"seats must be contiguous int32 on {device}, with one of {self.seats} seats for each row."
            )
        return seats

    def in_turn(self, rows: int) -> Tensor:
        """Seats for a step that is only timed, whose rows may share them."""
        return self._numbers.repeat(-(-rows // self.seats))[:rows]

    def copy(self, sources: Tensor, targets: Tensor, position: int) -> None:
        """Each target seat takes the state before that position from its source. A seat may be both."""
        old, new = self.places(sources, position), self.places(targets, position)
        for state in self.states.values():
            state[new] = state[old]
