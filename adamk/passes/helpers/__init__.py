"""The small kernels that run around the megakernel: the fused parts of prefill, the sampler, the plugins' ledger."""

from adamk.passes.helpers.build import Helpers

__all__ = ["Helpers"]
