"""The progress of a build or a transfer, on standard error."""

import threading
import time
from collections.abc import Iterable
from typing import Self

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from adamk.artifact.content import Blob
from adamk.cli.terminal.output import print_note, printable, stderr
from adamk.compiler import Progress
from adamk.registry import TransferProgress
from adamk.view.wording import size

_NAME_WIDTH = 13
_LINE_EVERY_S, _LONGEST_SILENCE_S = 5, 30


class _Display:
    """A context manager, whose end takes the live line away."""

    _live: Live

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def note(self, text: str) -> None:
        print_note(text)


class ProgressDisplay(_Display, Progress):
    """Without a terminal it prints the finished lines, and now and then a line for a step that goes on."""

    def __init__(self) -> None:
        self._step = ""
        self._began = 0.0
        # Results stay on standard output even while the spinner turns.
        self._live = Live(console=stderr, transient=True, redirect_stdout=False, refresh_per_second=8)
        self._share: float | None = None
        self._ended = threading.Event()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        super().__exit__()

    def begin(self, step: str) -> None:
        self._step, self._began = step, time.monotonic()
        self._live.update(Spinner("dots", Text(step)))
        self._ended.set()
        self._share, self._ended = None, threading.Event()
        if stderr.is_interactive:
            self._live.start()
        else:
            threading.Thread(target=self._remind, args=(self._ended,), name="adamk-progress", daemon=True).start()

    def advance(self, share: float) -> None:
        self._share = share
        self._live.update(_with_bar(self._step, share, f"{share:.0%}"))

    def end(self, summary: str) -> None:
        self._ended.set()
        self._live.update("")
        mark = "✓" if stderr.encoding.startswith("utf") else "+"
        head = Text.assemble(
            (mark, "green"), f" {self._step:<{_NAME_WIDTH}}", (f"{time.monotonic() - self._began:5.1f} s", "dim")
        )
        if not stderr.is_terminal:
            stderr.print(head, f" {printable(summary)}", soft_wrap=True)
            return
        line = Table.grid(padding=(0, 2))
        line.add_column(no_wrap=True)
        line.add_column(overflow="fold")
        line.add_row(head, printable(summary))
        stderr.print(line)

    def _remind(self, ended: threading.Event) -> None:
        wait_s = _LINE_EVERY_S
        while not ended.wait(wait_s):
            share = "still running" if self._share is None else f"{self._share:.0%} done"
            seconds, wait_s = time.monotonic() - self._began, min(2 * wait_s, _LONGEST_SILENCE_S)
            stderr.print(f"  {self._step:<{_NAME_WIDTH}}{seconds:5.1f} s  {share}", soft_wrap=True)


class TransferDisplay(_Display, TransferProgress):
    """It prints nothing unless a transfer begins."""

    def __init__(self) -> None:
        super().__init__()
        self._action = ""
        self._began = self._printed = time.monotonic()
        self._live = Live(console=stderr, transient=True, redirect_stdout=False, get_renderable=self._bar)

    def begin(self, action: str, blobs: Iterable[Blob]) -> None:
        super().begin(action, blobs)
        self._action = printable(action)
        self._began = self._printed = time.monotonic()
        if stderr.is_interactive:
            self._live.start()

    def reached(self, blob: Blob, position: int, moved: int = 0) -> None:
        super().reached(blob, position, moved)
        if not stderr.is_interactive and time.monotonic() - self._printed >= _LINE_EVERY_S:
            self._printed = time.monotonic()
            stderr.print(f"{self._action}: {self._figures()}", soft_wrap=True)

    def end(self) -> None:
        self._live.stop()
        spared = self.total_bytes - self.moved_bytes
        rest = f"; {size(spared)} were there already" if spared > 0 else ""
        seconds = time.monotonic() - self._began
        stderr.print(f"{self._action}: {size(self.moved_bytes)} in {seconds:.1f} s{rest}", soft_wrap=True)

    def _figures(self) -> str:
        rate = self.moved_bytes / max(time.monotonic() - self._began, 1e-3)
        return f"{size(self.done_bytes)} of {size(self.total_bytes)}, {size(rate)}/s"

    def _bar(self) -> Table:
        return _with_bar(self._action, self.done_bytes / (self.total_bytes or 1), self._figures())


def _with_bar(action: str, share: float, figures: str) -> Table:
    line = Table.grid(padding=(0, 2))
    line.add_row(action, ProgressBar(1, share, width=24), figures)
    return line
