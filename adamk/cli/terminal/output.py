"""Results go to standard output or to a file that was named; progress, notes and errors to standard error."""

import errno
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from io import TextIOBase
from pathlib import Path
from textwrap import wrap
from typing import Any

from rich.console import Console
from rich.text import Text

from adamk.artifact.artifact import Artifact
from adamk.artifact.manifest import MANIFEST
from adamk.errors import InputError
from adamk.store.writing import cannot_write, new_file, require_writable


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


@dataclass(frozen=True)
class Destination:
    path: Path
    option: str

    def check(self, artifact: Artifact, *inputs: Path) -> None:
        """Saves work that could not be kept, and what the command reads from being replaced."""
        real = self._real
        read = (*(artifact.path / name for name in (MANIFEST, *artifact.folder.blobs)), *inputs)
        if str(real) in map(os.path.realpath, read):
            raise InputError(f"{self.option} {self.path} would replace a file that it is made from. Give another name.")
        try:
            if os.path.isdir(real):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            if not self._is_stream:
                require_writable(real.parent)
        except OSError as error:
            raise cannot_write(self.path, self.option, error, "file") from error

    def write(self, data: bytes | Iterable[bytes]) -> int:
        """Gives the size. Whole or not at all, unless it is a pipe or a device, which a rename would replace."""
        is_stream = self._is_stream
        try:
            with nullcontext(self.path) if is_stream else new_file(self._real) as draft, draft.open("wb") as file:
                written = sum(map(file.write, [data] if isinstance(data, bytes) else data))
                file.flush()
                if not is_stream:
                    os.fsync(file.fileno())
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(self.path, self.option, error, "file") from error
        return written

    @property
    def _real(self) -> Path:
        return Path(os.path.realpath(self.path))

    @property
    def _is_stream(self) -> bool:
        return os.path.exists(self.path) and not os.path.isfile(self.path)


def write_generated(path: Path, text: str, mark: str, option: str = "--out") -> None:
    """`mark` stands near the top of `text`, and so of any earlier version of the file.

    It is ASCII, which UTF-16 only pads with zero bytes, so it is also found in a file that PowerShell saved.
    """
    if os.path.isfile(path):
        try:
            with path.open("rb") as file:
                start, more = file.read(1024), file.read(1)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Delete it, or give another name.") from None
        if (start.strip() or more) and mark.encode() not in start.replace(b"\0", b""):
            raise InputError(f"{path} exists, and this command did not write it. Delete it, or give another name.")
    Destination(path, option).write(text.encode())
