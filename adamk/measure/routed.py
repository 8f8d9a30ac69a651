"""Decoders that tell which experts their last step chose, as int32 [layers, rows, top]."""

from collections.abc import Sequence
from typing import Protocol, cast

from torch import Tensor

from adamk.runtime.decoders import InterpretedDecoder, Kernel, KernelDecoder
from adamk.runtime.eager.batch import Row


class Routed(Protocol):
    def expert_choices(self) -> Tensor: ...


class RoutedInterpreter(InterpretedDecoder):
    def expert_choices(self) -> Tensor:
        return self._interpreter.expert_choices()


class RoutedKernels(KernelDecoder):
    def expert_choices(self) -> Tensor:
        return cast(Routed, self._last).expert_choices()[:, : self._rows].clone()

    def _prepare(self, rows: Sequence[Row], steps: int) -> tuple[Kernel, tuple[Tensor, Tensor, Tensor]]:
        self._last, inputs = super()._prepare(rows, steps)
        self._rows = len(rows)
        return self._last, inputs
