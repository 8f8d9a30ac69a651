"""Gives `Clients` an engine without its HTTP server. Requests are greedy, and timed as their tokens reach the host."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from adamk.errors import CheckError
from adamk.measure.clients import Send
from adamk.runtime.serving.api import Event, QueueFullError, Request, Service

_POLL_S = 0.0002


@dataclass
class _Answer:
    missing: int
    first_s: float | None = None
    times: Future[tuple[float, float]] = field(default_factory=Future)


class _Answers:
    """Those of the open requests. The engine's thread adds to them."""

    def __init__(self) -> None:
        self.open: dict[str, _Answer] = {}
        self._numbers = count()

    def expect(self, tokens: int) -> tuple[str, "asyncio.Future[tuple[float, float]]"]:
        name, answer = str(next(self._numbers)), _Answer(tokens)
        answer.times.set_running_or_notify_cancel()  # A client that gives up must not make the engine's thread fail.
        self.open[name] = answer
        return name, asyncio.wrap_future(answer.times)

    def add(self, name: str, tokens: int, last: bool, error: str | None = None) -> None:
        answer, now_s = self.open[name], perf_counter()
        answer.missing, answer.first_s = answer.missing - tokens, answer.first_s or now_s
        if not last:
            return
        del self.open[name]
        if error or answer.missing:
            answer.times.set_exception(CheckError(f"A request failed. {error or f'It lacks {answer.missing} tokens.'}"))
        else:
            answer.times.set_result((answer.first_s, now_s))


@contextmanager
def service_sender(service: Service) -> Iterator[Send]:
    """Starts the service, and closes it."""
    answers = _Answers()

    def on_events(events: Sequence[Event]) -> None:
        for event in events:
            answers.add(event.request, event.token is not None, event.finish_reason is not None, event.error)

    async def send(prompt: list[int], tokens: int) -> tuple[float, float] | None:
        name, times = answers.expect(tokens)
        try:
            service.submit([Request(name, prompt, tokens, ignore_eos=True)])
        except QueueFullError:
            del answers.open[name]
            return None
        return await times

    try:
        service.start(on_events)
        yield send
    finally:
        service.close()


@contextmanager
def vllm_sender(llm: Any) -> Iterator[Send]:
    """Meanwhile, a thread has the `vllm.LLM` to itself."""
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    engine, answers, arrived = llm.llm_engine, _Answers(), SimpleQueue[tuple[str, list[int], int] | None]()
    # `step` would wait for the engine's core, and keep a new request from it for that long. A core in this process has
    # no queue, and works only in `step`.
    delivered = getattr(engine.engine_core, "outputs_queue", None)
    failure: str | None = None

    def admit(name: str, prompt: list[int], tokens: int) -> None:
        greedy = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA
        )
        engine.add_request(name, tokens_input(prompt), greedy)

    def has_output() -> bool:
        return bool(engine.has_unfinished_requests()) if delivered is None else not delivered.empty()

    def work() -> None:
        while True:
            with suppress(Empty):
                while request := arrived.get(block=not has_output(), timeout=_POLL_S):
                    admit(*request)
                return
            for output in engine.step() if has_output() else ():
                answers.add(output.request_id, len(output.outputs[0].token_ids), output.finished)

    def work_or_fail() -> None:
        nonlocal failure
        try:
            work()
        except Exception as error:
            failure = f"vLLM stopped: {error!r}."
            for name in list(answers.open):
                answers.add(name, 0, True, failure)

    async def send(prompt: list[int], tokens: int) -> tuple[float, float]:
        name, times = answers.expect(tokens)
        if failure:
            raise CheckError(failure)
        arrived.put((name, prompt, tokens))
        return await times

    thread = threading.Thread(target=work_or_fail, name="adamk-vllm", daemon=True)
    thread.start()
    try:
        yield send
    finally:
        arrived.put(None)
        thread.join()
