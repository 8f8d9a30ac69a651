"""Turns the engine's own loop and scheduler over a device that only keeps time."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from adamk.scheduling.events import Event
from adamk.scheduling.limits import QUEUED_REQUESTS, batch_limit
from adamk.scheduling.loop import EngineLoop, Pending
from adamk.scheduling.memory.pages import PagePool
from adamk.scheduling.pacing import Pacer
from adamk.scheduling.prediction.step_costs import PrefillCost
from adamk.scheduling.prediction.traffic import Outcome
from adamk.scheduling.scheduler import Scheduler
from adamk.scheduling.sequences import CheckedRequest, SequenceState
from adamk.scheduling.speculation import StepMs
from adamk.scheduling.steps import Step
from adamk.spec import Arrival

_END = 1
_SETTLING_STEPS = 3
"""Left to the scheduler before a sequence ends, as it plans ahead."""
_READING, _READ_TOKENS, _LAUNCHING = 0.75, 1200, 1.25
"""In `request_us`, which says how quick the host is. To take a request over HTTP takes the first, and one more for so
many of its tokens. To launch a pass among other work takes the last. They are fitted to a server on an H100."""


@dataclass(frozen=True)
class Replica:
    """A `capacity.Served`: a server with the default options, without drafts, and with no prefix to reuse."""

    sizes: Sequence[int]
    max_context: int
    page_tokens: int
    pages: int
    prefill: PrefillCost
    step_ms: StepMs
    """By the rows and their mean length."""
    slowdown: float = 1
    """How many times longer than predicted the device takes."""
    short_context: int | None = None
    budget_ms: float | None = None
    ttft_ms: float | None = None
    """Without these two, no SLO holds a request back."""
    max_tokens: int | None = None
    """With it, all requests ask for so many, and the scheduler cannot know where each will end."""
    has_host: bool = False
    """Whether requests come over HTTP, and the device may have to wait for the host's work on them."""

    @property
    def batch(self) -> int:
        return self.sizes[-1]

    def at_rate(
        self, arrivals: Sequence[Arrival], per_s: float, goals: Mapping[str, float] | None = None, misses: float = inf
    ) -> list[Outcome] | None:
        run = Run(self, goals or {})
        run.coming.extend((arrival.time * 1e3 / per_s, arrival) for arrival in arrivals)
        going = True
        while going:
            going = run.turn()
            if max(run.missed.values(), default=0) > misses:
                return None
        return run.outcomes

    def with_clients(self, arrivals: Sequence[Arrival], clients: int) -> list[Outcome]:
        run, rest = Run(replace(self, ttft_ms=None), clients=clients), deque(arrivals)
        while rest:
            for _ in range(min(clients - run.open, len(rest))):
                run.submit(run.now_ms, rest.popleft())
            run.turn()
        run.clients = 0
        while run.turn():
            pass
        return run.outcomes


@dataclass
class _Queued:
    step: Step
    run: "Run"
    end_ms: float
    tokens: list[int]

    def wait(self) -> tuple[list[int], list[None]]:
        self.run.wait()
        return self.tokens, [None] * len(self.step.sequences)


@dataclass
class Run:
    """The device, the clock and the clients of one simulation."""

    replica: Replica
    goals: Mapping[str, float] = field(default_factory=dict)
    coming: deque[tuple[float, Arrival]] = field(default_factory=deque)
    outcomes: list[Outcome] = field(default_factory=list)
    now_ms: float = 0
    open: int = 0
    missed: Counter[str] = field(default_factory=Counter)
    depth: int = 2
    clients: int = 0
    """Those that send a request as soon as their last has ended."""

    def __post_init__(self) -> None:
        it = self.replica
        limit = batch_limit(it.sizes, it.sizes[-1], it.max_context, it.budget_ms, self._step_ms)
        self._seats, self._pool = limit.rows, PagePool(it.pages)
        self._pacer = Pacer(it.prefill, it.step_ms, it.budget_ms, it.ttft_ms, lambda: self.now_ms / 1e3)
        self._scheduler = Scheduler(
            self._pool, it.page_tokens, limit, it.prefill.long_tokens, False, it.short_context, pacer=self._pacer
        )
        self._loop = EngineLoop(self._scheduler, self, self._deliver)
        self._queued: deque[_Queued] = deque()
        self._unread: list[CheckedRequest] = []
        self._engine_ms: list[float] = []  # for each outcome
        self._host_free_ms = 0.0

    def submit(self, time_ms: float, arrival: Arrival) -> None:
        name, prompt = str(len(self.outcomes)), range(arrival.prompt_tokens)
        most = min(self.replica.max_tokens or arrival.output_tokens, self.replica.max_context - len(prompt))
        ends = frozenset([_END] if self.replica.max_tokens else [])
        request = CheckedRequest(name, prompt, max(most, 1), end_tokens=ends, submitted=time_ms / 1e3)
        self.outcomes.append(Outcome(time_ms, arrival.output_tokens))
        self._engine_ms.append(self.replica.prefill.engine_ms(arrival.prompt_tokens) * self.replica.slowdown)
        has_room = self.open < self._seats + QUEUED_REQUESTS
        if has_room and isinstance(accepted := self._scheduler.accepted(request, self._unread), CheckedRequest):
            self._unread.append(accepted)
            self.open += 1
            self._keep_host(_READING + arrival.prompt_tokens / _READ_TOKENS)
        else:
            self.missed.update(self.outcomes[-1].missed(self.goals))

    def turn(self) -> bool:
        """As a server's thread does: it reads its inbox between turns. False when nothing is left."""
        if not self.open and self.coming:
            self._pass_time(self.coming[0][0])
        for request in self._unread:
            self._scheduler.add(request)
        self._unread.clear()
        return self._loop.turn() or bool(self.coming)

    def launch(self, step: Step) -> Pending:
        if step.rows:
            ms = self.replica.prefill.pass_ms([(row.start, row.end) for row in step.rows]) * self.replica.slowdown
        else:
            ms = self._decode_ms(step)
        self._keep_host(_LAUNCHING * bool(step.rows and self._queued))
        start_ms = max(self._queued[-1].end_ms if self._queued else self.now_ms, self._host_free_ms)
        tokens = [_END * (self._tokens_left(it) == 0) for it in step.sequences]
        self._queued.append(_Queued(step, self, start_ms + ms, tokens))
        return self._queued[-1]

    def launch_masked(self, step: Step) -> Callable[[], Pending]:
        return lambda: self.launch(step)

    def wait(self) -> None:
        self._coast()
        self._pass_time(self._queued.popleft().end_ms)

    def _keep_host(self, requests: float) -> None:
        """Its threads share the GIL. Only the steps in flight hide their work, and a small model's are too short."""
        if (it := self.replica).has_host:
            ms = requests * it.prefill.rates.request_us / 1e3 * it.slowdown
            self._host_free_ms = max(self._host_free_ms, self.now_ms) + ms

    def _tokens_left(self, sequence: SequenceState) -> int:
        return self.outcomes[int(sequence.request.id)].tokens - sequence.launched

    def _step_ms(self, rows: int, context: int) -> float:
        return self.replica.step_ms(rows, context) * self.replica.slowdown

    def _decode_ms(self, step: Step, later: int = 0) -> float:
        rows = len(step.sequences)
        return self._step_ms(rows, sum(sequence.length for sequence in step.sequences) // rows - 1 + later)

    def _coast(self) -> None:
        """Leaves out the steps in which the same sequences decode, and the scheduler has nothing to decide."""
        step, it = self._queued[-1].step, self.replica
        rows = len(step.sequences)
        if len(self._queued) < 2 or any(
            each.step.rows or each.step.sequences != step.sequences for each in self._queued
        ):
            return
        if rows < min(max(self.open, self.clients), self._seats):  # A prompt may join at any step.
            return
        left = min(map(self._tokens_left, step.sequences))
        if short := it.short_context:
            left = min([left, *(short - each.length for each in step.sequences if each.first_length <= short)])
        count = min(left, self._pool.free // rows * it.page_tokens) - _SETTLING_STEPS
        if self.coming and count > 0:
            count = min(count, int((self.coming[0][0] - self._queued[-1].end_ms) / self._decode_ms(step, count)))
        if count <= 0:
            return
        ms = count * self._decode_ms(step, (count + 1) // 2)
        for sequence in step.sequences:
            sequence.launched += count
            sequence.tokens += [0] * count
        for queued in self._queued:
            queued.end_ms += ms
        self._pacer.skip(ms)

    def _pass_time(self, until_ms: float) -> None:
        while self.coming and self.coming[0][0] <= until_ms:
            time_ms, arrival = self.coming.popleft()
            self.now_ms = max(self.now_ms, time_ms)
            self.submit(time_ms, arrival)
        self.now_ms = max(self.now_ms, until_ms)

    def _deliver(self, events: Sequence[Event]) -> None:
        for event in events:
            now_ms = self.now_ms + self._engine_ms[int(event.request)]
            if event.admission:
                self.outcomes[int(event.request)].first = now_ms
            if event.finish_reason:
                outcome = self.outcomes[int(event.request)]
                outcome.last = now_ms
                self.open -= 1
                self.missed.update(outcome.missed(self.goals))
