"""What `adamk init` writes: a commented deployment file, and the JSON Schema with which editors check it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any

from pydantic import BaseModel

from adamk.config import presets
from adamk.config.deployment import load_deployment, record_file, resolved
from adamk.config.schema import SECTIONS, Config
from adamk.config.yaml_text import parse_override, to_yaml
from adamk.presets import CONF

Json = dict[str, Any]

SCHEMA_FILE = "adamk.schema.json"
_TITLE = "adamk deployment"
SCHEMA_MARK = f'"title": "{_TITLE}"'
_EXAMPLES = {"model": "llama7b", "gpu": "l20"}
_HEADER = f"""\
# yaml-language-server: $schema={SCHEMA_FILE}
#
# `adamk plan -f FILE` says whether this fits and how fast it should be. `adamk deploy -f FILE` builds it, and writes
# a lock file to commit beside it. For another environment, start a file with `defaults: [THIS_FILE]`, and add what
# differs. null asks for a key's default.
"""
_REFERENCE = r"\$\{"
_DEFAULTS = {
    "description": "Files to start from, such as `base`, and choices, such as `gpu: l20`. Later entries win.",
    "type": ["array", "null"],
    "items": {"type": ["string", "number", "object"]},
}


def starter(overrides: Sequence[str], folder: Path) -> str:
    """For a file in `folder` that loads as `overrides` do. A model or a GPU that they leave open gets an example."""
    keys = [parse_override(text)[0] for text in overrides]
    choosing = [("model",), ("model", "source"), ("gpu",), ("gpu", "compute_capability")]
    chosen = {key[0] for key in keys if key in choosing}
    overrides = [*(f"{group}={name}" for group, name in _EXAMPLES.items() if group not in chosen), *overrides]
    values = resolved(load_deployment(overrides), record_file(overrides, None), folder)
    if values["name"] == values["model"]["name"]:
        values["name"] = None

    shipped = {group: name for group in _EXAMPLES if (name := values[group]["name"]) in presets.names(group)}
    plain = resolved(load_deployment([f"{group}={name}" for group, name in (_EXAMPLES | shipped).items()]), None, None)
    defaults = []
    for group in _EXAMPLES:
        changes = _changes(plain[group], values[group]) if group in shipped else None
        if changes is None:
            implied = {"name": Path(values[group].get("source") or "").name}
            values[group] = {key: value for key, value in values[group].items() if value != implied.get(key)}
        elif changes:
            defaults.append({group: shipped[group]})
            values[group] = changes
        else:
            values[group] = shipped[group]
    if values["pipeline"] == plain["pipeline"]:
        values["pipeline"] = "default"

    listed = [to_yaml({"defaults": defaults})] if defaults else []
    return "\n".join([_HEADER, *listed, *_commented(Config, values)])


def _changes(preset: Mapping[str, Any], section: Mapping[str, Any]) -> dict[str, Any] | None:
    """The keys to write over a preset. None for another source, which would drop the preset's architecture."""
    changes = {key: value for key, value in section.items() if value != preset[key]}
    return None if changes.keys() & {"source", "architecture"} else changes


def _commented(kind: type[BaseModel], values: Mapping[str, Any]) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        if name not in values:
            continue
        listing = f" The presets are {', '.join(presets.names(name))}." if name in _EXAMPLES else ""
        comment = "".join(f"# {line}\n" for line in wrap(f"{field.description}{listing}", 114, break_on_hyphens=False))
        if name in SECTIONS and isinstance(values[name], Mapping):
            inner = "".join(_commented(SECTIONS[name], values[name]))
            yield f"{comment}{name}:\n" + re.sub("(?m)^(?=.)", "  ", inner)
        else:
            yield comment + to_yaml({name: values[name]})


def json_schema(folder: Path) -> Json:
    """For deployment files in `folder`: it knows the shipped presets, and those that lie there now.

    It has keys, types, ranges and names. What a text such as `25ms` comes to is left to the readers in schema.py.
    """
    described = Config.model_json_schema()
    keys = {name: _as_written(value, described["$defs"]) for name, value in described["properties"].items()}
    for section in SECTIONS:
        keys[section].pop("required", None)  # Another file may have them.
        for name in keys[section]["properties"]:
            keys[f"{section}.{name}"] = {"$ref": f"#/properties/{section}/properties/{name}"}
    for group in presets.GROUPS:
        names = list(presets.names(group, [folder, CONF]))
        expected = f"Expected {', '.join(names)}, or a path. For a preset added since, write this schema again."
        paths = r"\.[yY][aA]?[mM][lL]$" + "|/" * (group == "model")
        forms = [{"type": "object"}, _among([presets.spelling(name) for name in names], paths, expected)]
        forms += [keys[group]["properties"][presets.LISTS[group]]] if group in presets.LISTS else []
        keys[group] |= {"type": ["object", "array", "string", "integer", "null"], "anyOf": forms, "examples": names}
    pin = keys["search"]["properties"]["pin"]["additionalProperties"]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": _TITLE,
        "type": ["object", "null"],
        "properties": {"defaults": _DEFAULTS, **keys},
        "patternProperties": {
            r"^search\.pin\.[^.]+$": pin,
            r"^(catalogues|model\.architecture|pipeline\.passes)\.": {},
        },
        "additionalProperties": False,
    }


def _as_written(value: Json, definitions: Json, nullable: bool = True) -> Json:
    """pydantic describes a value after reading. In a file, any value may be text or null."""
    inner: Json = next((each for each in value.get("anyOf", ()) if each.get("type") != "null"), {})
    inner = definitions[value["$ref"].rpartition("/")[2]] if "$ref" in value else inner
    value = {name: item for name, item in (inner | value).items() if name not in ("$ref", "anyOf", "title")}
    types = [value["type"]]
    if "enum" in value:
        value["examples"] = value.pop("enum")
        value |= _among(value["examples"], _REFERENCE, f"Not a value of this key. {value['description']}")
        types = value["type"]
    elif value["type"] == "string":
        types += ["number", "boolean"]
    elif value["type"] in ("integer", "number"):
        types += ["string"]
        value |= {"pattern": f"[0-9]|{_REFERENCE}", "patternErrorMessage": "Expected a number."}
    elif "items" in value:
        value["items"] = item = _as_written(value["items"], definitions, nullable=False)
        if "object" not in item["type"]:  # One value may stand for a list of one.
            value, types = item | value, types + item["type"]
    elif "properties" in value:
        required = () if nullable else value.get("required", ())
        for name, item in value["properties"].items():
            value["properties"][name] = _as_written(item, definitions, name not in required)
        value.pop("default", None)
    elif isinstance(value.get("additionalProperties"), dict):
        value["additionalProperties"] = _as_written(value["additionalProperties"], definitions)
    return value | {"type": sorted({*types, "null"} if nullable else {*types} - {"null"})}


def _among(names: Sequence[str], other: str, message: str) -> Json:
    """One of `names`, or text that matches `other`."""
    brands = "".join(f"({_any_spelling(word)})?" for word in presets.BRANDS)
    numbers = sorted({float(name) for name in names if re.fullmatch(r"\d+(\.\d)?", name)})
    return {
        "type": ["string", "number", "boolean", "null"],
        "pattern": rf"^ *{brands}({'|'.join(map(_any_spelling, names))})(\.0)? *$|{other}",
        "patternErrorMessage": message,
        "anyOf": [{"type": "string"}, {"enum": [None, *numbers, *([True, False] if "true" in names else [])]}],
    }


def _any_spelling(name: str) -> str:
    """JSON Schema has no flag for ignoring case."""
    letters = re.sub(r"[-_ ]", "", name)
    return "".join((f"[{each}{each.upper()}]" if each.isalnum() or each == "." else ".") + "[-_ ]*" for each in letters)
