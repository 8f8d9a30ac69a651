"""Runs artifacts. Nothing here compiles."""

from adamk.runtime.engine import Completion, Engine, Piece, load

__all__ = ["Completion", "Engine", "Piece", "load"]
