"""A server's life: listen, load, serve, and then drain or fail."""

import ipaddress
import time
from collections.abc import Callable
from functools import partial

from adamk.artifact.artifact import Artifact
from adamk.checkpoint.generation import generation_notes, sampling_notes
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.runtime.http.dispatcher import Dispatcher
from adamk.runtime.http.listener import Listener
from adamk.runtime.http.problems import Problem, logger, unavailable
from adamk.runtime.http.routes import AppState, make_app
from adamk.runtime.http.settings import Settings
from adamk.runtime.serving.api import Service

_POLL_S = 0.02
_FAILED_S = 1
"""How long /health and /metrics show a failure before the port closes."""


class Server:
    """Listens from the moment it is made. The thread that made it calls `start`, `open`, `wait` and `close`."""

    def __init__(self, artifact: Artifact, settings: Settings) -> None:
        self.state = AppState(artifact, settings)
        self.app = make_app(self.state)
        self._listener = Listener(self.app, settings.host, settings.port, settings.max_idle_connections)
        self.url = self._listener.url
        self._service: Service | None = None
        self._desk: Dispatcher | None = None
        self._stops = 0

    def start(self, service: Service, tokenizer: Tokenizer, gpu_bytes: Callable[[], int] | None = None) -> list[str]:
        """Takes the service over. Returns, once that has decoded, what the operator should know."""
        self._service, state = service, self.state
        self._desk = dispatcher = Dispatcher(service, tokenizer, state.settings, state.metrics)
        service.start(partial(self._listener.call, dispatcher.deliver), partial(setattr, state, "failure"))
        state.metrics.statistics, state.metrics.gpu_bytes = service.statistics, gpu_bytes

        notes = list(service.notes)
        if folder := tokenizer.folder:
            notes = [*(note for note in notes if note not in generation_notes(folder)), *sampling_notes(folder)]
        if not tokenizer.chat_template:
            notes.append("The tokenizer has no chat template, so /v1/chat/completions answers 400.")
        if not (state.settings.api_keys or ipaddress.ip_address(self._listener.address).is_loopback):
            notes.append(f"There is no --api-key, so whoever can reach {self.url} can use the model.")
        return notes

    def open(self) -> None:
        self.state.dispatcher = self._desk

    def stop(self) -> None:
        """Starts to drain, or on a second call cuts that short. It takes no lock, so a signal handler may call it."""
        self._stops += 1
        self.state.draining = True

    def wait(self) -> Exception | None:
        """Returns when the server has drained, or with the reason why its engine failed."""
        state = self.state
        while state.status == "ready":
            time.sleep(_POLL_S)
        if not state.failure:
            logger.info("Draining %d open requests, for %g s at most.", state.open_requests, state.settings.drain_s)
        deadline = time.monotonic() + state.settings.drain_s
        while state.open_requests and self._stops < 2 and not state.failure and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        if state.failure:
            self._cut_off(Problem(500, "generation_failed", "The engine has failed."))
            time.sleep(_FAILED_S)
        return state.failure

    def close(self) -> None:
        self.state.draining = True
        self._cut_off(unavailable("The server shut down before the request had finished."))
        self._listener.close()
        if self._desk:
            self._desk.close()
        if self._service and not self._service.failure:  # A failed one may be stuck in the driver.
            self._service.close()

    def _cut_off(self, problem: Problem) -> None:
        self._listener.call(self.state.uploads.fail_all, problem)
        if self._desk:
            self._listener.call(self._desk.fail_all, problem)
