"""Rules out the tokens that grammars forbid. A step's masks are made on the host, and applied on the device."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamk.runtime.device.streams import upload
from adamk.runtime.serving.sampler import NEVER
from adamk.scheduling.steps import Step

UNMASKED = -2
"""In a draft, it replaces a token whose row has no mask. That row is never kept."""


def masked(step: Step, logits: Tensor) -> Tensor:
    """A copy of the step's logits. All earlier steps must have landed, and its drafts must be known on the host."""
    rows, vocabulary = logits.shape
    bits, penalties = _factors(vocabulary, logits.device)
    forbidden = upload(~_masks(step, rows, vocabulary)[:, :, None], logits.device) & bits
    # A sum with NEVER is NEVER, unless the logit is not finite: a fault must still show.
    return logits.addcmul(forbidden.view(rows, -1)[:, :vocabulary], penalties)


@cache
def _factors(vocabulary: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A byte's bits, and for each token what turns its own bit into NEVER. So a mask takes only two small kernels."""
    bits = 1 << np.arange(8, dtype=np.uint8)
    return upload(bits, device), upload(np.resize(np.float32(NEVER) / bits, vocabulary), device)


def _masks(step: Step, rows: int, vocabulary: int) -> NDArray[np.uint8]:
    """A row whose token will be dropped allows everything, like one without a grammar."""
    packed, first = np.full((rows, -(-vocabulary // 8)), 0xFF, dtype=np.uint8), 0
    for sequence, draft in zip(step.sequences, step.drafts or [[]] * len(step.sequences), strict=True):
        if (matcher := sequence.request.matcher) and not sequence.ended:
            masks = matcher.masks(draft)
            for row, mask in enumerate(masks, first):
                packed[row] = np.frombuffer(mask, dtype=np.uint8)
            if 0 < len(masks) <= len(draft):
                draft[len(masks) - 1] = UNMASKED
        first += 1 + len(draft)
    return packed
