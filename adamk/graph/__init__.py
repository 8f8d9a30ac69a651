"""What the compiler and the runtime share: ops, blocks, state and codecs."""

from adamk.graph.blocks import CARRIED, PACKED_COPY, Block, Graph
from adamk.graph.op import LAYER, OPS, Op, PagedState, Weight

__all__ = ["CARRIED", "LAYER", "OPS", "PACKED_COPY", "Block", "Graph", "Op", "PagedState", "Weight"]
