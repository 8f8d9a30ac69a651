"""A built catalogue, and the safetensors file that stores it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from adamk.catalogue.tree import PrefixTree


@dataclass(frozen=True, eq=False)
class ItemTree(PrefixTree):
    """It also knows the ids that the operator gave the items."""

    id_nodes: NDArray[np.int32]
    """Ascending. For each way of writing an item that has an id, the node of its last token."""
    id_numbers: NDArray[np.int32]
    """Which id each of those has."""
    id_starts: NDArray[np.int64]
    """Where each id starts in `id_bytes`, and then where the last ends."""
    id_bytes: NDArray[np.uint8]

    def ids(self, output: Sequence[int]) -> list[str]:
        """Those of all items with these tokens, in the file's order."""
        node = 0
        for token in output:
            node = node if token in self.end_tokens else self.child(node, token)
        first, end = self.id_nodes.searchsorted(np.array([node, node + 1], np.int32))
        spans = (self.id_starts[number : number + 2] for number in self.id_numbers[first:end])
        return list(dict.fromkeys(self.id_bytes[start:end].tobytes().decode() for start, end in spans))


@dataclass(frozen=True)
class Catalogue:
    digest: str
    """Of the operator's file."""
    items: int
    """With duplicates."""
    trees: tuple[ItemTree, ...]
    """For an output that follows other text and, where the tokenizer makes that differ, for one that starts a text."""

    def tree(self, continues: bool) -> ItemTree:
        return self.trees[0 if continues else -1]

    def summary(self) -> str:
        depth = max(tree.depth for tree in self.trees)
        return f"{self.items:,} item{'s' * (self.items > 1)} of up to {depth:,} token{'s' * (depth > 1)}"

    def to_bytes(self) -> bytes:
        first, depths = self.trees[0], [tree.depth for tree in self.trees]
        header = {"digest": self.digest, "items": self.items, "end_tokens": sorted(first.end_tokens), "depths": depths}
        arrays: dict[str, NDArray[Any]] = {"id_starts": first.id_starts, "id_bytes": first.id_bytes}
        arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        for number, tree in enumerate(self.trees):
            arrays |= {f"{number}.{name}": getattr(tree, name) for name in ("nodes", "id_nodes", "id_numbers")}
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Catalogue":
        """They must have been checked against their digest: the device walks the trees without checks."""
        arrays = safetensors.numpy.load(data)
        header = json.loads(arrays["header"].tobytes())
        trees = tuple(
            ItemTree(
                arrays[f"{number}.nodes"],
                depth,
                frozenset(header["end_tokens"]),
                arrays[f"{number}.id_nodes"],
                arrays[f"{number}.id_numbers"],
                arrays["id_starts"],
                arrays["id_bytes"],
            )
            for number, depth in enumerate(header["depths"])
        )
        return cls(header["digest"], header["items"], trees)
