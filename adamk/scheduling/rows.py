"""The tokens that a pass takes."""

from collections.abc import Sequence
from dataclasses import dataclass

CHUNK_TOKENS = 1024
"""The most in a pass of prefill, unless the operator says otherwise."""
LONG_CHUNK_TOKENS = 4096
"""The same for one long prompt, while nothing decodes."""
SCORED_TOKENS = 128
"""The most in a pass that scores a prompt. Memory holds the logits of so many, however long the prompt is."""


@dataclass(frozen=True)
class Row:
    """The next tokens of one sequence: a prompt, a part of one, or the single token of a decode step."""

    tokens: Sequence[int]
    start: int
    """The position of the first of them. The cache holds the positions before it."""
    pages: Sequence[int]
    """The sequence's pages in order, enough for every position that it is to reach."""
    following: int = 0
    """The prompt's tokens that later passes will bring."""
    value_pages: Sequence[int] | None = None
    """Where another engine keeps the values in other pages than the keys."""
    slots: Sequence[int] = ()
    """In a tree: the positions whose places in the cache hold the row's last tokens, its ancestors and then its own."""
    later_slots: Sequence[int] = ()
    """The same for the later rows of its step that it sees in a bidirectional layer."""
    seat: int | None = None
    """Where its sequence has its recurrent state. By default, that is the row's own number in its pass."""
    resumes: int | None = None
    """A snapshot that has the state at its start, where the seat has not."""
    snapshots: Sequence[tuple[int, int]] = ()
    """Up to two positions, ascending, each with the snapshot that takes the state before it."""
    window_pages: Sequence[int] = ()
    """As `pages`, for the layers that hold only their window, in a cache that has such. By default they go round."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def length(self) -> int:
        """Of the sequence, which decides longrope's frequencies."""
        return self.end + self.following


def buckets_up_to(tokens: int) -> list[int]:
    """Few tokens are bound by reading the weights, so padding them is free. From 512 on, it adds a quarter at most."""
    buckets = [16]
    while (last := buckets[-1]) < tokens:
        buckets.append(last + (last if last < 64 else 64 if last < 256 else max(128, 1 << last.bit_length() - 3)))
    return [*buckets[:-1], tokens]
