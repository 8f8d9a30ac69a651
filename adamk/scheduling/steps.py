"""What the scheduler asks of the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from adamk.scheduling.beam_ranking import Candidate
from adamk.scheduling.events import Logprobs
from adamk.scheduling.rows import Row
from adamk.scheduling.sequences import SequenceState


@dataclass(frozen=True)
class Step:
    """A pass of the model: prefill over `rows`, or without them a decode of each sequence's newest token."""

    sequences: Sequence[SequenceState]
    """Those that get a token. In prefill they own the first rows, and one more row may hold part of a prompt."""
    rows: Sequence[Row] = ()
    drafts: Sequence[list[int]] = ()
    """In a round of speculation: for each sequence, the tokens that follow its newest as further rows.

    A draft model's are `ON_DEVICE`, unless a grammar has needed them on the host.
    """
    kept: list[int] = field(default_factory=list)
    """Once a round has come back: how many of each draft's tokens were right."""
    ahead: Sequence[SequenceState] = ()
    """Those whose last round is still in flight. The device adds what that keeps to their lengths."""
    chains: Sequence[Row] = ()
    """Prompts that a decode step takes in place of prefill. Those that end here are the last of `sequences`."""
    searches: Sequence[SequenceState] = ()
    """The beam searches that a decode step takes further. A search is among `sequences` only as its prompt ends."""
    candidates: dict[SequenceState, list[list[Candidate]]] = field(default_factory=dict)
    """Once the step has come back: each search's, for every depth that was scored."""
    scoring: SequenceState | None = None
    """It owns the only row of prefill, and wants its prompt's log probabilities."""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    """Once the step has come back: those of the prompt's tokens that follow that row's."""

    @property
    def owners(self) -> Sequence[SequenceState]:
        """The sequence of each token that is drawn."""
        if not self.drafts:
            return self.sequences
        return [owner for owner, draft in zip(self.sequences, self.drafts, strict=True) for _ in range(1 + len(draft))]
