"""Runs artifacts. Nothing here compiles."""

from adamk.runtime.engine import Completion, Engine, Piece, RankedItem, load

__all__ = ["Completion", "Engine", "Piece", "RankedItem", "load"]
