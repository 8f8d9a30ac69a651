"""Decides what the device does next, and turns what comes back into events. It touches no tensor.

A step is planned before the last has come back. So a request that has just ended may be in one more step: its token
there is dropped, and its pages can go to another at once, because the device runs steps in order. Only drafting and
pausing wait for the device, as both need a sequence's newest token.
"""

import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile

from adamk.runtime.device.megakernel import NOT_FINITE
from adamk.runtime.eager.batch import Row
from adamk.runtime.runner import ModelRunner
from adamk.runtime.serving.admission import BatchLimit, rows_fit
from adamk.runtime.serving.api import Admission, Event, FinishReason, Logprobs, Statistics
from adamk.runtime.serving.beam.ranking import Candidate, Ranking
from adamk.runtime.serving.pages import PagePool
from adamk.runtime.serving.prefixes import Prefixes
from adamk.runtime.serving.routes import Routes
from adamk.runtime.serving.sequences import CheckedRequest, SequenceState
from adamk.runtime.serving.speculation import Speculation
from adamk.runtime.serving.steps import Step

_NOT_FINITE = (
    "The logits for new token {} are not finite. Either the weights hold NaN or infinity, or a value overflowed: "
    "fp16 ends at 65,504, so build such a model with model.dtype=bf16."
)
_Drawn = tuple[int, Logprobs | None]


class Scheduler:
    """First come, first served. Sequences take pages as they grow, and the youngest gives way when they run out."""

    def __init__(
        self,
        pool: PagePool,
        page_tokens: int,
        limit: BatchLimit,
        chunk_tokens: int,
        reuse: bool,
        short_context: int | None = None,
        speculation: Speculation | None = None,
        routes: Routes | None = None,
    ) -> None:
        """A sequence that outgrows `short_context` goes through prefill again, as `Graph.short_context` asks.

        Without `routes`, every prompt goes through prefill.
        """
        self._pool = pool
        self._short_context = short_context or sys.maxsize
        self._prefixes = Prefixes(pool, page_tokens, self._short_context)
        self._page_tokens = page_tokens
        self._limit = limit
        self._chunk_tokens = chunk_tokens
        self._reuse = reuse
        self._sequences: dict[str, SequenceState] = {}
        self._waiting: deque[SequenceState] = deque()
        self._running: list[SequenceState] = []
        self._free_seats = list(reversed(range(limit.rows)))
        self._speculation = speculation
        self._routes = routes
        self._just_prefilled = self._verifying = self._waited = False
        self._in_flight = self._preemptions = self._drafts = self._draft_tokens = 0
        self._accepted = [0] * (speculation.sizes[-1] - 1 if speculation else 0)
        self._prompt_tokens = self._cached_tokens = self._generated = self._chunks = self._non_finite = 0

    @classmethod
    def plain(
        cls, runner: ModelRunner, speculation: Speculation | None = None, routes: Routes | None = None
    ) -> "Scheduler":
        """With no SLO to hold the batch back, and no reuse of prefixes."""
        artifact, capacity = runner.artifact, runner.capacity
        limit = BatchLimit(dict.fromkeys(range(1, capacity.rows + 1), artifact.max_context))
        pool, short_context = PagePool(capacity.pages), artifact.graph.short_context
        routes = routes and replace(routes, budget_ms=None)
        return cls(pool, artifact.page_tokens, limit, capacity.chunk_tokens, False, short_context, speculation, routes)

    def add(self, request: CheckedRequest) -> None:
        self._waiting.append(sequence := self._sequence(request, self._reuse))
        self._prefixes.name(sequence)

    def cancel(self, name: str) -> list[Event]:
        if (sequence := self._sequences.get(name)) is None:
            return []
        self._end(sequence)
        return [Event(name, None, "cancelled")]

    def plan(self) -> Step | None:
        """The caller must launch what this gives. Prefill and decode take turns while both have work."""
        decoding = [sequence for sequence in self._running if self._can_decode(sequence)]
        step = None if decoding and self._just_prefilled else self._plan_prompts(decoding)
        if step is None and decoding and not self._verifying:
            step = self._plan_decode(decoding)
        if step:
            self._just_prefilled = bool(step.rows)
            self._in_flight += 1
            for sequence in step.sequences:
                sequence.launched += 1
            for sequence in step.searches:
                plan = sequence.request.search
                assert plan
                sequence.launched = len(plan.beams) if sequence.launched == plan.last_step else sequence.launched + 1
        return step

    def land(self, step: Step, tokens: Sequence[int], logprobs: Sequence[Logprobs | None]) -> list[Event]:
        """Takes what was drawn for each row."""
        self._in_flight -= 1
        drawn = zip(tokens, logprobs, strict=True)
        results = [list(islice(drawn, 1 + len(draft))) for draft in step.drafts] or [[each] for each in drawn]
        if step.drafts:
            results = self._verified(step, results)
        events = []
        for sequence, own in zip(step.sequences, results, strict=True):
            for at, (token, reported) in enumerate(() if sequence.ranking else own):
                if at and sequence.ended:
                    break
                if at:
                    sequence.launched += 1
                    self._accepted[at - 1] += 1
                if token == NOT_FINITE:
                    events += self._fail(sequence)
                elif not sequence.ended:
                    events.append(self._append(sequence, token, reported, same_step=at > 0))
        for sequence, depths in step.candidates.items():
            events += self._rank(sequence, depths)
        return events

    def statistics(self) -> Statistics:
        return Statistics(
            running=len(self._running),
            waiting=len(self._waiting),
            batch_limit=self._limit.rows,
            pages=self._pool.pages,
            pages_used=self._pool.used,
            pages_cached=self._pool.cached,
            prompt_tokens=self._prompt_tokens,
            cached_prompt_tokens=self._cached_tokens,
            generated_tokens=self._generated,
            prefill_chunks=self._chunks,
            non_finite=self._non_finite,
            preemptions=self._preemptions,
            drafts=self._drafts,
            draft_tokens=self._draft_tokens,
            accepted_tokens=tuple(self._accepted),
        )

    def _sequence(
        self, request: CheckedRequest, shares_pages: bool, tokens: Sequence[int] = (), node: int = 0
    ) -> SequenceState:
        context = [*request.prompt, *tokens]
        sequence = SequenceState(request, shares_pages, context, launched=len(tokens), tokens=list(tokens), node=node)
        if request.search:
            sequence.ranking = Ranking(request.search.beam, request.max_tokens, request.end_tokens, bool(request.tree))
        self._sequences[request.id] = sequence
        return sequence

    def _can_decode(self, sequence: SequenceState) -> bool:
        outgrown = sequence.first_length <= self._short_context < sequence.length
        return (
            sequence.prefilled == len(sequence.context)
            and sequence.launched < sequence.request.max_tokens
            and not outgrown
        )

    def _plan_decode(self, decoding: list[SequenceState]) -> Step | None:
        while not self._can_grow(decoding):
            if self._in_flight:
                return None
            self._preemptions += 1
            self._restart(youngest := self._running[-1], youngest.shares_pages)
            decoding = [sequence for sequence in decoding if sequence is not youngest]
        for sequence in decoding:
            self._grow(sequence, sequence.length)
        if not (speculation := self._speculation) or any(sequence.ranking for sequence in decoding):
            return _decode_step(decoding)
        if self._in_flight and speculation.tokens and len(decoding) < speculation.sizes[-1]:
            return None
        waited, self._waited = self._waited, False
        # With a step in flight these drafts are a token behind, and only tell whether to wait for it.
        if not (drafts := speculation.drafts(decoding, [self._draft_room(it, len(decoding)) for it in decoding])):
            speculation.note_plain_step(decoding, waited)
            return Step(decoding)
        if self._in_flight:
            self._waited = True
            return None
        for sequence, draft in zip(decoding, drafts, strict=True):
            self._grow(sequence, sequence.length + len(draft))
            self._drafts += bool(draft)
            self._draft_tokens += len(draft)
        self._verifying = True
        return Step(decoding, drafts=drafts)

    def _verified(self, step: Step, results: Sequence[list[_Drawn]]) -> list[list[_Drawn]]:
        """A drafted token's row counts if all rows before it drew what the draft has."""
        assert self._speculation
        self._verifying = False
        kept = [
            next((at for at, token in enumerate(draft) if token != own[at][0]), len(draft))
            for draft, own in zip(step.drafts, results, strict=True)
        ]
        self._speculation.note_round(step.sequences, list(map(len, step.drafts)), kept, alone=not self._in_flight)
        for sequence, draft, count in zip(step.sequences, step.drafts, kept, strict=True):
            if draft and self._speculation.uses_model(sequence) and not sequence.ended:
                first = sequence.drafted // self._page_tokens
                sequence.drafted = self._speculation.cached_positions(sequence, len(draft), count)
                self._pool.drafted.update(sequence.pages[first : sequence.drafted // self._page_tokens])
        return [own[: 1 + count] for own, count in zip(results, kept, strict=True)]

    def _draft_room(self, sequence: SequenceState, batch: int) -> int:
        """Nobody is paused for a draft, so it has only the sequence's share of the free pages."""
        held = (len(sequence.pages) + self._pool.free // batch) * self._page_tokens
        short = self._short_context if sequence.length <= self._short_context else held
        return min(held, short, sequence.request.longest) - sequence.length

    def _can_grow(self, decoding: Sequence[SequenceState]) -> bool:
        return sum(self._lacking(sequence, sequence.length) for sequence in decoding) <= self._pool.free

    def _lacking(self, sequence: SequenceState, positions: int) -> int:
        """A beam search takes all its pages at once."""
        if plan := sequence.request.search:
            return plan.pages - len(sequence.pages)
        return max(-(-positions // self._page_tokens) - len(sequence.pages), 0)

    def _grow(self, sequence: SequenceState, positions: int) -> None:
        if count := self._lacking(sequence, positions):
            taken = self._pool.take(count)
            assert taken
            sequence.pages = [*sequence.pages, *taken[0]]

    def _restart(self, sequence: SequenceState, shares_pages: bool, ranking: Ranking | None = None) -> None:
        """It is the next to go through prefill, with the tokens that it has. Its client sees only a pause.

        A beam search begins anew, unless it keeps its `ranking`.
        """
        self._end(sequence)
        again = self._sequence(sequence.request, shares_pages, sequence.tokens, sequence.node)
        if ranking:
            again.ranking, again.launched, again.replayed = ranking, ranking.depth, ranking.depth
        if shares_pages == sequence.shares_pages:  # Its own pages are no reuse of a prefix.
            again.first_admission = sequence.first_admission or sequence.admission
        self._prefixes.name(again)
        self._waiting.appendleft(again)

    def _plan_prompts(self, decoding: list[SequenceState]) -> Step | None:
        """Prefill, or where that is quicker a decode step that takes the prompts as chains of rows."""
        # Only the newest can be part way through its prompt.
        newest = self._running[-1] if self._running else None
        sequence = newest if newest and newest.prefilled < len(newest.context) else self._admit()
        if sequence is None:
            return None
        chain_room = self._chain_room(sequence, decoding)
        rows, room = dict[SequenceState, Row](), min(chain_room or self._chunk_tokens, self._chunk_tokens)
        while sequence:
            start, end = sequence.prefilled, min(sequence.prefilled + room, len(sequence.context))
            rows[sequence] = row = Row(sequence.context[start:end], start, sequence.pages, sequence.first_length - end)
            sequence.prefilled, room = end, room - len(row.tokens)
            if not chain_room:  # Prefill stores all its keys before it reads any, so a later row may share these pages.
                self._prefixes.publish(sequence, row)
            sequence = self._admit() if room else None
        ended = [sequence for sequence in rows if sequence.prefilled == len(sequence.context)]
        if not chain_room:
            self._chunks += 1
            return Step(ended, list(rows.values()))
        for sequence, row in rows.items():
            self._prefixes.publish(sequence, row)
        beside = decoding if not self._verifying and self._can_grow(decoding) else []
        for sequence in beside:
            self._grow(sequence, sequence.length)
        return _decode_step(beside, ended, list(rows.values()))

    def _chain_room(self, first: SequenceState, decoding: Sequence[SequenceState]) -> int:
        """The rows that prompts get in a decode step, or 0 if they go through prefill. It judges all that may join."""
        if not self._routes or not self._routes.tree_sizes:
            return 0
        prompts = [first, *islice(self._waiting, len(self._free_seats))]
        # A kernel turns each row by its own length, and a long prompt's early positions must turn as long ones.
        if any(sequence.prefilled < self._short_context < sequence.first_length for sequence in prompts):
            return 0
        tokens = sum(len(sequence.context) - sequence.prefilled for sequence in prompts)
        context = max(sequence.length for sequence in (*prompts, *decoding))
        return self._routes.chain_room(tokens, sum(sequence.rows for sequence in decoding), context)

    def _admit(self) -> SequenceState | None:
        if not self._waiting or not self._free_seats:
            return None
        sequence = self._waiting[0]
        request = sequence.request
        longest = max(other.request.longest for other in (sequence, *self._running))
        if not self._limit.allows(len(self._running) + 1, longest):
            return None
        if not rows_fit([other.request for other in (sequence, *self._running)], self._routes):
            return None
        # The prompt's last token is always computed: its logits are not cached.
        reusable = sequence.keys[: (len(sequence.context) - 1) // self._page_tokens]
        # Everyone keeps room for a page of new tokens, or the newcomer would be paused as soon as it was prefilled.
        own = self._lacking(sequence, min(len(sequence.context) + self._page_tokens, request.longest))
        own -= (count := self._lacking(sequence, len(sequence.context)))
        spare = own + sum(self._lacking(other, other.request.longest) > 0 for other in self._running)
        if (taken := self._pool.take(count, reusable, spare)) is None:
            return None
        sequence.pages, found = taken
        sequence.prefilled = found * self._page_tokens
        sequence.drafted = self._page_tokens * len(list(takewhile(self._pool.drafted.__contains__, sequence.pages)))
        sequence.seat = self._free_seats.pop()
        sequence.admission = Admission(time.perf_counter() - request.submitted, sequence.prefilled)
        self._running.append(self._waiting.popleft())
        return sequence

    def _append(self, sequence: SequenceState, token: int, logprobs: Logprobs | None, same_step: bool) -> Event:
        request = sequence.request
        admission = None if sequence.tokens else self._count_prompt(sequence)
        self._generated += 1
        sequence.tokens.append(token)
        is_end = complete = token in request.end_tokens
        if request.tree:
            sequence.node = request.tree.child(sequence.node, token)
            complete |= request.tree.is_leaf(sequence.node)
        reason: FinishReason | None = (
            "stop" if complete else "length" if len(sequence.tokens) == request.max_tokens else None
        )
        if reason:
            self._end(sequence)
            self._prefixes.note_conversation(sequence)
        elif len(request.prompt) + len(sequence.tokens) == self._short_context + 1:
            self._restart(sequence, sequence.shares_pages)
        return Event(request.id, token, reason, is_end, logprobs, admission, same_step=same_step)

    def _rank(self, sequence: SequenceState, depths: Sequence[Sequence[Candidate]]) -> list[Event]:
        request, ranking = sequence.request, sequence.ranking
        assert ranking
        if not ranking.add(depths):
            return self._fail(sequence)
        if sequence.ended:
            return []
        if not ranking.is_complete:
            if len(request.prompt) + ranking.depth == self._short_context + 1:
                self._restart(sequence, sequence.shares_pages, ranking)
            return []
        self._end(sequence)
        self._generated += sum(len(each.token_ids) + (each.end_token is not None) for each in ranking.best)
        reason, admission = ranking.best[0].finish_reason, self._count_prompt(sequence)
        return [Event(request.id, None, reason, admission=admission, ranked=tuple(ranking.best), steps=ranking.steps)]

    def _count_prompt(self, sequence: SequenceState) -> Admission:
        admission = sequence.first_admission or sequence.admission
        assert admission
        self._prompt_tokens += len(sequence.request.prompt)
        self._cached_tokens += admission.cached_tokens
        return admission

    def _fail(self, sequence: SequenceState) -> list[Event]:
        generated = sequence.ranking.depth if sequence.ranking else len(sequence.tokens)
        in_prefill = len(sequence.request.prompt) + generated == sequence.first_length
        if in_prefill:  # Even if it has been cancelled: others must not inherit what may be NaN.
            self._pool.withdraw(sequence.pages)
        if sequence.ended:
            return []
        if in_prefill and sequence.admission and sequence.admission.cached_tokens:
            # The fault may lie in pages that another request had only begun to fill.
            self._restart(sequence, shares_pages=False)
            return []
        self._end(sequence)
        self._non_finite += 1
        return [Event(sequence.request.id, None, "error", error=_NOT_FINITE.format(generated + 1))]

    def _end(self, sequence: SequenceState) -> None:
        sequence.ended = True
        del self._sequences[sequence.request.id]
        if sequence.admission is None:
            return self._waiting.remove(sequence)
        self._prefixes.publish_reply(sequence)
        self._running.remove(sequence)
        self._free_seats.append(sequence.seat)
        self._pool.release(sequence.pages)


def _decode_step(
    decoding: Sequence[SequenceState], starting: Sequence[SequenceState] = (), chains: Sequence[Row] = ()
) -> Step:
    ordinary = [sequence for sequence in decoding if not sequence.ranking]
    return Step([*ordinary, *starting], chains=chains, searches=[sequence for sequence in decoding if sequence.ranking])
