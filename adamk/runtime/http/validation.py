"""Checks a body against its schema. Nothing in it is passed over in silence, and null is the same as no key."""

import json
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from adamk.runtime.http.problems import Problem, invalid, missing, unsupported

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]
Neutral = Mapping[str, tuple[object, ...]]
BY_TYPE = Field(discriminator="type")

_QUOTED_CHARACTERS = 80
_MEDIA = ("image", "image_url", "input_image", "audio_url", "input_audio", "video_url")
_ONLY_TEXT = "Of a multimodal checkpoint, adamk runs the text model alone. Leave out images, sound and video."


class Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    neutral: ClassVar[Neutral] = {}
    """Parameters that are not supported, with the values that ask for nothing. Many clients always send those."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in (None, *cls.neutral.get(key, ()))}


Kind = TypeVar("Kind", bound=Object)


def or_text(listed: Any, item_of: Callable[[str], object]) -> BeforeValidator:
    """Lets a string stand for a list of one item."""
    return BeforeValidator(lambda it: [item_of(it)] if isinstance(it, str) else it, json_schema_input_type=listed | str)


def parse(content: bytes, kind: type[Kind]) -> Kind:
    return validated(json_object(content), kind)


def json_object(content: bytes) -> dict[str, Any]:
    try:
        given = from_json(content.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise Problem(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise Problem(400, "invalid_json", "The body must be a JSON object.")
    return given


def validated(given: dict[str, Any], kind: type[Kind]) -> Kind:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        if found := next(_media(given, ""), None):
            place, medium = map(_clipped, found)
            raise invalid(place, f'{place} is "{medium}", but this server takes only text. {_ONLY_TEXT}') from None
        # A missing key is often the result of another fault, such as a misspelt one.
        first = min(error.errors(include_url=False), key=lambda each: each["type"] == "missing")
        raise _explain(first, _clipped("".join(_path(first, given))[1:]), kind) from None


def _media(part: Any, place: str) -> Iterator[tuple[str, str]]:
    """The place and the type of each image, sound or video in the messages of any of the APIs."""
    if isinstance(part, dict):
        if part.get("type") in _MEDIA:
            yield f"{place}type", part["type"]
        for key in ("messages", "input", "content", "output"):
            for index, item in enumerate(part[key] if isinstance(part.get(key), list) else ()):
                yield from _media(item, f"{place}{key}[{index}].")


def _path(error: ErrorDetails, value: Any) -> Iterator[str]:
    """pydantic's own also names the members of unions, which the client never wrote."""
    for place, step in enumerate(error["loc"], 1):
        is_last = place == len(error["loc"])
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) else None
            yield f"[{step}]"
        elif isinstance(value, dict) and (is_last or _is_key(step, value)):
            value = value.get(step)
            yield f".{step}"


def _is_key(step: str, value: dict[str, Any]) -> bool:
    """A union's member has the name of its `type`, and may have a key of that name too."""
    return step in value and (value.get("type") != step or isinstance(value[step], dict))


def _explain(error: ErrorDetails, parameter: str, kind: type[Object]) -> Problem:
    if error["type"] == "extra_forbidden":
        if values := kind.neutral.get(parameter):
            return unsupported(parameter, f"Leave it out, or set it to {json.dumps(values[0])}.")
        if close := get_close_matches(parameter, kind.model_fields, 1, cutoff=0.85):
            return unsupported(parameter, f"Did you mean {close[0]}?")
        return unsupported(parameter)
    if error["type"] == "missing":
        return missing(parameter)
    if error["type"] == "union_tag_not_found":
        return missing(f"{parameter}.type")
    if error["type"] == "union_tag_invalid":
        tag, expected = _clipped(json.dumps(error["ctx"]["tag"])), error["ctx"]["expected_tags"]
        return invalid(f"{parameter}.type", f"{parameter}.type should be one of {expected}. It is {tag}.")
    is_no_object = error["type"] in ("model_type", "model_attributes_type")
    reason = "should be an object" if is_no_object else error["msg"].partition(" ")[2]
    given = "" if isinstance(error["input"], list | dict) else f" It is {_clipped(json.dumps(error['input']))}."
    if error["type"] == "too_long" and "choice" in parameter:
        given = " Load a longer list when the server starts, with --choice-list."
    return invalid(parameter, f"{parameter} {reason.replace(' after validation', '')}.{given}")


def _clipped(text: str) -> str:
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."
