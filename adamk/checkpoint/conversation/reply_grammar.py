"""Writes the grammar of a whole reply, in llguidance's Lark: free reasoning, and then an answer or calls of tools.

Whatever it allows, `ReplyParser` takes apart as it was meant. The rules refer to grammars that the caller adds:
`@answer`, and for each tool `@arguments0`, `@arguments1` and so on.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from adamk.checkpoint.conversation.replies import CHANNELS, ReplyFormat, Start
from adamk.checkpoint.conversation.tool_calls import (
    GEMMA,
    GLM,
    HARMONY,
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    PHI,
    QWEN_XML,
    CallFormat,
)

_ANY_TEXT = "/(?s:.*)/"
_JSON_CALL = '{"name": "NAME", "arguments": '


@dataclass(frozen=True)
class _Spelling:
    """How calls are written: `opener`, then for each `head`, its arguments and `tail`, and at last `closer`."""

    opener: str
    head: str
    tail: str
    between: str | None
    """None if a reply has only one call."""
    closer: str = ""


_SPELLINGS: Mapping[CallFormat, _Spelling] = {
    HERMES: _Spelling("<tool_call>", f"\n{_JSON_CALL}", "}\n</tool_call>", "\n<tool_call>"),
    PHI: _Spelling("<|tool_call|>[", _JSON_CALL, "}", ", ", "]<|/tool_call|>"),
    MISTRAL: _Spelling("[TOOL_CALLS]", "NAME[ARGS]", "", "[TOOL_CALLS]"),
    MISTRAL_LIST: _Spelling("[TOOL_CALLS][", _JSON_CALL, "}", ", ", "]"),
    LLAMA: _Spelling("", '{"name": "NAME", "parameters": ', "}", None),
    HARMONY: _Spelling("<|channel|>commentary to=functions.", "NAME <|constrain|>json<|message|>", "", None),
    QWEN_XML: _Spelling("<tool_call>", "\n<function=NAME>\n", "</function>\n</tool_call>", "\n<tool_call>"),
    GLM: _Spelling("<tool_call>", "NAME", "</tool_call>", "<tool_call>"),
    GEMMA: _Spelling("<|tool_call>", "call:NAME", "<tool_call|>", "<|tool_call>"),
}


@dataclass(frozen=True)
class ReplyGrammar:
    form: ReplyFormat
    special: Mapping[str, int]
    """The tokens that `form.special` names."""
    start: Start
    has_answer: bool
    """Whether text must follow `@answer`. Otherwise it is free."""
    tools: Sequence[str] = ()
    must_call: bool = False
    allows_many_calls: bool = True

    def lark(self) -> str:
        rules: dict[str, str] = {}
        rules["start"] = f"{self._reasoning(rules)} ({' | '.join(self._endings(rules))})"
        return "".join(f"{name}: {body}\n" for name, body in rules.items())

    def _reasoning(self, rules: dict[str, str]) -> str:
        if not (reasoning := self.form.reasoning) or self.start == "text":
            return ""
        after = self._literal("<|start|>assistant") if reasoning is CHANNELS else r"/\n{1,2}/?"
        rest = f"{self._through(reasoning.closer, 'thought', rules)} {after}"
        if self.start == "reasoning":
            return rest
        if self._is_text(opener := reasoning.opener):  # Lazy, so that no answer can begin with these letters.
            rules["opener[lazy]"] = self._literal(opener)
            return f"(opener {rest})?"
        return f"({self._literal(opener)} {rest})?"

    def _endings(self, rules: dict[str, str]) -> list[str]:
        form, text = self.form.calls, "@answer" if self.has_answer else _ANY_TEXT
        if self.form.reasoning is CHANNELS and self.start != "text":
            text = f"{self._literal('<|channel|>final<|message|>')} {text}"
        if not (self.tools and form):
            return [text]
        spelling = _SPELLINGS[form]
        heads = [self._literal(spelling.head, name) for name in self.tools]
        choices = " | ".join(f"{head} @arguments{number}" for number, head in enumerate(heads))
        rules["call"] = f"({choices}) {self._literal(spelling.tail)}"
        more = f"({self._literal(spelling.between)} call)*" if spelling.between and self.allows_many_calls else ""
        calls = f"call {more} {self._literal(spelling.closer)}"
        whole = f"{self._literal(spelling.opener)} {calls}"
        if self.must_call:
            return [whole]
        if self.has_answer or form is HARMONY:
            return [text, whole]
        if not form.opener:  # Only its first character tells an answer from a call.
            return [r"/\s{0,8}[^\s{\x1c-\x1f](?s:.*)/", whole]
        rest = self._literal(spelling.opener.removeprefix(form.opener))
        return [text, f"{self._through(form.opener, 'preamble', rules)} {rest} {calls}"]

    def _through(self, marker: str, name: str, rules: dict[str, str]) -> str:
        """Any text up to the first such marker, and the marker. One that is no special token counts however spelt."""
        if not self._is_text(marker):
            return f"{_ANY_TEXT} {self._literal(marker)}"
        rules[f"{name}[lazy]"] = f"{_ANY_TEXT} {self._literal(marker)}"
        return name

    def _is_text(self, marker: str) -> bool:
        return not any(name in marker for name in self.special)

    def _literal(self, text: str, tool: str = "") -> str:
        return literal(text, self.special, tool)


def literal(text: str, special: Mapping[str, int], tool: str = "NAME") -> str:
    """In Lark, with the `special` tokens in place of their names, and with a tool's name in place of NAME."""
    names = "|".join(map(re.escape, special)) or "(?!)"
    return " ".join(
        f"<[{special[part]}]>" if part in special else _quoted(part.replace("NAME", tool))
        for part in re.split(f"({names})", text)
        if part
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
