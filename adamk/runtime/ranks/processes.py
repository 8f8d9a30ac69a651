"""The leader's hold on the other ranks' processes. The first failure among them ends them all."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from adamk.errors import CheckError

CAUSE_S = 2.0
"""How long a rank whose collective has failed waits for the cause, another rank's end, to be reported first."""
_FOLLOWER = "adamk.runtime.ranks.follower"
_STANDARD_ERROR = 2


@dataclass(frozen=True)
class Failure:
    """A follower's last message."""

    kind: type[Exception]
    message: str


class Followers:
    def __init__(self, names: Sequence[str]) -> None:
        """Starts a process for each name, which is what errors call it."""
        self.failure: Exception | None = None
        self.failed = threading.Event()
        self.processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._answers: list[SimpleQueue[Any]] = [SimpleQueue() for _ in names]
        self._watchers: list[Callable[[Exception], None]] = []
        self._lock = threading.RLock()  # A collection, at any moment, may close the group.
        try:
            for name, answers in zip(names, self._answers, strict=True):
                self._start(name, answers)
        except OSError as error:
            failure = CheckError(f"Cannot start a process for each rank with {sys.executable}: {error.strerror}.")
            self.stop(failure)
            raise failure from None

    def send(self, message: object, only: int | None = None) -> None:
        """To all followers, or `only` one, counted from 0."""
        self.check()
        data = pickle.dumps(message)
        for connection in self._connections if only is None else [self._connections[only]]:
            with suppress(OSError):  # The follower has ended, which its listener reports.
                connection.send_bytes(data)

    def answers(self) -> list[Any]:
        """Waits for one from each follower."""
        self.check()
        answers = [queue.get() for queue in self._answers]
        self.check()
        return answers

    def check(self) -> None:
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def watch(self, watcher: Callable[[Exception], None]) -> None:
        """It is called once, on any thread, when they stop. The latest watcher is called first."""
        with self._lock:
            if not (failure := self.failure):
                self._watchers.append(watcher)
        if failure:
            watcher(failure)

    def stop(self, failure: Exception) -> None:
        """Ends every process. From then on, calls raise the first `failure` that was given."""
        watchers: list[Callable[[Exception], None]] = []
        with self._lock:
            if not self.failure:
                self.failure, watchers, self._watchers = failure, self._watchers, []
        for process in self.processes:
            process.kill()
        for answers in self._answers:
            answers.put(None)
        self.failed.set()
        for watcher in reversed(watchers):
            watcher(failure)

    def wait(self) -> None:
        """After `stop`, until their memory and their cards are free."""
        for process in self.processes:
            process.wait()

    def _start(self, name: str, answers: SimpleQueue[Any]) -> None:
        ours, theirs = Pipe()
        # A fresh interpreter with this one's path: a fork cannot use CUDA, and a spawn would run the caller's script.
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", _FOLLOWER, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.processes.append(process)
        self._connections.append(ours)
        threading.Thread(target=self._listen, args=(name, process, ours, answers), name=name, daemon=True).start()

    def _listen(
        self, name: str, process: subprocess.Popen[bytes], connection: Connection, answers: SimpleQueue[Any]
    ) -> None:
        try:
            while not isinstance(message := pickle.loads(connection.recv_bytes()), Failure):
                answers.put(message)
            self.stop(message.kind(f"{name} has failed. {message.message}"))
        except (EOFError, OSError):
            self.stop(CheckError(f"The process of {name.lower()} {_ending(process.wait())}"))
        process.wait()


def _ending(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}. Its standard error says why."
    cause = " The system does that when the host runs out of memory." * (code == -signal.SIGKILL)
    return f"was ended by signal {-code} ({signal.strsignal(-code)}).{cause}"
