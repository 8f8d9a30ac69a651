"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from adamk.checkpoint.conversation.call_stream import complete_values
from adamk.runtime.http.apis.encoder import Block, BlockEncoder, Json
from adamk.runtime.http.problems import Problem, invalid
from adamk.runtime.http.schema import (
    TOOL_LIMITS,
    ChatBody,
    Count,
    Effort,
    FlatFormat,
    Generation,
    Stops,
    ToolName,
    text_part,
)
from adamk.runtime.http.validation import BY_TYPE, List, Neutral, Object, or_text, validated

_ERRORS = {
    401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error",
    503: "overloaded_error",
}  # fmt: skip


class _Cacheable(Object):
    cache_control: dict[str, Any] | None = None
    """Prefixes are reused without being marked."""


class TextBlock(_Cacheable):
    neutral: ClassVar[Neutral] = {"citations": ([],)}

    type: Literal["text"]
    text: str


_Texts = Annotated[List[TextBlock], or_text(list[TextBlock], text_part)]


class ThinkingBlock(Object):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class ToolUseBlock(_Cacheable):
    neutral: ClassVar[Neutral] = {"caller": ({"type": "direct"},)}

    type: Literal["tool_use"]
    id: str
    name: ToolName
    input: dict[str, Any]


class ToolResultBlock(_Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = Field(default_factory=list)
    is_error: bool = False


_Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, BY_TYPE]


class Turn(Object):
    role: Literal["user", "assistant", "system"]
    content: Annotated[List[_Block], or_text(list[_Block], text_part)]


class CustomTool(_Cacheable):
    neutral: ClassVar[Neutral] = {"defer_loading": (False,), "eager_input_streaming": (False, True)}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Object):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    """A target, which no template can tell the model. Only `max_tokens` is a limit."""
    display: Literal["summarized", "omitted"] = "summarized"


class OutputConfig(Object):
    effort: Effort | None = None
    format: FlatFormat | None = None


class Metadata(Object):
    user_id: str | None = None


class CountBody(Generation, _Cacheable):
    neutral: ClassVar[Neutral] = {"service_tier": ("auto", "standard_only")}
    own_names: ClassVar[Mapping[str, str]] = {
        r"messages.*\.tool_call_id": "messages[].content[].tool_use_id", "reasoning_effort": "output_config.effort",
        "response_format.*": "output_config.format", r"(tools\[\d+\])\.function(.*)": r"\1\2",
    }  # fmt: skip

    messages: Annotated[List[Turn], Field(min_length=1)]
    system: _Texts = Field(default_factory=list)
    max_tokens: Count | None = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: Annotated[List[CustomTool], TOOL_LIMITS] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    metadata: Metadata = Metadata()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def translated(self) -> ChatBody:
        messages: list[Json] = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        for role, blocks in _merged(self.messages):
            messages += _messages(role, blocks)
        choice, thinking = self.tool_choice, self.thinking
        variables = {"enable_thinking": thinking.type != "disabled"} if thinking else {}
        chat = {
            "messages": messages,
            # An assistant's message at the end is the start of the answer.
            "continue_final_message": messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [{"type": "function", "function": _function(tool)} for tool in self.tools],
            "tool_choice": {
                "any": "required",
                "tool": {"type": "function", "function": {"name": choice.name}},
            }.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
            "include_reasoning": not thinking or thinking.display != "omitted",
            "chat_template_kwargs": variables | self.chat_template_kwargs,
            "user": self.metadata.user_id,
        }
        if (form := self.output_config.format) is not None:
            chat["response_format"] = form.nested()
        return validated(self.shared() | chat, ChatBody)


class MessagesBody(CountBody):
    max_tokens: Count


def _joined(blocks: Sequence[TextBlock]) -> str:
    return "\n".join(block.text for block in blocks)


def _function(tool: CustomTool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}


def _merged(turns: Sequence[Turn]) -> list[tuple[str, list[_Block]]]:
    """In this API, messages with one role in a row are one turn."""
    merged: list[tuple[str, list[_Block]]] = []
    for index, turn in enumerate(turns):
        for place, block in enumerate(turn.content):
            if block.type != "text" and turn.role != (role := "user" if block.type == "tool_result" else "assistant"):
                where = f"messages[{index}].content[{place}]"
                raise invalid(where, f"{where} is a {block.type} block, which is only for the role {role}.")
        if not merged or merged[-1][0] != turn.role:
            merged.append((turn.role, []))
        merged[-1][1].extend(turn.content)
    return merged


def _messages(role: str, blocks: Sequence[_Block]) -> Iterator[Json]:
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        text = "Error: " * result.is_error + _joined(result.content)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
    if len(results) < len(blocks) or not blocks:
        yield {
            "role": role,
            "content": _joined([block for block in blocks if block.type == "text"]),
            "reasoning": "\n".join(block.thinking for block in blocks if block.type == "thinking") or None,
        } | ({"tool_calls": calls} if (calls := [_call(it) for it in blocks if it.type == "tool_use"]) else {})


def _call(block: ToolUseBlock) -> Json:
    return {"id": block.id, "function": {"name": block.name, "arguments": json.dumps(block.input)}}


def error_body(problem: Problem) -> Json:
    kind = _ERRORS.get(problem.status, "invalid_request_error" if problem.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(problem)}}


class MessagesEncoder(BlockEncoder):
    def _answer(self) -> Json:
        content = [_content(block, block.text) for block in self._blocks]
        return self._message() | {"content": content} | self._reason()

    def _start(self) -> list[Json]:
        message = self._message()
        message["usage"]["output_tokens"] = 0
        return [{"type": "message_start", "message": message}]

    def _open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}]

    def _fill(self, block: Block, text: str) -> list[Json]:
        kind, key = {
            "text": ("text_delta", "text"),
            "reasoning": ("thinking_delta", "thinking"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def _close(self, block: Block) -> list[Json]:
        if block.kind == "call" and not block.is_finished:  # Clients run a call once its block has stopped.
            return []
        return [{"type": "content_block_stop", "index": block.index}]

    def _stop(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._reason(), "usage": self._counted()}, {"type": "message_stop"}]

    def _fail(self, problem: Problem) -> list[Json]:
        return [error_body(problem)]

    def _message(self) -> Json:
        return {
            "id": self._name, "type": "message", "role": "assistant", "model": self._model, "content": [],
            "stop_reason": None, "stop_sequence": None, "usage": self._counted(),
        }  # fmt: skip

    def _counted(self) -> Json:
        """Here the input does not count the tokens that were read from the cache."""
        return {
            "input_tokens": self._usage.prompt_tokens - self._usage.cached_tokens,
            "cache_read_input_tokens": self._usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._usage.completion_tokens,
        }

    def _reason(self) -> Json:
        assert self._last
        if self._last.finish_reason == "length":
            is_limit = self._usage.completion_tokens == self._parsed.body.max_tokens
            reason = "max_tokens" if is_limit else "model_context_window_exceeded"
        elif (finished := [block.is_finished for block in self._blocks if block.kind == "call"]) and all(finished):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if self._last.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self._last.stop_string if reason == "stop_sequence" else None}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        values = json.loads(text) if block.is_finished and text else complete_values(text)
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.tool, "input": values}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return text_part(text)
