"""Names a sequence's pages, so that later prompts which start alike find them."""

from collections.abc import Sequence
from dataclasses import replace

from adamk.scheduling.memory.pages import Conversations, PagePool, page_keys
from adamk.scheduling.memory.snapshots import Snapshots
from adamk.scheduling.memory.windows import Windows
from adamk.scheduling.rows import Row
from adamk.scheduling.sequences import SequenceState


class Prefixes:
    """A sequence that does not share its pages has no keys, and leaves nothing here."""

    def __init__(
        self,
        pool: PagePool,
        page_tokens: int,
        short_context: int,
        snapshots: Snapshots | None,
        windows: Windows | None = None,
    ) -> None:
        """A model with recurrent state has `snapshots`. Both they and `windows` limit where a prompt may go on."""
        self._snapshots, self._windows = snapshots, windows
        self._limits = [limit for limit in (snapshots, windows) if limit]
        self._pool = pool
        self._page_tokens = page_tokens
        self._short_context = short_context
        self._conversations = Conversations(page_tokens, pool.pages)

    def name(self, sequence: SequenceState) -> None:
        """Gives a new sequence the keys of its context."""
        if not sequence.shares_pages:
            return
        if (scope := sequence.request.conversation_scope) is not None:
            sequence.keys = self._conversations.find(self._scope(sequence, scope), sequence.context)
        sequence.keys = self._keys(sequence, sequence.context)

    def first_to_compute(self, sequence: SequenceState) -> int:
        """The position at which prefill would go on with its context now."""
        if sequence.admission:
            return min(sequence.prefilled, len(sequence.context) - 1)
        return len(self._pool.find(self.reusable(sequence))) * self._page_tokens

    def reusable(self, sequence: SequenceState) -> Sequence[bytes]:
        """The keys of the pages that it may take from others."""
        keys = self._candidates(sequence)
        if self._limits:
            keys = keys[: len(self._pool.find(keys))]
            while (reach := min(limit.reach(keys) for limit in self._limits)) < len(keys):
                keys = keys[:reach]
        return keys

    def resume(self, sequence: SequenceState) -> None:
        """Call once it has its pages, and `prefilled` counts those that it has found."""
        if self._limits:
            sequence.shared = len(self._pool.find(self._candidates(sequence)))
        if self._snapshots and (found := sequence.prefilled // self._page_tokens):
            sequence.resumes = self._snapshots.hold(sequence.keys[found - 1])
        if self._windows:
            self._windows.admit(sequence)

    def next_row(self, sequence: SequenceState, most: int) -> Row:
        """As the sequence's own, with the snapshots that later prompts are likeliest to start from."""
        row = sequence.next_row(self._windows.make_room(sequence, most) if self._windows else most)
        if not self._snapshots:
            return row
        ends = sorted({pages * self._page_tokens for pages in (sequence.shared, len(self._candidates(sequence)))})
        keys = {end: sequence.keys[end // self._page_tokens - 1] for end in ends if row.start < end <= row.end}
        taken = ((end, self._snapshots.take(key)) for end, key in keys.items())
        return replace(row, snapshots=[(end, snapshot) for end, snapshot in taken if snapshot is not None])

    def end_pass(self) -> None:
        """Call once all the rows of a pass are planned."""
        if self._snapshots:
            self._snapshots.publish()
        if self._windows:
            self._windows.end_pass()

    def withdraw(self, sequence: SequenceState) -> None:
        """Nobody finds what it has cached again."""
        self._pool.withdraw(sequence.pages)
        for limit in self._limits:
            limit.withdraw(sequence.keys)

    def publish(self, sequence: SequenceState, row: Row) -> None:
        """The pages that a row of its context completes."""
        whole = slice(row.start // self._page_tokens, row.end // self._page_tokens)
        self._pool.publish(sequence.pages[whole], sequence.keys[whole])
        if self._windows:
            self._windows.publish(sequence, whole.start, whole.stop)

    def publish_reply(self, sequence: SequenceState) -> None:
        """For the next turn of a chat. Recurrent state has no snapshot inside a reply."""
        cached = len(sequence.request.prompt) + len(sequence.tokens) - 1
        if sequence.shares_pages and not self._snapshots and cached // self._page_tokens > len(sequence.keys):
            sequence.keys = self._keys(sequence, [*sequence.request.prompt, *sequence.tokens[:-1]])
            self._pool.publish(sequence.pages, sequence.keys)
            if self._windows:
                self._windows.publish(sequence, 0, len(sequence.keys))

    def note_conversation(self, sequence: SequenceState) -> None:
        """Call once its reply is complete, and published."""
        request, tokens = sequence.request, sequence.tokens
        if sequence.shares_pages and request.conversation_scope is not None:
            # A chat template may end the reply with another token than the model did.
            reply = tokens[:-1] if tokens[-1] in request.end_tokens and tokens[:-1] else tokens
            scope = self._scope(sequence, request.conversation_scope)
            self._conversations.add(scope, [*request.prompt, *reply], sequence.keys)

    def _candidates(self, sequence: SequenceState) -> Sequence[bytes]:
        """The prompt's last token is always computed: its logits are not cached."""
        return () if sequence.scores_prompt else sequence.keys[: (len(sequence.context) - 1) // self._page_tokens]

    def _scope(self, sequence: SequenceState, name: str) -> tuple[str, bool]:
        """The same tokens give other pages in a long sequence."""
        return name, sequence.first_length > self._short_context

    def _keys(self, sequence: SequenceState, tokens: Sequence[int]) -> list[bytes]:
        """Those that the sequence has, and its own for the further whole pages."""
        own = page_keys(tokens, self._page_tokens, self._scope(sequence, sequence.request.cache_scope))
        return [*sequence.keys, *own[len(sequence.keys) :]]
