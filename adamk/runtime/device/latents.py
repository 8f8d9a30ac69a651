"""Latent attention for a row of many queries. Whole keys and values then take less time than absorbed queries."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from adamk.graph import Op
from adamk.graph.ops import LatentAttention
from adamk.runtime.device import library
from adamk.runtime.device.library import Attended


def attend_expanded(
    op: Op, q: Tensor, plain_q: Tensor, expansion: Tensor, cached: Tensor, piece: int, padded: int
) -> Tensor:
    """`cached` has each token's latent and then its turned key, and ends with the queries' own.

    The earlier tokens are expanded `piece` at a time, so a long context takes no more memory than a short one. If the
    queries are `padded` to some number, cuDNN takes their own tokens and every whole piece.
    """
    (heads, rank, turned, plain, _), count, scale = LatentAttention.sizes(op), len(q), op.attrs["scale"]
    queries = q.new_zeros((padded or count, heads, plain + turned))
    queries[:count, :, :plain], queries[:count, :, plain:] = plain_q.view(-1, heads, plain), q.view(-1, heads, turned)

    def bounds(count: int) -> Tensor:
        return torch.arange(0, count + 1, count, dtype=torch.int32, device=q.device)

    def expanded(tokens: Tensor) -> tuple[Tensor, Tensor]:
        both = linear(tokens[:, :rank], expansion).view(len(tokens), heads, -1)
        keys = torch.cat((both[..., :plain], tokens[:, None, rank:].expand(-1, heads, -1)), dim=-1)
        return keys, both[..., plain:].contiguous() if padded else both[..., plain:]

    def attended(tokens: Tensor, masked: bool) -> Attended:
        if padded and (masked or len(tokens) == piece):
            whole = pad(tokens, (0, 0, 0, padded - count)) if masked else tokens
            found = library.by_cudnn(queries, *expanded(whole), scale, masked)
            return Attended(found.result[:count], found.sums[:, :count])
        return library.one_run(queries[:count], *expanded(tokens), bounds(count), bounds(len(tokens)), scale, masked)

    earlier = len(cached) - count
    result, sums = attended(cached[earlier:], masked=True)
    for first in range(0, earlier, piece):
        part = attended(cached[first : min(first + piece, earlier)], masked=False)
        result = result.float().lerp_(part.result.float(), (part.sums - sums).sigmoid().T[..., None])
        sums = torch.logaddexp(sums, part.sums)
    return result.to(q.dtype).flatten(1)
