"""Writes the grammar of a tool's arguments in llguidance's Lark, for the formats that do not spell them as JSON.

Whatever it allows reads back as arguments that fit the schema, but it may allow less than the schema does. Strings,
arrays and objects are spelt out here, so that none can hold the format's markers. The rest is llguidance's own JSON.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from adamk.checkpoint.conversation.reply_grammar import literal
from adamk.checkpoint.conversation.schema_branches import Branches, Schema, allows_anything
from adamk.checkpoint.conversation.tool_calls import GEMMA, GEMMA_QUOTE, GLM, QWEN_XML, CallFormat, typed, types_of

_MOST_CHARACTERS = 2_000_000
_ENFORCED = {
    "type", "minLength", "maxLength", "pattern", "items", "prefixItems", "minItems", "maxItems", "properties",
    "required", "additionalProperties",
}  # fmt: skip
_ANYTHING, _SPACE = "(?s:.*)", r"[\s\x1c-\x1f]*"
_JSON_CHARACTER = r'([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-ce-fA-CE-F][0-9a-fA-F]{3})'
"""With no half of a surrogate pair."""
_LOOKS = {
    "null": f"(null|None){_SPACE}",
    "boolean": f"(true|false|True|False){_SPACE}",
    "number": f"[-+.0-9]{_ANYTHING}",
    "array": rf"[\[(#]{_ANYTHING}",
    "object": rf"[{{(#]{_ANYTHING}",
}
"""For each type, the text that may be read as such a value, after any white space."""


@dataclass(frozen=True)
class _Pairs:
    """How an argument is written: `before`, its key, `between`, its value and `after`."""

    before: str
    between: str
    after: str
    keys: str
    """A pattern for those that can be read back."""
    markers: tuple[str, ...]
    """No string may hold these."""


_PAIRS: Mapping[CallFormat, _Pairs] = {
    QWEN_XML: _Pairs("<parameter=", ">\n", "\n</parameter>\n", r"[^<>\n]+", ("<parameter=", "</parameter>")),
    GLM: _Pairs("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "[^<]+", GLM.inner),
    GEMMA: _Pairs("", ":", "", r'(?!\s)[^{}\[\],:"]+(?<!\s)', GEMMA.inner),
}
_JSON_PAIRS = _Pairs('"', '": ', "", _ANYTHING, ())


@dataclass(frozen=True)
class OwnSpelling:
    """A format that does not write its arguments as JSON."""

    calls: CallFormat
    special: Mapping[str, int]
    """As in `ReplyGrammar`."""


def own_spelling(calls: CallFormat | None, special: Mapping[str, int]) -> OwnSpelling | None:
    return OwnSpelling(calls, special) if calls and calls in _PAIRS else None


class ArgumentGrammar:
    def __init__(self, schema: Schema, spelling: OwnSpelling, escape: Callable[[str], str]) -> None:
        """The schema's `x-guidance` has llguidance's options. `escape` readies a pattern to stand between slashes."""
        self._root, self._special, self._escape = schema, spelling.special, escape
        self._pairs, self._is_gemma = _PAIRS[spelling.calls], spelling.calls == GEMMA
        self._comma = '","' if self._is_gemma else '", "'
        markers = "|".join(escape(marker.replace("|", r"\|")) for marker in self._pairs.markers)
        self._unmarked = f"~/{_ANYTHING}({markers}){_ANYTHING}/"
        self._branches = Branches(schema, schema["x-guidance"]["lenient"])
        self._lines: list[str] = []
        self._characters = 0
        self._names: dict[int, str] = {}
        self._unwritten: list[Any] = []

    def lark(self) -> str:
        """Raises a ValueError that says why, for a schema that it cannot enforce."""
        try:
            self._define("start", (self._object(it, not self._is_gemma) for it in self._branches.of(self._root)))
            while self._unwritten:
                schema = self._unwritten.pop()
                self._define(self._names[id(schema)], self._values(schema))
        except (TypeError, AttributeError, KeyError):
            raise ValueError("one of its keywords has a value of the wrong type") from None
        return "".join(self._lines)

    def _object(self, schema: Schema, is_bare: bool = False) -> str:
        """A bare one is a call's arguments, between markers. The model may choose keys if the schema names none."""
        self._branches.pass_over(schema.keys() - _ENFORCED)
        others, required = schema.get("additionalProperties", True), {*schema.get("required", ())}
        named = schema.get("properties", {})
        named = named | dict.fromkeys(sorted(required - named.keys()), others)
        pairs, comma = (self._pairs, "") if is_bare else (self._pairs if self._is_gemma else _JSON_PAIRS, self._comma)

        def value(key: str, own: Any) -> str:
            return self._rule(*self._bare_values(own, types_of(self._root, key))) if is_bare else self._value(own)

        first = rest = '""'
        if not named and others is not False:
            key = f"{self._literal(pairs.before)} /[A-Za-z_][A-Za-z0-9_]*/ {self._literal(pairs.between)}"
            pair = self._rule(f"{key} {value('', others)}")
            first = f"({pair} ({comma} {pair})*)?"
        for key in reversed(sorted(named, key=str.lower) if self._is_gemma else named):  # Gemma's template sorts them.
            if named[key] is False or not (re.fullmatch(pairs.keys, key) and self._can_hold(key)):
                if key in required:
                    raise ValueError(f"the model has no way to write the required property {key!r:.80}")
                continue
            spelt = _dumps(key)[1:-1] if pairs is _JSON_PAIRS else key
            pair = self._rule(f"{self._literal(pairs.before + spelt + pairs.between)} {value(key, named[key])}")
            first = self._rule(f"{pair} {rest}", *[first] * (key not in required))
            rest = self._rule(f"({comma} {pair}){'?' * (key not in required)} {rest}")
        return first if is_bare else f'"{{" {first} "}}"'

    def _value(self, schema: Any) -> str:
        """A rule's name. It is written later, as references may go round, or on for long."""
        if id(schema) not in self._names:
            self._names[id(schema)] = f"value{len(self._names)}"
            self._unwritten.append(schema)
        return self._names[id(schema)]

    def _bare_values(self, schema: Any, types: set[str]) -> Iterator[str]:
        """Each with the end of its argument. Nothing has quotes, so the reader goes by the `types` that it finds."""
        after = self._pairs.after
        if allows_anything(schema):
            yield self._string({}, after)
            return
        others = {kind.replace("integer", "number") for kind in types} if "string" in types else _LOOKS.keys()
        for branch in self._branches.of(schema):
            if "const" in branch:
                text = value if isinstance(value := branch["const"], str) else _dumps(value)
                if self._can_hold(text) and _dumps(typed(text, types)) == _dumps(value):
                    yield self._literal(text + after)
            elif branch["type"] == "string":
                yield self._string(branch, after, (_SPACE + _LOOKS[kind] for kind in _LOOKS if kind in others))
            elif branch["type"] in types or "string" not in types:
                yield f"{self._typed_value(branch)} {self._literal(after)}"

    def _values(self, schema: Any) -> Iterator[str]:
        """In JSON, or in Gemma's spelling of it."""
        for branch in self._branches.of(schema):
            if "const" not in branch:
                yield self._typed_value(branch)
            elif text := self._quoted(branch["const"]):
                yield self._literal(text)

    def _typed_value(self, schema: Schema) -> str:
        kind = schema["type"]
        is_special = "pattern" in schema or not schema.keys() <= _ENFORCED
        if kind in ("number", "integer") or (is_special and not self._is_gemma):
            return self._json(schema)
        if kind != "string":
            return self._object(schema) if kind == "object" else self._array(schema)
        if self._is_gemma:
            return f"{self._literal(GEMMA_QUOTE)} {self._string(schema, GEMMA_QUOTE)}"
        characters = _repeats(*_bounds(schema, "minLength", "maxLength"))
        return self._define(f"TEXT{len(self._lines)}", [f'/"{_JSON_CHARACTER}{characters}"/ & {self._unmarked}'])

    def _quoted(self, value: Any) -> str | None:
        """None if the format cannot hold it."""
        if not self._is_gemma:
            return text if self._can_hold(text := _dumps(value)) else None
        if isinstance(value, str):
            return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if self._can_hold(value) else None
        if not isinstance(value, list | dict):
            return _dumps(value)
        items = [self._quoted(item) for item in (value if isinstance(value, list) else value.values())]
        if None in items or (isinstance(value, dict) and not all(re.fullmatch(self._pairs.keys, it) for it in value)):
            return None
        if isinstance(value, list):
            return f"[{','.join(map(str, items))}]"
        return f"{{{','.join(f'{key}:{item}' for key, item in zip(value, items, strict=True))}}}"

    def _array(self, schema: Schema) -> str:
        self._branches.pass_over(schema.keys() - _ENFORCED)
        fixed, others = schema.get("prefixItems", []), schema.get("items", True)
        least, most = _bounds(schema, "minItems", "maxItems")
        if others is False:
            most = len(fixed) if most is None else min(most, len(fixed))
        if most is not None and most < least:
            raise ValueError("minItems is more than the array may have")
        fixed, rest = (fixed or [others])[:most], ""
        if most is None or most > len(fixed):
            more = _repeats(max(least - len(fixed), 0), most and most - len(fixed))
            rest = f"({self._comma} {self._value(others)}){more}"
        for place, item in reversed(list(enumerate(fixed))):
            rest = self._rule(f"({self._comma * bool(place)} {self._value(item)} {rest}){'?' * (place >= least)}")
        return f'"[" {rest} "]"'

    def _string(self, schema: Schema, after: str, excluded: Iterable[str] = ()) -> str:
        """With `after`, in one terminal if that is no special token: the lexer could not tell where the text ends."""
        self._branches.pass_over(schema.keys() - _ENFORCED)
        parts = [f"/(?s:.{_repeats(*_bounds(schema, 'minLength', 'maxLength'))})/"]
        if "pattern" in schema:
            ((opening, inner, closing),) = re.findall(r"(?s)\A(\^?)((?:\\.|[^\\]|\\\Z)*?)(\$?)\Z", schema["pattern"])
            parts.append(f"/{_ANYTHING * (not opening)}({self._escape(inner)}){_ANYTHING * (not closing)}/")
        text = " & ".join([*parts, self._unmarked, *(f"~/{it}/" for it in excluded)])
        name = f"TEXT{len(self._lines)}"
        if any(token in after for token in self._special):
            return f"{self._define(name, [text])} {self._literal(after)}"
        return self._define(name, [f"({text}) {self._literal(after)}"])

    def _json(self, schema: Schema) -> str:
        whole = {"$defs": {"root": _rerooted(self._root)}} if '"$ref"' in _dumps(schema) else {}
        return self._rule(f"%json {_dumps(_rerooted(schema) | whole | {'x-guidance': self._root['x-guidance']})}")

    def _can_hold(self, text: str) -> bool:
        return not any(marker in text for marker in (*self._pairs.markers, *self._special))

    def _literal(self, text: str) -> str:
        return literal(text, self._special)

    def _rule(self, *alternatives: str) -> str:
        return self._define(f"rule{len(self._lines)}", alternatives)

    def _define(self, name: str, alternatives: Iterable[str]) -> str:
        if not (body := " | ".join(alternatives)):
            raise ValueError("a part of it allows no value that the model can write")
        self._lines.append(f"{name}: {body}\n")
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise ValueError(f"its grammar would have more than {_MOST_CHARACTERS:,} characters")
        return name


def _bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | None]:
    for keyword in (lower, upper):
        if type(bound := schema.get(keyword, 0)) is not int or bound < 0:
            raise ValueError(f"{keyword} must be a whole number, 0 or more")
    return schema.get(lower, 0), schema.get(upper)


def _repeats(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _rerooted(value: Any) -> Any:
    """For a schema in which the tool's whole one is the definition `root`."""
    if isinstance(value, list):
        return list(map(_rerooted, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _rerooted(item) for key, item in value.items()}
    for key in ("$id", "$schema"):
        if isinstance(moved.get(key), str):
            del moved[key]
    if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
