"""The interpreter behind the megakernel's interface, so that a CPU runs the same engine."""

import torch
from torch import Tensor

from adamk.runtime.decoders import greedy
from adamk.runtime.eager.batch import Row
from adamk.runtime.eager.interpreter import Interpreter


class InterpretedKernel:
    def __init__(self, interpreter: Interpreter, batch: int, vocabulary: int) -> None:
        self._interpreter = interpreter
        self.logits = torch.zeros((batch, vocabulary), dtype=torch.float32)
        self.next_tokens = torch.zeros(batch, dtype=torch.int32)

    def step(self, tokens: Tensor, lengths: Tensor, tables: Tensor, advance: bool = False) -> None:
        """As `Megakernel.step`."""
        if not (live := [row for row, length in enumerate(lengths.tolist()) if length]):
            return
        logits = self._interpreter.forward(
            [Row([int(tokens[i])], int(lengths[i]) - 1, tables[i].tolist()) for i in live]
        )
        chosen = torch.tensor(greedy(logits), dtype=torch.int32)
        self.logits[live], self.next_tokens[live] = logits, chosen
        if advance:
            tokens[live] = chosen.clamp(min=0)
            lengths[live] = torch.where(chosen < 0, 0, lengths[live] + 1)

    def check(self) -> None:
        """A step that fails raises at once."""

    def reset(self) -> None:
        """No step leaves anything behind."""
