"""Starts another engine in a process of its own, calls it, and says why it stopped."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from adamk.errors import AdamkError, CheckError
from adamk.measure.children import end_with_workers, excerpt, only_card
from adamk.runtime.plugins import settings
from adamk.verify.engine_run import Job

COMMAND = (sys.executable, "-m", "adamk.verify.engine_run")

_POLL_S, _STOP_S = 0.1, 30


class EngineProcess:
    """It starts in the background. Raises CheckError where the plugin declines, or the engine stops."""

    def __init__(self, job: Job, plugin: bool, device: torch.device) -> None:
        self.plugin = plugin
        self._folder = TemporaryDirectory(prefix="adamk-")
        self.log, self._report = Path(self._folder.name, "log"), Path(self._folder.name, "report")
        self._started = False
        self._connection, theirs = Pipe()
        self._connection.send(job)
        with theirs, self.log.open("w") as stream:
            self._process = subprocess.Popen(
                [*COMMAND, str(theirs.fileno())],
                env=_environment(job, self._report if plugin else None, device),
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def await_start(self) -> None:
        if not self._started:
            self._answer()
            self._started = True
            if self.plugin and not self.report():
                raise CheckError(f"The engine did not load the plugin for this model. {excerpt(self.log)}")

    def call(self, name: str, *arguments: object) -> Any:
        """A method of `Session`."""
        self.await_start()
        with suppress(ConnectionError):
            self._connection.send((name, arguments))
        return self._answer()

    def report(self) -> Mapping[str, Any]:
        """The plugin's, as it was last written."""
        return dict(json.loads(self._report.read_text())) if self._report.exists() else {}

    def close(self) -> None:
        """Can be called again."""
        if self._connection.closed:
            return
        self._connection.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_S if self._started else 0)
        finally:
            end_with_workers(self._process)
            self._folder.cleanup()

    def _answer(self) -> Any:
        # A worker may hold the connection open after the process has ended.
        while not self._connection.poll(_POLL_S) and self._process.poll() is None:
            pass
        answers = []
        with suppress(EOFError, ConnectionError):
            answers += [self._connection.recv()] if self._connection.poll() else []
        found = self.report()
        if reason := found.get("failure") or found.get("declined"):
            raise CheckError(f"The megakernel cannot take over from {found['engine']}. {reason}")
        if not answers:
            with suppress(subprocess.TimeoutExpired):  # It may not have logged its error yet.
                self._process.wait(_STOP_S)
            side = "with" if self.plugin else "without"
            raise CheckError(f"The engine stopped {side} the plugin. {excerpt(self.log)}")
        if isinstance(answers[0], AdamkError):
            raise answers[0]
        return answers[0]


def _environment(job: Job, report: Path | None, device: torch.device) -> dict[str, str]:
    """The plugin is in if it has a file to report to."""
    names = (settings.ARTIFACT, settings.WEIGHTS, settings.STRICT, settings.REPORT, settings.COMPARE)
    environment = {name: value for name, value in os.environ.items() if name not in names}
    if report:
        values = (job.artifact, job.model, 1, report, int(not job.graphs))
        environment |= zip(names, map(str, values), strict=True)
    return environment | only_card(device)
