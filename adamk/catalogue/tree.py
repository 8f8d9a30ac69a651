"""A list of allowed outputs as a prefix tree, in one table that the host and the device both walk."""

import operator
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adamk.artifact.helpers import Node
from adamk.errors import InputError
from adamk.spec import WIDEST_BEAM

_TOKEN, _CHILDREN = map(Node._fields.index, ("token", "children"))
_OUTSIDE = "A choice has a token id outside the model's vocabulary."
_WORD = np.dtype(">i4")
"""With the high byte first, paths sort as bytes. A list of a million tokens then holds the GIL for milliseconds."""


class Level(NamedTuple):
    """The nodes at one depth that have children. Each takes a row of a step, which scores its children."""

    widest: int
    """The most children that one has."""
    subtrees: tuple[int, ...]
    """How many such nodes lie in each one's subtree, itself included. Only the `WIDEST_BEAM` largest, descending."""


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """Every choice ends in a leaf: one that a longer choice goes on from gets a leaf for each end token."""

    nodes: NDArray[np.int32]
    """A row for each `Node`, breadth first. Siblings ascend by their tokens."""
    depth: int
    """The most tokens that an output can have."""
    end_tokens: frozenset[int]

    @staticmethod
    def of(choices: Sequence[Sequence[int]], end_tokens: Collection[int] = ()) -> "PrefixTree":
        try:
            tokens = array("i", map(operator.index, chain.from_iterable(choices)))
        except TypeError:
            raise InputError("Each choice must be a list of token ids.") from None
        except OverflowError:
            raise InputError(_OUTSIDE) from None
        lengths = np.fromiter(map(len, choices), np.int32)
        return PrefixTree.of_joined(np.frombuffer(tokens, np.int32), lengths, frozenset(end_tokens))

    @staticmethod
    def of_joined(tokens: NDArray[np.int32], lengths: NDArray[np.int32], end_tokens: frozenset[int]) -> "PrefixTree":
        """The choices lie end to end in `tokens`."""
        if not len(lengths) or not lengths.all():
            raise InputError("There must be at least one choice, and none may be empty.")
        if tokens.min() < 0:
            raise InputError(_OUTSIDE)
        if held := [token for token in sorted(end_tokens) if token in tokens]:
            raise InputError(f"A choice holds the end token {held[0]}, which would cut it short.")
        tokens, lengths = _paths(tokens, lengths, end_tokens)
        return PrefixTree(_nodes(tokens, lengths), int(lengths.max()), end_tokens)

    @cached_property
    def largest_token(self) -> int:
        return int(self.nodes[:, _TOKEN].max())

    @cached_property
    def widest(self) -> int:
        return int(self.nodes[:, _CHILDREN].max())

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        """From the root's down, one for each token of the longest output."""
        counts, start, end = [], 0, 1
        for _ in range(self.depth):
            counts.append(children := self.nodes[start:end, _CHILDREN])
            start, end = end, end + int(children.sum())
        levels, sizes = list[Level](), np.zeros(0, np.int64)
        for children in reversed(counts):
            below = np.diff(np.append(0, sizes.cumsum())[children.cumsum()], prepend=0) if levels else 0
            sizes = (children > 0).astype(np.int64) + below
            largest = np.sort(sizes[sizes > 0])[::-1][:WIDEST_BEAM]
            levels.append(Level(int(children.max()), tuple(largest.tolist())))
        return tuple(reversed(levels))

    def child(self, node: int, token: int) -> int:
        _, first, children = self.nodes[node].tolist()
        found = bisect_left(self.nodes[:, _TOKEN], token, first, first + children)
        assert found < first + children and self.nodes[found, _TOKEN] == token, "the sampler left the prefix tree"
        return found

    def is_leaf(self, node: int) -> bool:
        return not Node(*self.nodes[node]).children

    def forced(self, node: int) -> Iterator[int]:
        """The tokens that must follow, up to the next choice and without a path's last."""
        _, first, children = self.nodes[node].tolist()
        while children == 1:
            token, first, children = self.nodes[first].tolist()
            if children:
                yield token

    def last_nodes(self, tokens: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[np.int32]:
        """Where each of some choices ends. They lie end to end in `tokens`, and go down the tree together."""
        # Breadth first, the nodes after the root ascend by their parents and then by their tokens.
        edges = np.arange(len(self.nodes)).repeat(self.nodes[:, _CHILDREN]) << 32 | self.nodes[1:, _TOKEN]
        reached, starts, going = np.zeros(len(lengths), np.int64), lengths.cumsum() - lengths, np.arange(len(lengths))
        for depth in range(lengths.max(initial=0)):
            going = going[lengths[going] > depth]
            reached[going] = edges.searchsorted(reached[going] << 32 | tokens[starts[going] + depth]) + 1
        return reached.astype(np.int32)


def _paths(
    tokens: NDArray[np.int32], lengths: NDArray[np.int32], end_tokens: Collection[int]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The same again, but in order, and with none the start of another."""
    joined, bounds = tokens.astype(_WORD).tobytes(), memoryview(lengths.cumsum() * _WORD.itemsize)
    choices = sorted({joined[start:end] for start, end in pairwise(chain([0], bounds))})
    ends = [np.array(token, _WORD).tobytes() for token in end_tokens]
    paths = []
    for choice, following in pairwise([*choices, b""]):
        if not following.startswith(choice):
            paths.append(choice)
        elif ends:
            paths += [choice + end for end in ends]
        else:
            raise InputError("One choice begins another, and there is no end token to part them.")
    paths.sort()
    lengths = np.fromiter(map(len, paths), np.int32) // _WORD.itemsize
    return np.frombuffer(b"".join(paths), _WORD).astype(np.int32), lengths


def _nodes(tokens: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    """Breadth first, so that siblings lie together. A token is a node once its path has left the one before."""
    starts, places = lengths.cumsum() - lengths, np.arange(len(tokens))
    depths = places - starts.repeat(lengths)
    # The same place in the path before. Where that path is shorter, the two have parted already.
    differs = tokens != tokens[places - np.concatenate(([0], lengths[:-1])).repeat(lengths)]
    differs[0] = True
    differences = differs.cumsum()
    own = places[differences > (differences - differs)[starts].repeat(lengths)]
    order = own[depths[own].argsort(kind="stable")]
    numbers = np.zeros(len(tokens) + 1, np.int32)
    numbers[order] = np.arange(1, len(order) + 1)

    nodes = np.zeros((len(order) + 1, len(Node._fields)), np.int32)
    token, first_child, children = nodes.T
    token[1:] = tokens[order]
    # A node's first child is the next token of its own path.
    is_last = np.append(depths[1:] == 0, True)
    first_child[0], first_child[1:] = 1, np.where(is_last[order], 0, numbers[order + 1])
    parents = first_child.nonzero()
    children[parents] = np.diff(first_child[parents], append=len(nodes))
    return nodes
