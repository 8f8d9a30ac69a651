"""The pages of the layers that have a sliding window. A sequence gives each back once its window has left it.

Those layers have a pool of their own, and a sequence has a second table for it. A sequence *claims* the most that it
can hold while it decodes, so it is never paused for these pages. A pass of prefill borrows what nobody has claimed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from adamk.scheduling.memory.pages import PagePool
from adamk.scheduling.memory.window_size import GONE, STEPS_IN_FLIGHT, WindowSize
from adamk.scheduling.sequences import CheckedRequest, SequenceState


@dataclass
class _Holding:
    claim: int
    """Without a search's lanes."""
    first: int
    """The place in its table of the first page that it still has."""
    marks: Sequence[int]
    """Later prompts are likeliest to go on after so many pages."""


class Windows:
    def __init__(self, size: WindowSize, pages: int) -> None:
        self.size, self.pool = size, PagePool(pages)
        self.pool.take(1)  # That is `GONE`.
        self._unclaimed = self.pool.free
        self._holdings: dict[SequenceState, _Holding] = {}
        self._borrowed: dict[SequenceState, int] = {}
        """By the rows of the pass that is being planned."""

    def reach(self, keys: Sequence[bytes]) -> int:
        """The most of these pages after which the window's are still cached."""
        pages = len(keys)
        for index in reversed(range(pages)):
            if index < pages - self.size.behind:
                break
            if not self.pool.find([keys[index]]):
                pages = index
        return pages

    def admits(self, request: CheckedRequest) -> bool:
        return self._claim(request) + self._lane_pages(request) <= self._unclaimed

    def admit(self, sequence: SequenceState) -> None:
        """Call once `prefilled` counts the pages that it has found, within `reach`."""
        found, request = sequence.prefilled // self.size.page_tokens, sequence.request
        first = max(found - self.size.behind, 0)
        marks = found, sequence.shared, (len(sequence.context) - 1) // self.size.page_tokens
        self._holdings[sequence] = holding = _Holding(self._claim(request), first, marks)
        self._unclaimed -= holding.claim + self._lane_pages(request)
        sequence.window_pages = [GONE] * first + self._take(found - first, sequence.keys[first:found])

    def make_room(self, sequence: SequenceState, most: int) -> int:
        """For the next row of its context, of up to `most` tokens. Gives how many that may have: one at least."""
        holding, search, page_tokens = self._holdings[sequence], sequence.request.search, self.size.page_tokens
        reach = (holding.first + holding.claim + self._unclaimed) * page_tokens
        end = min(sequence.prefilled + most, len(sequence.context), reach)
        pages = -(-end // page_tokens)
        self._borrowed[sequence] = max(pages - holding.first - holding.claim, 0)
        self._unclaimed -= self._borrowed[sequence]
        self._extend(sequence, min(pages, search.shared_pages) if search else pages)
        if search and (pages > search.shared_pages or end == len(sequence.context)):
            self._add_lanes(sequence)
        return end - sequence.prefilled

    def end_pass(self) -> None:
        """Call once all its rows are planned. The device runs it before anything that gets their pages."""
        for sequence in self._borrowed:
            self._slide(sequence, sequence.prefilled)
        self._unclaimed += sum(self._borrowed.values())
        self._borrowed.clear()

    def grow(self, sequence: SequenceState) -> None:
        """Call as it takes more pages to decode. It keeps the window of its last token that has surely come back."""
        self._slide(sequence, sequence.length - 1 - STEPS_IN_FLIGHT)
        self._extend(sequence, len(sequence.pages))

    def publish(self, sequence: SequenceState, start: int, stop: int) -> None:
        """Those pages of its table, as far as it has them."""
        held = slice(max(start, self._holdings[sequence].first), stop)
        self.pool.publish(sequence.window_pages[held], sequence.keys[held])

    def withdraw(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self.pool.withdraw(self.pool.find([key]))

    def end(self, sequence: SequenceState) -> None:
        holding = self._holdings.pop(sequence)
        self._unclaimed += holding.claim + self._lane_pages(sequence.request)
        self.pool.release(list(dict.fromkeys(sequence.window_pages[holding.first :])))

    def _claim(self, request: CheckedRequest) -> int:
        return self.size.claim(len(request.prompt) if request.search else request.longest)

    def _lane_pages(self, request: CheckedRequest) -> int:
        return request.search.window_lane_pages(self.size) if request.search else 0

    def _add_lanes(self, sequence: SequenceState) -> None:
        """Each is a ring. All beams have one length, so a page leaves all their windows at once."""
        search = sequence.request.search
        assert search
        if len(sequence.window_pages) < search.pages:
            taken = self._take(self._lane_pages(sequence.request))
            rings = (taken[lane :: search.lanes] for lane in range(search.lanes))
            lanes = (ring[page % len(ring)] for ring in rings for page in range(search.lane_pages))
            sequence.window_pages = [*sequence.window_pages, *lanes]

    def _extend(self, sequence: SequenceState, pages: int) -> None:
        if (count := pages - len(sequence.window_pages)) > 0:
            sequence.window_pages = [*sequence.window_pages, *self._take(count)]

    def _slide(self, sequence: SequenceState, position: int) -> None:
        """Gives back the pages that no token sees from that position's page on."""
        holding, behind = self._holdings[sequence], self.size.behind
        if (first := position // self.size.page_tokens - behind) <= holding.first:
            return
        for index in range(holding.first, first):
            # A chat's next turn may part from this prompt a few tokens before its end, hence one more page.
            is_marked = any(mark - behind - 1 <= index < mark for mark in holding.marks)
            self.pool.release([sequence.window_pages[index]], first_to_go=not is_marked)
        sequence.window_pages, holding.first = [GONE] * first + list(sequence.window_pages[first:]), first

    def _take(self, count: int, keys: Sequence[bytes] = ()) -> list[int]:
        taken = self.pool.take(count, keys)
        assert taken and taken[1] == len(keys)
        return taken[0]
