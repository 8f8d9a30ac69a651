"""The tokens of one pass through the graph, their places in the cache, and causal attention over it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from adamk.graph import Op
from adamk.graph.ops import LatentAttention, Rope
from adamk.runtime.kv_cache import PagedCache
from adamk.scheduling.rows import Row

# Queries that need a mask go this many at a time, so that no mask grows with the square of the prompt.
_MASKED_QUERIES = 1024
_UNFUSED_QUERIES = 128  # With a soft cap or sinks, the scores of every head are held too.

Advance = Callable[..., tuple[Tensor, Tensor]]
"""As `Recurrent.advance`, with its op and weights."""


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
        """For each row, `[tables, 3, n]`: the key's page, the value's page and the slot of each position to its end."""
        new = [at[..., row.start : row.end] for row, at in zip(rows, self.places, strict=True)]
        self.new_places = torch.cat(new, dim=2)
        self._rotations: dict[object, tuple[Tensor, Tensor]] = {}
        self.journal: dict[int, tuple[Advance, Sequence[Tensor]]] = {}
        """By layer, where some rows continue others: a recurrent op, and the inputs of all the rows."""

    def rotation(self, rope: Op, layer: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Cosines and sines for a rope op, `[tokens, 1, pairs]`, worked out once for all layers."""
        tables, scale = tuple(Rope.frequencies(rope, layer, row.length) for row in self.rows), rope.attrs["scale"]
        if (tables, scale) not in self._rotations:
            counts = torch.tensor([len(row.tokens) for row in self.rows])
            by_row = torch.tensor(tables, dtype=torch.float32)
            frequencies = by_row.repeat_interleave(counts, dim=0).to(self.positions.device)
            angles = (self.positions[:, None].float() * frequencies)[:, None]
            self._rotations[tables, scale] = (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)
        return self._rotations[tables, scale]

    def _places(self, row: Row) -> Tensor:
        positions = torch.arange(row.end + len(row.later_slots))
        positions[row.end - len(row.slots) :] = torch.tensor([*row.slots, *row.later_slots], dtype=positions.dtype)
        page_tokens = self.cache.page_tokens
        pairs = (torch.tensor([pages, row.value_pages or pages]) for pages in self.cache.tables(row))
        slots = (positions % page_tokens)[None]
        return torch.stack([torch.cat((pair[:, positions // page_tokens], slots)) for pair in pairs])


def attend(
    batch: Batch, attention: Op, layer: int, part: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """Appends k and v to a part of the cache, then lets each token see the positions in the layer's window."""
    state = attention.definition.state(attention, layer)
    assert state
    scale, window, cap = attention.attrs["scale"], state.window, attention.attrs.get("cap")
    both_ways = "bidirectional" in attention.attrs and attention.attrs["bidirectional"][layer]
    keys, values = batch.cache.keys[part], batch.cache.values[part]
    key_pages, value_pages, slots = batch.new_places[table := batch.cache.table_of(layer)]
    if fp8 := state.fp8:
        keys[key_pages, :, slots], values[value_pages, :, slots] = fp8[0].encode(k), fp8[1].encode(v)
    else:
        keys[key_pages, :, slots], values[value_pages, :, slots] = k, v

    counts = [len(row.tokens) for row in batch.rows]
    by_row = zip(batch.rows, batch.places, *(torch.split(x, counts) for x in (q, k, v)), strict=True)
    mixed = []
    for row, places, queries, seen_keys, seen_values in by_row:
        if row.start or row.later_slots or fp8:
            # Slot by slot, never whole pages: a mask cannot hide a NaN.
            seen = slice(_first_seen(row.start, window), None if both_ways else row.end)
            key_pages, value_pages, slots = places[table, :, seen]
            seen_keys, seen_values = keys[key_pages, :, slots], values[value_pages, :, slots]
        if fp8:
            seen_keys, seen_values = fp8[0].decode(seen_keys, q.dtype), fp8[1].decode(seen_values, q.dtype)
        if attention.is_a(LatentAttention):  # The two halves together are the key, and the value too.
            seen_keys = seen_values = torch.cat((seen_keys, seen_values), dim=-1)
        mixed.append(_attend_row(queries, seen_keys, seen_values, scale, window, cap, sinks))
    return torch.cat(mixed)


def recur(batch: Batch, layer: int, advance: Advance, inputs: Sequence[Tensor]) -> Tensor:
    """As in `Site`. A row that has ancestors in a tree goes on from its seat's last row, and stores no state."""
    cache, results, first, reached = batch.cache.recurrent, [], 0, dict[int | None, Tensor]()
    assert cache
    for index, row in enumerate(batch.rows):
        (start, stops), continues = cache.route(row, index), len(row.slots) > 1
        state, done = reached[row.seat] if continues else cache.load(layer, start), 0
        for stop in stops:
            if done < stop.tokens:
                result, state = advance(state, *(x[first + done : first + stop.tokens] for x in inputs))
                results.append(result)
            if continues:
                batch.journal[layer] = advance, inputs
            else:
                cache.store(layer, stop.place, state)
            done = stop.tokens
        reached[row.seat], first = state, first + done
    return torch.cat(results)


def replay(batch: Batch, last: int) -> None:
    """Takes a chain's recurrent state from its first row to that one. Each row of the pass has one token."""
    cache, seat = batch.cache.recurrent, batch.rows[last].seat
    assert cache and seat is not None
    first, *others = (index for index, row in enumerate(batch.rows[: last + 1]) if row.seat == seat)
    for layer, (advance, inputs) in batch.journal.items():
        state = cache.load(layer, cache.place(seat, batch.rows[first].end))
        for index in others:
            _, state = advance(state, *(x[index : index + 1] for x in inputs))
        cache.store(layer, cache.place(seat, batch.rows[last].end), state)


def _first_seen(position: int, window: int) -> int:
    return max(0, position - window + 1) if window else 0


def _attend_row(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """The queries belong to the last of the keys' positions."""
    past, fused = len(k) - len(q), not cap and sinks is None
    if fused and (len(q) == 1 or (past == 0 and _first_seen(len(q) - 1, window) == 0)):
        return _product(q, k, v, scale, None)

    # The fused kernels take a mask or grouped heads, but not both.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    positions = torch.arange(len(k), device=q.device)
    parts = []
    step = _MASKED_QUERIES if fused else _UNFUSED_QUERIES
    for start in range(past, len(k), step):
        end = start + step
        seen = slice(_first_seen(start, window), end)
        distance = positions[start:end, None] - positions[seen]
        mask = (distance >= 0) & (distance < (window or len(k)))
        operands = q[start - past : end - past], k[seen], v[seen], scale, mask
        parts.append(_product(*operands) if fused else _unfused_product(*operands, cap, sinks))
    return torch.cat(parts)


def _unfused_product(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """No fused kernel of PyTorch's has a soft cap, or sinks."""
    scores = q.transpose(0, 1) @ k.permute(1, 2, 0) * scale
    scores = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(-1, len(q), 1)), dim=-1)
    shares = scores.softmax(-1, dtype=torch.float32)[..., : len(k)].to(q.dtype)
    return (shares @ v.transpose(0, 1)).transpose(0, 1)


def _product(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    causal, grouped = mask is None and len(q) > 1, q.shape[1] != k.shape[1]
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    mixed = scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return mixed[0].transpose(0, 1)
