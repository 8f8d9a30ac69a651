"""Config values as they were written: still text, and each with the place that it came from.

Nothing is typed before the schema sees it, which is what keeps `1.10` a version and `0123456` a revision.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from adamk.errors import InputError

Key = tuple[str, ...]


@dataclass(frozen=True)
class Origin:
    label: str
    """Such as `prod.yaml:12`, or the override as it was typed."""
    folder: Path
    """What relative paths start from."""

    def error(self, message: str) -> InputError:
        return InputError(f"{self.label}: {message}")

    def locate(self, text: str) -> Path:
        """A path as the operator wrote it, made absolute."""
        return self.folder / os.path.expanduser(text)


@dataclass(frozen=True)
class Node:
    value: "str | tuple[Node, ...] | Mapping[str, Node] | None"
    origin: Origin
    bare: bool = True
    """Written without quotes. A null is bare unless it is spelt out: `slo:` with nothing under it says nothing."""

    @property
    def entries(self) -> Mapping[str, "Node"]:
        """The children by key, or by position in a list."""
        if isinstance(self.value, tuple):
            return {str(index): item for index, item in enumerate(self.value)}
        return self.value if isinstance(self.value, Mapping) else {}

    def get(self, *key: str) -> "Node | None":
        """The node under `key`, unless it is absent or null."""
        node = self
        for part in key:
            if part not in node.entries:
                return None
            node = node.entries[part]
        return None if node.value is None else node

    def nearest(self, key: Key) -> "Node":
        """The node under `key`, or the deepest one on the way to it."""
        return self.entries[key[0]].nearest(key[1:]) if key and key[0] in self.entries else self

    def without(self, *names: str) -> "Node":
        return replace(self, value={name: node for name, node in self.entries.items() if name not in names})

    def set(self, key: Key, node: "Node") -> "Node":
        """A copy with `node` in place of whatever was under `key`."""
        if not key:
            return node
        child = self.entries.get(key[0], Node({}, node.origin))
        entries = {**self.entries, key[0]: child.set(key[1:], node)}
        return replace(self, value=tuple(entries.values()) if isinstance(self.value, tuple) else entries)

    def leaves(self, key: Key = ()) -> Iterator[tuple[Key, "Node"]]:
        if not self.entries:
            yield key, self
        for name, child in self.entries.items():
            yield from child.leaves((*key, name))

    def plain(self) -> object:
        """As dicts, lists, text and None."""
        if isinstance(self.value, tuple):
            return [item.plain() for item in self.value]
        if isinstance(self.value, Mapping):
            return {name: node.plain() for name, node in self.value.items()}
        return self.value


def nest(key: Sequence[str], node: Node) -> Node:
    for part in reversed(key):
        node = Node({part: node}, node.origin)
    return node


def merge(base: Node, over: Node, key: Key = ()) -> Node:
    """Mappings merge key by key, and anything else is replaced. A mapping reaches into a list by position."""
    if not isinstance(over.value, Mapping) or not isinstance(base.value, Mapping | tuple):
        return over
    for name, node in over.value.items():
        if name in base.entries:
            node = merge(base.entries[name], node, (*key, name))
        elif isinstance(base.value, tuple):
            raise node.origin.error(
                f"{'.'.join(key)} is a list of {len(base.value)} entries, counted from 0, so it has no entry {name!r}."
            )
        base = base.set((name,), node)
    return replace(base, origin=over.origin)  # A section is reported at the last place that wrote to it.


def join(first: Node, second: Node, key: Key = ()) -> Node:
    """Merges two parts of one file or one command line, where saying a thing twice is a mistake."""
    if not isinstance(first.value, Mapping) or not isinstance(second.value, Mapping):
        raise second.origin.error(f"{'.'.join(key)} is set twice: here and at {first.origin.label}. Keep one.")
    for name, node in second.value.items():
        first = first.set((name,), join(first.entries[name], node, (*key, name)) if name in first.entries else node)
    return first


def suggestion(word: str, options: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no option is near."""
    near = get_close_matches(word.lower(), options, n=1)
    return f" Did you mean {near[0]}?" if near else ""
