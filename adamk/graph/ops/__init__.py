"""The definitions of the ops. Passes tell them apart by the families named here."""

from adamk.graph.ops.attention import Attention, Positional, PositionScale, Rope
from adamk.graph.ops.collectives import Collective
from adamk.graph.ops.elementwise import Elementwise
from adamk.graph.ops.latent import LatentAttention
from adamk.graph.ops.norms import Norm
from adamk.graph.ops.products import Embedding, ExpertProduct, Given, Product, Route, Selection
from adamk.graph.ops.recurrent import GatedDelta, Mamba2, Recurrent

__all__ = [
    "Attention", "Collective", "Elementwise", "Embedding", "ExpertProduct", "GatedDelta", "Given", "LatentAttention",
    "Mamba2", "Norm", "PositionScale", "Positional", "Product", "Recurrent", "Rope", "Route", "Selection",
]  # fmt: skip
