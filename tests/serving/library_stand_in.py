"""CPU kernels for the operators of PyTorch's that prefill calls and only a GPU has, so that the emulator can run it.

They follow what the CUDA kernels do, and leave NaN wherever those write nothing. tests/gpu runs the real ones.
"""

from functools import cache

import torch


def _attend(q, k, v, scale, seen):
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q.float(), keys) * scale).masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(q.dtype).float(), values), scores.logsumexp(-1)


def _flash(q, k, v, bounds, starts, most_queries, most_keys, dropout, causal, debug, **options):
    assert len(bounds) == len(starts) and q.shape[2] <= 256 and not dropout
    counts, left = options.get("seqused_k", starts.diff()), options.get("window_size_left", most_keys)
    result, sums = torch.full_like(q, torch.nan), torch.full((q.shape[1], len(q)), torch.nan)
    for first, stop, start, count in torch.stack((bounds[:-1], bounds[1:], starts[:-1], counts), dim=1).tolist():
        assert 0 <= stop - first <= most_queries and stop <= len(q) and start + count <= len(k)
        own, keys = slice(first, stop), slice(start, start + count)
        distances = torch.arange(count - stop + first, count)[:, None] - torch.arange(count)
        seen = (distances >= 0) & (distances <= left) | (not causal)
        found = _attend(q[own], k[keys], v[keys], options["scale"], seen)
        result[own], sums[:, own] = found if count else (0, torch.inf)
    return result, sums, *[torch.empty(0)] * 3


def _cudnn(q, k, v, bias, with_sums, dropout=0.0, causal=False, debug=False, *, scale):
    """Its tensors are `[batch, heads, tokens, head_dim]`, and its mask starts from the first query and key."""
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(0 if causal else k.shape[2])
    result, sums = _attend(*(x[0].transpose(0, 1) for x in (q, k, v)), scale, seen)
    nothing = torch.empty(0)
    return result.to(q.dtype).transpose(0, 1)[None], sums[None, ..., None], nothing, nothing, 0, 0, *[nothing] * 3


@cache
def install():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention", _cudnn, "CPU")
    library.impl("bmm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    return library
