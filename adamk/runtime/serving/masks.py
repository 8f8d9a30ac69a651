"""Rules out the tokens that grammars forbid. A step's masks are made on the host, and applied on the device."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamk.runtime.device.streams import upload
from adamk.runtime.serving.sampler import NEVER
from adamk.scheduling.steps import Step

UNMASKED = -2
"""In a draft, it replaces a token whose row has no mask. That row is never kept."""


class _Buffers(NamedTuple):
    """For some rows. Each has a bit for every token, which is set if that is forbidden."""

    host: NDArray[np.uint8]
    staged: Tensor
    """The same memory."""
    packed: Tensor
    spread: Tensor
    """A byte for each bit."""
    by_token: Tensor
    """A view of that."""


class Masker:
    """It keeps its buffers and their views: for a small model, each operation's host time shows in every token's."""

    def __init__(self, most_rows: int, vocabulary: int, device: torch.device) -> None:
        self._most_rows, self._vocabulary, self._device = most_rows, vocabulary, device
        bits = 1 << np.arange(8, dtype=np.uint8)
        self._bits = upload(bits, device)
        self._penalties = upload(np.resize(np.float32(NEVER) / bits, vocabulary), device)
        self._buffers: dict[int, _Buffers] = {}

    def masked(self, step: Step, logits: Tensor) -> Tensor:
        """A copy of the step's logits. All earlier steps must have landed, and its drafts must be known on the host."""
        buffers = self._buffers_for(len(logits))
        _write_masks(step, buffers.host)
        torch.bitwise_and(buffers.packed.copy_(buffers.staged, non_blocking=True), self._bits, out=buffers.spread)
        # A sum with NEVER is NEVER, unless the logit is not finite: a fault must still show.
        return logits.addcmul(buffers.by_token, self._penalties)

    @cached_property
    def _memory(self) -> tuple[Tensor, Tensor, Tensor]:
        shape, pinned = (self._most_rows, -(-self._vocabulary // 8)), self._device.type == "cuda"
        packed = torch.empty((*shape, 1), dtype=torch.uint8, device=self._device)
        return torch.empty((*shape, 1), dtype=torch.uint8, pin_memory=pinned), packed, packed.new_empty((*shape, 8))

    def _buffers_for(self, rows: int) -> _Buffers:
        if rows not in self._buffers:
            staged, packed, spread = (tensor[:rows] for tensor in self._memory)
            by_token = spread.flatten(1)[:, : self._vocabulary]
            self._buffers[rows] = _Buffers(staged.numpy()[:, :, 0], staged, packed, spread, by_token)
        return self._buffers[rows]


def _write_masks(step: Step, forbidden: NDArray[np.uint8]) -> None:
    """A row whose token will be dropped allows everything, like one without a grammar."""
    forbidden.fill(0)
    first = 0
    for sequence, draft in zip(step.sequences, step.drafts or [[]] * len(step.sequences), strict=True):
        if (matcher := sequence.request.matcher) and not sequence.ended:
            masks = matcher.masks(draft)
            for row, mask in enumerate(masks, first):
                np.invert(np.frombuffer(mask, dtype=np.uint8), out=forbidden[row])
            if 0 < len(masks) <= len(draft):
                draft[len(masks) - 1] = UNMASKED
        first += 1 + len(draft)
