"""A plugin's copies of an engine's weights: whether there is room for them, and how no step reads a stale one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import ENGINE_BYTES, engine_cache_bytes
from adamk.checkpoint.files import some
from adamk.errors import CheckError
from adamk.runtime.plugins.fit import Host
from adamk.runtime.runner import OwnKernel
from adamk.runtime.weights.lossless import NO_ROOM, Copies, copies_within
from adamk.runtime.weights.watch import Watch, checksums

WOULD_GO_STALE = (
    "The engine's weights can change, so the kernels read those, and no losslessly packed copy. "
    "A step is slower than the plan predicts."
)
CHECKED_EACH_STEP = (
    "Some code has taken the address of weights of which the plugin has its own copy, and could write to them at any "
    "time. So they are read again before every step, which is slow. Restart the engine to end that."
)
_PARKED = -1
"""A fault word with all bits set."""


def copies_for(artifact: Artifact, host: Host, weights: Mapping[str, Tensor]) -> Copies | str:
    """Or else why there are none. Call before the engine sizes its cache, which then counts them as weights."""
    if not artifact.record.plain_kernels:
        return {}
    if host.changes_weights:
        return WOULD_GO_STALE
    memory = artifact.plan.memory
    cache_bytes = engine_cache_bytes(artifact) + memory.state_bytes if host.cache_bytes is None else host.cache_bytes
    copies = copies_within(artifact, weights, cache_bytes + memory.working_bytes + ENGINE_BYTES + _withheld_bytes(host))
    return NO_ROOM if copies is None else copies


def _withheld_bytes(host: Host) -> int:
    """Those that are free, and beyond the engine's share of the card."""
    if host.share == 1:
        return 0
    free, total = torch.cuda.mem_get_info(host.device)
    return max(free + torch.cuda.memory_reserved(host.device) - int(host.share * total), 0)


class KernelPair:
    """A kernel that reads packed copies, and a plain one that can take its place in graphs that are already captured.

    Every step launches both. One is parked by its fault word, so it leaves at once and gives -1 for each token.
    """

    def __init__(self, packed: OwnKernel, plain: OwnKernel) -> None:
        self._both, self._running = (packed, plain), packed
        self.logits = plain.logits = packed.logits
        plain.fault.fill_(_PARKED)

    def step(self, *inputs: Tensor, **options: object) -> None:
        for kernel in self._both:
            kernel.step(*inputs, **options)  # type: ignore[arg-type]

    @property
    def next_tokens(self) -> Tensor:
        return self._both[0].next_tokens & self._both[1].next_tokens

    @property
    def fault(self) -> Tensor:
        return self._both[0].fault & self._both[1].fault

    def explain(self, word: int) -> str:
        return self._running.explain(word)

    def expert_choices(self) -> Tensor:
        return self._running.expert_choices()

    def leave_copies(self) -> None:
        """No step may be running."""
        packed, self._running = self._both
        self._running.fault.copy_(packed.fault)
        packed.fault.fill_(_PARKED)


StepKernel = OwnKernel | KernelPair


class Originals:
    """The engine's parameters of which the plugin has a copy from the checkpoint, which cannot follow a change."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._sums = checksums(parameters)
        self.watch = Watch(parameters)
        self.exposed: set[str] = set()
        """Whoever has their address may write without PyTorch's knowledge."""

    def check(self, engine: str, serving: bool) -> None:
        """Raises if one has changed. Until it is `serving`, an engine may take addresses to warm its kernels up."""
        if not (suspects := self.exposed.union(self.watch.touched())):
            return
        sums = checksums({name: self.watch.tensors[name] for name in sorted(suspects)})
        changed = [name for name, found in sums.items() if not torch.equal(found, self._sums[name])]
        self.exposed.update(suspects if serving else changed)
        if changed:
            raise CheckError(
                f"{engine}'s {some(changed)} has changed, and the megakernel's own copy of it cannot follow. "
                "Save the new weights and deploy them, or serve without the plugin."
            )
        self.watch.renew()
