"""Hands requests to the engine, and its events back to the tasks that answer them. It lives on the event loop."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple, TypeVar
from uuid import uuid4

from adamk.checkpoint.tokenizer import Tokenizer
from adamk.runtime.http.grammar_compiler import GrammarCompiler
from adamk.runtime.http.metrics import Metrics
from adamk.runtime.http.parsing import ParsedRequest, RequestParser
from adamk.runtime.http.problems import Problem, log_bug, unavailable
from adamk.runtime.http.reply import Reply
from adamk.runtime.http.settings import Settings
from adamk.runtime.http.shedding import Shedder
from adamk.runtime.http.transit import Transit
from adamk.runtime.http.uploads import LARGEST_BODIES
from adamk.runtime.http.writes import Writes
from adamk.runtime.serving.api import Event, QueueFullError, Request, Service

T = TypeVar("T")

_SMALL_BODY_BYTES = 2048
"""These take less time to read than to hand to a thread and back. Larger ones would hold up other requests' tokens."""
_SIZE_BITS = 3
"""Reading time goes with size. So each factor of 8 has a thread, and no body waits behind a far larger one."""
_POLL_S = 0.01


class Received(NamedTuple):
    parsed: ParsedRequest
    body_bytes: int
    since_s: float
    reading_s: float


class Dispatcher:
    def __init__(self, service: Service, tokenizer: Tokenizer, settings: Settings, metrics: Metrics) -> None:
        self.parser = RequestParser(service, tokenizer, settings)
        self.grammars = GrammarCompiler(service, tokenizer)
        self.shedder = Shedder()
        self._service = service
        self._metrics = metrics
        self._transit, self._writes = Transit(), Writes()
        self._open: dict[str, Reply] = {}
        self._probes: dict[str, asyncio.Future[Event]] = {}
        self._readers: dict[int, ThreadPoolExecutor] = defaultdict(partial(ThreadPoolExecutor, 1, "adamk-reader"))
        self._waiting: Counter[int] = Counter()
        self._most_bytes = LARGEST_BODIES * settings.max_body_bytes

    async def read(self, content: bytes, reader: Callable[[bytes], T]) -> T:
        if len(content) <= _SMALL_BODY_BYTES:
            return reader(content)
        size = ((len(content) // _SMALL_BODY_BYTES).bit_length() - 1) // _SIZE_BITS
        if self._waiting[size] >= (limit := max(min(self.parser.capacity, self._most_bytes // len(content)), 2)):
            raise QueueFullError(
                f"The queue is full: at most {limit} requests of this size may wait for the tokenizer."
            )
        self._waiting[size] += 1
        try:
            return await asyncio.wrap_future(self._readers[size].submit(reader, content))
        finally:
            self._waiting[size] -= 1

    async def received(self, content: bytes, reader: Callable[[bytes], ParsedRequest]) -> Received:
        """Neither a slow upload nor a grammar's compiling says that the replica is busy. A wait to be read does."""

        def timed(content: bytes) -> tuple[ParsedRequest, float]:
            self.shedder.check(len(content))  # It may have waited for the thread.
            began_s = perf_counter()
            return reader(content), perf_counter() - began_s

        self.shedder.check(len(content))
        since_s = perf_counter()
        parsed, reading_s = await self.read(content, timed)
        return Received(parsed, len(content), since_s, reading_s)

    async def compiled(self, received: Received) -> Received:
        parsed = await self.grammars.compiled(received.parsed, self.parser.capacity)
        return Received(parsed, received.body_bytes, perf_counter(), 0)

    @contextmanager
    def submitted(self, received: Received, arrival_s: float) -> Iterator[Reply]:
        """However the block ends, the engine is then rid of the request."""
        parsed, body_bytes, since_s, reading_s = received
        self.shedder.check(body_bytes)  # The engine may have refused one that was read just before it.
        reply = Reply(parsed, self._metrics, arrival_s, transit_s := self._transit.seconds(perf_counter()))
        since_s -= transit_s
        try:
            self._service.submit(
                [replace(it, received_s=since_s, reading_ms=reading_s * 1e3) for it in parsed.requests]
            )
        except QueueFullError as error:
            self.shedder.note(body_bytes, error)
            raise
        self._open.update(dict.fromkeys(reply.open, reply))
        try:
            yield reply
        finally:
            self._withdraw(reply)

    def deliver(self, events: Sequence[Event], sent_s: float) -> None:
        self._transit.note(sent_s, now_s := perf_counter())
        wakes = []
        for event in events:
            if event.finish_reason not in (None, "length"):
                self.shedder.forget()
            if (reply := self._open.get(event.request)) is None:
                # A probe's, or a token that was under way when its request was cancelled.
                if event.finish_reason and (probe := self._probes.get(event.request)) and not probe.done():
                    probe.set_result(event)
            elif event.token is None and not event.ranked:
                self.fail(reply, _problem_of(event))
            else:
                try:
                    if reply.add(event, now_s):
                        del self._open[event.request]
                        if event.finish_reason is None:  # A stop string, or the only call allowed.
                            self._service.cancel(event.request)
                    elif reply.parsed.body.stream:
                        wakes.append(reply.wake)
                except Exception as error:  # The step's other requests must still get their tokens.
                    self.fail(reply, log_bug(error))
        self._writes.add(wakes, now_s)

    def fail(self, reply: Reply, problem: Problem) -> None:
        reply.fail(problem)
        self._withdraw(reply)

    def fail_all(self, problem: Problem) -> None:
        for reply in set(self._open.values()):
            self.fail(reply, problem)

    async def prove_alive(self) -> None:
        """Returns once the engine has made a token: another request's if it is busy, since its queue may be full."""
        before = now = self._service.statistics()
        while now.running or now.waiting:
            await asyncio.sleep(_POLL_S)
            if (now := self._service.statistics()).generated_tokens > before.generated_tokens:
                return
            if self._service.failure:
                break
        # The first token comes from prefill, and the second from a decode.
        request = Request(f"health-{uuid4().hex}", (0,), max_tokens=2, ignore_eos=True)
        self._probes[request.id] = asyncio.get_running_loop().create_future()
        try:
            self._service.submit([request])
            if (last := await self._probes[request.id]).token is None:
                raise unavailable(str(_problem_of(last)))
        finally:
            del self._probes[request.id]

    def close(self) -> None:
        self.grammars.close()
        for reader in list(self._readers.values()):
            reader.shutdown(wait=False, cancel_futures=True)

    def _withdraw(self, reply: Reply) -> None:
        for request in reply.open:
            if self._open.pop(request, None):
                self._service.cancel(request)


def _problem_of(event: Event) -> Problem:
    if event.finish_reason == "error":
        return Problem(500, "generation_failed", event.error or "The engine failed.")
    return unavailable("The server shut down before the request had finished.")
