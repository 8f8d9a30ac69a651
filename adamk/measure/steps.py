"""A workload's step as the product runs it: by the megakernel on a GPU, by the interpreter on a CPU."""

from collections.abc import Mapping
from typing import Protocol, cast

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import KernelInfo
from adamk.errors import CheckError
from adamk.measure.routed import Routed
from adamk.measure.workload import Workload
from adamk.runtime.decoders import Kernel, greedy
from adamk.runtime.eager.batch import Row
from adamk.runtime.eager.interpreter import Interpreter


class RepeatedStep(Protocol):
    """Every run decodes the same tokens at the same positions."""

    def launch(self) -> object:
        """Starts a step, and need not wait for it."""

    def logits(self) -> Tensor:
        """Runs a step to its end, and raises CheckError if it or an earlier one went wrong."""

    def expert_choices(self) -> Tensor:
        """Those of a mixture's last step, [layers, batch, top]."""


def bind_step(artifact: Artifact, info: KernelInfo, weights: Mapping[str, Tensor], workload: Workload) -> RepeatedStep:
    if workload.device.type != "cuda":
        return InterpretedStep(weights, workload)
    from adamk.runtime.device.megakernel import Megakernel

    cache = workload.cache
    kernel = Megakernel(info, artifact.read(info.cubin), artifact.graph, weights, cache.keys, cache.values)
    return KernelStep(kernel, workload)


class KernelStep:
    def __init__(self, kernel: Kernel, workload: Workload) -> None:
        self._kernel = kernel
        self._inputs = workload.tokens, workload.lengths, workload.tables

    def launch(self) -> None:
        self._kernel.step(*self._inputs)

    def logits(self) -> Tensor:
        kernel = self._kernel
        kernel.logits.fill_(torch.nan)  # so that an earlier step's logit cannot pass for this one's
        self.launch()
        kernel.check()
        if (chosen := kernel.next_tokens.tolist()) != (best := greedy(kernel.logits)):
            raise CheckError(f"The megakernel chose the tokens {chosen}, but its own logits favour {best}.")
        return kernel.logits.clone()

    def expert_choices(self) -> Tensor:
        return cast(Routed, self._kernel).expert_choices().clone()


class InterpretedStep:
    def __init__(self, weights: Mapping[str, Tensor], workload: Workload) -> None:
        self._interpreter = Interpreter(workload.graph, weights, workload.cache)
        rows = zip(workload.tokens.tolist(), workload.tables.tolist(), strict=True)
        self._rows = [Row([token], workload.context - 1, pages) for token, pages in rows]

    def launch(self) -> Tensor:
        return self._interpreter.forward(self._rows)

    def logits(self) -> Tensor:
        return self.launch()

    def expert_choices(self) -> Tensor:
        return self._interpreter.expert_choices()
