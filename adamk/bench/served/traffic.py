"""Sends an SLO's traffic to a real server, as a plan sends it to a simulated one."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from math import inf
from random import Random
from time import perf_counter

from adamk.bench.served.client import connect
from adamk.bench.served.rounds import Shape, body_of, timing_of
from adamk.scheduling.prediction.traffic import Outcome, most_missed
from adamk.spec import Arrival

_TOO_BUSY = 429
_RETRY_S = 0.02


class Clients:
    """A `capacity.Served`. Every prompt is new token ids, so that none gains from another's prefix."""

    def __init__(self, url: str, vocabulary: int, batch: int) -> None:
        self.batch = batch
        self._url = url
        self._tokens = Random(0).choices(range(vocabulary), k=4096)
        self._random = Random(0)

    def at_rate(
        self, arrivals: Sequence[Arrival], per_s: float, goals: Mapping[str, float] | None = None, misses: float = inf
    ) -> list[Outcome] | None:
        """A request's times count from when it was due, so a client that falls behind hides nothing."""

        async def run() -> list[Outcome] | None:
            start_s, outcomes, tasks = perf_counter() - arrivals[0].time / per_s, list[Outcome](), []
            ended: list[Outcome] = []

            async def send(arrival: Arrival, outcome: Outcome) -> None:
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

        return asyncio.run(run())

    def with_clients(self, arrivals: Sequence[Arrival], clients: int) -> list[Outcome]:
        """Each takes the next request as soon as its last has ended. If it is refused, it tries again."""
        rest, outcomes = deque(arrivals), list[Outcome]()

        async def client() -> None:
            while rest:
                arrival = rest.popleft()
                outcomes.append(outcome := Outcome(perf_counter() * 1e3, arrival.output_tokens))
                while not await self._send(arrival, outcome):
                    await asyncio.sleep(_RETRY_S)

        async def run() -> None:
            await asyncio.gather(*(client() for _ in range(clients)))

        asyncio.run(run())
        return outcomes

    async def _send(self, arrival: Arrival, outcome: Outcome) -> bool:
        shape = Shape(arrival.prompt_tokens, arrival.output_tokens)
        prompt = self._random.choices(self._tokens, k=arrival.prompt_tokens)
        async with connect(self._url) as connection:
            reply = await connection.post("/v1/completions", body_of(prompt, shape))
        if reply.status == _TOO_BUSY:
            return False
        tokens_s = timing_of(reply, shape).tokens_s
        outcome.first, outcome.last = tokens_s[0] * 1e3, tokens_s[-1] * 1e3
        return True
