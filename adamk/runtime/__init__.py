"""Runs artifacts. Nothing here compiles."""

from adamk.runtime.engine import Completion, Engine, Piece, RankedItem, load
from adamk.runtime.weights.lossless import FrozenWeights

__all__ = ["Completion", "Engine", "FrozenWeights", "Piece", "RankedItem", "load"]
