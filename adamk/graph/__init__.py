"""What the compiler and the runtime share: ops, blocks, state and codecs."""

from adamk.graph.blocks import (
    CARRIED,
    ELEMENTWISE,
    EXPERT_KINDS,
    LAYER,
    MATRIX_KINDS,
    PACKED_COPY,
    Graph,
    Op,
    Weight,
    frequencies_in,
)

__all__ = [
    "CARRIED",
    "ELEMENTWISE",
    "EXPERT_KINDS",
    "LAYER",
    "MATRIX_KINDS",
    "PACKED_COPY",
    "Graph",
    "Op",
    "Weight",
    "frequencies_in",
]
