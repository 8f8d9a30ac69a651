"""Sends an SLO's traffic to a real engine or server, as a plan sends it to a simulated one."""

import asyncio
import gc
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from math import inf
from random import Random
from time import perf_counter
from typing import Any, TypeVar

from adamk.scheduling.prediction.capacity import capacity_of
from adamk.scheduling.prediction.traffic import Outcome, most_missed
from adamk.spec import Arrival, SloSpec

T = TypeVar("T")
Send = Callable[[list[int], int], Awaitable[tuple[float, float] | None]]
"""Asks for so many tokens after a prompt. Gives `perf_counter` at the first and at the last, or None for a refusal."""

FEWEST = 20
"""The requests of a run that is given a length in seconds."""
PRECISION = 0.04
FALLS = (0.8, 0.7, 0.6, 0.5)
"""A lower rate takes longer to measure, so the search for a capacity gives up sooner than a plan's does."""
_RETRY_S = 0.02
"""Between the retries of all clients together. More would overload the host whose throughput is being measured."""
_DRAWN = 8
"""The first tokens of a prompt. The rest are a stretch of one text."""


class Clients:
    """A `capacity.Served`. Every prompt starts with new token ids, so that none gains from another's prefix."""

    def __init__(self, send: Send, vocabulary: int, batch: int) -> None:
        self.batch = batch
        self.behind_ms = 0.0
        """In the last run at a rate, by how much the client itself was late with the latest of its requests."""
        self._request = send
        self._random = Random(0)
        self._tokens = self._random.choices(range(vocabulary), k=4096)

    def at_rate(
        self, arrivals: Sequence[Arrival], per_s: float, goals: Mapping[str, float] | None = None, misses: float = inf
    ) -> list[Outcome] | None:
        """A request's times count from when it was due, so a client that falls behind hides nothing."""

        async def run() -> list[Outcome] | None:
            start_s, outcomes, tasks = perf_counter() - arrivals[0].time / per_s, list[Outcome](), []
            ended: list[Outcome] = []

            async def send(arrival: Arrival, outcome: Outcome) -> None:
                self.behind_ms = max(self.behind_ms, perf_counter() * 1e3 - outcome.arrival)
                await self._send(arrival, outcome)
                ended.append(outcome)

            judged = 0
            for arrival in arrivals:
                await asyncio.sleep((due_s := start_s + arrival.time / per_s) - perf_counter())
                outcomes.append(Outcome(due_s * 1e3, arrival.output_tokens))
                tasks.append(asyncio.create_task(send(arrival, outcomes[-1])))
                if len(ended) > 1.1 * judged + self.batch:  # Now and then, as judging takes the client's time.
                    if most_missed(ended, goals or {}) > misses:
                        break
                    judged = len(ended)
            await asyncio.gather(*tasks)
            return None if most_missed(outcomes, goals or {}) > misses else outcomes

        self.behind_ms = 0
        return _undisturbed(run())

    def with_clients(self, arrivals: Sequence[Arrival], clients: int) -> list[Outcome]:
        """Each takes the next request as soon as its last has ended. If it is refused, it tries again."""
        rest, outcomes, refused = deque(arrivals), list[Outcome](), 0

        async def client() -> None:
            nonlocal refused
            while rest:
                arrival = rest.popleft()
                outcomes.append(outcome := Outcome(perf_counter() * 1e3, arrival.output_tokens))
                while not await self._send(arrival, outcome):
                    refused += 1
                    await asyncio.sleep(refused * _RETRY_S)
                    refused -= 1

        async def run() -> None:
            await asyncio.gather(*(client() for _ in range(clients)))

        _undisturbed(run())
        return outcomes

    def warm_up(self, arrivals: Sequence[Arrival]) -> None:
        """With a full batch, and then a lone request."""
        self.with_clients(arrivals[: self.batch], self.batch)
        self.with_clients(arrivals[:1], 1)

    def capacity(self, arrivals: Sequence[Arrival], slo: SloSpec) -> tuple[float, list[Outcome]]:
        """As `capacity_of`, after a warm-up. The rate is 0 if none that was tried holds the SLO."""
        self.warm_up(arrivals)
        return capacity_of(self, arrivals, slo, PRECISION, FALLS) or (0.0, [])

    async def _send(self, arrival: Arrival, outcome: Outcome) -> bool:
        if times_s := await self._request(self._prompt(arrival.prompt_tokens), arrival.output_tokens):
            outcome.first, outcome.last = (time_s * 1e3 for time_s in times_s)
        return times_s is not None

    def _prompt(self, length: int) -> list[int]:
        """Drawing every token would keep the client busy at a high rate."""
        at, turns = self._random.randrange(len(self._tokens)), length // len(self._tokens) + 1
        drawn = self._random.choices(self._tokens, k=_DRAWN)
        return [*drawn, *(self._tokens[at:] + self._tokens * turns)[:length]][:length]


def _undisturbed(run: Coroutine[Any, Any, T]) -> T:
    """A full collection over the objects of torch takes 100 ms, which would pass for the server's delay."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return asyncio.run(run)
    finally:
        if collecting:
            gc.enable()
