"""Rules out the tokens that grammars forbid. A step's masks are made on the host, and applied on the device."""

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
    packed = upload(_masks(step, rows, vocabulary), logits.device)
    places = torch.arange(8, dtype=torch.uint8, device=logits.device)
    forbidden = (packed[:, :, None] >> places & 1).flatten(1)[:, :vocabulary] == 0
    return logits.masked_fill(forbidden & logits.isfinite(), NEVER)  # A fault must still show.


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
