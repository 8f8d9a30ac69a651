"""Results go to standard output; progress, notes and errors to standard error."""

import errno
import json
import re
import sys
from collections.abc import Mapping
from io import TextIOBase
from textwrap import wrap
from typing import Any

from rich.console import Console
from rich.text import Text


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")  # for main, which ends every command the same way


# Names, paths and model output are printed as they are: `[b]` and `:tada:` are not markup. Style with `Text`.
stdout = _Console(markup=False, emoji=False, highlight=False)
stderr = _Console(markup=False, emoji=False, highlight=False, stderr=True)


class JsonOutput(TextIOBase):
    """Stands in for standard output under --json, so that only one object reaches it, whoever else prints."""

    def __init__(self) -> None:
        self.result: dict[str, Any] = {}

    def write(self, text: str) -> int:
        return sys.stderr.write(text)


def print_json(result: Mapping[str, Any]) -> None:
    """The command's result. If the command then raises, main adds `error` to this same object."""
    if isinstance(sys.stdout, JsonOutput):
        sys.stdout.result.update(result)
    else:
        print(json.dumps(result, indent=2))


def print_note(text: str) -> None:
    _print_message("note:", "yellow", text)


def print_error(text: str) -> None:
    _print_message("error:", "bold red", text)


def _print_message(label: str, style: str, text: str) -> None:
    lines = f"{label} {printable(text)}".split("\n")
    if stderr.is_terminal:
        # A line that may hold a command stays whole, so that it can be copied.
        lines = [line if "adamk " in line else "\n  ".join(wrapped(line, stderr.width - 2)) for line in lines]
    message = Text("\n".join(lines))
    message.stylize(style, 0, len(label))
    stderr.print(message, soft_wrap=True)


def wrapped(text: str, width: int) -> list[str]:
    """Breaks at spaces only, so that a path or a digest can be copied whole."""
    return wrap(text, max(width, 20), break_long_words=False, break_on_hyphens=False)


def printable(text: str) -> str:
    """With control characters spelled out, so that text from a file cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
