"""Follows each `defaults:` list and each choice such as `gpu: l20`, and puts the files in order.

The order is Hydra's, and a test holds it to that. Hydra's own `compose` cannot stand in: it loses the text of values
and their line numbers, merges before a new choice can drop what it replaces, and changes process-wide state.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from adamk.config import presets
from adamk.config.nodes import Key, Node, Origin, join, nest, suggestion
from adamk.config.presets import GROUPS
from adamk.config.yaml_text import parse_override, read_file
from adamk.presets import CONF

_ENTRY = re.compile(r"((?:(?:optional|override)\s+)*)([^@]+?)(?:@(\S+))?")


@dataclass(frozen=True)
class Layer:
    """The values of one file, or of the command line, at their place in the config."""

    values: Node
    chosen: bool
    """Part of a shipped group's chosen file, as opposed to values written over it."""
    choices: Sequence["Choice"] = ()


@dataclass(frozen=True)
class Choice:
    """Picks one file of a group."""

    group: str
    entries: Sequence["Entry"]
    """That file and those that it includes. Empty for `null`."""
    origin: Origin
    override: bool = False
    """Whether it takes the place of an earlier choice, rather than a place of its own."""


Entry = Layer | Choice
_Listed = list[Entry] | Choice | None
"""An item of a defaults list: an included file's entries, a choice, or None for `_self_`."""


def compose(overrides: Sequence[str], file: Path | None) -> list[Layer]:
    """The layers from the bottom up: the groups' files, conf/config.yaml, the operator's files, the command line."""
    # Each shipped group has a place from the start, so a `+` is never needed nor refused.
    entries: list[Entry] = [Choice(group, (), Origin("conf", CONF)) for group in GROUPS]
    files = [CONF / "config.yaml", *([file] if file else [])]
    for path in files:
        entries += _Loader((CONF,)).file(path)
    # The working folder comes last, so that where a command is run never changes what a shipped name means.
    roots = (*(path.absolute().parent for path in reversed(files)), Path.cwd())
    return _ordered(entries + _Loader(roots).command_line(overrides, set(_groups(entries))))


def _groups(entries: Sequence[Entry]) -> Iterator[str]:
    """The groups that have a place."""
    for choice in (entry for entry in entries if isinstance(entry, Choice)):
        if not choice.override:
            yield choice.group
        yield from _groups(choice.entries)


def _ordered(pending: list[Entry]) -> list[Layer]:
    """Goes from the end, so that a group's last override is known when its place comes."""
    layers: list[Layer] = []
    overrides: dict[str, Choice] = {}
    placed: dict[str, Choice] = {}
    while pending:
        entry = pending.pop()
        if isinstance(entry, Layer):
            layers.insert(0, entry)
        elif entry.override:
            overrides.setdefault(entry.group, entry)
        elif entry.group not in placed:
            placed[entry.group] = overrides.get(entry.group, entry)
            pending += placed[entry.group].entries
        elif placed[entry.group] is not overrides.get(entry.group) and (entry.entries or placed[entry.group].entries):
            raise entry.origin.error(f"{entry.group} is chosen again later. There, write `override {entry.group}:`.")
    for group, choice in overrides.items():
        if placed.get(group) is not choice:
            raise choice.origin.error(f"Could not override {group!r}: no earlier entry of defaults chooses it.")
    return layers


@dataclass(frozen=True)
class _Loader:
    """Loads what one file, or the command line, refers to."""

    roots: tuple[Path, ...]
    """Where groups are looked for, in order."""
    group: str | None = None
    """The shipped group that the file was chosen from. None in a deployment file."""
    package: Key = ()
    """Where the file's keys go."""
    chain: tuple[Path, ...] = ()
    """The files that led to this one, and the file itself."""

    def file(self, path: Path, origin: Origin | None = None, at: str | None = None, named: bool = False) -> list[Entry]:
        """`at` is what follows the `@` of an entry. A `named` model or card takes the file's name if it has none."""
        values, header = read_file(path)
        if origin and path.resolve() in self.chain:
            raise origin.error(f"{path} is included in itself. Remove this entry.")
        if self.group == "pipeline" and isinstance(values.value, tuple):
            values = nest(["passes"], values)
        if not isinstance(values.value, Mapping):
            raise values.origin.error("expected lines of `key: value`, such as `model: llama7b`.")
        defaults, values = values.get("defaults"), values.without("defaults")

        package = self.package
        if place := at or header:
            package = _package(place, package if at else ())
        elif self.group:
            package = () if set(values.entries) == {self.group} else (self.group,)
        name = ("name",) if package else (str(self.group), "name")
        if named and not values.get(*name):
            values = values.set(name, Node(path.stem, values.origin))

        roots = self.roots if CONF in path.resolve().parents else (values.origin.folder, *self.roots)
        inner = _Loader(roots, self.group, package, (*self.chain, path.resolve()))
        settings = [((*package, *key.split(".")), node) for key, node in values.entries.items()]
        return inner._entries(settings, values.origin, inner._defaults(defaults) if defaults else [])

    def command_line(self, overrides: Sequence[str], placed: set[str]) -> list[Entry]:
        settings, listed = [], list[_Listed]()
        for key, node in map(parse_override, overrides):
            if len(key) == 1 and key[0] not in (*GROUPS, "name", "version") and self._options(key[0]):
                listed.append(self._choice(key[0], node, override=key[0] in placed))
            else:
                settings.append((key, node))
        return self._entries(settings, Origin("the command line", Path.cwd()), listed)

    def _entries(self, settings: Sequence[tuple[Key, Node]], origin: Origin, listed: list[_Listed]) -> list[Entry]:
        """Sorts top-level settings into choices and values."""
        values = Node({}, origin)
        for key, node in settings:
            if len(key) > 1 or key[0] not in GROUPS or isinstance(node.value, Mapping):
                values = join(values, nest(key, node))
            elif inner := _short_for(key[0], node):
                values = join(values, nest((*key, inner), node))
            elif node.value is not None or not node.bare:
                listed.append(self._choice(key[0], node))

        choices: dict[str, Choice] = {}
        for choice in (item for item in listed if isinstance(item, Choice)):
            if (first := choices.setdefault(choice.group, choice)) is not choice:
                raise choice.origin.error(f"{first.group} is chosen twice: here and at {first.origin.label}. Keep one.")

        entries: list[Entry] = []
        for item in listed if None in listed else [*listed, None]:
            if item is None:
                entries.append(Layer(values, bool(self.group), tuple(choices.values())))
            elif isinstance(item, list):
                entries += item
            elif not item.override:
                entries.append(item)
        # A file's overrides win over those of the files that it includes, wherever it lists them.
        return entries + [choice for choice in choices.values() if choice.override]

    def _defaults(self, node: Node) -> list[_Listed]:
        if not isinstance(node.value, tuple):
            raise node.origin.error("defaults must be a list, such as `defaults: [base, _self_]`.")
        if sum(item.value == "_self_" for item in node.value) > 1:
            raise node.origin.error("defaults lists _self_ twice. Keep one.")
        return [None if item.value == "_self_" else self._listed(item) for item in node.value]

    def _listed(self, item: Node) -> _Listed:
        """Reads `[optional] FILE[@PACKAGE]` or `[optional] [override] GROUP: NAME`."""
        text, option = item.value, None
        if isinstance(text, Mapping) and len(text) == 1:
            ((text, option),) = text.items()
        if not isinstance(text, str) or not (match := _ENTRY.fullmatch(text)) or (option and match[3]):
            raise item.origin.error("an entry of defaults is a file, such as `base`, or a choice, such as `gpu: l20`.")
        keywords, name, package = match[1].split(), match[2], match[3]

        group, _, rest = name.lstrip("/").partition("/")
        if option is None and group in GROUPS and rest and not package:
            name, option = group, Node(rest, item.origin)
        if option is None:
            return self._include(name, item.origin, package, "optional" in keywords)
        group = name.strip("/")
        if "optional" in keywords and isinstance(option.value, str) and not self._option(group, option):
            option = Node(None, item.origin)
        if group == self.group:
            # A card's file that says `gpu: l20` extends that card.
            return self._selected(group, option) if option.value else []
        return self._choice(group, option, override="override" in keywords)

    def _include(self, name: str, origin: Origin, package: str | None, optional: bool) -> list[Entry]:
        paths = [origin.locate(name), *(root / name.lstrip("/") for root in self.roots if name[0] == "/")]
        files = [f"{path}{suffix}" for path in paths for suffix in ("", *presets.SUFFIXES)]
        found = [Path(file) for file in files if os.path.isfile(file)]
        siblings = self._options(self.group) if self.group else []
        if shipped := presets.find(name, siblings):
            # The operator's gpu/l20.yaml may extend the shipped l20, so it does not count as its own base.
            found = [*(path for path in found if path.resolve() not in self.chain), shipped]
        if found:
            return self.file(found[0], origin, package)
        # conf/config.yaml is under every deployment, whether or not it is listed.
        if optional or (name.lstrip("/") == "config" and not self.group):
            return []
        near = sorted(path.stem for path in (*origin.folder.glob("*"), *siblings) if presets.is_file_name(path.name))
        raise origin.error(f"defaults names {name!r}, but there is no such file at {paths[0]}.{suggestion(name, near)}")

    def _choice(self, group: str, node: Node, override: bool = False) -> Choice:
        if group == "pipeline" and node.value is None:
            node = replace(node, value="default")
        entries = [] if node.value in (None, "???") else self._selected(group, node)
        return Choice(group, entries, node.origin, override or group in GROUPS)

    def _selected(self, group: str, node: Node) -> list[Entry]:
        name, origin = node.value, node.origin
        if not isinstance(name, str) or not name.strip():
            raise origin.error(f"{group} takes one name, or the path of a YAML file.")
        if path := self._option(group, node):
            loader = replace(self, group=group if group in GROUPS else None, package=())
            entries = loader.file(path, origin, named=group in ("model", "gpu"))
            if group in _groups(entries):
                raise origin.error(f"{path} chooses from its own group. There, list the other file by its name alone.")
            return entries
        if presets.is_file_name(name):
            raise origin.error(f"{origin.locate(name)} does not exist. Give the path of a {group} file.")
        if group == "model" and ("/" in name or os.path.isdir(origin.locate(name))):
            return [Layer(nest(["model", "source"], node), chosen=True)]
        raise presets.not_found(group, name, origin, self._options(group))

    def _option(self, group: str, node: Node) -> Path | None:
        name = str(node.value).strip()
        if presets.is_file_name(name) and os.path.isfile(path := node.origin.locate(name)):
            return path
        return presets.find(name, self._options(group))

    def _options(self, group: str) -> list[Path]:
        return [path for path in presets.options(group, self.roots) if path.resolve() not in self.chain]


def _package(text: str, parent: Key) -> Key:
    """In Hydra's words, `_global_` is the top level and `_here_` the including file's place."""
    parts = [part for part in text.split(".") if part != "_here_"]
    return tuple(parts[1:]) if parts[:1] == ["_global_"] else (*parent, *parts)


def _short_for(group: str, node: Node) -> str | None:
    """The key that `batch: 8` or `pipeline: [...]` sets, where the value names no file."""
    if group == "batch" and isinstance(node.value, str) and re.fullmatch(r"[-+\d\s.,]+", node.value):
        return "sizes"
    return presets.LISTS.get(group) if isinstance(node.value, tuple) else None
