"""Checks a tree against the schema. An error names the place, the key and what is expected."""

import math
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from adamk.config.nodes import Key, Node
from adamk.config.schema import NUMBER, SECTIONS, Config
from adamk.errors import InputError

Schema = TypeVar("Schema", bound=BaseModel)

_EXPECTED = {
    "int_parsing": "expected a whole number",
    "int_type": "expected a whole number",
    "float_parsing": "expected a number",
    "float_type": "expected a number",
    "finite_number": "expected a finite number",
    "string_type": "expected text; put it in quotes",
    "string_unicode": "expected valid UTF-8 text",
    "tuple_type": "expected a list",
    "too_short": "expected at least one entry",
    "dict_type": "expected keys and values",
    "model_type": "expected keys and values",
    "greater_than": "expected more than {gt}",
    "greater_than_equal": "expected at least {ge}",
    "less_than": "expected less than {lt}",
    "less_than_equal": "expected at most {le}",
    "value_error": "{error}",
}


def check_keys(tree: Node) -> None:
    """Refuses keys that the schema lacks, null ones too."""
    for name, node in tree.entries.items():
        if name not in Config.model_fields:
            raise _unknown((name,), node)
        if name in SECTIONS and isinstance(node.value, Mapping):
            for inner, child in node.value.items():
                if inner not in SECTIONS[name].model_fields:
                    raise _unknown((name, inner), child)


def validate(schema: type[Schema], tree: Node, key: Key = ()) -> Schema:
    """`tree` is the part of the config under `key`. All of its mistakes are listed at once."""
    try:
        return schema.model_validate(_without_nulls(tree.plain(), depth=2 - len(key)))
    except ValidationError as error:
        # A list whose only entry is bad is reported as too short as well.
        problems = [each for each in error.errors() if each["type"] != "too_short" or not each["input"]]
        raise InputError("\n".join(_explained(problem, tree, key) for problem in problems)) from None


def _explained(problem: ErrorDetails, tree: Node, key: Key) -> str:
    place = tuple(str(part) for part in problem["loc"] if part != "[key]")
    label, name = tree.nearest(place).origin.label, ".".join(key + place)
    if problem["type"] == "missing":
        return f"{label}: {name} is missing. Add it."
    if problem["type"] == "extra_forbidden":
        return f"{label}: unknown key {name!r}. Remove it."
    expected = _EXPECTED.get(problem["type"], "{msg}").format(msg=problem["msg"], **problem.get("ctx", {}))
    return f"{label}: {name} is {problem['input']!r}: {expected}."


def untyped(node: Node, key: Key) -> Any:
    """A part of the config that has no schema: a model's architecture, or a pass's options."""
    if isinstance(node.value, tuple):
        return [untyped(item, (*key, index)) for index, item in node.entries.items()]
    if isinstance(node.value, Mapping):
        # Sorted, so that the order of lines in a file cannot reach the digest.
        return {name: untyped(node.value[name], (*key, name)) for name in sorted(node.value)}
    if not (text := node.value) or not node.bare:
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    # What YAML 1.1 and 1.2 read differently is refused.
    if text.lower() in ("yes", "no", "on", "off"):
        remedy = "write true or false"
    elif re.fullmatch(r"[-+]?0\d+", text):
        remedy = "write the number without leading zeros"
    elif re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        return int(text)
    elif not re.fullmatch(NUMBER, text):
        return text
    elif math.isfinite(float(text)):
        return float(text)
    else:
        remedy = "write a smaller number"
    raise node.origin.error(f"{'.'.join(key)} is {text!r}: {remedy}, or put the text in quotes.")


def _without_nulls(value: object, depth: int) -> object:
    """Null asks for a key's default."""
    if depth == 0 or not isinstance(value, dict):
        return value
    return {name: _without_nulls(item, depth - 1) for name, item in value.items() if item is not None}


def _unknown(key: Key, node: Node) -> InputError:
    siblings = list((SECTIONS[key[0]] if len(key) > 1 else Config).model_fields)
    # Each key under the names that it may be taken for. A sibling wins over a key of another section.
    names = {
        name: f"{section}.{inner}"
        for section, schema in SECTIONS.items()
        for inner in schema.model_fields
        for name in (inner, f"{section}_{inner}")
    }
    names |= {name: name for name in ("defaults", *Config.model_fields)}
    names |= {name: ".".join((*key[:-1], name)) for name in siblings}
    word = key[-1].lower().replace("-", "_")
    near = get_close_matches(word, siblings, n=1, cutoff=0.75) or get_close_matches(word, names, n=1)
    guess = f" Did you mean {names[near[0]]}?" if near and names[near[0]] != ".".join(key) else ""
    where = f"of {key[0]}" if len(key) > 1 else "at the top"
    return node.origin.error(f"unknown key {'.'.join(key)!r}.{guess} The keys {where} are {', '.join(siblings)}.")
