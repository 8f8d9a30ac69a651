"""A list of allowed outputs as a prefix tree, in one table that the host and the device both walk."""

import operator
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adamk.artifact.helpers import Node
from adamk.runtime.serving.api import ParameterError

_TOKEN, _CHILDREN = map(Node._fields.index, ("token", "children"))
_OUTSIDE = "A choice has a token id outside the model's vocabulary."
_WORD = np.dtype(">i4")
"""With the high byte first, paths sort as bytes. A list of a million tokens then holds the GIL for milliseconds."""


class PrefixTree(Sequence[Sequence[int]]):
    """Every choice ends in a leaf: one that a longer choice goes on from gets a leaf for each end token."""

    def __init__(self, choices: Sequence[Sequence[int]], end_tokens: Collection[int] = ()) -> None:
        try:
            self._choices = [array("i", map(operator.index, choice)) for choice in choices]
        except TypeError:
            raise ParameterError("choices", "Each choice must be a list of token ids.") from None
        except OverflowError:
            raise ParameterError("choices", _OUTSIDE) from None
        if not self._choices or not all(self._choices):
            raise ParameterError("choices", "There must be at least one choice, and none may be empty.")
        tokens = np.frombuffer(b"".join(self._choices), np.int32)
        if tokens.min() < 0:
            raise ParameterError("choices", _OUTSIDE)
        self.largest_token = int(tokens.max())
        self.end_tokens = frozenset(end_tokens)
        if held := [token for token in sorted(self.end_tokens) if token in tokens]:
            raise ParameterError("choices", f"A choice holds the end token {held[0]}, which would cut it short.")
        paths = self._paths()
        self.nodes = _nodes(paths)
        self.depth = max(map(len, paths)) // _WORD.itemsize
        """The most tokens that an output can have."""
        self.widest = int(self.nodes[:, _CHILDREN].max())

    def __len__(self) -> int:
        return len(self._choices)

    def __getitem__(self, index: Any) -> Any:
        return self._choices[index]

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

    def _paths(self) -> list[bytes]:
        """In order, and none the start of another."""
        choices = sorted({np.array(choice, _WORD).tobytes() for choice in self._choices})
        ends = [np.array(token, _WORD).tobytes() for token in self.end_tokens]
        paths = []
        for choice, following in pairwise([*choices, b""]):
            if not following.startswith(choice):
                paths.append(choice)
            elif ends:
                paths += [choice + end for end in ends]
            else:
                raise ParameterError("choices", "One choice begins another, and there is no end token to part them.")
        return sorted(paths)


def _nodes(paths: Sequence[bytes]) -> NDArray[np.int32]:
    """Breadth first, so that siblings lie together. A token is a node once its path has left the one before."""
    tokens = np.frombuffer(b"".join(paths), _WORD).astype(np.int32)
    lengths = np.fromiter(map(len, paths), np.int64) // _WORD.itemsize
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
