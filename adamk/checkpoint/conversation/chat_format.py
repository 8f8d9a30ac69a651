"""What a chat template reads and writes, which is learnt by rendering it, and how to render it accordingly."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from adamk.checkpoint.conversation.control_tokens import MARK
from adamk.checkpoint.conversation.replies import REASONING_FORMATS, ReasoningFormat
from adamk.checkpoint.conversation.tool_calls import CALL_FORMATS, HERMES, PHI, CallFormat
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError

Message = Mapping[str, Any]
"""`role` and `content`, and perhaps `name`, `reasoning`, `tool_call_id`, and `tool_calls` with arguments as objects."""
Tool = Mapping[str, Any]
"""As in OpenAI's chat completions."""

_ToolPlace = Literal["tools", "xml_tools", "system"]
_TOOL_PLACES: tuple[_ToolPlace, ...] = ("tools", "xml_tools", "system")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_SCHEMA = {"type": "object", "properties": {"k": {"type": "string", "description": "k"}}, "required": ["k"]}
_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": f"{MARK}tool", "parameters": _SCHEMA}}]


def probe_text(label: object) -> str:
    return f"{MARK}{label}x"


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._roles: dict[str, str] = {}
        self._takes_parts = self._takes_one_call = self._takes_text_or_reasoning = False
        self._needs_short_ids = self._needs_whole_tools = False
        self._tool_place: _ToolPlace | None = None
        self._write_calls: Callable[[Sequence[Mapping[str, Any]]], str] | None = None

        # A template for text and images may read only a list of parts.
        self._takes_parts = probe_text(0) not in self.probe("user")
        self._takes_parts &= probe_text(0) in self.probe("user")

        # Many templates write out whatever role they are given, which does not mean that the model knows it.
        known, unknown = self.probe("developer", "user"), self.probe("bystander", "user")
        echoed = known.lower() == unknown.lower().replace("bystander", "developer")
        self._roles = {} if probe_text(0) in known and not echoed else {"developer": "system"}

        self.calls = self._learn_calls()
        self.reasoning = self._learn_reasoning()
        self.has_effort = self._reads("reasoning_effort", "none", "low", "high")
        self.has_thinking_switch = self._reads("enable_thinking", False, True)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        continue_final_message: bool = False,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        source, given = self._tokenizer.chat_template, {**self._tokenizer.names, **variables}
        if self._tokenizer.tool_template and (tools or any("tool_calls" in message for message in messages)):
            source, given["tools"] = self._tokenizer.tool_template, []
        chat: list[Any] = [self._adapted(it) for it in (_call_by_call(messages) if self._takes_one_call else messages)]
        if self._needs_whole_tools:
            tools = [{**tool, "function": {"name": "", **_BLANK_FUNCTION, **tool["function"]}} for tool in tools]
        if tools and self._tool_place == "system":
            system = chat.pop(0) if chat[0]["role"] == "system" else self._adapted({"role": "system", "content": ""})
            chat.insert(0, system | {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)})
        elif tools and self._tool_place:
            given[self._tool_place] = list(tools)
        try:
            rendered = render_jinja_template(
                [chat],
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **given,
            )
        except Exception as error:  # A template can raise anything.
            reason = str(error).replace(MARK, "")
            raise InputError(f"The chat template of {self._tokenizer.label} failed: {reason}") from None
        return str(rendered[0][0])

    def probe(
        self,
        *turns: str | Message,
        tools: Sequence[Tool] = (),
        add_generation_prompt: bool = False,
        **variables: object,
    ) -> str:
        """Renders messages, or roles with a text of their own. Empty if the template refuses them."""
        messages = [
            {"role": turn, "content": probe_text(index)} if isinstance(turn, str) else turn
            for index, turn in enumerate(turns)
        ]
        try:
            text = self.render(messages, tools, variables, add_generation_prompt)
        except InputError:
            return ""
        return "" if "'text'" in text else text

    def probe_calls(self, *values: str, **message: str) -> str:
        """Renders a chat in which the tool f is called with each of the values, and answers."""
        ids = [f"call_{number}" for number in range(len(values))]
        calls = [
            {"id": it, "type": "function", "function": {"name": "f", "arguments": {"k": value}}}
            for it, value in zip(ids, values, strict=True)
        ]
        results = [{"role": "tool", "content": "r", "name": "f", "tool_call_id": it} for it in ids]
        calling = {"role": "assistant", "content": "", "tool_calls": calls, **message}
        return self.probe("user", calling, *results, tools=_TOOLS, add_generation_prompt=True)

    def _learn_calls(self) -> CallFormat | None:
        for self._tool_place in _TOOL_PLACES:
            if f"{MARK}tool" in (offer := self.probe("user", tools=_TOOLS)):
                break
        else:
            self._tool_place = None
            return None
        self._needs_whole_tools = not self.probe("user", tools=[{"type": "function", "function": {"name": "f"}}])
        self._needs_short_ids = not self.probe_calls("v")
        written = "".join(self.probe_calls("v").split())
        calls = next((each for each in CALL_FORMATS if each.sample in written), None)
        if written and probe_text(1) not in self.probe_calls(probe_text(1)):
            # It writes no calls. Its instructions to the model, or else the vocabulary, show what they look like.
            if HERMES.opener in offer and '"arguments"' in offer:
                calls = HERMES
            elif self._tokenizer.backend.token_to_id(PHI.opener) is not None:
                calls = PHI
            self._write_calls = calls.write if calls else None
        self._takes_one_call = probe_text(1) not in self.probe_calls("v", probe_text(1))
        self._takes_text_or_reasoning = not self.probe_calls("v", content="a", reasoning="b")
        return calls

    def _learn_reasoning(self) -> ReasoningFormat | None:
        reasoned = {"role": "assistant", "content": "a", "reasoning": "b"}
        written = self.probe("user", reasoned, enable_thinking=True) + self.probe_calls("v", reasoning="b")
        for switch in (False, True):
            written += self.probe("user", add_generation_prompt=True, enable_thinking=switch)
        for each in REASONING_FORMATS:
            # Some templates show that they know a format only by taking it out of earlier turns.
            earlier = {"role": "assistant", "content": f"{each.opener}{probe_text(1)}{each.closer}{probe_text(3)}"}
            kept = self.probe("user", earlier, "user")
            if each.opener in written or (probe_text(3) in kept and probe_text(1) not in kept):
                return each
        return None

    def _reads(self, variable: str, *values: object) -> bool:
        settings: list[dict[str, Any]] = [{variable: value} for value in values]
        return len({self.probe("user", add_generation_prompt=True, **each) for each in settings}) > 1

    def _adapted(self, given: Message) -> dict[str, Any]:
        message = {**given, "role": self._roles.get(given["role"], given["role"])}
        reasoning, calls = message.pop("reasoning", None), message.get("tool_calls")
        if reasoning and not (self._takes_text_or_reasoning and calls and message["content"]):
            message |= dict.fromkeys(_REASONING_KEYS, reasoning)
        if calls and self._write_calls:
            written = self._write_calls([call["function"] for call in message.pop("tool_calls")])
            message["content"] = "\n".join(filter(None, (message["content"], written)))
        elif calls and self._needs_short_ids:
            message["tool_calls"] = [call | {"id": _short(call["id"])} for call in calls]
        if "tool_call_id" in message and self._needs_short_ids:
            message["tool_call_id"] = _short(message["tool_call_id"])
        if self._takes_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


def _short(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return call_id if len(call_id) == 9 and call_id.isalnum() else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _call_by_call(messages: Sequence[Message]) -> list[Message]:
    """Makes a turn of each of a message's calls, and puts its result right after it."""
    groups: list[list[Message]] = []
    unanswered: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool" and (group := unanswered.pop(message.get("tool_call_id", ""), None)):
            group.append(message)
        elif message.get("tool_calls"):
            unanswered = {}
            for place, call in enumerate(message["tool_calls"]):
                first = {"role": message["role"], "content": ""} if place else message
                groups.append([{**first, "tool_calls": [call]}])
                unanswered[call["id"]] = groups[-1]
        else:
            groups.append([message])
            unanswered = unanswered if message["role"] == "tool" else {}
    return [message for group in groups for message in group]
