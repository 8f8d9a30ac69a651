"""Where each element of a reshaped, sliced or joined tensor comes from.

Such nodes are not matched by their spelling. They are run on a tensor of element numbers, and a pattern asks only that
the right elements end up in the right places.
"""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from adamk.capture.trace import bare, name_of, shape_of

_RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_MOVES = {
    "broadcast_to", "cat", "chunk", "expand", "narrow", "neg", "permute", "repeat", "repeat_interleave", "select",
    "slice", "split", "split_with_sizes", "stack", "transpose", "unbind",
}  # fmt: skip
_MAX_ELEMENTS = 2**22
"""Well above any vocabulary. Numbering a gathered set of experts would take gigabytes."""


@dataclass(frozen=True)
class View:
    root: Node
    """The node that computed the elements."""
    numbers: Tensor
    """The place of each in the flattened root, from 1, and negative where it is negated."""
    moves: tuple[Node, ...] = ()
    """The nodes on the way that did more than change the shape."""

    @property
    def whole(self) -> bool:
        """Whether, flattened, this is the root."""
        return self.numbers.flatten().equal(numbered(self.root).flatten())

    def as_slice(self) -> dict[str, int] | None:
        """The attrs of the `slice` op that gives this from the root, if there is one.

        Where each head comes several times over, they are for one of each, and `repeats` says how many.
        """
        if not self.numbers.numel() or self.numbers.min() < 1:
            return None
        heads, counts = torch.unique_consecutive(self.numbers[None, None].flatten(0, -2), dim=0, return_counts=True)
        places, repeats = heads.flatten() - 1, int(counts[0])
        repeated = {"repeats": repeats} if repeats > 1 else {}
        jumps = (places.diff() != 1).nonzero().flatten().tolist()
        start, run = int(places[0]), jumps[0] + 1 if jumps else len(places)
        stride, index = int(places[run]) - start if jumps else run, torch.arange(len(places))
        regular = stride >= run and len(places) % run == 0 and places.equal(start + index // run * stride + index % run)
        attrs = {"start": start, "run": run, "stride": stride, **repeated}
        return attrs if regular and counts.eq(repeats).all() else None


def numbered(node: Node) -> Tensor:
    shape = shape_of(node)
    return torch.arange(1, prod(shape) + 1).view(shape)


def view_of(node: Node) -> View:
    node = bare(node)
    if not _is_view(node):
        return View(node, numbered(node) if is_plain(node) else torch.empty(0))
    views = {it: view_of(it) for it in node.all_input_nodes}
    # An empty part of a join has no say, wherever it was cut from.
    first, *others = [view for it, view in views.items() if not is_plain(it) or 0 not in shape_of(it)] or views.values()
    if any(view.root is not first.root for view in others):
        return View(node, numbered(node))
    if name_of(node) in _RESHAPES:
        return View(first.root, first.numbers.reshape(shape_of(node)), first.moves)
    assert callable(node.target)
    numbers = node.target(*map_arg(node.args, lambda it: views[it].numbers), **node.kwargs)
    moves = tuple(move for view in views.values() for move in view.moves)
    # A split gives a list, and is the move that its items are blamed on.
    moved = name_of(node) != "getitem" and not (is_plain(node) and numbers.flatten().equal(first.numbers.flatten()))
    return View(first.root, numbers, (*moves, node) if moved else moves)


def _is_view(node: Node) -> bool:
    name, inputs = name_of(node), node.all_input_nodes
    if name == "getitem":
        return _is_view(inputs[0])
    if name not in _RESHAPES | _MOVES or node.target is torch.ops.aten.view.dtype:
        return False
    splits = name in ("chunk", "split", "split_with_sizes", "unbind")
    return all(map(is_plain, inputs)) and (splits or is_plain(node)) and (len(inputs) == 1 or name in ("cat", "stack"))


def is_plain(node: Node) -> bool:
    """Whether the node gives one tensor, of a fixed shape and no larger than a token's activations can be."""
    value = node.meta.get("val")
    fixed = isinstance(value, Tensor) and all(isinstance(size, int) for size in value.shape)
    return fixed and prod(shape_of(node)) <= _MAX_ELEMENTS
