"""One open request, between the engine's events and the task that answers it. Only the event loop touches it."""

import asyncio
from typing import Any

from adamk.checkpoint.tokenizer import Tokenizer
from adamk.runtime.detokenizer import Detokenizer
from adamk.runtime.server.jobs import Job
from adamk.runtime.server.metrics import Metrics
from adamk.runtime.server.output import Piece, piece_of
from adamk.runtime.server.problems import Problem
from adamk.runtime.serving.api import Event


class _Sample:
    def __init__(self, choice: int, detokenizer: Detokenizer) -> None:
        self.choice = choice
        self.detokenizer = detokenizer
        self.tokens = 0
        self.first_s = self.last_s = 0.0


class Exchange:
    def __init__(self, job: Job, tokenizer: Tokenizer, metrics: Metrics, arrival_s: float) -> None:
        self.job = job
        self.problem: Problem | None = None
        self.first_token_s: float | None = None
        """Since its arrival."""
        self.open = {
            request.id: _Sample(choice, Detokenizer(tokenizer, job.contexts[choice // job.body.n], job.stops))
            for choice, request in enumerate(job.requests)
        }
        """The samples that have not ended, by the engine's id."""
        self._metrics = metrics
        self._arrival_s = arrival_s
        self._pieces: list[Piece] = []
        self._new_tokens = self._cached_tokens = 0
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_over(self) -> bool:
        return not self.open or self.problem is not None

    @property
    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": (prompt_tokens := self.job.prompt_tokens),
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def add(self, event: Event, now_s: float) -> bool:
        """Takes a token, and says whether it ends its sample."""
        sample, metrics = self.open[event.request], self._metrics
        piece = piece_of(sample.choice, event, sample.detokenizer)
        self._pieces.append(piece)
        if sample.tokens:
            metrics.between_tokens.observe(now_s - sample.last_s)
        else:
            sample.first_s = now_s
            self._begin(piece.choice, event, now_s)
        sample.last_s = now_s
        sample.tokens += 1
        self._new_tokens += 1
        metrics.generation_tokens += 1
        if piece.finish_reason:
            del self.open[event.request]
            metrics.succeeded(piece.finish_reason)
            metrics.whole.observe(now_s - self._arrival_s)
            if sample.tokens > 1:
                metrics.per_token.observe((now_s - sample.first_s) / (sample.tokens - 1))
        if self.job.body.stream or not self.open:
            self._wake()
        return piece.finish_reason is not None

    def fail(self, problem: Problem) -> None:
        if not self.is_over:
            self.problem = problem
            self._wake()

    async def pieces(self) -> list[Piece]:
        """Waits for the next ones or, unless the answer is streamed, for all. None are left once it `is_over`."""
        if not (self.is_over or (self._pieces and self.job.body.stream)):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        pieces, self._pieces = self._pieces, []
        return pieces

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _begin(self, choice: int, event: Event, now_s: float) -> None:
        self._metrics.first_token.observe(now_s - self._arrival_s)
        self.first_token_s = self.first_token_s or now_s - self._arrival_s
        if event.admission:
            self._metrics.queued.observe(event.admission.queue_s)
        if choice % self.job.body.n == 0:  # A prompt counts once, however many samples it has.
            self._metrics.prompt_tokens += len(self.job.requests[choice].prompt)
            self._cached_tokens += event.admission.cached_tokens if event.admission else 0
