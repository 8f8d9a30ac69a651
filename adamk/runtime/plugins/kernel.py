"""One of an artifact's kernels, on an engine's weights and KV pool."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import KernelInfo
from adamk.runtime.plugins.interpreted import InterpretedKernel
from adamk.runtime.plugins.pool import Pool


class Kernel(Protocol):
    """What a plugin needs of a `Megakernel`."""

    @property
    def logits(self) -> Tensor: ...

    @property
    def next_tokens(self) -> Tensor: ...

    @property
    def fault(self) -> Tensor: ...

    def step(
        self, tokens: Tensor, lengths: Tensor, tables: Tensor, advance: bool = False, value_tables: Tensor | None = None
    ) -> None: ...

    def explain(self, word: int) -> str: ...


def bind_kernel(artifact: Artifact, info: KernelInfo, weights: Mapping[str, Tensor], pool: Pool) -> Kernel:
    if pool.device.type == "cpu":
        return InterpretedKernel(info, artifact.graph, weights, pool)
    from adamk.runtime.device.megakernel import Megakernel

    return Megakernel(info, artifact.read(info.cubin), artifact.graph, weights, *pool.views())
