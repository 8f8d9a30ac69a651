"""Turns a chat's body into the text of its prompt, and into the rules by which its reply is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import from_json

from adamk.checkpoint.conversation.call_stream import complete_values, is_unfinished
from adamk.checkpoint.conversation.chat import ChatTemplate
from adamk.checkpoint.conversation.chat_format import Dialect
from adamk.checkpoint.conversation.replies import ReplyFormat, Start
from adamk.checkpoint.conversation.tool_calls import Schemas
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError
from adamk.runtime.http.problems import invalid, missing, unsupported
from adamk.runtime.http.prompts import Encode
from adamk.runtime.http.schema import ChatBody, Message, ToolCall


@dataclass(frozen=True)
class ReplyRules:
    format: ReplyFormat
    markers: frozenset[int]
    """The format's special tokens."""
    tokenizer: Tokenizer
    """It shows them."""
    ends: frozenset[int]
    start: Start
    schemas: Schemas
    allows_many_calls: bool
    shows_reasoning: bool


class Chat(NamedTuple):
    text: str
    encode: Encode
    continues: bool
    """Whether the reply goes on from the last message's text."""
    rules: ReplyRules | None


class Chats:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._template = template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self._formats = {
            with_calls: _with_tokens(form, tokenizer)
            for with_calls in (False, True)
            if template and (form := template.reply_format(with_calls))
        }

    def render(self, body: ChatBody) -> Chat:
        if not (template := self._template):
            raise invalid("messages", "The model has no chat template, so it takes no messages. Use /v1/completions.")
        if body.continue_final_message and body.add_generation_prompt:
            raise invalid("add_generation_prompt", "Set only one of add_generation_prompt and continue_final_message.")
        tools = _tools(body, template.dialect)
        variables = ({"documents": body.documents} if body.documents else {}) | body.chat_template_kwargs
        parameter = "chat_template_kwargs" if body.chat_template_kwargs else "documents" if variables else "messages"
        variables = _effort(body, template.dialect) | variables
        opens_turn = body.add_generation_prompt is not False and not body.continue_final_message
        messages = list(_messages(body.messages))
        try:
            text = template.render(messages, variables, opens_turn, body.continue_final_message, tools)
        except InputError as error:
            raise invalid(parameter, f"{parameter}: {error}") from None

        continued, rules = messages[-1]["content"] if body.continue_final_message else "", None
        if form := self._formats.get(bool(tools)):
            schemas = {tool.function.name: tool.function.parameters or {} for tool in body.tools}
            start = template.reply_start(text, continued)
            rules = ReplyRules(*form, start, schemas, body.parallel_tool_calls, body.include_reasoning)
        return Chat(text, template.encode, continued != "", rules)


def _with_tokens(
    form: ReplyFormat, tokenizer: Tokenizer
) -> tuple[ReplyFormat, frozenset[int], Tokenizer, frozenset[int]]:
    markers = frozenset(token for token, added in tokenizer.added.items() if added.content in form.special)
    ends = frozenset(token for token, added in tokenizer.added.items() if added.content in form.ends)
    return form, markers, tokenizer.showing(markers) if markers else tokenizer, ends


def _tools(body: ChatBody, dialect: Dialect) -> list[dict[str, Any]]:
    """With the choice `none` the model is not told of them, since nothing else keeps it from calling one."""
    if not body.tools or body.tool_choice == "none":
        return []
    if not dialect.calls:
        raise unsupported("tools", "The model's chat template takes no tools, or none in a format that adamk reads.")
    if body.is_restricted:
        raise invalid("tools", "An answer from a list cannot call tools. Leave out the list or the tools.")
    names = [tool.function.name for tool in body.tools]
    if len(set(names)) < len(names):
        raise invalid("tools", f"Two tools have the name {max(names, key=names.count)}.")
    return [tool.model_dump(exclude_defaults=True) for tool in body.tools]


def _effort(body: ChatBody, dialect: Dialect) -> dict[str, Any]:
    """As in vLLM, any effort but `none` also turns thinking on."""
    if (effort := body.reasoning_effort) is None:
        return {}
    if not (dialect.has_effort or dialect.has_thinking_switch or (effort == "none" and not dialect.reasoning)):
        raise unsupported("reasoning_effort", "The model's chat template has no such setting. Leave it out.")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def _messages(given: Sequence[Message]) -> Iterator[dict[str, Any]]:
    called: dict[str, str] = {}
    for index, message in enumerate(given):
        where, reasoning = f"messages[{index}]", message.reasoning or message.reasoning_content
        for field, value, role in (
            ("tool_calls", message.tool_calls, "assistant"),
            ("reasoning", reasoning, "assistant"),
            ("tool_call_id", message.tool_call_id, "tool"),
        ):
            if value and message.role != role:
                raise invalid(f"{where}.{field}", f"{where}.{field} is only for the role {role}.")
        if message.content is None and not (message.tool_calls or reasoning):
            raise missing(f"{where}.content")
        own: dict[str, Any] = {"name": message.name, "reasoning": reasoning}
        if message.tool_calls:
            calls = enumerate(message.tool_calls)
            own["tool_calls"] = [_call(f"{where}.tool_calls[{place}]", call) for place, call in calls]
            called |= {call.id: call.function.name for call in message.tool_calls}
        if message.role == "tool":
            if message.tool_call_id is None:
                raise missing(f"{where}.tool_call_id")
            if message.tool_call_id not in called:
                problem = f"{where}.tool_call_id names the call {message.tool_call_id[:80]!r}, which was not made."
                raise invalid(f"{where}.tool_call_id", problem)
            own |= {"name": called[message.tool_call_id], "tool_call_id": message.tool_call_id}
        yield {"role": message.role, "content": message.text} | {key: it for key, it in own.items() if it is not None}


def _call(where: str, call: ToolCall) -> dict[str, Any]:
    """Templates take the arguments as an object. Clients send an answer back as it came, with any unfinished call."""
    text = call.function.arguments.strip() or "{}"
    try:
        arguments = from_json(text, allow_inf_nan=False)
    except ValueError:
        arguments = complete_values(text) if is_unfinished(text) else None
    if not isinstance(arguments, dict):
        raise invalid(f"{where}.function.arguments", f"{where}.function.arguments should hold a JSON object.")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
