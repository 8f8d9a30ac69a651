"""Hands requests to the engine, and its events back to them. It lives on the event loop."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from uuid import uuid4

from adamk.checkpoint.tokenizer import Tokenizer
from adamk.runtime.server.exchange import Exchange
from adamk.runtime.server.jobs import Job, Jobs
from adamk.runtime.server.log import log_bug
from adamk.runtime.server.metrics import Metrics
from adamk.runtime.server.problems import Problem, unavailable
from adamk.runtime.server.schema import Body
from adamk.runtime.server.settings import Settings
from adamk.runtime.server.uploads import LARGEST_BODIES
from adamk.runtime.serving.api import Event, QueueFullError, Request, Service

_SMALL_BODY_BYTES = 2048
"""These take less time to read than to hand to a thread and back. Larger ones would hold up other requests' tokens."""
_SIZE_BITS = 3
"""Reading time goes with size. So each factor of 8 has a thread, and no body waits behind a far larger one."""
_POLL_S = 0.01


class Desk:
    def __init__(self, service: Service, tokenizer: Tokenizer, settings: Settings, metrics: Metrics) -> None:
        self.tokenizer = tokenizer
        self.jobs = Jobs(service, tokenizer, settings)
        self._service = service
        self._metrics = metrics
        self._open: dict[str, Exchange] = {}
        self._probes: dict[str, asyncio.Future[Event]] = {}
        self._readers: dict[int, ThreadPoolExecutor] = defaultdict(partial(ThreadPoolExecutor, 1, "adamk-reader"))
        self._waiting: Counter[int] = Counter()
        self._most_bytes = LARGEST_BODIES * settings.max_body_bytes

    async def read(self, name: str, content: bytes, kind: type[Body], key: int) -> Job:
        if len(content) <= _SMALL_BODY_BYTES:
            return self.jobs.read(name, content, kind, key)
        size = ((len(content) // _SMALL_BODY_BYTES).bit_length() - 1) // _SIZE_BITS
        if self._waiting[size] >= (limit := max(min(self.jobs.capacity, self._most_bytes // len(content)), 2)):
            raise QueueFullError(
                f"The queue is full: at most {limit} requests of this size may wait for the tokenizer."
            )
        self._waiting[size] += 1
        try:
            return await asyncio.wrap_future(self._readers[size].submit(self.jobs.read, name, content, kind, key))
        finally:
            self._waiting[size] -= 1

    @contextmanager
    def submitted(self, job: Job, arrival_s: float) -> Iterator[Exchange]:
        """However the block ends, the engine is then rid of the job."""
        exchange = Exchange(job, self.tokenizer, self._metrics, arrival_s)
        self._service.submit(job.requests)
        self._open.update(dict.fromkeys(exchange.open, exchange))
        try:
            yield exchange
        finally:
            self._withdraw(exchange)

    def deliver(self, events: Sequence[Event]) -> None:
        now_s = perf_counter()
        for event in events:
            if (exchange := self._open.get(event.request)) is None:
                # A probe's, or a token that was under way when its request was cancelled.
                if event.finish_reason and (probe := self._probes.get(event.request)) and not probe.done():
                    probe.set_result(event)
            elif event.token is None:
                self.fail(exchange, _problem_of(event))
            else:
                try:
                    if exchange.add(event, now_s):
                        del self._open[event.request]
                        if event.finish_reason is None:  # A stop string.
                            self._service.cancel(event.request)
                except Exception as error:  # The step's other requests must still get their tokens.
                    self.fail(exchange, log_bug(error))

    def fail(self, exchange: Exchange, problem: Problem) -> None:
        exchange.fail(problem)
        self._withdraw(exchange)

    def fail_all(self, problem: Problem) -> None:
        for exchange in set(self._open.values()):
            self.fail(exchange, problem)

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
        for reader in list(self._readers.values()):
            reader.shutdown(wait=False, cancel_futures=True)

    def _withdraw(self, exchange: Exchange) -> None:
        for request in exchange.open:
            if self._open.pop(request, None):
                self._service.cancel(request)


def _problem_of(event: Event) -> Problem:
    if event.finish_reason == "error":
        return Problem(500, "generation_failed", event.error or "The engine failed.")
    return unavailable("The server shut down before the request had finished.")
