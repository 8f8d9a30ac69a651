"""The interpreter behind the megakernel's interface, so that a CPU runs the same engines, plugins and checks."""

import torch
from torch import Tensor

from adamk.artifact.kernel import BAD_LENGTH, BAD_TOKEN
from adamk.errors import CheckError
from adamk.runtime.device.megakernel import NOT_FINITE, check_inputs
from adamk.runtime.eager.batch import Row
from adamk.runtime.eager.interpreter import Interpreter


def greedy(logits: Tensor) -> list[int]:
    return torch.where(logits.isfinite().all(-1), logits.argmax(-1), NOT_FINITE).tolist()


class InterpretedKernel:
    """Keeps a `Megakernel`'s contract."""

    def __init__(self, interpreter: Interpreter, batch: int, max_context: int) -> None:
        self._interpreter, self._max_context = interpreter, max_context
        self._device = device = interpreter.cache.device
        self.logits = torch.zeros((batch, interpreter.graph.vocabulary), dtype=torch.float32, device=device)
        self.next_tokens = torch.zeros(batch, dtype=torch.int32, device=device)
        self.fault = torch.zeros((), dtype=torch.int32, device=device)

    def step(
        self, tokens: Tensor, lengths: Tensor, tables: Tensor, advance: bool = False, value_tables: Tensor | None = None
    ) -> None:
        check_inputs(len(self.logits), self._device, tokens, lengths, tables)
        longest = min(self._max_context, tables.shape[1] * self._interpreter.cache.page_tokens)
        if ((lengths < 0) | (lengths > longest)).any():
            self.fault.fill_(BAD_LENGTH)
        elif (((tokens < 0) | (tokens >= self.logits.shape[1])) & (lengths > 0)).any():
            self.fault.fill_(BAD_TOKEN)
        if self.fault:
            self.next_tokens.fill_(NOT_FINITE)
        elif live := [row for row, length in enumerate(lengths.tolist()) if length]:
            keys, values = tables.tolist(), (tables if value_tables is None else value_tables).tolist()
            rows = [Row([int(tokens[i])], int(lengths[i]) - 1, keys[i], value_pages=values[i]) for i in live]
            self.logits[live] = logits = self._interpreter.forward(rows)
            self.next_tokens[live] = chosen = tokens.new_tensor(greedy(logits))
            if advance:
                tokens[live] = chosen.clamp(min=0)
                lengths[live] = torch.where(chosen < 0, 0, lengths[live] + 1)

    def check(self) -> None:
        if word := int(self.fault):
            raise CheckError(self.explain(word))

    def explain(self, word: int) -> str:
        return f"The kernel refused its input: a {'length' if word == BAD_LENGTH else 'token'} is out of range."

    def expert_choices(self) -> Tensor:
        return self._interpreter.expert_choices()

    def reset(self) -> None:
        self.fault.zero_()
