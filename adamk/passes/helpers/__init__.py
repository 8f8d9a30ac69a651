"""The small kernels that run around the megakernel: prefill's fused parts, the sampler, the plugins' step counters."""

from adamk.passes.helpers.build import Helpers

__all__ = ["Helpers"]
