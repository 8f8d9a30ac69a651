"""Latent attention for a row of many queries. Whole keys and values then take less time than absorbed queries."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from adamk.graph import Op
from adamk.graph.ops import LatentAttention
from adamk.runtime.device import library
from adamk.runtime.device.library import Attended


def attend_expanded(op: Op, q: Tensor, plain_q: Tensor, expansion: Tensor, cached: Tensor, piece: int) -> Tensor:
    """`cached` has each token's latent and then its turned key, and ends with the queries' own.

    The earlier tokens are expanded `piece` at a time, so a long context takes no more memory than a short one.
    """
    heads, rank, turned, plain, _ = LatentAttention.sizes(op)
    queries = torch.cat((plain_q.view(-1, heads, plain), q.view(-1, heads, turned)), dim=-1)

    def bounds(count: int) -> Tensor:
        return torch.arange(0, count + 1, count, dtype=torch.int32, device=q.device)

    def attended(tokens: Tensor, masked: bool) -> Attended:
        both = linear(tokens[:, :rank], expansion).view(len(tokens), heads, -1)
        keys = torch.cat((both[..., :plain], tokens[:, None, rank:].expand(-1, heads, -1)), dim=-1)
        given = queries, keys, both[..., plain:], bounds(len(q)), bounds(len(tokens))
        return library.one_run(*given, op.attrs["scale"], masked)

    earlier = len(cached) - len(q)
    result, sums = attended(cached[earlier:], masked=True)
    for first in range(0, earlier, piece):
        part = attended(cached[first : min(first + piece, earlier)], masked=False)
        result = result.float().lerp_(part.result.float(), (part.sums - sums).sigmoid().T[..., None])
        sums = torch.logaddexp(sums, part.sums)
    return result.to(q.dtype).flatten(1)
