"""Gives out a call's name and the start of its arguments while the model is still writing them.

What comes out is a start of what the format's `read` gives for the whole call, and depends only on the text so far, not
on its pieces. It never closes the arguments, so a call that turns out to be broken is no JSON that a client could act
on. At anything unusual it gives no more, and the rest comes when the call has been read.
"""

import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from pydantic_core import from_json

from adamk.checkpoint.conversation import tool_calls
from adamk.checkpoint.conversation.tool_calls import GEMMA_QUOTE, NAME, SPECIAL, Call, CallFormat, Schemas


class Arguments(NamedTuple):
    """More of the last call's."""

    text: str
    is_finished: bool = False


class _Tags(NamedTuple):
    """Of a format that writes each argument between tags."""

    key: str
    """A pattern for all up to the value."""
    closers: tuple[str, ...]
    next_key: str


_JSON_HEAD = rf'\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
_ESCAPE = r'\\["\\/bfnrt]|\\u(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2})|\\u(?i:(?!d[89a-f])[\da-f]{4})'
_SCALAR = r"(?:-?\d[\d.eE+-]{0,99}|true|false|null)(?=\s*[,\]}])"
_BARE_KEY = r'(?:(?!<\|)[^{}\[\],:"\s]){1,99}(?=:)'
_XML = _Tags(r"\s*<parameter=([^>\n]+)>(?:\n|(?=[^\n]))", ("\n</parameter>", "</parameter>"), "<parameter=")
_GLM = _Tags(r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>", ("</arg_value>",), "<arg_key>")


class CallStream:
    """For the text between a call's markers. Where that holds several calls, it follows the first."""

    def __init__(self, form: CallFormat, schemas: Schemas) -> None:
        self._schemas, self._unread = schemas, ""
        self._name: str | None = None
        self._given: list[str] = []
        self._steps = self._call(form)

    @property
    def has_begun(self) -> bool:
        return self._name is not None

    def add(self, text: str) -> list[Call | Arguments]:
        had_begun, count = self.has_begun, len(self._given)
        self._unread += text.replace(SPECIAL, "")
        with suppress(ValueError, RecursionError):  # That ends the steps.
            next(self._steps, None)
        named = [Call(self._name, "", is_finished=False)] if self._name and not had_begun else []
        more = "".join(self._given[count:])
        return [*named, *[Arguments(more)] * bool(more)]

    def rest(self, calls: list[Call]) -> list[Call | Arguments]:
        """What is still to be given of the calls that the whole text was read as. Nothing, if they contradict it."""
        if not self.has_begun:
            return [*calls]
        given = "".join(self._given)
        if not (calls and calls[0].name == self._name and calls[0].arguments.startswith(given)):
            return []
        return [Arguments(calls[0].arguments[len(given) :], is_finished=True), *calls[1:]]

    def _call(self, form: CallFormat) -> Iterator[None]:
        heads: dict[CallFormat, tuple[str, Callable[[], Iterator[None]]]] = {
            tool_calls.LLAMA: (rf"(?:<\|python_tag\|>\s*)?{_JSON_HEAD}", self._object),
            tool_calls.MISTRAL: (rf"({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{{)", self._object),
            tool_calls.HARMONY: (
                rf"(?:(?!<\|message\|>).)*?\bto=functions\.({NAME}+).*?<\|message\|>\s*(?=\{{)",
                self._object,
            ),
            tool_calls.GEMMA: (rf"call:({NAME})(?=\{{)", partial(self._object, bare=True)),
            tool_calls.QWEN_XML: (rf"<function=({NAME})>", partial(self._tagged, _XML)),
            tool_calls.GLM: (rf"({NAME})(?=\s*<arg_key>)", partial(self._tagged, _GLM)),
        }
        head, arguments = heads.get(form, (rf"(?:\[\s*)?{_JSON_HEAD}", self._object))
        name = (yield from self._take(rf"\s*+{head}"))[1]
        if form.opener or name in self._schemas:
            self._name = name
            yield from arguments()

    def _object(self, bare: bool = False) -> Iterator[None]:
        """JSON in the spelling of `json.dumps`. With `bare`, it has Gemma's keys and quotes."""
        quote, key = (GEMMA_QUOTE, _BARE_KEY) if bare else ('"', "(?!)")
        pattern = rf"\s*+(?:(?P<mark>[\[\]{{}},:])|(?P<quote>{re.escape(quote)})|(?P<key>{key})|(?P<scalar>{_SCALAR}))"
        depth = 0
        while token := (yield from self._take(pattern)):
            if mark := token["mark"]:
                depth += (mark in "[{") - (mark in "]}")
                if not depth or (mark == ":" and not self._given[-1].endswith('"')):
                    return
                self._given.append(mark + " " * (mark in ",:"))
            elif token["quote"]:
                self._given.append('"')
                yield from self._raw((quote,), self._give_inside) if bare else self._string()
                self._given.append('"')
            else:
                self._given.append(_dumps(token["key"] or json.loads(token["scalar"])))

    def _string(self) -> Iterator[None]:
        while (text := (yield from self._take(rf'"|[^"\\]+|{_ESCAPE}'))[0]) != '"':
            self._give_inside(json.loads(f'"{text}"', strict=False))

    def _tagged(self, tags: _Tags) -> Iterator[None]:
        """Only a value that must be a string can go out before its end, which is certain once the next key begins."""
        schema, opening = self._schemas.get(self._name or "", {}), ""
        self._given.append("{")  # Clients take no arguments at all for an empty object.
        while key := (yield from self._take(tags.key))[1]:
            types, held = tool_calls.types_of(schema, key), list[str]()
            is_string = types == {"string"}
            self._given.append(f"{opening}{_dumps(key)}: " + '"' * is_string)
            yield from self._raw(tags.closers, self._give_inside if is_string else held.append)
            yield from self._take(rf"\s*+(?={tags.next_key})")
            self._given.append('"' if is_string else _dumps(tool_calls.typed("".join(held), types)))
            opening = ", "

    def _raw(self, closers: tuple[str, ...], give: Callable[[str], None]) -> Iterator[None]:
        """Text without escapes, up to the first of the closers."""
        while True:
            sure, closer = tool_calls.find_marker(closers, self._unread)
            give(self._unread[:sure])
            self._unread = self._unread[sure + len(closer) :]
            if closer:
                return
            yield

    def _take(self, pattern: str) -> Generator[None, None, re.Match[str]]:
        """Waits until the pattern comes next, which may be never. More text must not change its meaning."""
        compiled = re.compile(pattern, re.DOTALL)
        while not (found := compiled.match(self._unread)):
            yield
        self._unread = self._unread[found.end() :]
        return found

    def _give_inside(self, text: str) -> None:
        self._given.append(_dumps(text)[1:-1])


def is_unfinished(arguments: str) -> bool:
    """Whether they open an object and never close it, as those of a broken call do."""
    marks = re.sub(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]+', "", arguments, flags=re.DOTALL)
    return arguments.startswith("{") and all(accumulate(1 if mark in "[{" else -1 for mark in marks))


def complete_values(arguments: str) -> Any:
    """Of an unfinished call, as Anthropic's client gathers them from a stream."""
    try:
        return from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}


def _dumps(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()  # An escape can give half of a surrogate pair.
    return text
