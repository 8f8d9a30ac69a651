"""The attention kernels that ship with PyTorch. Queries, keys, values and results are `[tokens, heads, head_dim]`.

FlashAttention 2 reads its sequences' bounds on the device, so one CUDA graph serves them all. cuDNN is twice as quick
from Hopper on, but takes about 70 ms to prepare each shape. Its operator for bounds on the device is no way out: in
PyTorch 2.11 that prepares every call anew, and cannot be captured.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from adamk.scheduling.prefill_routes import gains_by_cudnn

_LARGEST_DISTANCE = 0.02


class Attended(NamedTuple):
    result: Tensor
    sums: Tensor
    """float32 `[heads, tokens]`: the natural logarithm of each softmax's denominator."""


def causal(
    q: Tensor, k: Tensor, v: Tensor, runs: tuple[Tensor, Tensor, Tensor], run_tokens: int, scale: float, window: int
) -> Attended:
    """By FlashAttention. `runs` are the bounds of runs of queries, where each one's keys start, and their counts.

    A run's last query sees its last key. One that has no keys gets zeros.
    """
    bounds, starts, counts = runs
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    found = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, starts, run_tokens, len(k), 0.0, True, False, scale=scale, seqused_k=counts, **reach
    )
    return Attended(found[0], found[1])


def one_run(
    q: Tensor, k: Tensor, v: Tensor, queries: Tensor, keys: Tensor, scale: float, masked: bool = False
) -> Attended:
    """By FlashAttention, between the two bounds of the queries and those of the keys."""
    found = torch.ops.aten._flash_attention_forward(
        q, k, v, queries, keys, len(q), len(k), 0.0, masked, False, scale=scale
    )
    return Attended(found[0], found[1])


def by_cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float, masked: bool = False) -> Attended:
    """A causal mask needs as many keys as queries."""
    by_head = (x[None].transpose(1, 2) for x in (q, k, v))
    found = torch.ops.aten._scaled_dot_product_cudnn_attention(*by_head, None, True, 0.0, masked, False, scale=scale)
    return Attended(found[0][0].transpose(0, 1).contiguous(), found[1].reshape(q.shape[1], len(q)).contiguous())


def capability_of(device: torch.device) -> str:
    """A CPU has "0.0"."""
    return "{}.{}".format(*torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0))


def has_cudnn(device: torch.device) -> bool:
    return torch.backends.cudnn.enabled and gains_by_cudnn(capability_of(device))


def prepare_cudnn(q: Tensor, k: Tensor, shapes: Iterable[tuple[int, int, bool]]) -> bool:
    """Whether PyTorch's build has cuDNN's attention for these heads, and it agrees with FlashAttention in each shape.

    A shape is its queries, its keys, and whether it is masked. `q` and `k` hold the largest, and are overwritten.
    """
    generator, scale = torch.Generator(q.device).manual_seed(0), q.shape[2] ** -0.5
    q.normal_(generator=generator), k.normal_(generator=generator)
    for queries, keys, masked in shapes:
        given = q[:queries], k[:keys], k[:keys]
        try:
            found = by_cudnn(*given, scale, masked)
        except RuntimeError:
            return False
        bounds = (torch.tensor([0, count], dtype=torch.int32, device=q.device) for count in (queries, keys))
        for own, expected in zip(found, one_run(*given, next(bounds), next(bounds), scale, masked), strict=True):
            distance, size = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in (own - expected, expected))
            if not distance < _LARGEST_DISTANCE * size:
                return False
    return True


def products_in_float32(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, out_dtype=torch.float32)
