"""The tokens of one pass through the graph, and their places in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from adamk.graph import Op
from adamk.graph.ops import Rope
from adamk.runtime.kv_cache import PagedCache


@dataclass(frozen=True)
class Row:
    """The next tokens of one sequence: a prompt, a part of one, or the single token of a decode step."""

    tokens: Sequence[int]
    start: int
    """The position of the first of them. The cache holds the positions before it."""
    pages: Sequence[int]
    """The sequence's pages in order, enough for every position that it is to reach."""
    following: int = 0
    """The prompt's tokens that later passes will bring."""
    value_pages: Sequence[int] | None = None
    """Where another engine keeps the values in other pages than the keys."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def length(self) -> int:
        """Of the sequence, which decides longrope's frequencies."""
        return self.end + self.following


class Batch:
    """Rows of any lengths laid end to end, with no padding."""

    def __init__(self, rows: Sequence[Row], cache: PagedCache) -> None:
        self.rows = rows
        self.cache = cache
        device = cache.device
        self.tokens = torch.tensor([token for row in rows for token in row.tokens], device=device)
        self.positions = torch.cat([torch.arange(row.start, row.end) for row in rows]).to(device)
        self.last = (torch.tensor([len(row.tokens) for row in rows]).cumsum(0) - 1).to(device)
        """Where each row's last token lies."""
        self.places = [self._places(row).to(device) for row in rows]
        """For each row, `[3, row.end]`: the key's page, the value's page and the slot of every position so far."""
        self.new_places = torch.cat([at[:, row.start :] for row, at in zip(rows, self.places, strict=True)], dim=1)
        self._rotations: dict[object, tuple[Tensor, Tensor]] = {}

    def rotation(self, rope: Op, layer: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Cosines and sines for a rope op, `[tokens, 1, head_dim]`, worked out once for all layers."""
        tables, scale = tuple(Rope.frequencies(rope, layer, row.length) for row in self.rows), rope.attrs["scale"]
        if (tables, scale) not in self._rotations:
            counts = torch.tensor([len(row.tokens) for row in self.rows])
            both_halves = torch.tensor([table * 2 for table in tables], dtype=torch.float32)
            frequencies = both_halves.repeat_interleave(counts, dim=0).to(self.positions.device)
            angles = (self.positions[:, None].float() * frequencies)[:, None]
            self._rotations[tables, scale] = (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)
        return self._rotations[tables, scale]

    def _places(self, row: Row) -> Tensor:
        positions = torch.arange(row.end)
        page_tokens = self.cache.page_tokens
        tables = torch.tensor([row.pages, row.value_pages or row.pages])
        return torch.cat((tables[:, positions // page_tokens], (positions % page_tokens)[None]))
