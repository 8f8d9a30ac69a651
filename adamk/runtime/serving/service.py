"""The serving engine's two threads: one turns the engine loop, and one watches that it moves."""

import atexit
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import SimpleQueue

from adamk.artifact.artifact import Artifact
from adamk.errors import AdamkError, CheckError
from adamk.runtime.model import Model
from adamk.runtime.serving.api import (
    Event,
    NotServingError,
    Options,
    ParameterError,
    QueueFullError,
    Request,
    Statistics,
)
from adamk.runtime.serving.checks import checked_request, with_search
from adamk.runtime.serving.executor import Executor
from adamk.runtime.serving.headroom import check_headroom
from adamk.runtime.weights.sources import TokenizerSource
from adamk.scheduling.beam_plan import SearchPlanner
from adamk.scheduling.loop import EngineLoop
from adamk.scheduling.prediction.forecast import Late
from adamk.scheduling.scheduler import Scheduler
from adamk.scheduling.sequences import CheckedRequest

_SWITCH_INTERVAL_S = 1e-4
"""A launch gives the GIL up a few times. At Python's 5 ms, a busy thread would keep it for several steps each time."""


@dataclass(frozen=True)
class Parts:
    """A warm engine."""

    scheduler: Scheduler
    executor: Executor
    planner: SearchPlanner
    notes: Sequence[str]
    spare_bytes: int
    """Of the device's memory."""


class ThreadedService:
    """An `api.Service`."""

    def __init__(self, model: Model, options: Options, prepare: Callable[[], Parts]) -> None:
        self.rank_group = model.group
        self.artifact: Artifact = model.artifact
        self.tokenizers: TokenizerSource = model.tokenizers
        self._end_tokens = model.end_tokens
        self.notes = model.notes
        self.failure: Exception | None = None
        self.parts: Parts | None = None
        self._options = options
        self._prepare = prepare
        # Requests to add, the id of one to cancel, or None to stop.
        self._inbox: SimpleQueue[list[CheckedRequest] | str | None] = SimpleQueue()
        self._state = threading.Condition()
        self._open: set[str] = set()
        self._undelivered = 0  # An id is free again before its last event is out; `drain` waits for the event.
        self._capacity = 0
        self._unread: list[CheckedRequest] = []  # those in the inbox
        self._refusal: str | None = "The engine has not started."
        self._draining = False
        self._delivering = threading.RLock()
        self._turn_began: float | None = None
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._watchdog: threading.Thread | None = None

    @property
    def end_tokens(self) -> frozenset[int]:
        return self._end_tokens | self.tokenizers.end_tokens

    def start(
        self, on_events: Callable[[Sequence[Event]], None], on_failure: Callable[[Exception], None] | None = None
    ) -> None:
        self._on_events, self._on_failure = on_events, on_failure
        ready: Future[None] = Future()
        with self._state:
            if self._thread or self._draining:
                raise NotServingError("A service starts only once.")
            # Daemons: a thread that is stuck in the driver must not keep the process alive.
            self._thread = threading.Thread(target=self._run, args=(ready,), name="adamk-engine", daemon=True)
            self._thread.start()
        self.tokenizers.at_hand()  # It names an end token, for which no request should wait.
        ready.result()
        if self.rank_group:
            self.rank_group.followers.watch(self._on_ranks_stopped)
        self._watchdog = threading.Thread(target=self._watch, name="adamk-watchdog", daemon=True)
        self._watchdog.start()
        atexit.register(self.close)  # A daemon that is inside PyTorch when the interpreter ends aborts the process.

    def submit(self, requests: Sequence[Request]) -> None:
        checked = list(map(self._checked, requests))
        ids = {request.id for request in checked}
        with self._state:
            if self._refusal:
                raise NotServingError(self._refusal)
            if len(ids) < len(checked) or not ids.isdisjoint(self._open):
                raise ParameterError("id", "Two open requests have the same id.")
            if len(self._open) + len(checked) > self._capacity:
                raise QueueFullError(
                    f"The queue is full: at most {self._capacity - self._options.max_queue:,} requests run and "
                    f"{self._options.max_queue:,} wait. Try again later."
                )
            # The samples of one prompt would wait for each other on any replica, so only the first is judged.
            if checked and self.parts:
                if isinstance(first := self.parts.scheduler.accepted(checked[0], self._unread), Late):
                    raise QueueFullError(
                        "The server is too busy to give a first token within "
                        f"slo.ttft_ms={self.artifact.slo.ttft_ms:g}. Try another replica, or try again later.",
                        busy_s=first.by_ms / 1e3,
                    )
                checked[0] = first
            self._open |= ids
            self._undelivered += len(checked)
            self._unread += checked
            self._inbox.put(checked)

    def cancel(self, request: str) -> None:
        with self._state:
            if request in self._open:
                self._inbox.put(request)

    def statistics(self) -> Statistics:
        if self.parts is None:
            return Statistics()
        figures = replace(self.parts.scheduler.statistics(), steps=dict(self.parts.executor.steps))
        if self.failure:
            return replace(figures, running=0, waiting=0, pages_used=0)
        return replace(figures, waiting=figures.waiting + len(self._unread))

    def drain(self, timeout_s: float | None = None) -> bool:
        with self._state:
            self._draining = True
            if not self.failure:
                self._refusal = "The engine is shutting down."
            return self._state.wait_for(lambda: not self._undelivered, timeout_s)

    def close(self) -> None:
        atexit.unregister(self.close)
        self.drain(0)
        with self._state:
            for request in self._open:
                self._inbox.put(request)
            self._inbox.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._stopped.wait()
            self._thread.join(1 if self.failure else None)
        self._stopped.set()
        # Otherwise it may be the last to hold the service, and be freeing its tensors when the interpreter ends.
        if self._watchdog and self._watchdog is not threading.current_thread():
            self._watchdog.join(1 if self.failure else None)
        if self.rank_group:
            self.rank_group.close()

    def _checked(self, request: Request) -> CheckedRequest:
        checked = checked_request(request, self.artifact, self.end_tokens)
        if self.parts is None:
            raise NotServingError(self._refusal or "The engine has not started.")
        check_headroom(request, self.artifact, self.parts.spare_bytes)
        return with_search(checked, request.beam, self.parts.planner) if request.beam else checked

    def _run(self, ready: Future[None]) -> None:
        interval = sys.getswitchinterval()
        try:
            parts = self.parts = self._prepare()
            self.notes += tuple(parts.notes)
            if parts.executor.runner.cache.device.type == "cuda":
                sys.setswitchinterval(min(interval, _SWITCH_INTERVAL_S))
            with self._state:
                self._capacity = parts.scheduler.statistics().batch_limit + self._options.max_queue
                if not self._draining:
                    self._refusal = None
            ready.set_result(None)
            self._serve(EngineLoop(parts.scheduler, parts.executor, self._deliver))
        except Exception as error:
            failure = _explained(error)
            if ready.done():
                self._fail(failure)
            else:
                self.failure = failure
                self._stop_ranks(failure)
                ready.set_exception(failure)
        finally:
            sys.setswitchinterval(interval)
            self._stopped.set()

    def _serve(self, loop: EngineLoop) -> None:
        busy = stopping = False
        while (busy or not stopping) and not self.failure:
            while not busy or not self._inbox.empty():
                self._turn_began = None
                message, busy = self._inbox.get(), True
                if message is None:
                    stopping = True
                elif isinstance(message, str):
                    loop.cancel(message)
                else:
                    for request in message:
                        loop.scheduler.add(request)
                    with self._state:
                        del self._unread[: len(message)]
            self._turn_began = time.monotonic()
            busy = loop.turn()

    def _watch(self) -> None:
        limit = self._options.stall_s
        while not self._stopped.wait(min(limit / 4, 1)):
            if (began := self._turn_began) is not None and time.monotonic() - began > limit:
                self._fail(CheckError(f"A step has not ended after {limit:g} s: the device or its driver is stuck."))

    def _deliver(self, events: Sequence[Event]) -> None:
        with self._delivering:
            if not self.failure:
                self._send(events)

    def _send(self, events: Sequence[Event]) -> None:
        if not (ended := [event.request for event in events if event.finish_reason]):
            return self._on_events(events)
        with self._state:
            self._open.difference_update(ended)
        try:
            self._on_events(events)
        finally:
            with self._state:
                self._undelivered -= len(ended)
                self._state.notify_all()

    def _fail(self, error: Exception) -> None:
        with self._delivering:
            with self._state:
                if self.failure:
                    return
                self.failure = error
                self._refusal = message = f"The engine has failed. {error}"
                events = [Event(request, None, "error", error=message) for request in self._open]
            try:
                if events:
                    self._send(events)
            finally:
                if self._on_failure:
                    self._on_failure(error)
                self._stopped.set()
        self._stop_ranks(error)

    def _on_ranks_stopped(self, error: Exception) -> None:
        if not self._stopped.is_set():
            self._fail(error)

    def _stop_ranks(self, error: Exception) -> None:
        if self.rank_group:
            self.rank_group.followers.stop(CheckError(f"The engine has failed. {error}"))


def _explained(error: Exception) -> Exception:
    """PyTorch reports a CUDA fault as a RuntimeError. It is the device's failure, not a bug's traceback."""
    if isinstance(error, AdamkError) or "CUDA error" not in str(error):
        return error
    failure = CheckError(f"The GPU has failed. {str(error).splitlines()[0]}")
    failure.__cause__ = error
    return failure
