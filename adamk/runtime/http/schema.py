"""The bodies of requests. Nothing in them is passed over in silence, and null is the same as leaving a key out."""

import json
from codecs import BOM_UTF8
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError, from_json

from adamk.runtime.http.problems import Problem, invalid, unsupported
from adamk.runtime.serving.api import MAX_LOGPROBS

T = TypeVar("T")

MAX_CHOICES, MAX_CHOICE_CHARACTERS = 10_000, 1_000_000
"""For a list that comes with a request."""
_QUOTED_CHARACTERS = 80


def _within_size(choices: list[str]) -> list[str]:
    if sum(map(len, choices)) > MAX_CHOICE_CHARACTERS:
        raise PydanticCustomError("too_long", f"List should have at most {MAX_CHOICE_CHARACTERS} characters in all")
    return choices


_List = Annotated[list[T], Field(fail_fast=True)]
_Count = Annotated[int, Field(ge=1)]
_Text = Annotated[str, Field(min_length=1)]
_Choices = Annotated[_List[_Text], Field(min_length=1, max_length=MAX_CHOICES), AfterValidator(_within_size)]
_Stop = Annotated[str, Field(max_length=256)]
_Stops = Annotated[_List[_Stop], Field(max_length=32), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
_TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Neutral = Mapping[str, tuple[object, ...]]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    neutral: ClassVar[_Neutral] = {}
    """Parameters that are not supported, with the values that ask for nothing. Many clients always send those."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in (None, *cls.neutral.get(key, ()))}


class StreamOptions(_Object):
    neutral: ClassVar[_Neutral] = {"continuous_usage_stats": (False,), "include_obfuscation": (False,)}

    include_usage: bool = False


class StructuredOutputs(_Object):
    choice: _Choices


class Body(_Object):
    """What both routes take. The engine checks the ranges of the sampling settings."""

    neutral: ClassVar[_Neutral] = {
        "best_of": (1,), "echo": (False,), "include_stop_str_in_output": (False,), "length_penalty": (1,),
        "logit_bias": ({},), "min_p": (0,), "min_tokens": (0,), "priority": (0,), "skip_special_tokens": (True,),
        "response_format": ({"type": "text"},), "use_beam_search": (False,),
    }  # fmt: skip

    model: str | None = None
    max_tokens: _Count | None = None
    n: _Count = 1
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: _Stops = Field(default_factory=list)
    stop_token_ids: _List[int] = Field(default_factory=list)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    structured_outputs: StructuredOutputs | None = None
    guided_choice: _Choices | None = None
    choice_list: str | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    user: str | None = None
    """Only requests that agree in these three reuse each other's prefixes."""
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    """These two are the caller's own labels. They ask for nothing."""


class CompletionBody(Body):
    neutral: ClassVar[_Neutral] = {**Body.neutral, "suffix": ("",)}

    prompt: Any
    """Any of four shapes, for which pydantic's messages would be no help."""
    logprobs: _TopCount | None = None
    add_special_tokens: bool = True


class TextPart(_Object):
    type: Literal["text"]
    text: str


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Object):
    neutral: ClassVar[_Neutral] = {"annotations": ([],), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[_List[TextPart], BeforeValidator(_as_parts)]
    name: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content)


class ChatBody(Body):
    neutral: ClassVar[_Neutral] = {
        **Body.neutral, "add_special_tokens": (False,), "function_call": ("none",), "functions": ([],),
        "modalities": (["text"],), "service_tier": ("auto", "default"), "store": (False,),
        # Without tools, these two have nothing to choose from.
        "tools": ([],), "tool_choice": ("none", "auto"), "parallel_tool_calls": (False, True),
    }  # fmt: skip

    messages: Annotated[_List[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: _List[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


def parse(content: bytes, kind: type[Body]) -> Body:
    try:
        given = from_json(content.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise Problem(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise Problem(400, "invalid_json", "The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        # A missing key is often the result of another fault: a misspelt one, or a tool call in place of content.
        raise _explain(min(error.errors(include_url=False), key=lambda e: e["type"] == "missing"), kind) from None


def _explain(error: ErrorDetails, kind: type[Body]) -> Problem:
    parameter = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])[1:]
    parameter = _clipped(parameter)
    if error["type"] == "extra_forbidden":
        if values := kind.neutral.get(parameter):
            return unsupported(parameter, f"Leave it out, or set it to {json.dumps(values[0])}.")
        if close := get_close_matches(parameter, kind.model_fields, 1, cutoff=0.85):
            return unsupported(parameter, f"Did you mean {close[0]}?")
        return unsupported(parameter)
    if error["type"] == "missing":
        return Problem(400, "missing_parameter", f"The parameter {parameter} is required.", parameter)
    reason = "should be an object" if error["type"] == "model_type" else error["msg"].partition(" ")[2]
    given = "" if isinstance(error["input"], list | dict) else f" It is {_clipped(json.dumps(error['input']))}."
    if error["type"] == "too_long" and "choice" in parameter:
        given = " Load a longer list when the server starts, with --choice-list."
    return invalid(parameter, f"{parameter} {reason.replace(' after validation', '')}.{given}")


def _clipped(text: str) -> str:
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."
