"""A server's life: listen, load, serve, and then drain or fail. On its own thread, uvicorn answers probes meanwhile."""

import asyncio
import errno
import ipaddress
import resource
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from adamk.artifact.artifact import Artifact
from adamk.catalogue.catalogue import Catalogue
from adamk.checkpoint.generation import generation_notes, sampling_notes
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError, UnavailableError
from adamk.runtime.http.connection import Connection
from adamk.runtime.http.dispatcher import Dispatcher
from adamk.runtime.http.problems import Problem, logger, unavailable
from adamk.runtime.http.routes import AppState, make_app
from adamk.runtime.http.settings import Settings
from adamk.runtime.serving.api import Service

_KEEP_ALIVE_S = 75
"""Longer than the 60 s of common load balancers, which would otherwise reuse a connection as it is being closed."""
_ACCEPTS = 8
"""In a turn, uvloop takes one connection from each descriptor. More that came meanwhile would queue up unseen."""
_FLUSH_S = 2
_POLL_S = 0.02
_FAILED_S = 1
"""How long /health and /metrics show a failure before the port closes."""


class _Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, state: AppState) -> None:
        most_idle = min(state.settings.max_idle_connections, _allow_many_connections() // 2)
        connection = type("Connection", (Connection,), {"state": state, "idle": {}, "most_idle": most_idle})
        # The access log would hold query strings, which a client may put anything into.
        # With httptools, uvicorn loses the body of a request that offers HTTP/2, and sends chunks to HTTP/1.0.
        # Its warnings are all about what a client sent.
        config = uvicorn.Config(
            app, http=connection, ws="none", lifespan="off", log_config=None, log_level="error", access_log=False,
            proxy_headers=False, server_header=False, timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_FLUSH_S,
        )  # fmt: skip
        super().__init__(config)
        self._socket = _bind(state.settings.host, state.settings.port)
        self.address, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{self.address}]' if ':' in self.address else self.address}:{port}"
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(target=self._run, name="adamk-http", daemon=True)
        self._thread.start()
        self._call = self._loop.result().call_soon_threadsafe

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """Has the event loop call the function, unless it has ended."""
        with suppress(RuntimeError):
            self._call(function, *arguments)

    def close(self) -> None:
        self.should_exit = True
        self._thread.join(2 * _FLUSH_S)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._loop.set_result(asyncio.get_running_loop())

    def _run(self) -> None:
        try:
            self.run([self._socket, *(self._socket.dup() for _ in range(_ACCEPTS - 1))])
        except BaseException as error:
            if self._loop.done():
                raise
            self._loop.set_exception(error)


def _allow_many_connections() -> int:
    """Each takes a file descriptor, and at the usual soft limit of 1,024 a crowd would lock the probes out."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _bind(host: str, port: int) -> socket.socket:
    try:
        # Where a name such as localhost has both kinds of address, the one that every client can reach.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
        listening = socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UnavailableError(f"Port {port} on {host} is in use. Choose another with --port.") from None
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Check --host and --port.") from None
    # Connections inherit it. Without it a token can wait 40 ms for the acknowledgement of the one before.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


class Server:
    """Listens from the moment it is made. The thread that made it calls `start`, `open`, `wait` and `close`."""

    def __init__(self, artifact: Artifact, settings: Settings) -> None:
        self.state = AppState(artifact, settings)
        self.app = make_app(self.state)
        self._listener = _Listener(self.app, self.state)
        self.url = self._listener.url
        self._service: Service | None = None
        self._dispatcher: Dispatcher | None = None
        self._stops = 0

    def start(self, service: Service, tokenizer: Tokenizer, gpu_bytes: Callable[[], int] | None = None) -> list[str]:
        """Takes the service over. Returns, once that has decoded, what the operator should know."""
        self._service, state = service, self.state
        self._dispatcher = dispatcher = Dispatcher(service, tokenizer, state.settings, state.metrics)
        call = partial(self._listener.call, dispatcher.deliver)
        service.start(lambda events: call(events, time.perf_counter()), partial(setattr, state, "failure"))
        state.metrics.statistics, state.metrics.gpu_bytes = service.statistics, gpu_bytes
        dispatcher.grammars.prepare()

        notes = list(service.notes)
        if folder := tokenizer.folder:
            notes = [*(note for note in notes if note not in generation_notes(folder)), *sampling_notes(folder)]
        if not tokenizer.chat_template:
            notes.append("The tokenizer has no chat template, so /v1/chat/completions answers 400.")
        if not (state.settings.api_keys or ipaddress.ip_address(self._listener.address).is_loopback):
            notes.append(f"There is no --api-key, so whoever can reach {self.url} can use the model.")
        return notes

    def offer(self, catalogues: Mapping[str, Catalogue]) -> None:
        """Replaces them all, from any thread. A request that is under way keeps the one that it began with."""
        assert self._dispatcher
        self._dispatcher.parser.choices.catalogues = catalogues

    def open(self) -> None:
        self.state.dispatcher = self._dispatcher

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
        if self._dispatcher:
            self._dispatcher.close()
        if self._service and not self._service.failure:  # A failed one may be stuck in the driver.
            self._service.close()

    def _cut_off(self, problem: Problem) -> None:
        self._listener.call(self.state.uploads.fail_all, problem)
        if self._dispatcher:
            self._listener.call(self._dispatcher.fail_all, problem)
