"""Takes a JSON schema apart into alternatives that have neither unions nor references."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from adamk.checkpoint.conversation.tool_calls import JSON_TYPES, target_of

Schema = Mapping[str, Any]
KEYWORDS: Mapping[str, set[str]] = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {
        "properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties",
        "maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
    },
}  # fmt: skip
"""Those that restrict a value of each type."""
_PLAIN = {"type", "enum", "const", "not", "if"}.union(*KEYWORDS.values())
_TOGETHER = ({"properties", "additionalProperties"}, {"prefixItems", "items"})
"""The meaning of one depends on the other."""
_MOST_STEPS = 100_000


def allows_anything(schema: Any) -> bool:
    return schema is True or (schema is not False and not schema.keys() & {*_PLAIN, "$ref", "allOf", "anyOf", "oneOf"})


class Branches:
    """For the schemas within one. Where it cannot follow a keyword it raises ValueError, unless it is `lenient`."""

    def __init__(self, root: Schema, lenient: bool) -> None:
        self._root, self._lenient, self._steps = root, lenient, 0

    def of(self, schema: Any) -> Iterator[Schema]:
        """Each has a `const`, or else one `type` and the keywords for that."""
        # What has been merged so far, and a linked list of the schemas that must hold too.
        waiting: list[tuple[Schema, Any]] = [({}, (schema, None))]
        while waiting:
            merged, rest = waiting.pop()
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise ValueError("it has too many alternatives, or a reference that leads only to itself")
            if rest is None:
                yield from self._by_type(merged)
                continue
            own, rest = rest
            if own is False:
                continue
            own = {} if own is True else own
            self.pass_over(own.keys() & {"not", "if", "oneOf"})
            for part in [*own.get("allOf", ()), *([self._target(own["$ref"])] if "$ref" in own else ())]:
                rest = part, rest
            if "anyOf" in own and "oneOf" in own:
                rest = {"anyOf": own["oneOf"]}, rest
            merged = self._merged(merged, {key: value for key, value in own.items() if key in _PLAIN})
            either = own.get("anyOf") or own.get("oneOf") or [True]
            waiting += [(merged, rest if part is True else (part, rest)) for part in reversed(either)]

    def pass_over(self, keywords: Iterable[str]) -> None:
        if not self._lenient and (found := sorted(keywords)):
            raise ValueError(f"this model's calls are not JSON, and cannot be held to {found[0]} as it stands there")

    def _target(self, reference: str) -> Any:
        if not reference.startswith("#") or (target := target_of(self._root, reference)) is None:
            raise ValueError(f"the reference {reference!r:.80} leads nowhere in the schema")
        return target

    def _merged(self, first: Schema, second: Schema) -> Schema:
        merged = {**first, **second}
        if "type" in first and "type" in second:
            ours, theirs = (_kinds(each) for each in (first, second))
            merged["type"] = [it for it in {**ours, **theirs} if _covers(ours, it) and _covers(theirs, it)]
        if "required" in first:
            merged["required"] = [*first["required"], *second.get("required", ())]
        clashes = {key for key in first.keys() & second.keys() - {"type", "required"} if first[key] != second[key]}
        for pair in _TOGETHER:
            if (ours_of := pair & first.keys()) and (theirs_of := pair & second.keys()) and ours_of != theirs_of:
                clashes |= pair
        self.pass_over(clashes)
        return merged

    def _by_type(self, schema: Schema) -> Iterator[Schema]:
        if "const" in schema or "enum" in schema:
            self.pass_over(schema.keys() - {"type", "const" if "const" in schema else "enum", "enum"})
            for value in [schema["const"]] if "const" in schema else schema["enum"]:
                if "type" not in schema or JSON_TYPES.get(type(value), {"string"}) & _kinds(schema).keys():
                    yield {"const": value}
            return
        hinted = [kind for kind, keywords in KEYWORDS.items() if keywords & schema.keys()]
        for kind in _kinds(schema) if "type" in schema else hinted or KEYWORDS:
            if kind in ("null", "boolean"):
                yield from ({"const": value} for value in ([None] if kind == "null" else [True, False]))
            elif (keywords := KEYWORDS.get("number" if kind == "integer" else kind)) is None:
                raise ValueError(f"{kind!r:.80} is no type")
            else:
                yield {"type": kind} | {key: value for key, value in schema.items() if key in keywords}


def _kinds(schema: Schema) -> dict[str, None]:
    return dict.fromkeys([schema["type"]] if isinstance(schema["type"], str) else schema["type"])


def _covers(kinds: Mapping[str, None], kind: str) -> bool:
    return kind in kinds or (kind == "integer" and "number" in kinds)
