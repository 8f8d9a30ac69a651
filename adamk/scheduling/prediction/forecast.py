"""Foresees when a new request would get its first token, so that one which would be late is refused at once.

It runs on the thread that submits, and only reads the scheduler's state. What it sees may be a step out of date.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, inf

from adamk.scheduling.pacing import Pacer, Prompt
from adamk.scheduling.roster import Roster
from adamk.scheduling.sequences import CheckedRequest, SequenceState

_LATECOMERS = 2
"""Those that come after a request make its steps slower too."""
_LASTING_SHARE = 0.25
"""Of the SLO's time: the longest for which one refusal says that the next request will be late too."""
_SEAT_STEPS = 1
"""A seat is free once its last step has landed, and by then another step is in flight."""


@dataclass
class _Stream:
    """A decoding sequence. Steps and milliseconds count from the forecast's start."""

    due_ms: float
    """Of the token of the first step."""
    certain_steps: int
    last_step: int


@dataclass(frozen=True)
class Late:
    """Why a request is refused."""

    by_ms: float
    """At least, for any prompt as long that came now, however few tokens it asked for."""


def accepted(
    roster: Roster,
    pacer: Pacer,
    request: CheckedRequest,
    unread: Sequence[CheckedRequest],
    reuse: bool,
    finds_prefixes: bool,
) -> CheckedRequest | Late:
    """The request with its forecast, if that is in time. `unread` are on their way to the roster.

    While prompts find cached prefixes, the next of this length may need no prefill.
    """
    # In the order in which requests move, so that none is missed on its way. One may be seen twice.
    waiting = list(roster.waiting)
    known = {sequence.request.id: sequence for sequence in (*roster.running, *waiting)}
    ahead = [*known.values(), *(SequenceState(it, False, it.prompt) for it in unread if it.id not in known)]
    if not ahead:
        return request
    roster.prefixes.name(own := SequenceState(request, reuse, request.prompt))
    prefill_ms = pacer.alone_ms(roster.prefixes.first_to_compute(own), len(own.context))
    waited_ms, forecast = pacer.waited_ms(request), _Forecast(roster, pacer, [*ahead, own])

    def late(by_ms: float, cacheable_ms: float) -> Late:
        briefest = SequenceState(replace(request, max_tokens=1), False, request.prompt)
        if forecast.seats < min(_seats(roster, pacer, [*ahead, briefest]), len(ahead) + 1):
            return Late(0)  # Its own length keeps it out.
        return Late(max(min(by_ms, _LASTING_SHARE * pacer.first_ms) - cacheable_ms * finds_prefixes, 0))

    if (spare_ms := pacer.first_ms - prefill_ms - request.reading_ms) < 0:
        # It is too long for the SLO on any replica, so only its wait is held against it.
        most_ms = pacer.first_ms - max(waited_ms - request.reading_ms, 0)
        begin_ms = forecast.first_token_ms(most_ms, only_to_begin=True)
        return request if begin_ms <= most_ms else late(begin_ms - pacer.first_ms, 0)
    most_ms = pacer.first_ms - min(pacer.overrun_ms, spare_ms / 2)
    if (first_ms := forecast.first_token_ms(most_ms - waited_ms)) > most_ms - waited_ms:
        return late(max(request.reading_ms, waited_ms) + first_ms - most_ms, prefill_ms)
    return replace(request, foreseen_ms=waited_ms + first_ms)


def _seats(roster: Roster, pacer: Pacer, sequences: Sequence[SequenceState]) -> int:
    """How many like these the SLO and the KV cache let run together."""
    longest = max(sequence.request.longest for sequence in sequences)
    tokens = sum(sequence.length + pacer.replies.likely(sequence, 0.5) for sequence in sequences)
    by_slo = sum(roster.limit.allows(rows, longest) for rows in roster.limit.longest)
    return min(by_slo, roster.cache_tokens * len(sequences) // tokens)


class _Forecast:
    """It follows the scheduler pass by pass, for the last of the sequences."""

    def __init__(self, roster: Roster, pacer: Pacer, sequences: Sequence[SequenceState]) -> None:
        self._pacer, replies = pacer, pacer.replies
        prefilled = [it for it in sequences if it.prefilled == len(it.context)]
        decoding = dict(zip(prefilled, replies.endings(prefilled), strict=True))
        self._queue = [it for it in sequences if it not in decoding]
        self._prompts = [pacer.prompt(it, roster.prefixes.first_to_compute(it)) for it in self._queue]
        self._streams = [_Stream(pacer.due_ms(it), replies.fewest(it), left) for it, left in decoding.items()]
        self.seats = max(_seats(roster, pacer, sequences), len(decoding), 1)
        self._pace = pacer.pace(min(self.seats, len(sequences) + _LATECOMERS), roster.limit.rows, sequences)
        self._now_ms, self._steps = 0.0, 0

    def first_token_ms(self, most_ms: float, only_to_begin: bool = False) -> float:
        """From now. Beyond `most_ms`, it is only the least that it can be."""
        busy_ms = self._pacer.busy_ms
        if self._pacer.just_prefilled:
            self._decode(1)
        while self._prompts and busy_ms + self._now_ms <= most_ms:
            if only_to_begin and len(self._prompts) == 1 and len(self._streams) < self.seats:
                break
            self._turn()
        own_ms = self._pacer.alone_ms(*self._prompts[-1][:2]) if self._prompts and not only_to_begin else 0
        return busy_ms + self._now_ms + own_ms

    def _turn(self) -> None:
        if (free := self.seats - len(self._streams)) <= 0:
            return self._decode(max(min(it.last_step for it in self._streams) + _SEAT_STEPS - self._steps, 1))
        decoding, slack_ms = [it for it in self._streams if it.last_step > self._steps], inf
        if decoding:
            budget_ms, pace = self._pacer.budget_ms, self._pace
            dues = (it.due_ms + pace.credit_ms(it.certain_steps - self._steps) for it in decoding)
            slack_ms = min(dues) + (self._steps * budget_ms if self._steps else 0) - self._now_ms - pace.step_ms
        prompts = [it._replace(left_ms=it.left_ms - self._now_ms) for it in self._prompts[:free]]
        if not (room := self._pacer.room(prompts, slack_ms if decoding else None, self._pace.step_ms)):
            return self._decode(self._steps_to_earn(prompts, slack_ms, decoding))
        spans = self._pacer.spans(prompts, room)
        self._now_ms += self._pacer.pass_ms(spans)
        for _, end in spans:
            if end < self._prompts[0].end:
                self._prompts[0] = self._prompts[0]._replace(start=end)
                break
            self._prompts.pop(0)
            self._start(self._queue.pop(0))
        if self._prompts:
            self._decode(1)

    def _steps_to_earn(self, prompts: Sequence[Prompt], slack_ms: float, decoding: Sequence[_Stream]) -> int:
        """No more than it takes until a pass can run."""
        lacking_ms = self._pacer.pass_ms([(prompts[0].start, prompts[0].start + 1)]) - slack_ms
        gain_ms = self._pacer.budget_ms - self._pace.step_ms
        until_one_ends = min(stream.last_step for stream in decoding) - self._steps
        return max(min(ceil(lacking_ms / gain_ms) if gain_ms > 0 else until_one_ends, until_one_ends), 1)

    def _start(self, sequence: SequenceState) -> None:
        budget_ms, replies, steps = self._pacer.budget_ms, self._pacer.replies, self._steps
        due_ms = self._now_ms + (1 - steps) * budget_ms if budget_ms < inf else inf
        self._streams.append(
            _Stream(due_ms, steps + replies.fewest(sequence) - 1, steps + replies.likely(sequence) - 1)
        )

    def _decode(self, steps: int) -> None:
        self._now_ms += self._pace.step_ms * min(
            steps, max((it.last_step - self._steps for it in self._streams), default=0)
        )
        self._steps += steps
        self._streams = [it for it in self._streams if it.last_step + _SEAT_STEPS > self._steps]
