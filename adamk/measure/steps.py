"""A workload's step as the product runs it: by the megakernel on a GPU, by the interpreter on a CPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import KernelInfo
from adamk.errors import CheckError
from adamk.measure.workload import Workload
from adamk.runtime.eager.kernel import greedy
from adamk.runtime.runner import Kernel, bind_kernel


class KernelStep:
    """Every run decodes the same tokens at the same positions."""

    def __init__(self, kernel: Kernel, workload: Workload) -> None:
        self._kernel = kernel
        self._inputs = workload.tokens, workload.lengths, workload.tables
        self.expert_choices = kernel.expert_choices

    def launch(self) -> None:
        self._kernel.step(*self._inputs)

    def logits(self) -> Tensor:
        """Runs a step to its end, and raises CheckError if it or an earlier one went wrong."""
        kernel = self._kernel
        kernel.logits.fill_(torch.nan)  # so that an earlier step's logit cannot pass for this one's
        self.launch()
        kernel.check()
        if (chosen := kernel.next_tokens.tolist()) != (best := greedy(kernel.logits)):
            raise CheckError(f"The megakernel chose the tokens {chosen}, but its own logits favour {best}.")
        return kernel.logits.clone()


def bind_step(artifact: Artifact, info: KernelInfo, weights: Mapping[str, Tensor], workload: Workload) -> KernelStep:
    return KernelStep(bind_kernel(artifact, info, weights, workload.cache), workload)
