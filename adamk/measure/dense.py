"""A graph's ops for one decode step over contiguous keys and values, written the way `torch.compile` likes them.

Only the plainest ops take their definitions' code: a reference should not share the interpreter's faults, nor a
baseline its paging.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adamk.graph import Op
from adamk.graph.ops import ExpertProduct, GatedDelta, Mamba2, PositionScale, Rope
from adamk.graph.ops.recurrent import LENGTH_EPS
from adamk.measure.products import times

_NOWHERE: Any = None
"""As a site. The ops that need one are all written out here."""


def apply(op: Op, inputs: Sequence[Tensor], operands: Sequence[Any]) -> Tensor:
    """Inputs are [batch, width]. Operands are the op's weights, those `by_position`, or attention's keys and values
    and then its weights.

    A linear op's first may be any `Matrix`, and a stack is one of `stacks`. A route's last may be experts to use in
    place of its own, with -1 for none. A recurrent op's last two are its state, and room for the next.
    """
    x = inputs[0]
    if op.kind == "embedding":
        return F.embedding(x, operands[0])
    if op.kind == "linear":
        # With the bias inside the product, the compiler would not consider its own matrix-vector kernels.
        product = times(x, operands[0])
        return product + operands[1] if len(operands) > 1 else product
    if op.kind == "rms_norm":
        return _rms_norm(x, operands[0], op.attrs["eps"], op.attrs.get("offset"))
    if op.kind == "rope":
        return _rope(x, op, *operands)
    if op.kind == "position_scale":
        return torch.mul(x[:, None].float(), operands[0]).to(x.dtype).flatten(1)
    if op.kind == "attention":
        return _attend(inputs[0], inputs[1], inputs[2], op, *operands)
    if op.kind == "latent_attention":
        return _attend_latents(op, inputs, *operands)
    if op.kind == "gated_delta":
        return _gated_delta(op, inputs, *operands)
    if op.kind == "mamba2":
        return _mamba2(op, inputs, *operands)
    if op.kind == "route":
        return _route(x, op, operands[0] if op.weights else None, *operands[len(op.weights) :])
    if op.is_a(ExpertProduct):
        return _experts(x, inputs[1], op.kind == "expert_sum", *operands)
    return op.definition.forward(op, _NOWHERE, *inputs, *operands)


def by_position(op: Op, position: int | Tensor, device: torch.device, layer: int) -> tuple[Tensor, ...]:
    """Rope's cosines and sines, or a scale: for a sequence's last token, or at a [batch, 1, 1] tensor of those."""
    if op.kind == "position_scale":
        return (PositionScale.factors(op, torch.as_tensor(position, device=device)),)
    short, long = (torch.tensor(Rope.frequencies(op, layer, it), device=device) for it in (1, sys.maxsize))
    is_short = torch.as_tensor(position, device=device) < op.attrs.get("short_context", 0)
    angles = torch.where(is_short, short, long) * position
    return angles.cos() * op.attrs["scale"], angles.sin() * op.attrs["scale"]


def _rms_norm(x: Tensor, gain: Tensor, eps: float, offset: float | None) -> Tensor:
    """`gain` is [n], or [runs, n] for a gain of its own in each run."""
    wide = x.view(x.shape[0], -1, gain.shape[-1]).float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return ((normed * (gain.float() + offset)).to(x.dtype) if offset else normed.to(x.dtype) * gain).flatten(1)


def _route(scores: Tensor, op: Op, weight: Tensor | None, given: Tensor | None = None) -> Tensor:
    bias, gains = (None, weight) if "gains" in op.attrs else (weight, None)
    chosen = (scores if bias is None else scores.float().sigmoid() + bias).topk(op.attrs["top"]).indices
    if given is not None:
        chosen = torch.where(given < 0, chosen, given)
    wide = scores.float()
    if bias is not None:
        gates = wide.gather(1, chosen).sigmoid()
        total = gates.sum(-1, keepdim=True) + 1e-20 if op.attrs["normalise"] else 1
        return torch.cat([chosen.float(), op.attrs["scale"] * gates / total], 1)
    weights = wide.gather(1, chosen).softmax(-1) if op.attrs["normalise"] else wide.softmax(-1).gather(1, chosen)
    return torch.cat([chosen.float(), weights if gains is None else weights * gains[chosen]], 1)


def _experts(x: Tensor, route: Tensor, summed: bool, stack: Any, bias: Tensor | None = None) -> Tensor:
    chosen, weights = route.chunk(2, 1)
    parts: Tensor = stack.times(x.view(len(x), chosen.shape[1] if summed else 1, -1), chosen.long())
    parts = parts if bias is None else parts + bias[chosen.long()]
    return (parts * weights[..., None]).sum(1).to(x.dtype) if summed else parts.flatten(1)


def _rope(x: Tensor, op: Op, cos: Tensor, sin: Tensor) -> Tensor:
    if op.attrs.keys() & {"turned", "interleaved"}:
        return Rope.turn(op, x.float(), cos, sin).to(x.dtype)
    a, b = x.view(x.shape[0], -1, 2 * cos.shape[-1]).float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype).flatten(1)


def _gated_delta(op: Op, inputs: Sequence[Tensor], *operands: Tensor) -> Tensor:
    (heads, key_heads, key_dim, _), state = GatedDelta.sizes(op), GatedDelta().recurrent_state(op)
    *joined, z, a, b = (x.float() for x in inputs)
    convolution, log_rate, step_bias, gain, before, after = operands
    (matrices, tail), (new_matrices, new_tail) = state.parts(before), state.parts(after)
    window = torch.cat([tail, torch.cat(joined, 1)[:, None]], 1)
    new_tail.copy_(window[:, 1:])
    q, k, v = torch.split(F.silu((window * convolution[:, 0].T).sum(1)), [x.shape[1] for x in joined], 1)
    q, k = (x.reshape(len(x), key_heads, 1, -1).repeat_interleave(heads // key_heads, 1) for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + LENGTH_EPS) for x in (q, k))
    decayed = matrices * torch.exp(-log_rate.exp() * F.softplus(a + step_bias))[..., None, None]
    written = b.sigmoid()[..., None] * (v.reshape(len(v), heads, -1) - (decayed * k).sum(-1))
    updated = decayed + written[..., None] * k
    new_matrices.copy_(updated)
    normed = _rms_norm((updated * q).sum(-1).flatten(1) * key_dim**-0.5, gain, op.attrs["eps"], None)
    return (normed * F.silu(z)).to(inputs[0].dtype)


def _mamba2(op: Op, inputs: Sequence[Tensor], *operands: Tensor) -> Tensor:
    (heads, key_heads, _, _), state = Mamba2.sizes(op), Mamba2().recurrent_state(op)
    q, k, v, z, a = (x.float() for x in inputs)
    convolution, log_rate, step_bias, skip, bias, before, after = operands
    (matrices, tail), (new_matrices, new_tail) = state.parts(before), state.parts(after)
    window = torch.cat([tail, torch.cat([v, k, q], 1)[:, None]], 1)
    new_tail.copy_(window[:, 1:])
    v, k, q = torch.split(F.silu((window * convolution[:, 0].T).sum(1) + bias), [x.shape[1] for x in (v, k, q)], 1)
    q, k = (x.reshape(len(x), key_heads, 1, -1).repeat_interleave(heads // key_heads, 1) for x in (q, k))
    v, step = v.reshape(len(v), heads, -1), F.softplus(a + step_bias)
    updated = matrices * torch.exp(-log_rate.exp() * step)[..., None, None] + (step[..., None] * v)[..., None] * k
    new_matrices.copy_(updated)
    return (((updated * q).sum(-1) + skip[:, None] * v).flatten(1) * F.silu(z)).to(inputs[0].dtype)


def _attend_latents(op: Op, inputs: Sequence[Tensor], cached: Tensor, expansion: Tensor) -> Tensor:
    """`cached` is [batch, 1, tokens, rank + turned]; the new token takes the last slot."""
    (q, k, latent, plain_q), heads, cached = inputs, op.attrs["heads"], cached[:, 0]
    cached[:, -1] = torch.cat([latent, k], 1)
    rank, plain = latent.shape[1], plain_q.shape[1] // heads
    key_rows, value_rows = expansion.view(heads, -1, rank).tensor_split([plain], 1)
    absorbed = (plain_q.view(-1, heads, plain).transpose(0, 1) @ key_rows).transpose(0, 1)
    scores = (torch.cat([absorbed, q.view(len(q), heads, -1)], 2) @ cached.mT).float() * op.attrs["scale"]
    means = scores.softmax(-1).to(q.dtype) @ cached[..., :rank]
    values: Tensor = means.transpose(0, 1) @ value_rows.mT
    return values.transpose(0, 1).flatten(1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, op: Op, keys: Tensor, values: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """`keys` and `values` are [batch, kv_heads, tokens in view, head_dim]; the new token takes the last slot."""
    (batch, kv_heads, _, head_dim), scale = keys.shape, op.attrs["scale"]
    keys[:, :, -1] = k.view(batch, -1, head_dim)
    values[:, :, -1] = v.view(batch, -1, head_dim)
    if (cap := op.attrs.get("cap")) or sinks is not None:
        scores = (q.view(batch, kv_heads, -1, head_dim) @ keys.mT).float()
        scores = torch.tanh(scores * (scale / cap)) * cap if cap else scores * scale
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(1, kv_heads, -1, 1).expand(batch, -1, -1, -1)], -1)
        shares: Tensor = scores.softmax(-1)[..., : keys.shape[2]]
        return (shares.to(q.dtype) @ values).reshape(batch, -1)
    mixed = F.scaled_dot_product_attention(q.view(batch, -1, 1, head_dim), keys, values, scale=scale, enable_gqa=True)
    return mixed.reshape(batch, -1)
