"""Decides which drafted tokens a step verifies, if any."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from math import inf

from adamk.graph.heads import DraftHead
from adamk.scheduling.lookup import Lookup
from adamk.scheduling.routes import TreeMs
from adamk.scheduling.sequences import SequenceState

ON_DEVICE = -1
"""Stands for a token that the draft model is yet to draw."""
FIRST_ROWS = 2
"""The tokens that a draft model lacks after a round in which all were kept. Its first step takes that many."""
_LEAST_CHANCE = 0.05
"""A less likely token is not worth its row, even a spare one: in a mixture, each row reads its own experts."""
_LOSS_SHARE, _MOST_CREDIT = 0.015, 10
"""Rounds may lose this share of plain decoding's time. What they have not lost is saved up, to this many steps."""
_MOST_RESERVE = 100
"""What is saved beyond that pays for the stalls of a busy host. It can hold, or lack, this many steps."""
_FIRST_GAIN, _GAIN_SHARE = 0.5, 0.25
"""The steps that a round is taken to gain at first, and how far a round moves that."""
_PREFILL_STEPS, _PREFILL_TOKENS = 4, 200
"""Assumed: a draft model's prefill takes as long as the first many of its steps, and one more for so many tokens."""
_HEAD_TOKENS = 1000
"""Assumed: a draft head caches so many tokens in the time of one of its steps."""
_HOST_MS, _HOST_SHARE, _HOST_RETURN = 0.2, 0.2, 0.005
"""The estimate of the host's time at first, how far a round moves it, and how far a plain step moves it back. Without
the last, one slow spell could end all rounds, and with them all measuring."""
_PACE_SHARE, _WILDEST = 0.1, 1.5
"""How far a plain step's real time moves the estimate of it, and the factor by which one can differ from that."""
_FIRST_STEPS = 4
"""A draft model waits until so many plain steps have been timed, or there might never be one to compare with."""
_HORIZON = 64
"""The tokens over which that prefill must pay."""

StepMs = Callable[[int, int], float]
"""By the rows of a step, and the tokens in the longest."""


@dataclass
class Speculation:
    """Rounds are chosen by what they are expected to give, and stop while they have really lost too much."""

    sizes: Sequence[int]
    """The rows of the kernels that verify drafts, ascending."""
    step_ms: StepMs
    tokens: int | None = None
    """Drafts this many for each sequence, as far as rows and the budget allow, whether or not that pays."""
    budget_ms: float | None = None
    """What the SLO leaves for a step. A sequence without a draft waits for the whole round."""
    draft_ms: StepMs | None = None
    """A draft model's. Without one, drafts are looked up."""
    clock: Callable[[], float] | None = None
    """In seconds. With it, rounds are judged by the time that they really took."""
    head: DraftHead | None = None
    """If the draft model is one."""
    guesses: bool = True
    """Without, only the tokens that a grammar forces are drafted."""
    tree_ms: TreeMs | None = None
    """As in `Routes`."""
    host_ms: float = _HOST_MS
    """What a round takes beyond its kernels: the small operations around them, and any wait for the host."""
    _began: float = 0
    _pace: float = 1
    """Plain steps' real times over `step_ms`, which was measured in a moment, perhaps a busy one."""
    _timed_steps: int = 0
    _overrun_ms: float = 0
    """What the last round took beyond its estimate."""
    _credit: float = _MOST_CREDIT
    _reserve: float = 0
    _gain: float = _FIRST_GAIN
    """These three are in plain steps. The last is that of recent rounds, had none of them stalled."""

    @property
    def longest_draft(self) -> int:
        """Of a draft model."""
        rows = min(self.sizes[-1], (self.head and self.head.block) or self.sizes[-1])
        return min(rows - 1, self.tokens or rows)

    def uses_model(self, sequence: SequenceState) -> bool:
        return self.draft_ms is not None and not sequence.request.tree and not sequence.forced

    def needs_text(self, sequences: Sequence[SequenceState]) -> bool:
        """Whether their next round can be planned only once the host has all their tokens."""
        if any(sequence.ranking for sequence in sequences):
            return True
        return self.guesses and not all(self.uses_model(it) and not it.request.matcher for it in sequences)

    def cached_positions(self, sequence: SequenceState, count: int, kept: int) -> int:
        """The draft model's, after a round that kept so many of `count` tokens. Call before the sequence changes."""
        if self.head:  # It has followed the step that verified. EAGLE-3's next step makes its last entry again.
            return sequence.landed_length + kept - (not self.head.block)
        return sequence.landed_length + min(kept, count - 1)  # It never reads its last token.

    def start_clock(self) -> None:
        """Call when a step is planned with none in flight."""
        self._began = self.clock() if self.clock else 0

    def note_landing(self, sequences: Sequence[SequenceState] = ()) -> None:
        """Of a step that is no round. Give its `sequences` if it was plain, and nothing else has been on the clock."""
        if (real_ms := self._lap_ms()) and sequences:
            ratio = real_ms / self._plain_ms(sequences)
            self._timed_steps += 1
            self._pace *= 1 + max(_PACE_SHARE, 1 / self._timed_steps) * (min(max(ratio, 1 / _WILDEST), _WILDEST) - 1)

    def drafts(self, sequences: Sequence[SequenceState], room: Sequence[int]) -> list[list[int]]:
        """For each sequence at most its `room` of tokens, or no list at all if a plain step is better."""
        spare = self.sizes[-1] - len(sequences)
        untimed = self.clock and self.draft_ms and not self.tokens and self._timed_steps < _FIRST_STEPS
        if spare <= 0 or self._credit < 0 or max(self._reserve, self._gain) < 0 or untimed:
            return []
        guesses = [
            list(islice(self._likely(sequence), min(most, self.tokens or spare)))
            for sequence, most in zip(sequences, room, strict=True)
        ]
        # Each token's chance counts those before it, so the likeliest of all make up the starts of the drafts.
        ranked = sorted((-chance, at, owner) for owner, own in enumerate(guesses) for at, (_, chance) in enumerate(own))
        count = self._best_count(sequences, ranked[:spare]) if ranked else 0
        taken = Counter(owner for *_, owner in ranked[:count])
        return [[token for token, _ in own[: taken[owner]]] for owner, own in enumerate(guesses)] if taken else []

    def note_plain_step(self, sequences: Sequence[SequenceState], waited: bool = False) -> None:
        """Call when one is planned. If it `waited` for a draft that came to nothing, the device has idled."""
        lost = self.host_ms / self.step_ms(len(sequences), 1) if waited and not self.tokens else 0
        self._settle(_LOSS_SHARE - lost)
        self.host_ms += _HOST_RETURN * (_HOST_MS - self.host_ms)
        for sequence in sequences if self.draft_ms else ():
            sequence.acceptance.fade()

    def note_round(
        self, sequences: Sequence[SequenceState], counts: Sequence[int], kept: Sequence[int], alone: bool = True
    ) -> None:
        """`counts` of tokens were drafted, and `kept` were right. Call before the sequences change.

        Unless the round was `alone`, the clock has counted the launch of a prefill too.
        """
        real_ms = self._lap_ms()
        if self.tokens:
            return
        rows, longest = len(sequences), max(sequence.length for sequence in sequences)
        modelled = {it: count for it, count in zip(sequences, counts, strict=True) if count and self.uses_model(it)}
        spent = self._round_ms(rows, sum(counts), len(modelled), max(modelled.values(), default=0), longest)
        spent += (prefill_ms := sum(self._prefill_ms(sequence, sequence.landed_length) for sequence in modelled))
        stalled, plain_ms, made = 0.0, self._plain_ms(sequences), 1 + sum(kept) / rows
        usual_ms = spent
        if self.clock and alone:
            # What two rounds in a row took beyond their estimates is no stall.
            usual_ms += max(min(real_ms - spent, self._overrun_ms), 0)
            self._overrun_ms = real_ms - spent
            excess = min(real_ms - spent, spent)  # One stall says little of the next round.
            self.host_ms = max(self.host_ms + _HOST_SHARE * excess * (not prefill_ms), 0)
            spent += excess
            stalled = real_ms - spent
        self._gain += _GAIN_SHARE * (made - usual_ms / plain_ms - self._gain)
        self._settle((1 + _LOSS_SHARE) * made - spent / plain_ms, stalled / plain_ms)
        for sequence, count, right in zip(sequences, counts, kept, strict=True):
            for at in range(min(right + 1, count) if sequence in modelled else 0):
                sequence.acceptance.note(at < right)

    def _settle(self, gained: float, stalled: float = 0) -> None:
        """Both are in plain steps."""
        credit = self._credit + gained
        reserve = self._reserve + max(credit - _MOST_CREDIT, 0) - stalled
        self._credit, self._reserve = min(credit, _MOST_CREDIT), min(max(reserve, -_MOST_RESERVE), _MOST_RESERVE)

    def _lap_ms(self) -> float:
        """Of the step that has just landed. The next began as it ended."""
        began = self._began
        self.start_clock()
        return (self._began - began) * 1e3

    def _plain_ms(self, sequences: Sequence[SequenceState]) -> float:
        return self._pace * self.step_ms(len(sequences), max(sequence.length for sequence in sequences))

    def _best_count(self, sequences: Sequence[SequenceState], ranked: Sequence[tuple[float, int, int]]) -> int:
        """The number of drafted tokens that gives the most tokens a second within the budget."""
        rows, longest = len(sequences), max(sequence.length for sequence in sequences)
        best, best_count = rows / self._plain_ms(sequences), 0
        expected, modelled, depth, prefill_ms = float(rows), 0, 0, 0.0  # the last is for each token
        for count, (negative_chance, at, owner) in enumerate(ranked, 1):
            expected -= negative_chance
            if self.uses_model(sequence := sequences[owner]):
                depth = max(depth, at + 1)
                modelled += at == 0
                if at == 0 and not sequence.unverified:
                    ahead = min(sequence.request.max_tokens - sequence.launched, _HORIZON)
                    prefill_ms += self._prefill_ms(sequence, sequence.length) / (ahead * rows)
            round_ms = self._round_ms(rows, count, modelled, depth, longest)
            rate = 1 / (round_ms / expected + prefill_ms)
            if (rate > best or self.tokens) and round_ms + prefill_ms * rows <= (self.budget_ms or inf):
                best, best_count = rate, count
        return best_count

    def _round_ms(self, sequences: int, drafted: int, modelled: int, depth: int, longest: int) -> float:
        """A draft model takes `depth` steps over `modelled` sequences, or one over their blocks."""
        rows = sequences + drafted
        steps, own_rows = (1, rows) if self.head and self.head.block else (depth, modelled)
        drafting = steps * self.draft_ms(own_rows, longest) if self.draft_ms and depth else 0
        if self.tree_ms:
            return drafting + self.tree_ms(rows, sequences, longest) + self.host_ms
        return drafting + self.step_ms(next(size for size in self.sizes if size >= rows), longest) + self.host_ms

    def _prefill_ms(self, sequence: SequenceState, length: int) -> float:
        assert self.draft_ms
        lacking = length - sequence.drafted
        if self.head:  # What one round leaves it to do counts as the host's time.
            return self.draft_ms(1, 1) * lacking / _HEAD_TOKENS if lacking > self.sizes[-1] + 1 else 0
        return self.draft_ms(1, 1) * (_PREFILL_STEPS + lacking / _PREFILL_TOKENS) if lacking > FIRST_ROWS else 0

    def _likely(self, sequence: SequenceState) -> Iterator[tuple[int, float]]:
        """Tokens, each with the chance that all up to it are right. None ends the output: no row need follow that."""
        guesses: Iterator[tuple[int, float]]
        if self.uses_model(sequence):
            guesses = repeat((ON_DEVICE, sequence.acceptance.chance), self.longest_draft)
        elif sequence.forced or not self.guesses:
            guesses = zip(sequence.forced, repeat(1.0))
        elif tree := sequence.request.tree:  # Where the allowed outputs leave no choice, the draft is certain.
            guesses = ((token, 1.0) for token in tree.forced(sequence.node))
        else:
            sequence.lookup = sequence.lookup or Lookup(sequence.request.prompt, sequence.request.max_tokens)
            sequence.lookup.follow(sequence.tokens)
            guesses = sequence.lookup.guesses()
        chance = 1.0
        for token, own in guesses:
            chance *= own
            if token in sequence.request.end_tokens or (chance < _LEAST_CHANCE and not self.tokens):
                return
            yield token, chance
