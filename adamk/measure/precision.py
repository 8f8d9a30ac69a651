"""What both references need: float32 that really is float32, and a distance from it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

MAX_ERROR = 0.04
"""A time counts only if the logits were nearer than this to float32, by relative L2."""


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps no more of an operand than fp16 does, which would make a reference no better than what it judges."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    matmul.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32 = True


def distance(result: Tensor, expected: Tensor) -> float:
    """Relative L2. NaN when either holds one, so compare it in a way that NaN fails."""
    wide = expected.double()
    return float((result.to(wide) - wide).norm() / wide.norm())


def same_bits(one: Tensor, other: Tensor) -> bool:
    """For float32. Unlike `==`, it tells 0 from -0, and finds a NaN equal to itself."""
    return torch.equal(one.view(torch.int32), other.view(torch.int32))
