"""OpenAI's Responses API, without stored state: each request brings its whole conversation."""

import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from adamk.runtime.http.apis.encoder import Block, BlockEncoder, Json
from adamk.runtime.http.parsing import ParsedRequest
from adamk.runtime.http.pieces import Usage
from adamk.runtime.http.problems import Problem, unsupported
from adamk.runtime.http.schema import (
    TOOL_LIMITS,
    ChatBody,
    Count,
    Effort,
    FlatFormat,
    Function,
    Generation,
    Stops,
    ToolName,
)
from adamk.runtime.http.validation import BY_TYPE, List, Neutral, Object, or_text, validated

_Status = Literal["in_progress", "completed", "incomplete"]
_INSTRUCTING = ("system", "developer")
_DELTAS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}


class ContentPart(Object):
    neutral: ClassVar[Neutral] = {"annotations": ([],), "logprobs": ([],)}

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


_Texts = Annotated[List[ContentPart], or_text(list[ContentPart], lambda text: {"type": "input_text", "text": text})]


class _Item(Object):
    id: str | None = None
    status: _Status | None = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: List[ContentPart] = Field(default_factory=list)
    summary: List[ContentPart] = Field(default_factory=list)


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: ToolName
    arguments: str


class OutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Texts


_AnyItem = MessageItem | ReasoningItem | CallItem | OutputItem
_Input = Annotated[
    _AnyItem,
    BY_TYPE,
    BeforeValidator(
        lambda it: {"type": "message"} | it if isinstance(it, dict) else it, json_schema_input_type=_AnyItem
    ),
]


class FunctionTool(Function):
    type: Literal["function"]


class Reasoning(Object):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    """The reasoning comes whole, with no summary."""


class TextOptions(Object):
    neutral: ClassVar[Neutral] = {"format": ({"type": "text"},), "verbosity": ("medium",)}

    format: FlatFormat | None = None


class ResponsesBody(Generation):
    neutral: ClassVar[Neutral] = {
        "background": (False,), "include": ([], ["reasoning.encrypted_content"]), "service_tier": ("auto", "default"),
        "stream_options": ({}, {"include_obfuscation": False}), "top_logprobs": (0,), "truncation": ("disabled",),
    }  # fmt: skip
    own_names: ClassVar[Mapping[str, str]] = {
        r"messages.*\.arguments": "input[].arguments", r"messages.*\.tool_call_id": "input[].call_id",
        "messages": "input", "reasoning_effort": "reasoning.effort", "response_format.*": "text.format",
        r"(tools\[\d+\])\.function(.*)": r"\1\2",
    }  # fmt: skip

    input: Annotated[
        List[_Input], Field(min_length=1), or_text(list[_AnyItem], lambda text: {"role": "user", "content": text})
    ]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    stop: Annotated[Stops, or_text(Stops, lambda text: text)] = Field(default_factory=list)
    tools: Annotated[List[FunctionTool], TOOL_LIMITS] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    prompt_cache_key: str | None = None
    user: str | None = None
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    store: bool = False
    previous_response_id: str | None = None

    def translated(self) -> ChatBody:
        if self.previous_response_id is not None:
            raise unsupported("previous_response_id", "The server stores nothing, so send the earlier items in input.")
        same = ("stop", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "prompt_cache_key", "user")
        chat = {name: getattr(self, name) for name in same} | {
            "messages": _messages(self.instructions, self.input),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "reasoning_effort": self.reasoning.effort,
        }
        if isinstance(choice := self.tool_choice, dict):
            chat["tool_choice"] = {"type": choice.get("type"), "function": {"name": choice.get("name")}}
        if (form := self.text.format) is not None:
            chat["response_format"] = form.nested()
        return validated(self.shared() | chat, ChatBody)


def _joined(parts: Sequence[ContentPart]) -> str:
    return "\n".join(part.text for part in parts)


def _messages(instructions: str | None, items: Sequence[_AnyItem]) -> list[Json]:
    """An assistant's items in a row are one message. So are the instructions at the start, as many templates insist."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)})
            continue
        role, last = item.role if item.type == "message" else "assistant", messages[-1]["role"] if messages else None
        if not (role == last == "assistant" or (len(messages) == 1 and role in _INSTRUCTING and last in _INSTRUCTING)):
            messages.append({"role": role, "content": ""})
        if item.type == "function_call":
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            messages[-1].setdefault("tool_calls", []).append(call)
        else:
            key = "content" if item.type == "message" else "reasoning"
            parts = item.content if item.type == "message" else item.content or item.summary
            messages[-1][key] = "\n\n".join(filter(None, (messages[-1].get(key), _joined(parts))))
    return messages


class ResponsesEncoder(BlockEncoder):
    def __init__(self, name: str, model: str, parsed: ParsedRequest, usage: Usage) -> None:
        super().__init__(name, model, parsed, usage)
        self._created = int(time.time())
        self._numbers = count()

    def _answer(self) -> Json:
        is_cut_off = self._last is not None and self._last.finish_reason == "length"
        return self._response("incomplete" if is_cut_off else "completed") | {
            "output": [_item(block, self._status(block)) for block in self._blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": {
                "input_tokens": self._usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self._usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self._usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._usage.reasoning_tokens},
                "total_tokens": self._usage.prompt_tokens + self._usage.completion_tokens,
            },
        }

    def _start(self) -> list[Json]:
        response = self._response("in_progress")
        return [{"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress")]

    def _open(self, block: Block) -> list[Json]:
        empty: Json = {"arguments": ""} if block.kind == "call" else {"content": []}
        item = _item(block, "in_progress") | empty
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        part = {"type": "response.content_part.added", **_place(block), "part": _part(block, "")}
        return [added] if block.kind == "call" else [added, part]

    def _fill(self, block: Block, text: str) -> list[Json]:
        return [_text_event(block, "delta") | {"delta": text}]

    def _close(self, block: Block) -> list[Json]:
        item = _item(block, self._status(block))
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [_text_event(block, "done") | {"name": block.tool, "arguments": block.text}, done]
        part = {"type": "response.content_part.done", **_place(block), "part": _part(block, block.text)}
        return [_text_event(block, "done") | {"text": block.text}, part, done]

    def _stop(self) -> list[Json]:
        response = self._answer()
        return [{"type": f"response.{response['status']}", "response": response}]

    def _fail(self, problem: Problem) -> list[Json]:
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(problem)}}
        return [{"type": "response.failed", "response": self._answer() | failure}]

    def _events(self, events: list[Json]) -> str:
        return super()._events([each | {"sequence_number": next(self._numbers)} for each in events])

    def _status(self, block: Block) -> _Status:
        if block.kind == "call":
            return "completed" if block.is_finished else "incomplete"
        has_ended = self._last is not None and self._last.finish_reason == "stop"
        return "completed" if has_ended or block is not self._blocks[-1] else "incomplete"

    def _response(self, status: _Status) -> Json:
        given, sampling = self._parsed.given, self._parsed.requests[0].sampling
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "tool_choice"}
        assert isinstance(given, ResponsesBody)
        form = given.text.format.model_dump(by_alias=True, exclude_none=True) if given.text.format else {"type": "text"}
        return {
            "id": self._name, "object": "response", "created_at": self._created, "model": self._model,
            "status": status, "error": None, "incomplete_details": None, "output": [], "usage": None, "store": False,
            "temperature": sampling.temperature, "top_p": sampling.top_p, "text": {"format": form},
            **given.model_dump(include={*repeated, "tools"}),
        }  # fmt: skip


def _item_id(block: Block) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _item(block: Block, status: _Status) -> Json:
    item: Json = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        return item | {
            "type": "function_call",
            "call_id": f"call_{block.id}",
            "name": block.tool,
            "arguments": block.text,
        }
    own = {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    return item | own | {"content": [_part(block, block.text)]}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _text_event(block: Block, stage: str) -> Json:
    head = {"type": f"{_DELTAS[block.kind]}.{stage}", **_place(block)}
    return head | {"logprobs": []} if block.kind == "text" else head
