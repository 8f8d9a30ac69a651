"""4-bit floats (E2M1), and how their bits lie in a record. kernels/product/fp4_codes.cuh reads them so.

A code is a sign bit above three bits that stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
"""

import torch
from torch import Tensor

LARGEST = 6.0
_PLACES = ((6, 15), (3, 12), (0, 13), (9, 14))
"""A lane's word has its even columns in the low half, and its odd ones in the high. For each pair of columns, this is
the lowest bit of the magnitude in a half, and the sign's bit. Few shifts and masks then make bf16 of them."""
_BLOCK_SHIFT = 7
"""A block's byte is the exponent and three bits of the mantissa of 2^7 times its factor, in fp16. That holds any E4M3
number from 0 up, and none as a subnormal."""


def values_of(codes: Tensor) -> Tensor:
    """In float32. In the same fields of an fp16, a code's bits are 2^-14 times its value."""
    fields = (codes & 7) << 1 | (codes & 8) << 4
    return (fields.short() << 8).view(torch.float16).float() * (1 << 14)


def nearest_codes(values: Tensor) -> Tensor:
    """A tie goes to the even code."""
    size = values.abs()
    steps = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4))
    return steps.round_().clamp_(max=7).byte() | values.signbit().byte() << 3


def to_words(codes: Tensor) -> Tensor:
    """The last axis goes from a lane's 8 codes to its 4 bytes."""
    pairs = codes.short().view(*codes.shape[:-1], len(_PLACES), 2).unbind(-2)
    halves = torch.zeros_like(pairs[0], memory_format=torch.contiguous_format)
    for pair, (magnitude, sign) in zip(pairs, _PLACES, strict=True):
        halves |= (pair & 7) << magnitude | pair >> 3 << sign
    return halves.view(torch.uint8)


def from_words(words: Tensor) -> Tensor:
    halves = words.contiguous().view(torch.int16)
    return torch.cat([(halves >> magnitude & 7 | (halves >> sign & 1) << 3).byte() for magnitude, sign in _PLACES], -1)


def to_block_bytes(factors: Tensor) -> Tensor:
    return ((factors * (1 << _BLOCK_SHIFT)).half().view(torch.int16) >> _BLOCK_SHIFT).byte()


def from_block_bytes(stored: Tensor) -> Tensor:
    return (stored.short() << _BLOCK_SHIFT).view(torch.float16) / (1 << _BLOCK_SHIFT)
