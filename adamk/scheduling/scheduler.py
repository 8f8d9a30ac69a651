"""Decides what the device does next, and turns what comes back into events. It touches no tensor.

A step is planned before the last has come back. So a request that has just ended may be in one more step: its token
there is dropped, and its pages can go to another at once, because the device runs steps in order. Likewise a draft
model's next round is planned before the last has said how many tokens it kept, with pages for all of them. Pausing and
the drafts that the host guesses wait for the device, as both need a sequence's newest token. Tokens that a grammar
forces need no wait where they are the only drafts.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from math import isfinite

from adamk.artifact.kernel import NOT_FINITE
from adamk.scheduling.beam_ranking import Candidate
from adamk.scheduling.events import Admission, Event, FinishReason, Logprobs, Statistics
from adamk.scheduling.limits import BatchLimit
from adamk.scheduling.memory.pages import PagePool
from adamk.scheduling.memory.snapshots import Snapshots
from adamk.scheduling.memory.windows import Windows
from adamk.scheduling.pacing import Pacer
from adamk.scheduling.prediction.forecast import Late, accepted
from adamk.scheduling.roster import Roster
from adamk.scheduling.routes import Routes
from adamk.scheduling.rows import SCORED_TOKENS, Row
from adamk.scheduling.sequences import CheckedRequest, SequenceState
from adamk.scheduling.speculation import Speculation
from adamk.scheduling.steps import Step

_NOT_FINITE = (
    "The logits for new token {} are not finite. Either the weights hold NaN or infinity, or a value overflowed: "
    "fp16 ends at 65,504, so build such a model with model.dtype=bf16."
)
_GRAMMAR_FAILED = "The grammar failed at new token {}: {}"
_REUSE_MEMORY = 64
"""If none of so many prompts had a cached prefix, the next is taken to have none."""
_Drawn = tuple[int, Logprobs | None]


@dataclass(frozen=True)
class Recurrence:
    """What a model with recurrent state allows."""

    chain_rows: int
    """As in `Graph`."""
    snapshots: int = 0


class Scheduler:
    """Sequences take pages as they grow, and the youngest gives way when they run out."""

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
        pacer: Pacer | None = None,
        recurrence: Recurrence | None = None,
        windows: Windows | None = None,
    ) -> None:
        """A sequence that outgrows `short_context` goes through prefill again, as `Graph.short_context` asks.

        Without `routes`, every prompt goes through prefill. Without a `pacer`, it does so at once, in whole chunks.
        """
        self._pool = pool
        self._short_context = short_context or sys.maxsize
        snapshots = Snapshots(recurrence.snapshots) if recurrence else None
        self._roster = Roster(pool, page_tokens, limit, self._short_context, routes, snapshots, windows)
        self._lead = windows.size.lead if windows else sys.maxsize
        self._recurrence = recurrence
        self._page_tokens = page_tokens
        self._limit = limit
        self._chunk_tokens = chunk_tokens
        self._reuse = reuse
        self._speculation = speculation
        self._routes = routes
        self._pacer = pacer
        self._just_prefilled = self._waited = False
        self._since_reuse = _REUSE_MEMORY
        self._in_flight = self._preemptions = self._drafts = self._draft_tokens = 0
        self._accepted = [0] * (speculation.sizes[-1] - 1 if speculation else 0)
        self._prompt_tokens = self._cached_tokens = self._generated = self._chunks = self._non_finite = 0

    def add(self, request: CheckedRequest) -> None:
        self._roster.add(request, self._reuse)

    def accepted(self, request: CheckedRequest, unread: Sequence[CheckedRequest] = ()) -> CheckedRequest | Late:
        """What to add, unless it would miss the SLO. Any thread may ask. `unread` are accepted, and yet to be added."""
        if not self._pacer or not self._pacer.ttft_ms:
            return request
        finds_prefixes = self._since_reuse < _REUSE_MEMORY
        return accepted(self._roster, self._pacer, request, unread, self._reuse, finds_prefixes)

    def cancel(self, name: str) -> list[Event]:
        if (sequence := self._roster.find(name)) is None:
            return []
        self._roster.end(sequence)
        return [Event(name, None, "cancelled")]

    def plan(self) -> Step | None:
        """The caller must launch what this gives. Prefill and decode take turns while both have work."""
        decoding = [sequence for sequence in self._roster.running if self._can_decode(sequence)]
        step = None if decoding and self._just_prefilled else self._plan_prompts(decoding)
        if step is None and decoding and not self._awaits_round(decoding):
            step = self._plan_decode(decoding)
        if step:
            if step.rows or step.chains:
                self._roster.prefixes.end_pass()
            self._just_prefilled = bool(step.rows)
            self._in_flight += 1
            for sequence in step.sequences:
                sequence.launched += 1
            for sequence in step.searches:
                plan = sequence.request.search
                assert plan
                sequence.launched = len(plan.beams) if sequence.launched == plan.last_step else sequence.launched + 1
            if self._pacer:
                self._pacer.launch(step)
        return step

    def needs_masks(self, step: Step) -> bool:
        return self._roster.grammars > 0 and any(sequence.request.matcher for sequence in step.sequences)

    def land(self, step: Step, tokens: Sequence[int], logprobs: Sequence[Logprobs | None]) -> list[Event]:
        """Takes what was drawn for each row."""
        self._in_flight -= 1
        if self._pacer:
            self._pacer.land()
        drawn = zip(tokens, logprobs, strict=True)
        results = [list(islice(drawn, 1 + len(draft))) for draft in step.drafts] or [[each] for each in drawn]
        alone = not (self._in_flight and self._just_prefilled)
        if step.drafts:
            self._note_round(step, alone)
            results = [own[: 1 + count] for own, count in zip(results, step.kept, strict=True)]
        elif self._speculation:
            plain = alone and not (step.rows or step.chains or step.searches)
            self._speculation.note_landing(step.sequences if plain else ())
        events = []
        if scoring := step.scoring:
            scoring.prompt_logprobs += step.prompt_logprobs
            if not all(isfinite(each.chosen) for each in step.prompt_logprobs):
                events += self._fail(scoring)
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
            running=len(self._roster.running),
            waiting=len(self._roster.waiting),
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

    def _can_decode(self, sequence: SequenceState) -> bool:
        outgrown = sequence.first_length <= self._short_context < sequence.length
        return (
            sequence.prefilled == len(sequence.context)
            and sequence.launched < sequence.request.max_tokens
            and not outgrown
        )

    def _awaits_round(self, decoding: Sequence[SequenceState]) -> bool:
        """Whether the next step depends on what a round in flight keeps, in a way that the device cannot see to."""
        if not (ahead := _ahead(decoding)):
            return False
        assert self._speculation
        least_room = min(self._room(sequence, len(decoding)) for sequence in ahead)
        wanted = self._speculation.longest_draft if self._speculation.guesses else 1
        return self._speculation.needs_text(decoding) or least_room < wanted

    def _plan_decode(self, decoding: list[SequenceState]) -> Step | None:
        while not self._roster.can_grow(decoding):
            if self._in_flight:
                return None
            self._preemptions += 1
            self._roster.restart(youngest := self._roster.running[-1], youngest.shares_pages)
            decoding = [sequence for sequence in decoding if sequence is not youngest]
        for sequence in decoding:
            self._roster.grow(sequence, sequence.reach)
        speculation = self._speculation
        if speculation and not self._in_flight:
            speculation.start_clock()
        if not (speculation and (speculation.guesses or self._roster.grammars)) or any(it.ranking for it in decoding):
            return _decode_step(decoding)
        if self._roster.grammars and len(decoding) < speculation.sizes[-1]:
            for sequence in decoding:
                if matcher := sequence.request.matcher:  # It has not seen the tokens that are in flight.
                    sequence.forced = matcher.forced()[sequence.reach - sequence.landed_length :]
        must_wait = self._in_flight > 0 and speculation.needs_text(decoding)
        if must_wait and speculation.tokens and len(decoding) < speculation.sizes[-1]:
            return None
        waited, self._waited = self._waited, False
        most = self._recurrence.chain_rows - 1 if self._recurrence else sys.maxsize
        # If it must wait, these drafts are a token behind, and only tell whether that pays.
        if not (drafts := speculation.drafts(decoding, [min(self._room(it, len(decoding)), most) for it in decoding])):
            speculation.note_plain_step(decoding, waited)
            return _decode_step(decoding)
        if must_wait:
            self._waited = True
            return None
        step = Step(decoding, drafts=drafts, ahead=_ahead(decoding))
        for sequence, draft in zip(decoding, drafts, strict=True):
            sequence.unverified += len(draft)
            self._roster.grow(sequence, sequence.reach)
        return step

    def _note_round(self, step: Step, alone: bool) -> None:
        """Call before its sequences take their tokens."""
        assert self._speculation
        counts = list(map(len, step.drafts))
        self._speculation.note_round(step.sequences, counts, step.kept, alone)
        for sequence, count, kept in zip(step.sequences, counts, step.kept, strict=True):
            sequence.unverified -= count
            if not count or sequence.ended:
                continue
            self._drafts += 1
            self._draft_tokens += count
            if self._speculation.uses_model(sequence):
                first = sequence.drafted // self._page_tokens
                sequence.drafted = self._speculation.cached_positions(sequence, count, kept)
                self._pool.drafted.update(sequence.pages[first : sequence.drafted // self._page_tokens])

    def _room(self, sequence: SequenceState, batch: int) -> int:
        """For a draft. Nobody is paused for one, so it has only the sequence's share of the free pages."""
        held = (len(sequence.pages) + self._pool.free // batch) * self._page_tokens
        short = self._short_context if sequence.length <= self._short_context else held
        return min(held, short, sequence.request.longest, sequence.length + self._lead) - sequence.reach

    def _plan_prompts(self, decoding: list[SequenceState]) -> Step | None:
        """Prefill, or where that is quicker a decode step that takes the prompts as chains of rows."""
        # Only the newest can be part way through its prompt.
        newest = self._roster.running[-1] if self._roster.running else None
        sequence = newest if newest and newest.prefilled < len(newest.context) else self._roster.admit()
        if sequence is None:
            return None
        chain_room = 0 if sequence.scores_prompt else self._chain_room(sequence, decoding)
        room = min(SCORED_TOKENS if sequence.scores_prompt else chain_room or self._chunk_tokens, self._chunk_tokens)
        if not (room := self._paced_room(sequence, decoding, room, bool(chain_room))):
            return None
        if sequence.scores_prompt:
            row = self._roster.prefixes.next_row(sequence, room)
            self._roster.prefixes.publish(sequence, row)
            self._chunks += 1
            return Step([] if row.following else [sequence], [row], scoring=sequence)
        rows = dict[SequenceState, Row]()
        while sequence and not sequence.scores_prompt:
            rows[sequence] = row = self._roster.prefixes.next_row(sequence, room)
            room -= len(row.tokens)
            if not chain_room:  # Prefill stores all its keys before it reads any, so a later row may share these pages.
                self._roster.prefixes.publish(sequence, row)
            sequence = self._roster.admit() if room and sequence.prefilled == len(sequence.context) else None
        ended = [sequence for sequence in rows if sequence.prefilled == len(sequence.context)]
        if not chain_room:
            self._chunks += 1
            return Step(ended, list(rows.values()))
        for sequence, row in rows.items():
            self._roster.prefixes.publish(sequence, row)
        beside = decoding if not self._awaits_round(decoding) and self._roster.can_grow(decoding) else []
        for sequence in beside:
            self._roster.grow(sequence, sequence.reach)
        return _decode_step(beside, ended, list(rows.values()))

    def _paced_room(self, first: SequenceState, decoding: Sequence[SequenceState], room: int, chained: bool) -> int:
        """How much of that room for prompts the next step may use. With 0, decoding goes first."""
        if not (pacer := self._pacer):
            return room
        roster = self._roster
        joining = [first, *islice(roster.waiting, len(roster.free_seats))]
        prompts = [pacer.prompt(it, roster.prefixes.first_to_compute(it)) for it in joining]
        added = min(room, sum(it.end - it.start for it in prompts)) if chained else len(joining)
        pace = pacer.pace(sum(it.rows for it in decoding) + added, roster.limit.rows, [*decoding, *joining])
        slack_ms = pacer.slack_ms(decoding, pace) if decoding else None
        if chained:
            return room if slack_ms is None or slack_ms >= 0 else 0
        return pacer.after_awaited(prompts, min(room, pacer.room(prompts, slack_ms, pace.step_ms)))

    def _chain_room(self, first: SequenceState, decoding: Sequence[SequenceState]) -> int:
        """The rows that prompts get in a decode step, or 0 if they go through prefill. It judges all that may join."""
        if not self._routes or not self._routes.tree_sizes or self._recurrence:
            return 0
        prompts = [first, *islice(self._roster.waiting, len(self._roster.free_seats))]
        # A kernel turns each row by its own length, and a long prompt's early positions must turn as long ones.
        if any(sequence.prefilled < self._short_context < sequence.first_length for sequence in prompts):
            return 0
        cached = sum(map(self._roster.prefixes.first_to_compute, prompts))
        tokens = sum(len(sequence.context) for sequence in prompts) - cached
        context = max(sequence.length for sequence in (*prompts, *decoding))
        beside = sum(sequence.rows for sequence in decoding)
        return self._routes.chain_room(tokens, beside, context, len(prompts), cached)

    def _append(self, sequence: SequenceState, token: int, logprobs: Logprobs | None, same_step: bool) -> Event:
        request = sequence.request
        if matcher := request.matcher:
            matcher.advance(token)
            if matcher.error:
                self._roster.end(sequence)
                error = _GRAMMAR_FAILED.format(len(sequence.tokens) + 1, matcher.error)
                return Event(request.id, None, "error", error=error)
        admission = None if sequence.tokens else self._count_prompt(sequence)
        scores = () if sequence.tokens else tuple(sequence.prompt_logprobs)
        self._generated += 1
        sequence.tokens.append(token)
        is_end = complete = token in request.end_tokens
        if request.tree:
            sequence.node = request.tree.child(sequence.node, token)
            complete |= request.tree.is_leaf(sequence.node)
        elif matcher:
            complete |= matcher.is_complete
        reason: FinishReason | None = (
            "stop" if complete else "length" if len(sequence.tokens) == request.max_tokens else None
        )
        if reason:
            self._roster.end(sequence)
            self._roster.prefixes.note_conversation(sequence)
            if self._pacer and request.end_tokens:
                self._pacer.replies.note(len(sequence.tokens), complete)
        elif len(request.prompt) + len(sequence.tokens) == self._short_context + 1:
            self._roster.restart(sequence, sequence.shares_pages)
        return Event(
            request.id, token, reason, is_end, logprobs, admission, same_step=same_step, prompt_logprobs=scores
        )

    def _rank(self, sequence: SequenceState, depths: Sequence[Sequence[Candidate]]) -> list[Event]:
        request, ranking = sequence.request, sequence.ranking
        assert ranking
        if not ranking.add(depths):
            return self._fail(sequence)
        if sequence.ended:
            return []
        if not ranking.is_complete:
            if len(request.prompt) + ranking.depth == self._short_context + 1:
                self._roster.restart(sequence, sequence.shares_pages, ranking)
            return []
        self._roster.end(sequence)
        self._generated += sum(len(each.token_ids) + (each.end_token is not None) for each in ranking.best)
        reason, admission = ranking.best[0].finish_reason, self._count_prompt(sequence)
        return [Event(request.id, None, reason, admission=admission, ranked=tuple(ranking.best), steps=ranking.steps)]

    def _count_prompt(self, sequence: SequenceState) -> Admission:
        admission = sequence.first_admission or sequence.admission
        assert admission
        self._prompt_tokens += len(sequence.request.prompt)
        self._cached_tokens += admission.cached_tokens
        self._since_reuse = 0 if admission.cached_tokens else self._since_reuse + 1
        return admission

    def _fail(self, sequence: SequenceState) -> list[Event]:
        generated = sequence.ranking.depth if sequence.ranking else len(sequence.tokens)
        in_prefill = len(sequence.request.prompt) + generated == sequence.first_length
        if in_prefill:  # Even if it has been cancelled: others must not inherit what may be NaN.
            self._roster.prefixes.withdraw(sequence)
        if sequence.ended:
            return []
        if in_prefill and sequence.admission and sequence.admission.cached_tokens:
            # The fault may lie in pages that another request had only begun to fill.
            self._roster.restart(sequence, shares_pages=False)
            return []
        self._roster.end(sequence)
        self._non_finite += 1
        return [Event(sequence.request.id, None, "error", error=_NOT_FINITE.format(generated + 1))]


def _decode_step(
    decoding: Sequence[SequenceState], starting: Sequence[SequenceState] = (), chains: Sequence[Row] = ()
) -> Step:
    ordinary = [sequence for sequence in decoding if not sequence.ranking]
    searches = [sequence for sequence in decoding if sequence.ranking]
    return Step([*ordinary, *starting], ahead=_ahead(decoding), chains=chains, searches=searches)


def _ahead(sequences: Sequence[SequenceState]) -> list[SequenceState]:
    return [sequence for sequence in sequences if sequence.unverified]
