"""How the ranks of a sharded graph get their weights from the whole model's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from adamk.errors import InputError
from adamk.graph.blocks import Graph
from adamk.graph.op import Weight
from adamk.spec import GpuSpec

HEAD_PART = ".part"
"""Ends the name of a rank's rows of a tied head. Every rank needs the embedding's whole table beside them."""


@dataclass(frozen=True)
class Span:
    """`size` rows of a matrix that the ranks divide into equal `parts`. Row i is start + i // run * stride + i % run.

    With fewer parts than ranks, neighbouring ranks have the same part.
    """

    size: int
    parts: int
    start: int
    run: int
    stride: int
    order: str | None = None
    """Names an activation order. The rows are put in that order before they are divided."""

    def part_of(self, rank: int, ranks: int) -> int:
        return rank * self.parts // ranks


@dataclass(frozen=True)
class Cut:
    """One rank's part of the tensor `source`. A stack of experts is cut as each of its matrices would be.

    | kind    | A rank has                                                                               |
    |---------|------------------------------------------------------------------------------------------|
    | rows    | its part of each of `spans`, end to end. A bias counts as one column.                    |
    | filters | the same along the first axis of a convolution's taps.                                   |
    | columns | an equal run of them; with `order`, after that activation order of them has been undone. |
    | once    | all of it if it is the first, and else zeros: a bias that joins a sum over the ranks.    |

    The ranks' parts of experts may reach past the tensor's end. Its last row then repeats, and its columns are zeros.
    """

    source: str
    kind: Literal["rows", "filters", "columns", "once"]
    spans: tuple[Span, ...] = ()
    order: str | None = None


@dataclass(frozen=True)
class Sharding:
    whole: Graph
    """The model on one card, which a checkpoint is matched to."""
    graph: Graph
    """What every rank runs."""
    cuts: Mapping[str, Cut]
    """By the name of a weight of `graph`, with LAYER left in all names. The other weights stay whole.

    Where blocks cut a weight in different ways, it has an entry for each layer, with the layer's number in the key.
    """

    def cut_of(self, weight: Weight, layer: int) -> Cut | None:
        return self.cuts.get(weight.in_layer(layer), self.cuts.get(weight.name))


def require_one_card(gpu: GpuSpec, subject: str) -> None:
    if gpu.count > 1:
        raise InputError(f"{subject} works on one GPU only, and this deployment has gpu.count={gpu.count}.")
