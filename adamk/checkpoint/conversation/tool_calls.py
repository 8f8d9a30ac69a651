"""The ways in which models write a call of a tool. Each reads the text between its markers, or raises ValueError."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

Schemas = Mapping[str, Mapping[str, Any]]
"""By a tool's name, the JSON schema of its parameters."""

SPECIAL = "\ud800"
"""In a reply, it precedes a special token's name, to tell that from the same letters as text. No text can hold it."""
NAME = r"[\w.:/-]+"
GEMMA_QUOTE = '<|"|>'
_PYTHON_TAG = "<|python_tag|>"
JSON_TYPES = {
    bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"},
    type(None): {"null"},
}  # fmt: skip


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object, or the start of one."""
    is_finished: bool = True


@dataclass(frozen=True)
class CallFormat:
    sample: str
    """How a template writes the call f(k="v"), without white space. The format is known by it."""
    opener: str
    """Empty if a call is the whole answer."""
    closer: str
    """Empty if a call lasts until the next one, or the end."""
    first: str
    """A pattern for the first visible character after the opener. Any other shows that no call follows."""
    read: Callable[[str, Schemas], list[Call]]
    is_in_value: Callable[[str], bool]
    """Whether the text ends inside an argument, where a marker is part of the value."""
    inner: tuple[str, ...] = ()
    """Other markers, which may be special tokens."""
    ends: tuple[str, ...] = ()
    """Tokens with which the model hands over to the tool."""
    write: Callable[[Sequence[Mapping[str, Any]]], str] | None = None
    """For templates that leave it to the caller to put earlier calls into a message's text."""


def find_marker(markers: tuple[str, ...], text: str, start: int = 0) -> tuple[int, str]:
    """Where the first of the markers is, and which. Without one, up to where more text cannot bring one, and ""."""
    any_marker, beginning = _marker_patterns(markers)
    if found := any_marker.search(text, start):
        return found.start(), found[0]
    unsure = beginning.search(text, start)
    return unsure.start() if unsure else len(text), ""


@cache
def _marker_patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any of the markers, and for the beginning of one at the end of a text."""

    def any_of(texts: Iterable[str]) -> str:
        return "|".join(map(re.escape, texts)) or "(?!)"

    beginnings = any_of(marker[:length] for marker in markers for length in range(1, len(marker)))
    return re.compile(any_of(markers)), re.compile(rf"(?:{beginnings})\Z")


def _call(name: object, arguments: object) -> Call:
    if isinstance(arguments, str):  # As OpenAI's API has them, which some models have learnt.
        arguments = _JSON.decode(arguments)
    if not (isinstance(name, str) and re.fullmatch(NAME, name) and isinstance(arguments, dict)):
        raise ValueError("A call needs a name and an object.")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()  # An escape can give half of a surrogate pair.
    return Call(name, text)


def _object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs := list(pairs))) < len(pairs):
        raise ValueError("A key is given twice.")
    return value


_JSON = json.JSONDecoder(object_pairs_hook=_object, strict=False)  # Models put real newlines into strings.


def _whole(pattern: str, text: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text.strip(), re.DOTALL)):
        raise ValueError("The text is not a call.")
    return match


def _json_calls(text: str, schemas: Schemas) -> list[Call]:
    """An object with `name` and `arguments`, a list of them, or several in a row."""
    values, rest = [], text.strip()
    while rest:
        value, end = _JSON.raw_decode(rest)
        values += value if isinstance(value, list) else [value]
        rest = rest[end:].lstrip(";, \t\r\n")
    if not values:
        raise ValueError("The JSON is not a call.")
    return [_json_call(value) for value in values]


def _json_call(value: object) -> Call:
    if isinstance(value, dict):
        match [key for key in value if key not in ("name", "id", "type")]:
            case []:
                return _call(value.get("name"), {})
            case ["arguments" | "parameters" as key]:
                return _call(value.get("name"), value[key])
    raise ValueError("The JSON is not a call.")


def _bare_calls(text: str, schemas: Schemas) -> list[Call]:
    """Without a marker, only a tool's name tells a call from an answer in JSON."""
    calls = _json_calls(text.lstrip().removeprefix(_PYTHON_TAG), schemas)
    if not all(call.name in schemas for call in calls):
        raise ValueError("The JSON names no tool.")
    return calls


def _mistral_calls(text: str, schemas: Schemas) -> list[Call]:
    return [_call(*_whole(rf"({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", text).groups())]


def _harmony_calls(text: str, schemas: Schemas) -> list[Call]:
    header, _, arguments = text.partition("<|message|>")
    recipient = re.search(rf"\bto=functions\.({NAME})", header)
    return [_call(recipient and recipient[1], arguments)]


def _gemma_calls(text: str, schemas: Schemas) -> list[Call]:
    """JSON, but for bare keys and for strings that have a token as their quote, and no escapes."""
    name, arguments = _whole(rf"call:({NAME})(\{{.*)", text).groups()
    parts = arguments.split(GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    for place in range(0, len(parts), 2):
        keyed = re.sub(r'(?<=[{,])([^{}\[\],:"]+):', lambda key: f"{json.dumps(key[1].strip())}:", parts[place])
        parts[place] = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", keyed)
    return [_call(name, "".join(parts))]


def _xml_calls(text: str, schemas: Schemas) -> list[Call]:
    name, rest = _whole(rf"<function=({NAME})>(.*)</function>", text).groups()
    pairs = _pairs(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", "\n<parameter=", rest)
    return [_typed_call(name, pairs, schemas)]


def _glm_calls(text: str, schemas: Schemas) -> list[Call]:
    name, rest = _whole(rf"({NAME})(\s*<arg_key>.*|)", text).groups()
    pattern = r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)"
    return [_typed_call(name, _pairs(pattern, "</arg_key>", rest), schemas)]


def _pairs(pattern: str, sign_of_next: str, text: str) -> list[tuple[str, str]]:
    """A value that holds `sign_of_next` was never closed, and has swallowed another."""
    pairs, done, text = [], 0, text.strip()
    while done < len(text):
        if not (match := re.compile(pattern, re.DOTALL).match(text, done)) or sign_of_next in match[2]:
            raise ValueError("The text is not an argument.")
        pairs.append((match[1], match[2]))
        done = match.end()
    return pairs


def _typed_call(name: str, pairs: Iterable[tuple[str, str]], schemas: Schemas) -> Call:
    """Strings have no quotes here, so only the schema tells 7 from "7"."""
    schema = schemas.get(name, {})
    return _call(name, _object((key, typed(text, types_of(schema, key))) for key, text in pairs))


def typed(text: str, types: set[str]) -> Any:
    """What a value without quotes stands for, in a parameter of those types."""
    try:
        value = _literal(text.strip(), types)
        json.dumps(value, allow_nan=False)
    except (ValueError, TypeError, SyntaxError, MemoryError):  # The last is from Python's parser, for deep nesting.
        return text
    fits = JSON_TYPES.get(type(value))
    return value if fits and (types & fits or "string" not in types) else text


def _literal(text: str, types: set[str]) -> Any:
    """Some templates write values as Python prints them, so their models do too."""
    try:
        return _JSON.decode(text)
    except ValueError:
        if text in ("True", "False", "None") or types & {"array", "object"}:
            return ast.literal_eval(text)
        raise


def types_of(root: Mapping[str, Any], key: str) -> set[str]:
    """Those that a parameter may have. The schema is the client's, and may be anything."""
    types: set[str] = set()
    waiting, seen = [_child(root.get("properties"), key) or root.get("additionalProperties")], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(it for it in _listed(schema.get("type")) if isinstance(it, str))
        for value in [*_listed(schema.get("enum", [])), *([schema["const"]] if "const" in schema else [])]:
            types |= JSON_TYPES.get(type(value), {"string"})
        waiting += [it for union in ("anyOf", "oneOf", "allOf") for it in _listed(schema.get(union))]
        if isinstance(reference := schema.get("$ref"), str):
            waiting.append(target_of(root, reference))
    return types


def target_of(root: Mapping[str, Any], reference: str) -> Any:
    """Of a `$ref` within the schema, or None."""
    target: Any = root
    for step in reference.split("/")[1:]:
        target = _child(target, unquote(step).replace("~1", "/").replace("~0", "~"))
    return target


def _child(value: object, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _in_json_string(text: str) -> bool:
    return text.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1


def _between(opener: str, closer: str) -> Callable[[str], bool]:
    return lambda text: text.rfind(opener) > text.rfind(closer)


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_F = '{"name":"f","arguments":{"k":"v"}'

HERMES = CallFormat(
    f"<tool_call>{_F}", "<tool_call>", "</tool_call>", r"[{\[]", _json_calls, _in_json_string,
    write=lambda calls: "\n".join(f"<tool_call>\n{_dumps(call)}\n</tool_call>" for call in calls),
)  # fmt: skip
PHI = CallFormat(
    f"<|tool_call|>[{_F}", "<|tool_call|>", "<|/tool_call|>", r"[{\[]", _json_calls, _in_json_string,
    write=lambda calls: f"<|tool_call|>{_dumps(calls)}<|/tool_call|>",
)  # fmt: skip
QWEN_XML = CallFormat(
    "<tool_call><function=f><parameter=k>v</parameter></function>", "<tool_call>", "</tool_call>", "<", _xml_calls,
    _between("<parameter=", "</parameter>"),
)  # fmt: skip
GLM = CallFormat(
    "<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value>", "<tool_call>", "</tool_call>", r"\w", _glm_calls,
    _between("<arg_value>", "</arg_value>"), ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ("<|observation|>",),
)  # fmt: skip
GEMMA = CallFormat(
    f"<|tool_call>call:f{{k:{GEMMA_QUOTE}v{GEMMA_QUOTE}}}", "<|tool_call>", "<tool_call|>", "c", _gemma_calls,
    lambda text: text.count(GEMMA_QUOTE) % 2 == 1, (GEMMA_QUOTE,), ("<|tool_response>",),
)  # fmt: skip
MISTRAL = CallFormat(
    '[ARGS]{"k":"v"}', "[TOOL_CALLS]", "", r"\w", _mistral_calls, _in_json_string, ("[ARGS]", "[CALL_ID]")
)
MISTRAL_LIST = CallFormat(f"[TOOL_CALLS][{_F}", "[TOOL_CALLS]", "", r"\[", _json_calls, _in_json_string)
LLAMA = CallFormat(
    '{"name":"f","parameters":{"k":"v"}}', "", "", f"[{{{SPECIAL}]", _bare_calls, _in_json_string, (_PYTHON_TAG,),
    ("<|eom_id|>",),
)  # fmt: skip
HARMONY = CallFormat(
    "to=functions.f<|channel|>commentary", "<|channel|>", "<|end|>", "", _harmony_calls, _in_json_string
)
"""gpt-oss's. A call is a whole message, with the tool's name in its header."""

CALL_FORMATS = (HERMES, PHI, QWEN_XML, GLM, GEMMA, MISTRAL, MISTRAL_LIST, HARMONY, LLAMA)
