"""Finds the grammar that a request asks for. Every API's wishes arrive here, translated, and nothing is compiled."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from adamk.checkpoint.conversation.argument_grammar import OwnSpelling, own_spelling
from adamk.checkpoint.conversation.reply_grammar import ReplyGrammar
from adamk.runtime.http.chats import ReplyRules
from adamk.runtime.http.problems import invalid, missing, unsupported
from adamk.runtime.http.schema import MAX_SCHEMA_CHARACTERS, Body, ChatBody, Function, excess_of

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
"""With no choice of white space, more tokens are forced, and a model cannot fill its answer with blanks."""


class Source(NamedTuple):
    """One of the client's schemas, regexes or grammars."""

    parameter: str
    kind: Literal["json", "regex", "grammar"]
    text: str
    spelling: OwnSpelling | None = None
    """For a tool's schema, where the model does not write arguments as JSON."""


@dataclass(frozen=True)
class Grammar:
    lark: str
    """For the whole reply."""
    sources: dict[str, Source]
    """By the names with which `lark` refers to them."""


def answer_of(body: Body) -> Source | None:
    """What the answer's text must follow."""
    outputs, form = body.structured_outputs, body.response_format
    if not outputs and form.type == "text":
        return None
    given = [field for field, value in outputs or () if value is not None and value is not False]
    ways = [f"structured_outputs.{field.removesuffix('_schema')}" for field in given]
    if outputs and not ways:
        raise invalid("structured_outputs", "structured_outputs should have a choice, json, regex or grammar.")
    ways += ["response_format"] * (form.type != "text")
    if ways == ["structured_outputs.choice"]:
        return None
    ways += [name for name in ("guided_choice", "choice_list") if getattr(body, name) is not None]
    way, *others = ways
    if others:
        raise invalid(others[0], f"Give only one of {' and '.join(ways)}.")
    if outputs and outputs.regex:
        return Source(way, "regex", outputs.regex)
    if outputs and outputs.grammar:
        return Source(way, "grammar", outputs.grammar)
    if outputs and not outputs.json_object:
        return _schema(way, _parsed(way, outputs.json_schema))
    if outputs or form.type == "json_object":
        return _schema(way, _ANY_OBJECT)
    if not form.json_schema:
        raise invalid(way, f"{way} has the type json_schema, and so needs a schema.")
    return _schema(way, form.json_schema.json_schema)


def grammar_of(body: Body, answer: Source | None, rules: ReplyRules | None, continues: bool) -> Grammar | None:
    """`continues` says whether the reply goes on from a text."""
    tools, cause = _enforced_tools(body, answer) if isinstance(body, ChatBody) else ((), "")
    if not (cause := cause or (answer.parameter if answer else "")):
        return None
    if body.use_beam_search:
        raise unsupported(cause, "A beam search cannot apply a grammar. Leave out one of the two.")
    if isinstance(body, ChatBody) and continues and not (rules and rules.start == "reasoning"):
        raise invalid(cause, f"{cause} applies to a whole answer, so the last message cannot be continued.")
    sources = {"answer": answer} if answer else {}
    if not rules:
        return Grammar("start: @answer", sources)

    assert isinstance(body, ChatBody)
    must_call = body.tool_choice not in ("auto", "none")
    if tools and (calls := rules.format.calls) and answer and not calls.opener and not must_call:
        raise unsupported(cause, "This model's calls cannot be told from such an answer. Leave out the tools.")
    special = {rules.tokenizer.added[token].content: token for token in rules.markers}
    sources, spelling = {} if must_call else sources, own_spelling(rules.format.calls, special)
    sources |= {f"arguments{at}": _arguments(*tool)._replace(spelling=spelling) for at, tool in enumerate(tools)}
    names, many = [function.name for _, function in tools], body.parallel_tool_calls and not _is_named(body)
    reply = ReplyGrammar(rules.format, special, rules.start, answer is not None, names, must_call, many)
    return Grammar(reply.lark(), sources)


def _enforced_tools(body: ChatBody, answer: Source | None) -> tuple[Sequence[tuple[int, Function]], str]:
    """The tools that a grammar must allow, with their places, and the parameter that asks for it."""
    if body.tool_choice == "none" or (body.tool_choice == "auto" and not body.tools):
        return (), ""
    if not body.tools:
        raise missing("tools")
    tools = [(index, tool.function) for index, tool in enumerate(body.tools)]
    if isinstance(choice := body.tool_choice, dict):
        function = choice.get("function") if choice.get("type") == "function" else None
        if not (tools := [it for it in tools if isinstance(function, dict) and it[1].name == function.get("name")]):
            raise invalid("tool_choice", "tool_choice should have the type function, and name one of the tools.")
    if choice != "auto":
        return tools, "tool_choice"
    strict = [f"tools[{index}].function.strict" for index, function in tools if function.strict]
    return (tools, answer.parameter if answer else strict[0]) if strict or answer else ((), "")


def _is_named(body: ChatBody) -> bool:
    return isinstance(body.tool_choice, dict)


def _arguments(index: int, function: Function) -> Source:
    where, schema = f"tools[{index}].function.parameters", function.parameters or _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise invalid(where, f"{where} should have the type object.")
    return _schema(where, schema | _ANY_OBJECT, lenient=not function.strict)


def _parsed(parameter: str, given: object) -> dict[str, Any]:
    """vLLM takes a schema as an object or as a string."""
    if isinstance(given, str):
        _check_length(parameter, given)
        try:
            given = from_json(given, allow_inf_nan=False)
        except ValueError as error:
            raise invalid(parameter, f"{parameter} is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise invalid(parameter, f"{parameter} should be a JSON schema, as an object or in a string.")
    return given


def _schema(parameter: str, schema: dict[str, Any], lenient: bool = False) -> Source:
    """A `lenient` one passes over the keywords that cannot be enforced. The schema's own options never count."""
    if excess := excess_of(schema):
        raise invalid(parameter, f"{parameter} should {excess}.")
    options = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    _check_length(parameter, text := json.dumps(schema | {"x-guidance": options}, ensure_ascii=False))
    return Source(parameter, "json", text)


def _check_length(parameter: str, text: str) -> None:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise invalid(parameter, f"{parameter} should have at most {MAX_SCHEMA_CHARACTERS} characters.")
