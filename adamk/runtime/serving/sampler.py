"""Chooses each row's token on the device. All that a later draw needs stays there, so none waits for the host.

A draw is a race. Each token has an exponential waiting time, from a hash of the seed, the draw's number and the token,
and the largest probability over waiting time wins. So a row's draws depend on no other row and on no generator's state.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from adamk.artifact.helpers import SamplerArguments, Settings
from adamk.artifact.kernel import NOT_FINITE
from adamk.catalogue.tree import PrefixTree
from adamk.runtime.device.helper_kernels import Helpers
from adamk.runtime.device.streams import upload
from adamk.runtime.serving.api import Sampling
from adamk.scheduling.sequences import CheckedRequest, SequenceState

_COLDEST, _HOTTEST = 1e-5, 1e30
"""Below the one, a temperature is greedy. Above the other, float32 could not hold its inverse."""
_LAYOUT = np.dtype([(name, "f8" if kind is float else "i8") for name, kind in Settings.__annotations__.items()])
_NODE, _DRAWN = map(Settings._fields.index, ("node", "drawn"))
_WORD = 0xFFFFFFFF
NEVER = -1e35
"""The logit of a token that is ruled out. An infinite one would count as a fault. Whatever the penalties and the
temperature, this one stays finite and has no weight."""


def is_greedy(request: CheckedRequest) -> bool:
    """Whether the largest logit decides, which the megakernel finds by itself."""
    sampling = request.sampling
    return not (_is_random(sampling) or _is_penalised(sampling) or _is_edited(sampling) or request.tree)


class _Edits(NamedTuple):
    """What a request changes in its logits, on the device."""

    biased: Tensor
    biases: Tensor
    end_tokens: Tensor


class Sampler:
    def __init__(
        self, seats: int, vocabulary: int, device: torch.device, helpers: Helpers | None, forks: int = 0
    ) -> None:
        """After the seats come so many more places, for the rows of a round."""
        self.vocabulary = vocabulary
        self._device = device
        self._seats = seats
        self._settings = torch.zeros((seats + forks, len(Settings._fields)), dtype=torch.int64, device=device)
        self._counts = torch.zeros((seats + forks, vocabulary), dtype=torch.int32, device=device)
        self._forks = torch.arange(seats, seats + forks, dtype=torch.int32, device=device)
        self._trees: WeakKeyDictionary[PrefixTree, Tensor] = WeakKeyDictionary()
        self._edits: WeakKeyDictionary[SequenceState, _Edits] = WeakKeyDictionary()
        self._kernel = None
        if helpers:
            info = helpers.info.sampler
            self._kernel, self._threads = helpers.load(info.entry, info.smem_bytes), info.threads
            self._scratch = torch.zeros((max(seats, forks), vocabulary), dtype=torch.float32, device=device)

    def begin(self, sequences: Sequence[SequenceState]) -> Tensor:
        """Sets the sequences' seats up for their next draws, and gives the seats."""
        for sequence in sequences:
            if _is_penalised(sequence.request.sampling):
                self._count(self._counts[sequence.seat], sequence)
        seats = upload(np.array([sequence.seat for sequence in sequences], dtype=np.int32), self._device)
        settings = np.array([tuple(self._settings_of(sequence)) for sequence in sequences], dtype=_LAYOUT)
        self._settings[seats] = upload(settings.view(np.int64).reshape(len(sequences), -1), self._device)
        return seats

    def _count(self, counts: Tensor, sequence: SequenceState) -> None:
        counts.zero_().index_fill_(0, upload(sequence.request.distinct_tokens, self._device), 1)
        if sequence.tokens:
            drawn = upload(np.array(sequence.tokens, dtype=np.int64), self._device)
            counts.index_add_(0, drawn, counts.new_full(drawn.shape, 2))

    def fork(self, sequences: Sequence[SequenceState], seats: Tensor) -> Tensor:
        """Gives places that are copies of the sequences' seats, until the next call. A seat may be named often."""
        places = slice(self._seats, self._seats + len(seats))
        for state in self._states(sequences):
            state[places] = state[seats]
        return self._forks[: len(seats)]

    def skip(
        self, sequences: Sequence[SequenceState], drafts: Sequence[Sequence[int]], depths: Tensor, fed: Tensor
    ) -> None:
        """Moves the fork of each row of a round on, as if the drafted tokens up to that row had been drawn.

        `depths` has each row's count of those, and `fed` its token, which for a draft model's only the device knows.
        """
        settings, counts, end = self._settings[self._seats :], self._counts[self._seats :], 0
        settings[: len(depths), _DRAWN].add_(depths)
        for sequence, draft in zip(sequences, drafts, strict=True):
            rows = slice(end + 1, end := end + 1 + len(draft))
            if draft and (tree := sequence.request.tree):
                nodes = list(accumulate(draft, tree.child, initial=sequence.node))
                settings[rows, _NODE] = upload(np.array(nodes[1:], dtype=np.int64), self._device)
            if draft and _is_penalised(sequence.request.sampling):
                drafted = fed[rows].long().expand(len(draft), -1)
                counts[rows].scatter_add_(1, drafted, counts.new_full(drafted.shape, 2).tril())

    def join(self, sequences: Sequence[SequenceState], seats: Tensor, forks: Tensor) -> None:
        """Each sequence's seat goes on from one of the forks, by its number."""
        for state in self._states(sequences):
            state[seats] = state[self._seats :][forks]

    def _states(self, sequences: Sequence[SequenceState]) -> list[Tensor]:
        penalised = any(_is_penalised(sequence.request.sampling) for sequence in sequences)
        return [self._settings, self._counts] if penalised else [self._settings]

    def sample(
        self, sequences: Sequence[SequenceState], seats: Tensor, logits: Tensor, chosen: Tensor, tokens: Tensor
    ) -> None:
        """The tensors are contiguous, have a row for each of `sequences`, and are as in `SamplerArguments`."""
        if any(_is_edited(sequence.request.sampling) for sequence in sequences):
            logits = self._edited(sequences, seats, logits)
        if self._kernel is None:
            chosen.copy_(torch.where(chosen == NOT_FINITE, NOT_FINITE, self._drawn(sequences, seats.long(), logits)))
            tokens.copy_(chosen.clamp(min=0))
            return
        tensors = (logits, seats, self._settings, self._counts, self._scratch, chosen, tokens)
        self._kernel.launch(len(sequences), self._threads, SamplerArguments(*(tensor.data_ptr() for tensor in tensors)))

    def nodes_of(self, tree: PrefixTree) -> Tensor:
        """Its one copy on the device, which lasts as long as the tree."""
        if tree not in self._trees:
            self._trees[tree] = upload(tree.nodes, self._device)
        return self._trees[tree]

    def _settings_of(self, sequence: SequenceState) -> Settings:
        request, sampling = sequence.request, sequence.request.sampling
        return Settings(
            coldness=1 / min(sampling.temperature, _HOTTEST) if _is_random(sampling) else 0,
            top_p=sampling.top_p,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            top_k=sampling.top_k if sampling.top_k < self.vocabulary else 0,
            seed=request.seed,
            tree=self.nodes_of(request.tree).data_ptr() if request.tree else 0,
            node=sequence.node,
            drawn=len(sequence.tokens),
        )

    def _edited(self, sequences: Sequence[SequenceState], seats: Tensor, logits: Tensor) -> Tensor:
        """A copy with the settings applied that the kernel does not know. A logit that is not finite stays so."""
        edited, words = logits.clone(), self._settings[seats]
        for row, sequence in enumerate(sequences):
            sampling = sequence.request.sampling
            if sampling.logit_bias:
                edits = self._edits_of(sequence)
                edited[row].index_add_(0, edits.biased, edits.biases)
            if len(sequence.tokens) < sampling.min_tokens:  # The device may be further on.
                ends = self._edits_of(sequence).end_tokens
                least = min(sampling.min_tokens, sequence.request.max_tokens)  # A client's number may not fit 64 bits.
                edited[row][ends] = edited[row][ends].masked_fill(words[row, _DRAWN] < least, NEVER)
        shares = np.array([[sequence.request.sampling.min_p] for sequence in sequences], dtype=np.float32)
        if shares.any():
            scores, _ = self._scores(sequences, seats, words, edited.clone())
            edited.masked_fill_(weights_of(scores, _columns(words)["coldness"]) < upload(shares, self._device), NEVER)
        return torch.where(logits.isfinite(), edited, logits)

    def _edits_of(self, sequence: SequenceState) -> _Edits:
        if sequence not in self._edits:
            request = sequence.request
            bias = request.sampling.logit_bias
            ends = [token for token in request.end_tokens if 0 <= token < self.vocabulary]
            arrays = np.array([*bias], np.int64), np.array([*bias.values()], np.float32), np.array(ends, np.int64)
            self._edits[sequence] = _Edits(*(upload(array, self._device) for array in arrays))
        return self._edits[sequence]

    def _scores(
        self, sequences: Sequence[SequenceState], seats: Tensor, words: Tensor, scores: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """After penalties and choices, and by row what `_children` gives for its choices. It may change `scores`."""
        if any(_is_penalised(sequence.request.sampling) for sequence in sequences):
            column = _columns(words)
            penalties = (column[f"{kind}_penalty"] for kind in ("presence", "frequency", "repetition"))
            scores = penalised(scores, self._counts[seats], *penalties)
        trees = {row: tree for row, sequence in enumerate(sequences) if (tree := sequence.request.tree)}
        branches = {row: self._children(tree, words[row, _NODE, None]) for row, tree in trees.items()}
        for row, children in branches.items():
            scores[row].masked_fill_(children == 0, -torch.inf)
        return scores, branches

    def _drawn(self, sequences: Sequence[SequenceState], seats: Tensor, logits: Tensor) -> Tensor:
        """What the kernel does, in PyTorch. A stage that no row asks for is left out."""
        samplings, words = [sequence.request.sampling for sequence in sequences], self._settings[seats]
        column, finite = _columns(words), logits.isfinite().all(-1)
        scores, branches = self._scores(sequences, seats, words, torch.where(finite[:, None], logits, 0))
        tokens = scores.argmax(-1)
        if any(map(_is_random, samplings)):
            coldness = column["coldness"]
            if any(sampling.top_k or sampling.top_p < 1 for sampling in samplings):
                scores = truncated(scores, coldness, column["top_k"], column["top_p"])
            times = waiting_times(column["seed"], column["drawn"], self.vocabulary)
            tokens = torch.where(coldness[:, 0] > 0, (weights_of(scores, coldness) / times).argmax(-1), tokens)

        words[:, _DRAWN] += 1
        for row, children in branches.items():
            words[row, _NODE, None] = children.gather(0, tokens[row, None])
        self._settings[seats] = words
        if any(map(_is_penalised, samplings)):
            self._counts[seats, tokens] += 2
        return torch.where(finite, tokens, NOT_FINITE)

    def _children(self, tree: PrefixTree, node: Tensor) -> Tensor:
        """For each token, the node that it leads to from this one, or 0."""
        nodes = self._trees[tree]
        _, first, count = nodes.index_select(0, node)[0]
        offsets = torch.arange(tree.widest, device=self._device)
        numbers: Tensor = (first + offsets) * (offsets < count)
        return numbers.new_zeros(self.vocabulary).index_add_(0, nodes[numbers, 0], numbers)


def _columns(words: Tensor) -> dict[str, Tensor]:
    """Some seats' settings, by name."""
    reals = words.view(torch.float64).float()
    return {
        name: (reals if kind is float else words)[:, index, None]
        for index, (name, kind) in enumerate(Settings.__annotations__.items())
    }


def _is_edited(sampling: Sampling) -> bool:
    return bool(sampling.logit_bias or sampling.min_tokens or (sampling.min_p and _is_random(sampling)))


def _is_random(sampling: Sampling) -> bool:
    return sampling.temperature >= _COLDEST and sampling.top_k != 1 and sampling.top_p > 0


def _is_penalised(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


def penalised(logits: Tensor, counts: Tensor, presence: Tensor, frequency: Tensor, repetition: Tensor) -> Tensor:
    """`counts` are as in `SamplerArguments`. Here and below, a setting is a column with a value for each row."""
    logits = torch.where(counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    drawn = counts >> 1
    return logits - (frequency * drawn + presence * (drawn > 0))


def weights_of(scores: Tensor, coldness: Tensor) -> Tensor:
    """Probabilities times a factor. A score of minus infinity gives 0."""
    weights = ((scores - scores.amax(-1, keepdim=True)) * coldness).exp()
    return torch.where(scores > -torch.inf, weights, 0)


def truncated(scores: Tensor, coldness: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Top-k, then top-p of what is left. A token that ties with one that is kept is kept too."""
    ordered = scores.sort(descending=True).values
    last = torch.where(top_k > 0, top_k, scores.shape[-1]) - 1
    weights = torch.where(ordered >= ordered.gather(-1, last), weights_of(ordered, coldness), 0)
    reached = weights.double().cumsum(-1)
    within = (reached < top_p * reached[:, -1:]).sum(-1, keepdim=True)
    last = torch.where(top_p < 1, torch.minimum(within, last), last)
    return torch.where(scores >= ordered.gather(-1, last), scores, -torch.inf)


def waiting_times(seed: Tensor, drawn: Tensor, vocabulary: int) -> Tensor:
    first = _mixed(seed & _WORD, drawn & _WORD)
    second = _mixed(seed >> 32 & _WORD, first)
    bits = _mixed(torch.arange(vocabulary, device=seed.device) + first & _WORD, second)
    return -torch.log1p(-((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24))


def _mixed(x: Tensor, salt: Tensor) -> Tensor:
    """A 32-bit hash. Both factors are below 2^31, so no product overflows."""
    x = (x ^ x >> 16) * 0x21F0AAAD & _WORD ^ salt
    x = (x ^ x >> 15) * 0x735A2D97 & _WORD
    x = (x ^ x >> 15) * 0x21F0AAAD & _WORD
    return x ^ x >> 16
