"""Causal attention over the paged cache, in PyTorch. Tensors are `[tokens, heads, head_dim]`."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from adamk.runtime.eager.batch import Batch

# Queries that need a mask go this many at a time, so that no mask grows with the square of the prompt.
_MASKED_QUERIES = 1024
_CAPPED_QUERIES = 128  # Under a soft cap, the scores of every head are held too.


def attend(
    batch: Batch, part: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, cap: float | None
) -> Tensor:
    """Appends k and v to a part of the cache, then lets each token see `window` positions, or with 0 all so far."""
    keys, values = batch.cache.keys[part], batch.cache.values[part]
    key_pages, value_pages, slots = batch.new_places
    keys[key_pages, :, slots] = k
    values[value_pages, :, slots] = v

    counts = [len(row.tokens) for row in batch.rows]
    by_row = zip(batch.rows, batch.places, *(torch.split(x, counts) for x in (q, k, v)), strict=True)
    mixed = []
    for row, places, queries, seen_keys, seen_values in by_row:
        if row.start:
            # Slot by slot, never whole pages: a mask cannot hide a NaN.
            key_pages, value_pages, slots = places[:, _first_seen(row.start, window) :]
            seen_keys, seen_values = keys[key_pages, :, slots], values[value_pages, :, slots]
        mixed.append(_attend_row(queries, seen_keys, seen_values, scale, window, cap))
    return torch.cat(mixed)


def _first_seen(position: int, window: int) -> int:
    return max(0, position - window + 1) if window else 0


def _attend_row(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, cap: float | None) -> Tensor:
    """The queries belong to the last of the keys' positions."""
    past = len(k) - len(q)
    if not cap and (len(q) == 1 or (past == 0 and _first_seen(len(q) - 1, window) == 0)):
        return _product(q, k, v, scale, None)

    # The fused kernels take a mask or grouped heads, but not both.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    positions = torch.arange(len(k), device=q.device)
    parts = []
    step = _CAPPED_QUERIES if cap else _MASKED_QUERIES
    for start in range(past, len(k), step):
        end = start + step
        seen = slice(_first_seen(start, window), end)
        distance = positions[start:end, None] - positions[seen]
        mask = (distance >= 0) & (distance < (window or len(k)))
        operands = q[start - past : end - past], k[seen], v[seen], scale, mask
        parts.append(_capped_product(*operands, cap) if cap else _product(*operands))
    return torch.cat(parts)


def _capped_product(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor, cap: float) -> Tensor:
    """No fused kernel of PyTorch's has a soft cap."""
    scores = torch.tanh(q.transpose(0, 1) @ k.permute(1, 2, 0) * scale / cap) * cap
    shares = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(q.dtype)
    return (shares @ v.transpose(0, 1)).transpose(0, 1)


def _product(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    causal, grouped = mask is None and len(q) > 1, q.shape[1] != k.shape[1]
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    mixed = scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return mixed[0].transpose(0, 1)
