"""A server's life: listen, load, serve, and then drain or fail."""

import ipaddress
import time
from collections.abc import Callable
from functools import partial

from adamk.artifact.artifact import Artifact
from adamk.checkpoint.generation import generation_notes, sampling_notes
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.runtime.server.app import make_app
from adamk.runtime.server.desk import Desk
from adamk.runtime.server.front import Front
from adamk.runtime.server.listener import Listener
from adamk.runtime.server.log import logger
from adamk.runtime.server.problems import Problem, unavailable
from adamk.runtime.server.settings import Settings
from adamk.runtime.serving.api import Service

_POLL_S = 0.02
_FAILED_S = 1
"""How long /health and /metrics show a failure before the port closes."""


class Server:
    """Listens from the moment it is made. The thread that made it calls `start`, `open`, `wait` and `close`."""

    def __init__(self, artifact: Artifact, settings: Settings) -> None:
        self.front = Front(artifact, settings)
        self.app = make_app(self.front)
        self._listener = Listener(self.app, settings.host, settings.port, settings.max_idle_connections)
        self.url = self._listener.url
        self._service: Service | None = None
        self._desk: Desk | None = None
        self._stops = 0

    def start(self, service: Service, tokenizer: Tokenizer, gpu_bytes: Callable[[], int] | None = None) -> list[str]:
        """Takes the service over. Returns, once that has decoded, what the operator should know."""
        self._service, front = service, self.front
        self._desk = desk = Desk(service, tokenizer, front.settings, front.metrics)
        service.start(partial(self._listener.call, desk.deliver), partial(setattr, front, "failure"))
        front.metrics.statistics, front.metrics.gpu_bytes = service.statistics, gpu_bytes

        notes = list(service.notes)
        if folder := tokenizer.folder:
            notes = [*(note for note in notes if note not in generation_notes(folder)), *sampling_notes(folder)]
        if not tokenizer.chat_template:
            notes.append("The tokenizer has no chat template, so /v1/chat/completions answers 400.")
        if not (front.settings.api_keys or ipaddress.ip_address(self._listener.address).is_loopback):
            notes.append(f"There is no --api-key, so whoever can reach {self.url} can use the model.")
        return notes

    def open(self) -> None:
        self.front.desk = self._desk

    def stop(self) -> None:
        """Starts to drain, or on a second call cuts that short. It takes no lock, so a signal handler may call it."""
        self._stops += 1
        self.front.draining = True

    def wait(self) -> Exception | None:
        """Returns when the server has drained, or with the reason why its engine failed."""
        front = self.front
        while front.status == "ready":
            time.sleep(_POLL_S)
        if not front.failure:
            logger.info("Draining %d open requests, for %g s at most.", front.open_requests, front.settings.drain_s)
        deadline = time.monotonic() + front.settings.drain_s
        while front.open_requests and self._stops < 2 and not front.failure and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        if front.failure:
            self._cut_off(Problem(500, "generation_failed", "The engine has failed."))
            time.sleep(_FAILED_S)
        return front.failure

    def close(self) -> None:
        self.front.draining = True
        self._cut_off(unavailable("The server shut down before the request had finished."))
        self._listener.close()
        if self._desk:
            self._desk.close()
        if self._service and not self._service.failure:  # A failed one may be stuck in the driver.
            self._service.close()

    def _cut_off(self, problem: Problem) -> None:
        self._listener.call(self.front.uploads.fail_all, problem)
        if self._desk:
            self._listener.call(self._desk.fail_all, problem)
