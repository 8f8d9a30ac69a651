"""The bodies of completions and chat completions. The other APIs' requests are translated into the latter."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import PydanticCustomError

from adamk.checkpoint.conversation.tool_calls import NAME
from adamk.runtime.http.problems import Problem
from adamk.runtime.http.validation import List, Neutral, Object, or_text
from adamk.runtime.serving.api import MAX_LOGPROBS

MAX_CHOICES, MAX_CHOICE_CHARACTERS = 10_000, 1_000_000
"""For a list that comes with a request."""
MAX_BIASES = 1024
MAX_TOOLS, MAX_TOOL_VALUES, MAX_TOOL_DEPTH = 256, 20_000, 32
"""The last two count the JSON values in a request's list of tools or in its schema, and how deeply they nest."""
MAX_SCHEMA_CHARACTERS, MAX_GRAMMAR_CHARACTERS = 200_000, 50_000
"""The second is for a regex too."""


def _within_size(choices: list[str]) -> list[str]:
    if sum(map(len, choices)) > MAX_CHOICE_CHARACTERS:
        raise PydanticCustomError("too_long", f"List should have at most {MAX_CHOICE_CHARACTERS} characters in all")
    return choices


def _within_tool_limits(tools: object) -> object:
    if isinstance(tools, list) and len(tools) > MAX_TOOLS:
        raise PydanticCustomError("too_long", f"List should have at most {MAX_TOOLS} tools")
    if excess := excess_of(tools):
        raise PydanticCustomError("too_long", f"List should {excess}")
    return tools


def excess_of(value: object) -> str | None:
    """The limit that some JSON breaks, in words that follow "should"."""
    level, values = [value], 0
    for _ in range(MAX_TOOL_DEPTH + 1):
        nested = [it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list)]
        if (values := values + sum(map(len, nested))) > MAX_TOOL_VALUES:
            return f"have at most {MAX_TOOL_VALUES} JSON values in all"
        if not (level := [value for each in nested for value in each]):
            return None
        if math.inf in level or -math.inf in level:  # As 1e999 is read. An answer that repeats it would not be JSON.
            return "have only finite numbers"
    return f"nest at most {MAX_TOOL_DEPTH} levels deep"


TOOL_LIMITS = BeforeValidator(_within_tool_limits)
Count = Annotated[int, Field(ge=1)]
ToolName = Annotated[str, Field(pattern=f"^{NAME}$", max_length=128)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stops = Annotated[List[Annotated[str, Field(max_length=256)]], Field(max_length=32)]
_Text = Annotated[str, Field(min_length=1)]
_Choices = Annotated[List[_Text], Field(min_length=1, max_length=MAX_CHOICES), AfterValidator(_within_size)]
_Grammar = Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_CHARACTERS)]
_TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Object):
    neutral: ClassVar[Neutral] = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Object):
    choice: _Choices | None = None
    json_schema: Any = Field(None, alias="json")
    json_object: bool = False
    regex: _Grammar | None = None
    grammar: _Grammar | None = None


class NamedSchema(Object):
    json_schema: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = False
    """The schema is enforced either way."""


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class FlatFormat(Object):
    """A `ResponseFormat`, as the responses and the messages write it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    def nested(self) -> dict[str, Any]:
        return {"type": self.type, "json_schema": None if self.json_schema is None else {"schema": self.json_schema}}


class Generation(Object):
    """What every API that generates takes, under the same names. The engine checks the sampling settings' ranges."""

    own_names: ClassVar[Mapping[str, str]] = {}
    """For a pattern of a translation's parameters, what this API calls them."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=MAX_BIASES)] = Field(default_factory=dict)
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None

    def translated(self) -> "Body":
        raise NotImplementedError

    @contextmanager
    def in_own_words(self) -> Iterator[None]:
        """A problem with the translation then names a parameter that the client has sent."""
        try:
            yield
        except Problem as problem:
            for pattern, name in self.own_names.items():
                if match := re.fullmatch(pattern, problem.parameter or ""):
                    message = str(problem).replace(match[0], own := match.expand(name), 1)
                    raise Problem(problem.status, problem.code, message, own) from None
            raise

    def shared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Generation.model_fields}


class Body(Generation):
    """The one kind of request that the server works on."""

    neutral: ClassVar[Neutral] = {"best_of": (1,), "include_stop_str_in_output": (False,), "priority": (0,)}

    max_tokens: Count | None = None
    min_tokens: int = 0
    prompt_logprobs: _TopCount | None = None
    n: Count = 1
    use_beam_search: bool = False
    length_penalty: float | None = None
    stop: Annotated[Stops, or_text(Stops, lambda text: text)] = Field(default_factory=list)
    stop_token_ids: List[int] = Field(default_factory=list)
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    guided_choice: _Choices | None = None
    choice_list: str | None = None
    prompt_cache_key: str | None = None
    user: str | None = None
    """Only requests that agree in these two and in `cache_salt` reuse each other's prefixes."""
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    store: bool = False
    """These three are for the caller's own records. They cannot change the answer."""

    def translated(self) -> "Body":
        return self

    @property
    def is_restricted(self) -> bool:
        """To a list."""
        listed = self.structured_outputs and self.structured_outputs.choice
        return any((listed, self.guided_choice, self.choice_list is not None))


class CompletionBody(Body):
    neutral: ClassVar[Neutral] = {**Body.neutral, "suffix": ("",)}

    prompt: Any
    """Any of four shapes, for which pydantic's messages would be no help."""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: _TopCount | None = None
    add_special_tokens: bool = True


class TextPart(Object):
    type: Literal["text"]
    text: str


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class Function(Object):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Object):
    type: Literal["function"]
    function: Function


class CalledFunction(Object):
    name: ToolName
    arguments: str = ""


class ToolCall(Object):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None
    """Clients that put a streamed call together leave it in."""


class Message(Object):
    neutral: ClassVar[Neutral] = {"annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[List[TextPart], or_text(list[TextPart], text_part)] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    """DeepSeek's name for `reasoning`."""
    tool_calls: List[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content or ())


class ChatBody(Body):
    neutral: ClassVar[Neutral] = {
        **Body.neutral, "add_special_tokens": (False,), "echo": (False,), "function_call": ("none",),
        "functions": ([],), "modalities": (["text"],), "service_tier": ("auto", "default"),
    }  # fmt: skip

    messages: Annotated[List[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: Annotated[List[Tool], TOOL_LIMITS] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: List[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
