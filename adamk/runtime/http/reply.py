"""The answer to one request while its tokens come: their text, its usage and its metrics."""

import asyncio

from adamk.runtime.http.metrics import Metrics
from adamk.runtime.http.parsing import ParsedRequest
from adamk.runtime.http.pieces import PartReader, Piece, Usage, closing_pieces, piece_of
from adamk.runtime.http.problems import Problem
from adamk.runtime.serving.api import Event


class Reply:
    def __init__(self, parsed: ParsedRequest, metrics: Metrics, arrival_s: float, transit_s: float = 0) -> None:
        self.parsed = parsed
        self.problem: Problem | None = None
        self.first_token_s: float | None = None
        """Since its arrival."""
        self.usage = Usage(parsed.prompt_tokens)
        firsts = parsed.choices[:: parsed.body.n if parsed.body.use_beam_search else 1]
        self.open = {parsed.request_of(choice).id: _Sample(choice, parsed) for choice in firsts}
        """The samples that have not ended, by the engine's id."""
        self._has_one_event = parsed.body.use_beam_search or parsed.body.max_tokens == 0
        self._metrics = metrics
        self._arrival_s, self._transit_s = arrival_s, transit_s
        self._pieces: list[Piece] = []
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_over(self) -> bool:
        return not self.open or self.problem is not None

    def add(self, event: Event, now_s: float) -> bool:
        """Takes a token, and says whether it ends its sample. A stream needs `wake` for any but the first and last."""
        if self._has_one_event:
            return self._add_all(event, now_s)
        sample, metrics = self.open[event.request], self._metrics
        piece = piece_of(sample.choice, event, sample.detokenizer)
        if sample.reader:
            piece = sample.reader.parted(piece, event.is_end_token, self.usage)
        self._pieces.append(piece._replace(prompt_logprobs=event.prompt_logprobs) if event.prompt_logprobs else piece)
        if sample.tokens:
            metrics.between_tokens.observe(now_s - sample.last_s)
        else:
            sample.first_s = now_s
            self._begin(piece.choice, event, now_s)
        sample.last_s = now_s
        sample.tokens += 1
        self.usage.completion_tokens += 1
        metrics.generation_tokens += 1
        if piece.finish_reason:
            del self.open[event.request]
            metrics.succeeded(piece.finish_reason)
            metrics.whole.observe(now_s - self._arrival_s)
            if sample.tokens > 1:
                metrics.per_token.observe((now_s - sample.first_s) / (sample.tokens - 1))
        if not self.open or (self.parsed.body.stream and (sample.tokens == 1 or piece.finish_reason)):
            self.wake()
        return piece.finish_reason is not None

    def fail(self, problem: Problem) -> None:
        if not self.is_over:
            self.problem = problem
            self.wake()

    def wake(self) -> None:
        """The task that waits in `pieces`, if there is anything for it."""
        if self._waiter and not self._waiter.done() and (self._pieces or self.is_over):
            self._waiter.set_result(None)

    async def pieces(self) -> list[Piece]:
        """Waits for the next ones or, unless the answer is streamed, for all. None are left once it `is_over`."""
        if not (self.is_over or (self._pieces and self.parsed.body.stream)):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        pieces, self._pieces = self._pieces, []
        return pieces

    def _add_all(self, event: Event, now_s: float) -> bool:
        """A beam search counts as one sequence with all its outputs' tokens."""
        first, metrics = self.open[event.request].choice, self._metrics
        pieces = closing_pieces(first, event, self.parsed, self.usage)
        self._pieces += pieces
        self._begin(first, event, now_s)
        self.usage.completion_tokens += (tokens := sum(len(piece.tokens) for piece in pieces))
        metrics.generation_tokens += tokens
        del self.open[event.request]
        metrics.succeeded(str(pieces[0].finish_reason))
        metrics.whole.observe(now_s - self._arrival_s)
        if self.parsed.body.stream or not self.open:
            self.wake()
        return True

    def _begin(self, choice: int, event: Event, now_s: float) -> None:
        self._metrics.first_token.observe(now_s - self._arrival_s)
        self.first_token_s = self.first_token_s or now_s - self._arrival_s
        if event.admission:
            self._metrics.queued.observe(max(event.admission.queue_s - self._transit_s, 0))
        if choice % self.parsed.body.n == 0:  # A prompt counts once, however many samples it has.
            self._metrics.prompt_tokens += len(self.parsed.request_of(choice).prompt)
            self.usage.cached_tokens += event.admission.cached_tokens if event.admission else 0


class _Sample:
    def __init__(self, choice: int, parsed: ParsedRequest) -> None:
        self.choice = choice
        self.detokenizer = parsed.detokenizer(choice)
        self.reader = PartReader(parsed.rules, self.detokenizer) if parsed.rules else None
        self.tokens = 0
        self.first_s = self.last_s = 0.0
