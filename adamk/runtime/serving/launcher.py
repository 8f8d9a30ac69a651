"""Queues a step of any number of rows, from several sources, in the launches that its routes choose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from adamk.runtime.device.megakernel import Tree
from adamk.runtime.runner import Kernel, StepInputs
from adamk.scheduling.routes import Routes


class Scored(NamedTuple):
    """Of some rows. The next step may overwrite both."""

    logits: Tensor
    chosen: Tensor
    """As a kernel's `next_tokens`."""


@dataclass(frozen=True)
class Launcher:
    kernels: Mapping[int, Kernel]
    """For each of the routes' sizes."""
    routes: Routes

    def queue(self, parts: Sequence[StepInputs], context: int) -> tuple[list[Scored], list[int]]:
        """Gives each part's results, and the sizes that were launched. A part's tree counts rows from its own first."""
        order = sorted(range(len(parts)), key=lambda index: parts[index].tree is None)
        ordered = [parts[index] for index in order]
        counts = [len(part.tokens) for part in ordered]
        trees = [len(part.tokens) for part in ordered if part.tree]
        launches = self.routes.launches(sum(counts[len(trees) :]), context, trees)
        tokens, lengths, tables = map(_joined, zip(*(part[:3] for part in ordered), strict=True))
        seats = _joined(given) if (given := [part.seats for part in ordered if part.seats is not None]) else None
        starts, results, first = list(accumulate(counts, initial=0)), list[Scored](), 0
        for size, count in launches:
            rows, kernel = slice(first, first + count), self.kernels[size]
            placed = zip(starts, ordered, strict=False)
            own = {at - first: part.tree for at, part in placed if part.tree and first <= at < rows.stop}
            tree, seated = _forest(own, lengths[rows]), None if seats is None else seats[rows]
            kernel.step(tokens[rows], lengths[rows], tables[rows], tree=tree, seats=seated)
            if tree:
                kernel.replay()
            logits, chosen = kernel.logits[:count], kernel.next_tokens[:count]
            first = rows.stop
            results.append(Scored(logits, chosen) if first == len(tokens) else Scored(logits.clone(), chosen.clone()))
        split = (torch.split(_joined(column), counts) for column in zip(*results, strict=True))
        by_part = dict(zip(order, map(Scored, *split), strict=True))
        return [by_part[index] for index in range(len(parts))], [launch.size for launch in launches]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors)) if tensors[1:] else tensors[0].contiguous()


def _forest(trees: Mapping[int, Tree], lengths: Tensor) -> Tree | None:
    """`trees` are by their first rows, and lie together at the start. Each row after them stands alone."""
    if not trees:
        return None
    alone = lengths[sum(len(tree.slots) for tree in trees.values()) :]
    ancestors = [*(tree.ancestors << at for at, tree in trees.items()), torch.zeros_like(alone, dtype=torch.int64)]
    return Tree(torch.cat(ancestors), torch.cat([*(tree.slots for tree in trees.values()), alone - 1]))
