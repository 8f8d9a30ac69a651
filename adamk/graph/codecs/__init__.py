"""A codec owns one way of storing a tensor: its sizes, how PyTorch and the device decode it, and what that costs."""

from adamk.graph.codecs.codec import DENSE, ELEMENT_BYTES, FLOAT32, INDICES, Codec, Tiles
from adamk.graph.codecs.grouped import (
    BLOCK_COLUMNS,
    CODE_ORDER,
    MXFP4,
    NVFP4,
    RECORD_COLUMNS,
    SLAB_ROWS,
    WHOLE_ROW,
    Codes,
    ScaleType,
    WeightFormat,
)
from adamk.graph.codecs.lossless import LOSSLESS, Lossless

__all__ = [
    "BLOCK_COLUMNS", "CODE_ORDER", "DENSE", "ELEMENT_BYTES", "FLOAT32", "INDICES", "LOSSLESS", "MXFP4", "NVFP4",
    "RECORD_COLUMNS", "SLAB_ROWS", "WHOLE_ROW", "Codec", "Codes", "Lossless", "ScaleType", "Tiles", "WeightFormat",
]  # fmt: skip
