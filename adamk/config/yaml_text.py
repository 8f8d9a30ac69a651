"""Between YAML and nodes. PyYAML parses and prints; its guesses at types are left out."""

import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from adamk.config.nodes import Key, Node, Origin
from adamk.config.presets import is_file_name
from adamk.errors import InputError

_NULLS = ("null", "Null", "NULL", "~")
_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}
_MAX_FILE_BYTES = 1 << 20
_PLAIN_KEY = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)[A-Za-z_][A-Za-z0-9_./-]*")
_TEXT_KEYS = ("name", "version", "source", "revision", "product", "record")
"""Their overrides are taken as they stand, even if they start like a list."""


def read_file(path: Path) -> tuple[Node, str | None]:
    """A file's values, and the package that its `# @package` header names."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a config file. Check the path.")
        text = yaml.reader.Reader(data).prefix(len(data)).strip("\ufeff\0")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a YAML file.") from None
    except yaml.reader.ReaderError as error:
        offset, fault = error.position, "this is neither UTF-8 nor UTF-16 with a byte order mark. Save"
        if error.encoding == "unicode":  # It was decoded, and `position` counts characters.
            offset = data.find(chr(error.character).encode())
            fault = f"remove the control character U+{error.character:04X}, or save"
        line = data.count(b"\n", 0, offset) + 1
        raise InputError(f"{path}:{line}: {fault} the file as UTF-8.") from None
    if conflict := re.search(r"^<{7} ", text, re.MULTILINE):
        line = text.count("\n", 0, conflict.start()) + 1
        raise InputError(f"{path}:{line}: a merge has left a conflict here. Keep one side of it.")
    header = re.match(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)", text)
    folder = path.absolute().parent
    return parse(text, lambda line: Origin(f"{path}:{line}", folder)), header[1] if header else None


def parse_override(text: str) -> tuple[Key, Node]:
    """The key ends at the first `=`. Hydra's grammar stops at `=`, commas and non-ASCII letters, which paths have."""
    origin = Origin(f"override {text!r}", Path.cwd())
    left, equals, value = text.partition("=")
    match = re.fullmatch(r"(\+{0,2}|~)(\w[\w./-]*)", left.strip())
    if not equals and is_file_name(text):
        raise origin.error(f"expected KEY=VALUE. For a deployment file, write -f {text}.")
    if not match or not (equals or match[1] == "~") or "" in (key := tuple(match[2].split("."))):
        raise origin.error("expected KEY=VALUE, such as model=llama7b or batch.sizes=[1,8], with no space around =.")
    if match[1] == "~" or value == "null":
        return key, Node(None, origin, bare=False)
    if not value.strip():
        # Most often an unset shell variable, which must not pass for the default.
        raise origin.error(f"{match[2]} has no value. Give one, or write {match[2]}=null for the default.")
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return key, Node(value[1:-1], origin, bare=False)
    if value[0] in "[{" and (key[-1] not in _TEXT_KEYS or len(key) > 2):
        if value.endswith((",", ":")):
            raise origin.error(f"the shell has split {match[2]}'s value at a space. Put quotes around the override.")
        # Hydra users write {a:1}, where YAML needs a space.
        return key, parse(re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", value), lambda _: origin)
    return key, Node(value, origin)


def parse(text: str, origin_of: Callable[[int], Origin]) -> Node:
    """The one document in `text`. `origin_of` takes a line number."""
    try:
        roots = [root for root in yaml.compose_all(text, yaml.BaseLoader) if root.value != ""]
        if len(roots) > 1:
            raise origin_of(roots[1].start_mark.line + 1).error("a second YAML document starts here. Keep one a file.")
        return _convert(roots[0], origin_of) if roots else Node({}, origin_of(1))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise origin_of(line).error(f"bad YAML: {_explain(error, text)}") from None
    except yaml.reader.ReaderError as error:
        raise origin_of(1).error(f"bad YAML: remove the control character U+{error.character:04X}.") from None
    except RecursionError:
        raise origin_of(1).error("bad YAML: an alias contains itself, or the nesting is too deep.") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    start = error.context_mark
    context = f" ({error.context}, from line {start.line + 1})" if start and "\n" in text else ""
    advice = ""
    if "'\\t'" in str(error.problem):
        advice = " Use spaces, not tabs."
    elif "\xa0" in text:
        line = text.count("\n", 0, text.index("\xa0")) + 1
        advice = f" Line {line} has a no-break space (U+00A0): replace it with a plain one."
    return f"{error.problem}{context}.{advice}"


def _convert(node: yaml.Node, origin_of: Callable[[int], Origin], key: yaml.Node | None = None) -> Node:
    # A block starts on the line after its key, and the key's line is the one to show.
    origin = origin_of((key or node).start_mark.line + 1)
    if node.tag not in _TAGS:
        raise origin.error(f"the YAML tag {node.tag} is not supported. Write the plain value.")
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and node.value in ("", *_NULLS):
            return Node(None, origin, bare=node.value == "")
        return Node(node.value, origin, bare=node.style is None)
    if isinstance(node, yaml.SequenceNode):
        return Node(tuple(_convert(item, origin_of) for item in node.value), origin)

    mapping = Node({}, origin)
    inherited: dict[str, Node] = {}
    for name, value in node.value:
        child = _convert(value, origin_of, name)
        if not isinstance(name, yaml.ScalarNode):
            raise child.origin.error("a key must be a word. Quote a value that starts with { or [.")
        if name.value == "<<":
            for source in child.value if isinstance(child.value, tuple) else (child,):
                if not isinstance(source.value, dict):
                    raise child.origin.error("<< takes an alias of a mapping, or a list of them.")
                inherited = {**source.value, **inherited}
        elif name.value in mapping.entries:
            first = mapping.entries[name.value].origin.label
            raise child.origin.error(f"{name.value} is set twice: here and at {first}. Keep one.")
        else:
            mapping = mapping.set((name.value,), child)
    return Node({**inherited, **mapping.entries}, origin)


def to_yaml(value: Mapping[str, Any]) -> str:
    """Text is always quoted, so that `1.10`, `no` and `1e3` stay text for every parser."""
    return str(yaml.serialize(_node(value), allow_unicode=True, width=sys.maxsize, Dumper=_Dumper))


def _node(value: Any) -> yaml.Node:
    if isinstance(value, Mapping):
        pairs = [(_text(key, plain=bool(_PLAIN_KEY.fullmatch(key))), _node(item)) for key, item in value.items()]
        return yaml.MappingNode("tag:yaml.org,2002:map", pairs)
    if isinstance(value, list | tuple):
        numbers = all(isinstance(item, int | float) for item in value)
        return yaml.SequenceNode("tag:yaml.org,2002:seq", [_node(item) for item in value], flow_style=numbers)
    if isinstance(value, str):
        return _text(value, plain=False)
    return yaml.representer.SafeRepresenter().represent_data(value)


def _text(text: str, plain: bool) -> yaml.Node:
    return yaml.ScalarNode("tag:yaml.org,2002:str", text, style=None if plain else '"')


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        """Indents a list under its key, as formatters do."""
        super().increase_indent(flow, False)
