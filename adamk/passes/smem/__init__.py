"""Finds every frame layout that the card, the model and the workload allow."""

from adamk.passes.smem.solve import Smem, solve

__all__ = ["Smem", "solve"]
