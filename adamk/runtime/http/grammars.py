"""Finds what a request asks for that only a grammar could guarantee. Every API's wishes arrive here, translated."""

from collections.abc import Iterator

from adamk.runtime.http.problems import invalid, unsupported
from adamk.runtime.http.schema import Body, ChatBody

_IN_PROMPT = "Ask for the format in the prompt, or restrict the answer to a list with guided_choice."


def refuse_grammars(body: Body) -> None:
    """The engine applies none, and an answer that only looked as if it had been constrained would be worse."""
    for parameter, advice in _wishes(body):
        raise unsupported(parameter, f"With this value it needs a grammar, which adamk cannot apply. {advice}")
    if body.structured_outputs and not body.structured_outputs.choice:
        raise invalid("structured_outputs", "structured_outputs should have a choice.")


def _wishes(body: Body) -> Iterator[tuple[str, str]]:
    """Each parameter that needs a grammar, and what to do without it."""
    if body.response_format.type != "text":
        yield "response_format", _IN_PROMPT
    if outputs := body.structured_outputs:
        for way in outputs.model_dump(by_alias=True, exclude_defaults=True, exclude={"choice"}):
            yield f"structured_outputs.{way}", _IN_PROMPT
    if isinstance(body, ChatBody):
        if body.tool_choice not in ("auto", "none"):
            yield "tool_choice", "Choose auto or none."
        for index, tool in enumerate(body.tools):
            if tool.function.strict and body.tool_choice != "none":
                yield f"tools[{index}].function.strict", "Set it to false, and check the arguments yourself."
