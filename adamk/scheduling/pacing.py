"""Decides when prefill may interrupt decoding, and for how long.

The SLO bounds a request's mean gap between tokens. So each token is due one budget after the one before it was due.
Decode steps that take less than the budget earn slack, and prefill spends it. A reply that is sure to go on also lends
some of the slack that it is yet to earn.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from adamk.scheduling.prediction.corrections import Drift, Overruns
from adamk.scheduling.prediction.reply_lengths import Replies
from adamk.scheduling.prediction.step_costs import PrefillCost
from adamk.scheduling.prefill_routes import Span
from adamk.scheduling.sequences import CheckedRequest, SequenceState
from adamk.scheduling.speculation import StepMs
from adamk.scheduling.steps import Step

_TOKEN_SHARE, _FIRST_SHARE = 0.98, 0.95
"""Of the SLO's times, to aim at. The rest is for the way to the client, and for errors in the predictions."""
_LEAST_PASSES = 2
"""Every pass reads all the weights. So none is cut to less than this many times what a few tokens take."""
_MOST_CHUNKS, _MOST_BUDGETS = 1.25, 3
"""While others decode, a pass takes at most so many times a prompt's first chunk, and so many budgets."""
_LENT_SHARE = 0.5
"""Of the slack that a reply is yet to earn. The rest is kept for the prompts that come meanwhile."""
_MOST_DEBT = 4
"""In budgets. After a stall, catching up on more would keep new requests out for long."""


class Prompt(NamedTuple):
    """The positions that prefill has yet to compute."""

    start: int
    end: int
    left_ms: float = inf
    """From the end of the steps in flight, until its first token is late."""


class Pace(NamedTuple):
    step_ms: float
    lent_ms: float
    """For each token that a reply is sure to get after its next."""

    def credit_ms(self, tokens_left: int) -> float:
        return self.lent_ms * max(tokens_left - 1, 0)


class _Launched(NamedTuple):
    predicted_ms: float
    drift: Drift
    starting: Sequence[SequenceState]
    """Those whose prompts end in the step."""
    end_ms: float


class Pacer:
    def __init__(
        self,
        prefill: PrefillCost,
        step_ms: StepMs,
        budget_ms: float | None = None,
        ttft_ms: float | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """`clock` is in seconds, as `CheckedRequest.submitted` is. Without one, steps take what was predicted."""
        self.prefill = prefill
        self.budget_ms = inf if budget_ms is None else budget_ms * _TOKEN_SHARE
        self.ttft_ms = ttft_ms
        self.first_ms = (ttft_ms or inf) * _FIRST_SHARE
        self.replies = Replies()
        self.just_prefilled = False
        self._overruns = Overruns(self.first_ms)
        self._step_ms = step_ms
        self._clock = clock
        self._keeps_time = budget_ms is not None or ttft_ms is not None
        self._least_ms = _LEAST_PASSES * prefill.pass_ms([(0, 1)])
        chunk_ms = prefill.pass_ms([(0, prefill.chunk_tokens)])
        self._most_ms = max(min(_MOST_CHUNKS * chunk_ms, _MOST_BUDGETS * self.budget_ms), self._least_ms)
        self._steps, self._passes = Drift(), Drift()
        self._in_flight: deque[_Launched] = deque()
        self._awaited: deque[bool] = deque()  # for each step in flight
        self._began_ms = 0.0  # of the oldest step in flight
        self._free_ms = 0.0  # when they will all have ended

    @property
    def busy_ms(self) -> float:
        """What is left of the steps in flight."""
        return max(self._free_ms - (self._clock() * 1e3 if self._clock else self._began_ms), 0)

    @property
    def overrun_ms(self) -> float:
        """How much later than foreseen a first token may come."""
        return self._overruns.ms(self._clock() * 1e3) if self._clock else 0

    def waited_ms(self, request: CheckedRequest) -> float:
        return max(self._clock() - request.submitted, 0) * 1e3 if self._clock else 0

    def pass_ms(self, spans: Sequence[Span]) -> float:
        return self.prefill.pass_ms(spans) * self._passes.ratio

    def alone_ms(self, start: int, end: int) -> float:
        return self.prefill.prompt_ms(start, end) * self._passes.ratio

    def prompt(self, sequence: SequenceState, start: int) -> Prompt:
        if not self._clock or not self.ttft_ms or sequence.tokens:
            return Prompt(start, len(sequence.context))
        return Prompt(start, len(sequence.context), sequence.request.submitted * 1e3 + self.first_ms - self._start_ms())

    def pace(self, rows: int, most_rows: int, sequences: Sequence[SequenceState]) -> Pace:
        """Of steps with so many rows, as long as these sequences. A loan must be repaid even if the batch doubles."""
        step_ms = self._step_ms(rows, _mean_length(sequences)) * self._steps.ratio
        if self.budget_ms == inf:
            return Pace(step_ms, 0)
        longer = sum(it.length + self.replies.fewest(it) for it in sequences) // len(sequences)
        later_ms = self._step_ms(max(min(2 * rows, most_rows), rows), longer) * self._steps.ratio
        return Pace(step_ms, _LENT_SHARE * max(self.budget_ms - later_ms, 0))

    def due_ms(self, sequence: SequenceState) -> float:
        """From the end of the steps in flight, until its next token is due."""
        return (
            sequence.origin_ms + sequence.launched * self.budget_ms - self._start_ms() if self.budget_ms < inf else inf
        )

    def slack_ms(self, decoding: Sequence[SequenceState], pace: Pace) -> float:
        """How long the next decode step can wait."""
        slack_ms = inf
        for sequence in decoding if self.budget_ms < inf else ():
            own_ms = self.due_ms(sequence) + pace.credit_ms(self.replies.fewest(sequence)) - pace.step_ms
            forgiven_ms = max(-own_ms - _MOST_DEBT * self.budget_ms, 0)
            sequence.origin_ms += forgiven_ms
            slack_ms = min(slack_ms, own_ms + forgiven_ms)
        return slack_ms

    def room(self, prompts: Sequence[Prompt], slack_ms: float | None, step_ms: float) -> int:
        """The tokens that a pass may take now, of those prompts in turn. Without `slack_ms`, nothing decodes."""
        chunk_tokens, ratio = self.prefill.chunk_tokens, self._passes.ratio
        if slack_ms is None and prompts:
            chunk_tokens = max(min(prompts[0].end - prompts[0].start, self.prefill.long_tokens), chunk_tokens)
        spans = self.spans(prompts, chunk_tokens)
        wanted_ms = allowed_ms = self.pass_ms(spans)
        for count, prompt in enumerate(prompts[: len(spans) - 1], 1):
            # Those that came later must not make a first token late, by joining its pass or by keeping it waiting.
            if (own_ms := self.pass_ms(spans[:count])) <= prompt.left_ms:
                allowed_ms = min(allowed_ms, prompt.left_ms)
                wanted_ms = min(wanted_ms, own_ms if prompt.left_ms < wanted_ms + 2 * step_ms else inf)
        if slack_ms is not None:
            if slack_ms < min(wanted_ms, self._least_ms * ratio):
                return 0
            allowed_ms = min(allowed_ms, slack_ms, self._most_ms * ratio)
        if self.pass_ms(spans) <= allowed_ms:
            return chunk_tokens
        return self._most_tokens(prompts, sum(end - start for start, end in spans), allowed_ms)

    def after_awaited(self, prompts: Sequence[Prompt], room: int) -> int:
        """That room, or 0 if a reply's first or last token is in flight, and would wait while the host queues the pass.

        No later token could make up for that wait.
        """
        return 0 if room and any(self._awaited) and self.prefill.host_ms(self.spans(prompts, room)) else room

    @staticmethod
    def spans(prompts: Sequence[Prompt], room: int) -> list[Span]:
        """What a pass with room for so many tokens takes."""
        spans = []
        for start, end, _ in prompts:
            spans.append((start, min(end, start + room)))
            if (room := room - (end - start)) <= 0:
                break
        return spans

    def launch(self, step: Step) -> None:
        self._awaited.append(any(it.launched in (1, it.request.max_tokens) for it in step.sequences))
        if not self._keeps_time:
            return
        self.just_prefilled = bool(step.rows)
        if step.rows:
            ms, drift = self.prefill.pass_ms([(row.start, row.end) for row in step.rows]), self._passes
            starting = step.sequences
        else:
            ended = sum(not row.following for row in step.chains)
            starting = step.sequences[len(step.sequences) - ended :]
            rows = len(step.owners) - ended + sum(len(row.tokens) for row in step.chains)
            rows += sum(search.request.most_rows for search in step.searches)
            ms, drift = self._step_ms(rows, _mean_length([*step.sequences, *step.searches])), self._steps
        start_ms = self._start_ms()
        if not self._in_flight:
            self._began_ms = start_ms
        self._free_ms = start_ms + ms * drift.ratio
        self._in_flight.append(_Launched(ms, drift, starting, self._free_ms))
        for sequence in starting if self.budget_ms < inf else ():
            sequence.origin_ms = self._free_ms - (sequence.launched - 1) * self.budget_ms

    def land(self) -> None:
        self._awaited.popleft()
        if not self._keeps_time:
            return
        step = self._in_flight.popleft()
        now_ms = self._clock() * 1e3 if self._clock else step.end_ms
        if self._clock and step.predicted_ms:
            step.drift.note(step.predicted_ms, now_ms - self._began_ms)
        for sequence in step.starting:
            sequence.origin_ms += now_ms - step.end_ms
            if self._clock and (foreseen_ms := sequence.request.foreseen_ms) is not None and not sequence.tokens:
                self._overruns.note(now_ms, now_ms - sequence.request.submitted * 1e3 - foreseen_ms)
        self._began_ms = now_ms
        self._free_ms = now_ms + sum(later.predicted_ms * later.drift.ratio for later in self._in_flight)

    def skip(self, ms: float) -> None:
        """For a simulation that leaves out steps, which took so long."""
        self._began_ms += ms
        self._free_ms += ms

    def _most_tokens(self, prompts: Sequence[Prompt], too_many: int, allowed_ms: float) -> int:
        """Most of a pass's time goes by its bucket, so the answer is usually a whole one."""

        def ms_of(count: int) -> float:
            return self.pass_ms(self.spans(prompts, count))

        bounds = [1, *(it for it in self.prefill.buckets if it < too_many), too_many]
        index = bisect_right(bounds, allowed_ms, 1, len(bounds) - 1, key=ms_of)
        whole, more = bounds[index - 1], range(bounds[index - 1] + 1, bounds[index])
        return whole + bisect_right(more, allowed_ms, key=ms_of) if more and ms_of(more[0]) <= allowed_ms else whole

    def _start_ms(self) -> float:
        """Of the next step."""
        return max(self._free_ms, self._clock() * 1e3) if self._clock else self._free_ms


def _mean_length(sequences: Sequence[SequenceState]) -> int:
    return sum(sequence.length for sequence in sequences) // len(sequences) if sequences else 1
