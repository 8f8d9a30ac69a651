"""schema.py as a JSON Schema, for editors.

pydantic describes the values after reading. An editor sees one file before reading, where any value may be text or
null, a section may be a name, and keys may be missing because another file has them. The schema knows keys, types,
ranges and names. What a text such as `25ms` comes to is left to adamk, so that its grammar is written once.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adamk.config import presets
from adamk.config.schema import SECTIONS, Config
from adamk.presets import CONF

Json = dict[str, Any]
TITLE = "adamk deployment"

_REFERENCE = r"\$\{"
_DEFAULTS = {
    "description": "Files to start from, such as `base`, and choices, such as `gpu: l20`. Later entries win.",
    "type": ["array", "null"],
    "items": {"type": ["string", "number", "object"]},
}


def json_schema(folder: Path) -> Json:
    """For deployment files in `folder`: it knows the shipped presets, and those that lie there now."""
    described = Config.model_json_schema()
    keys = {name: _as_written(value, described["$defs"]) for name, value in described["properties"].items()}
    for section in SECTIONS:
        keys[section].pop("required", None)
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
        "title": TITLE,
        "type": ["object", "null"],
        "properties": {"defaults": _DEFAULTS, **keys},
        "patternProperties": {r"^search\.pin\.[^.]+$": pin, r"^(model\.architecture|pipeline\.passes)\.": {}},
        "additionalProperties": False,
    }


def _as_written(value: Json, definitions: Json, nullable: bool = True) -> Json:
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
