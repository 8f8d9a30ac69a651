"""A PyTorch version for each op of the graph. Values are `[tokens, width]`.

Each twin rounds where transformers does and in the same order, so that on one machine the two give the same bits.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from adamk.runtime.eager.attention import attend
from adamk.runtime.eager.batch import Batch
from adamk.runtime.eager.experts import Stack, expert_linear, expert_sum, highest, route_to


@dataclass(frozen=True)
class Site:
    """Where an op runs."""

    batch: Batch
    layer: int
    attrs: Mapping[str, Any]
    width: int
    """Of the op's result."""


def _runs(x: Tensor, size: int) -> Tensor:
    return x.reshape(len(x), -1, size)


def _embedding(site: Site, table: Tensor) -> Tensor:
    return functional.embedding(site.batch.tokens, table)


def _rms_norm(site: Site, x: Tensor, gain: Tensor) -> Tensor:
    runs = _runs(x, len(gain)).float()
    normed = runs * torch.rsqrt(runs.pow(2).mean(-1, keepdim=True) + site.attrs["eps"])
    if "offset" in site.attrs:  # In 16 bits the sum would lose most of a small gain.
        return (normed * gain.float().add(site.attrs["offset"])).to(x.dtype).flatten(1)
    return (gain * normed.to(x.dtype)).flatten(1)


def _layer_norm(site: Site, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.layer_norm(x, gain.shape, gain, bias, site.attrs["eps"])


def _slice(site: Site, x: Tensor) -> Tensor:
    start, run, stride = (site.attrs[name] for name in ("start", "run", "stride"))
    return x[:, start:].unfold(1, run, stride)[:, : site.width // run].flatten(1)


def _linear(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight, bias)


def _rope(site: Site, x: Tensor) -> Tensor:
    cos, sin = site.batch.rotation(site.attrs, site.layer, x.dtype)
    heads = _runs(x, site.attrs["head_dim"])
    low, high = heads.chunk(2, dim=-1)
    return (heads * cos + torch.cat((-high, low), dim=-1) * sin).flatten(1)


def _attention(site: Site, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (_runs(x, site.attrs["head_dim"]) for x in (q, k, v))
    scale, window, cap = site.attrs["scale"], site.attrs["windows"][site.layer], site.attrs.get("cap")
    return attend(site.batch, site.layer, q, k, v, scale, window, cap).flatten(1)


def _silu(site: Site, x: Tensor) -> Tensor:
    return functional.silu(x)


def _gelu(site: Site, x: Tensor) -> Tensor:
    return functional.gelu(x)


def _gelu_tanh(site: Site, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _tanh(site: Site, x: Tensor) -> Tensor:
    return torch.tanh(x)


def _add(site: Site, a: Tensor, b: Tensor) -> Tensor:
    return a + b


def _mul(site: Site, a: Tensor, b: Tensor) -> Tensor:
    return a * b


def _scale(site: Site, x: Tensor) -> Tensor:
    return torch.mul(x, site.attrs["factor"])


def _reorder(site: Site, x: Tensor, order: Tensor) -> Tensor:
    return x.index_select(1, order)


def _route(site: Site, scores: Tensor) -> Tensor:
    return route_to(highest(scores, site.attrs["top"]), scores, site.attrs["normalise"])


def _expert_linear(site: Site, x: Tensor, route: Tensor, stack: Stack) -> Tensor:
    return expert_linear(x, route, stack)


def _expert_sum(site: Site, x: Tensor, route: Tensor, stack: Stack) -> Tensor:
    return expert_sum(x, route, stack)


TWINS: Mapping[str, Callable[..., Tensor]] = {
    "embedding": _embedding,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "slice": _slice,
    "rope": _rope,
    "attention": _attention,
    "silu": _silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "tanh": _tanh,
    "add": _add,
    "mul": _mul,
    "scale": _scale,
    "reorder": _reorder,
    "route": _route,
    "expert_linear": _expert_linear,
    "expert_sum": _expert_sum,
}
"""By an op's kind. A twin takes the site, then the op's inputs, then its weights: unpacked, but for a stack."""
