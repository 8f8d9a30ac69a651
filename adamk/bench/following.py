"""Has a transformers model use an engine's choices of experts, so that a near-tie does not count as an error."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from adamk.runtime.routing import followed

_NOISE_ALLOWED = 4
"""A gap is also a near-tie up to this many times the most that transformers' 16 bits move a score of the token."""


class Following(TorchFunctionMode):
    """Answers each layer's `topk`, and leaves the softmax and the weights to the model.

    A float32 pass checks the choices. Let the 16-bit one go first: it shows how far rounding moves each token's scores.
    """

    def __init__(self, choices: Tensor) -> None:
        """`choices` is [layers, tokens, top]."""
        super().__init__()
        self._choices = choices
        self._layer = self._first = 0
        self._router: tuple[Tensor, ...] = ()
        self._rounded: dict[tuple[int, int, int], Tensor] = {}

    def at(self, first: int) -> "Following":
        """For a pass that starts with this token."""
        self._layer, self._first = 0, first
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk):
            chosen = self._next_choices()
            return torch.return_types.topk((args[0].gather(1, chosen), chosen))
        result = func(*args, **(kwargs or {}))
        if func is functional.linear:
            self._router = args[0], args[1], result  # if it is the last before a topk
        return result

    def _next_choices(self) -> Tensor:
        (x, router, scores), layer = self._router, self._layer
        self._layer += 1
        given = self._choices[layer, self._first : self._first + len(scores)].to(scores.device, torch.long)
        if scores.dtype != torch.float32:
            self._rounded[layer, self._first, len(scores)] = scores
            return given.clamp(0, len(router) - 1)
        moved = (self._rounded.get((layer, self._first, len(scores)), scores) - scores).abs().amax(-1)
        return followed(given, x, router, scores, layer, _NOISE_ALLOWED * moved)
