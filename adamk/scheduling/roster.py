"""The sequences that wait and those that run, with their seats and pages."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import takewhile

from adamk.scheduling.beam_ranking import Ranking
from adamk.scheduling.events import Admission
from adamk.scheduling.limits import BatchLimit, rows_fit
from adamk.scheduling.memory.pages import PagePool
from adamk.scheduling.memory.prefixes import Prefixes
from adamk.scheduling.memory.snapshots import Snapshots
from adamk.scheduling.memory.windows import Windows
from adamk.scheduling.routes import Routes
from adamk.scheduling.sequences import CheckedRequest, SequenceState


class Roster:
    """First come, first served."""

    def __init__(
        self,
        pool: PagePool,
        page_tokens: int,
        limit: BatchLimit,
        short_context: int,
        routes: Routes | None,
        snapshots: Snapshots | None = None,
        windows: Windows | None = None,
    ) -> None:
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        """The oldest first."""
        self.free_seats = list(reversed(range(limit.rows)))
        self.grammars = 0
        """How many of the sequences have one."""
        self.prefixes = Prefixes(pool, page_tokens, short_context, snapshots, windows)
        self._windows = windows
        self.cache_tokens = pool.pages * page_tokens
        self._pool = pool
        self._page_tokens = page_tokens
        self.limit = limit
        self._routes = routes
        self._sequences: dict[str, SequenceState] = {}

    def add(self, request: CheckedRequest, shares_pages: bool) -> None:
        self.waiting.append(sequence := self._sequence(request, shares_pages))
        self.prefixes.name(sequence)

    def find(self, request: str) -> SequenceState | None:
        return self._sequences.get(request)

    def admit(self) -> SequenceState | None:
        """The first that waits, if it can have a seat and its pages, and the SLO allows it."""
        if not self.waiting or not self.free_seats:
            return None
        sequence = self.waiting[0]
        request = sequence.request
        longest = max(other.request.longest for other in (sequence, *self.running))
        if not self.limit.allows(len(self.running) + 1, longest):
            return None
        if not rows_fit([other.request for other in (sequence, *self.running)], self._routes):
            return None
        if self._windows and not self._windows.admits(request):
            return None
        # Everyone keeps room for a page of new tokens, or the newcomer would be paused as soon as it was prefilled.
        own = self._lacking(sequence, min(len(sequence.context) + self._page_tokens, request.longest))
        own -= (count := self._lacking(sequence, len(sequence.context)))
        spare = own + sum(self._lacking(other, other.request.longest) > 0 for other in self.running)
        if (taken := self._pool.take(count, self.prefixes.reusable(sequence), spare)) is None:
            return None
        sequence.pages, found = taken
        sequence.prefilled = found * self._page_tokens
        self.prefixes.resume(sequence)
        sequence.drafted = self._page_tokens * len(list(takewhile(self._pool.drafted.__contains__, sequence.pages)))
        sequence.seat = self.free_seats.pop()
        sequence.admission = Admission(time.perf_counter() - request.submitted, sequence.prefilled)
        self.running.append(self.waiting.popleft())
        return sequence

    def can_grow(self, decoding: Sequence[SequenceState]) -> bool:
        return sum(self._lacking(sequence, sequence.reach) for sequence in decoding) <= self._pool.free

    def _lacking(self, sequence: SequenceState, positions: int) -> int:
        """A beam search takes all its pages at once."""
        if plan := sequence.request.search:
            return plan.pages - len(sequence.pages)
        return max(-(-positions // self._page_tokens) - len(sequence.pages), 0)

    def grow(self, sequence: SequenceState, positions: int) -> None:
        if count := self._lacking(sequence, positions):
            taken = self._pool.take(count)
            assert taken
            sequence.pages = [*sequence.pages, *taken[0]]
            if self._windows:
                self._windows.grow(sequence)

    def restart(self, sequence: SequenceState, shares_pages: bool, ranking: Ranking | None = None) -> None:
        """It is the next to go through prefill, with the tokens that it has. Its client sees only a pause.

        A beam search begins anew, unless it keeps its `ranking`.
        """
        self.end(sequence)
        again = self._sequence(sequence.request, shares_pages, sequence.tokens, sequence.node)
        if ranking:
            again.ranking, again.launched, again.replayed = ranking, ranking.depth, ranking.depth
        if shares_pages == sequence.shares_pages:  # Its own pages are no reuse of a prefix.
            again.first_admission = sequence.first_admission or sequence.admission
        self.prefixes.name(again)
        self.waiting.appendleft(again)

    def end(self, sequence: SequenceState) -> None:
        sequence.ended = True
        del self._sequences[sequence.request.id]
        self.grammars -= sequence.request.matcher is not None
        if sequence.admission is None:
            return self.waiting.remove(sequence)
        self.prefixes.publish_reply(sequence)
        self.running.remove(sequence)
        self.free_seats.append(sequence.seat)
        self._pool.release(sequence.pages)
        if self._windows:
            self._windows.end(sequence)

    def _sequence(
        self, request: CheckedRequest, shares_pages: bool, tokens: Sequence[int] = (), node: int = 0
    ) -> SequenceState:
        context = [*request.prompt, *tokens]
        sequence = SequenceState(request, shares_pages, context, launched=len(tokens), tokens=list(tokens), node=node)
        if request.search:
            sequence.ranking = Ranking(request.search.beam, request.max_tokens, request.end_tokens, bool(request.tree))
        self._sequences[request.id] = sequence
        self.grammars += request.matcher is not None
        return sequence
