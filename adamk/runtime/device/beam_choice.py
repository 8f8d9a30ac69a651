"""A search's choice of the next beams, in two helper kernels around PyTorch's top-k."""

from typing import NamedTuple

import torch
from torch import Tensor

from adamk.artifact.helpers import ChoiceArguments, TotalsArguments
from adamk.runtime.device.helper_kernels import Helpers, address_of


class Allowed(NamedTuple):
    """What may follow the beams at one depth."""

    tree: Tensor | None
    """The nodes of a prefix tree."""
    end_tokens: Tensor | None
    columns: int
    """The most tokens that may follow one beam."""

    @property
    def arguments(self) -> dict[str, int]:
        return {
            "tree": address_of(self.tree),
            "end_tokens": address_of(self.end_tokens),
            "end_count": 0 if self.end_tokens is None else len(self.end_tokens),
            "columns": self.columns,
        }


class FusedChoice:
    """All tensors are contiguous, and as the kernels' arguments describe them."""

    def __init__(self, helpers: Helpers) -> None:
        assert helpers.info.beams
        self._info = info = helpers.info.beams
        self._totals, self._choice = (helpers.load(it.entry, it.smem_bytes) for it in (info.totals, info.choice))

    def totals(
        self,
        logits: Tensor,
        chosen: Tensor | None,
        rows: Tensor | None,
        scores: Tensor,
        nodes: Tensor,
        allowed: Allowed,
    ) -> Tensor:
        totals = scores.new_empty((len(scores), allowed.columns))
        addresses = _addresses(logits=logits, chosen=chosen, rows=rows, scores=scores, nodes=nodes, totals=totals)
        self._totals.launch(len(scores), self._info.totals.threads, TotalsArguments(**addresses, **allowed.arguments))
        return totals

    def choose(
        self, scores: Tensor, places: Tensor, nodes: Tensor, allowed: Allowed, kept: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Gives the candidates, and the parents, tokens, nodes and scores of up to `kept` beams."""
        count, kept = len(scores), min(kept, len(scores))
        candidates, beams = places.new_empty((4, count)), places.new_empty((3, kept))
        beam_scores = torch.empty(kept, dtype=torch.float32, device=scores.device)
        results = _addresses(candidates=candidates, beams=beams, beam_scores=beam_scores)
        given = _addresses(scores=scores, places=places, nodes=nodes) | allowed.arguments
        self._choice.launch(1, self._info.choice.threads, ChoiceArguments(size=count, kept=kept, **given, **results))
        return candidates, [*beams, beam_scores]


def _addresses(**tensors: Tensor | None) -> dict[str, int]:
    return {name: address_of(tensor) for name, tensor in tensors.items()}
