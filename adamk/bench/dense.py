"""A graph's ops for one decode step over contiguous keys and values, written the way `torch.compile` likes them.

The runtime's interpreter is not used here: a reference should not share its faults, nor a baseline its paging.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adamk.artifact.graph import Op
from adamk.bench.products import times
from adamk.errors import InputError


def apply(op: Op, inputs: Sequence[Tensor], operands: Sequence[Any]) -> Tensor:
    """Inputs are [batch, width]. Operands are the op's weights, rope's `rotation`, or attention's keys and values.

    A linear op's first may be any `Matrix`.
    """
    x = inputs[0]
    if op.kind == "embedding":
        return F.embedding(x, operands[0])
    if op.kind == "linear":
        # With the bias inside the product, the compiler would not consider its own matrix-vector kernels.
        product = times(x, operands[0])
        return product + operands[1] if len(operands) > 1 else product
    if op.kind == "rms_norm":
        return _rms_norm(x, operands[0], op.attrs["eps"])
    if op.kind == "rope":
        return _rope(x, *operands)
    if op.kind == "attention":
        return _attend(inputs[0], inputs[1], inputs[2], operands[0], operands[1], op.attrs["scale"])
    if op.kind == "reorder":
        return x.index_select(1, operands[0])
    if op.kind == "silu":
        return F.silu(x)
    if op.kind == "add":
        return x + inputs[1]
    if op.kind == "mul":
        return x * inputs[1]
    if op.kind == "scale":
        return x * float(op.attrs["factor"])
    raise InputError(f"This version of adamk has no PyTorch reference for the op `{op.kind}`: upgrade adamk.")


def rotation(op: Op, position: int | Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """The cosines and sines of a rope op: at one position, or at a [batch, 1, 1] tensor of them."""
    angles = torch.tensor(op.attrs["frequencies"], dtype=torch.float32, device=device) * position
    return angles.cos() * op.attrs["scale"], angles.sin() * op.attrs["scale"]


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """`gain` is [n], or [runs, n] for a gain of its own in each run."""
    wide = x.view(x.shape[0], -1, gain.shape[-1]).float()
    return ((wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * gain).flatten(1)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.view(x.shape[0], -1, 2 * cos.shape[-1]).float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype).flatten(1)


def _attend(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """`keys` and `values` are [batch, kv_heads, tokens in view, head_dim]; the new token takes the last slot."""
    batch, _, _, head_dim = keys.shape
    keys[:, :, -1] = k.view(batch, -1, head_dim)
    values[:, :, -1] = v.view(batch, -1, head_dim)
    mixed = F.scaled_dot_product_attention(q.view(batch, -1, 1, head_dim), keys, values, scale=scale, enable_gqa=True)
    return mixed.reshape(batch, -1)
