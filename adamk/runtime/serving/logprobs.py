"""Log probabilities on their way from the device's logits to a request's events."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from adamk.runtime.device.streams import download
from adamk.runtime.serving.api import Logprobs


class PendingLogprobs(NamedTuple):
    """For each row, on the host once its step has come back."""

    chosen: Tensor
    top: Tensor
    top_ids: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, top: int) -> "PendingLogprobs":
        """Each row's token, and its `top` likeliest."""
        logprobs = logits.log_softmax(-1)
        own = logprobs.gather(-1, tokens.clamp(min=0).long()[:, None])
        return cls(*map(download, (own, *logprobs.topk(min(max(top, 1), logits.shape[-1])))))

    def read(self, counts: Sequence[int | None]) -> list[Logprobs | None]:
        """With so many of the likeliest for each row, or nothing for None."""
        return [
            None if count is None else Logprobs(chosen[0], tuple(zip(ids, top, strict=True))[:count])
            for count, chosen, top, ids in zip(counts, *(part.tolist() for part in self), strict=True)
        ]
