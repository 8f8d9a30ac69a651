"""Drafts from EAGLE-3, DFlash and MTP heads, queued on the device ahead of the step that verifies them.

The model's kernels and prefill keep the hidden states that a head reads, in pages numbered like the KV cache's. So
plain steps owe the head nothing: when it next drafts for a sequence, it first turns the new hidden states into its own
keys and values. Those depend on no attention, so that takes a few matrix products and no pass through its layers.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from adamk.graph.heads import EMBEDDING, FC, FINAL_NORM, INPUT, JOINED, LAYER_NORM, MODEL_NORM, OFFSETS, DraftHead
from adamk.graph.ops import Rope
from adamk.runtime.device.streams import upload
from adamk.runtime.runner import Kernel, ModelRunner
from adamk.runtime.serving.draft_model import DraftModel
from adamk.runtime.serving.sampler import NEVER, Sampler, is_greedy
from adamk.scheduling.rows import Row
from adamk.scheduling.sequences import SequenceState
from adamk.scheduling.speculation import ON_DEVICE


class _Head(DraftModel):
    head: DraftHead

    def __init__(self, head: DraftHead, runner: ModelRunner, weights: Mapping[str, Tensor], model: ModelRunner) -> None:
        super().__init__(runner)
        assert model.cache.taps is not None
        graph = runner.artifact.graph
        if offset := graph.epilogue[0].attrs.get("offset"):
            weights = {name: it + offset if "norm" in name else it for name, it in weights.items()}
        self.head, self._weights, self._taps = head, weights, model.cache.taps
        seats = max([model.capacity.rows, *runner.tree_rows])
        self._sampler = Sampler(seats, head.vocabulary, self._device, model.helpers)
        self._eps = graph.epilogue[0].attrs["eps"]
        self._tokens = torch.arange(graph.vocabulary, device=self._device) + weights.get(OFFSETS, 0)

        def stacked(*names: str) -> Tensor | None:
            each = [weights.get(f"model.layers.{n}.self_attn.{name}") for n in range(graph.layers) for name in names]
            return torch.cat(present) if (present := [it for it in each if it is not None]) else None

        self._kv_matrix, self._kv_bias = (stacked(f"k_proj.{part}", f"v_proj.{part}") for part in ("weight", "bias"))
        self._key_gains = stacked("k_norm.weight")
        rope = next(op for op in graph.body if op.is_a(Rope))
        positions = torch.arange(runner.artifact.max_context, device=self._device)
        angles = torch.outer(positions.float(), torch.tensor(rope.attrs["frequencies"], device=self._device))
        cos, sin = angles.cos(), angles.sin()
        self._turns = (torch.stack((cos, cos, -sin, sin), dim=1) * rope.attrs["scale"]).to(self._taps.dtype)

    def _places(self, table: Sequence[int], start: int, end: int) -> NDArray[np.int64]:
        """Rows of each position, its page, its slot there, and its place among the hidden states."""
        size, positions = self.runner.cache.page_tokens, np.arange(start, end)
        pages = np.array(table[start // size : end // size + 1])[positions // size - start // size]
        return np.stack([positions, pages, positions % size, pages * size + positions % size])

    def _chunks(self, columns: Sequence[NDArray[np.int64]]) -> Sequence[Tensor]:
        """On the device, side by side, and no wider than a pass of prefill."""
        joined = np.concatenate(columns, axis=1)
        return (
            torch.split(upload(joined, self._device), self.runner.capacity.chunk_tokens, dim=1) if joined.size else ()
        )

    def _normed(self, x: Tensor, gain: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._weights[gain], self._eps)

    def _features(self, places: Tensor) -> Tensor:
        hidden = self._taps.index_select(0, places).flatten(1)
        if norms := self.head.tap_norms:
            hidden = torch.cat(list(map(self._normed, hidden.chunk(len(norms), dim=1), norms)), dim=1)
        return functional.linear(hidden, self._weights[FC])

    def _cache(self, x: Tensor, positions: Tensor, pages: Tensor, slots: Tensor) -> None:
        """Every layer's keys and values for these inputs of its attention."""
        assert self._kv_matrix is not None
        pool = self.runner.cache.pool
        layers, _, _, heads, _, size = pool.shape
        entries = functional.linear(x, self._kv_matrix, self._kv_bias).view(len(x), layers, 2, heads, size)
        keys = entries[:, :, 0]
        if self._key_gains is not None:
            keys = functional.rms_norm(keys, (size,), eps=self._eps) * self._key_gains.view(layers, 1, size)
        cos, sin = self._turns.index_select(0, positions).view(len(x), 2, 1, 1, -1).unbind(1)
        if (turned := cos.shape[-1]) < size:
            entries[:, :, 0], keys = keys, keys[..., :turned]
        entries[:, :, 0, :, :turned] = torch.addcmul(keys * cos, keys.roll(turned // 2, dims=-1), sin)
        pool[:, :, pages, :, slots] = entries

    def _likeliest(self, kernel: Kernel, rows: Tensor | slice) -> Tensor:
        return self._tokens[kernel.next_tokens[rows]].int()

    def _drawn(self, owners: Sequence[SequenceState], seats: Tensor, logits: Tensor) -> Tensor:
        """With the request's own seed and settings, so where head and model nearly agree they draw the same token."""
        if OFFSETS in self._weights:
            logits = logits.new_full((len(logits), self.head.vocabulary), NEVER).index_copy_(1, self._tokens, logits)
        tokens = torch.zeros(len(logits), dtype=torch.int32, device=self._device)
        self._sampler.sample(owners, seats, logits, torch.zeros_like(tokens), tokens)
        return tokens


class DFlash(_Head):
    """One step drafts a whole block: the newest token and a mask token for each guess, all of which see each other."""

    def draft(self, counts: dict[SequenceState, int]) -> Tensor:
        if lacking := [self._places(it.pages, it.drafted, _newest(it)) for it in counts if it.drafted < _newest(it)]:
            self._catch_up(lacking)
        masks = [self.head.mask_token]
        rows = [Row([it.tokens[-1], *masks * count], _newest(it), it.pages) for it, count in counts.items()]
        inputs = self.runner.inputs(rows, blocks=self.runner.artifact.graph.bidirectional)
        embedded = self._weights[INPUT][: len(inputs.tokens)]
        torch.index_select(self._weights[EMBEDDING], 0, inputs.tokens, out=embedded)
        if self.head.embedding_scale != 1:
            embedded *= self.head.embedding_scale
        inputs.tokens.zero_()  # The kernel would refuse those that its logits do not cover.
        kernel = self.runner.queue(inputs)

        starts = list(accumulate((len(row.tokens) for row in rows[:-1]), initial=0))
        guesses = upload(np.delete(np.arange(len(embedded)), starts), self._device)
        if all(is_greedy(sequence.request) for sequence in counts):
            return self._likeliest(kernel, guesses)
        # Penalties count the earlier guesses. They are drawn at the same time, so the likeliest stand for them.
        before = [[ON_DEVICE] * (count - 1) for count in counts.values()]
        seats = self._sampler.begin(list(counts), before, self._likeliest(kernel, guesses - 1))
        return self._drawn([it for it, count in counts.items() for _ in range(count)], seats, kernel.logits[guesses])

    def follow(self, rows: Sequence[Row]) -> None:
        """Caches every row, kept or not, while the host reads the result. So the next round can start at once."""
        self._catch_up([self._places(row.pages, row.start, row.end) for row in rows])

    def _catch_up(self, columns: Sequence[NDArray[np.int64]]) -> None:
        for positions, pages, slots, places in self._chunks(columns):
            self._cache(self._normed(self._features(places), self.head.feature_norm), positions, pages, slots)


class Eagle(_Head):
    """A step for each token. It reads a position's feature and the next token, and its output is the next feature.

    The last entry of a reused page was made for the token that followed there. That may only lower acceptance.
    """

    def draft(self, counts: dict[SequenceState, int]) -> Tensor:
        sequences = sorted(counts, key=counts.__getitem__, reverse=True)  # so that those which go on are the first rows
        runner, depths = self.runner, counts[sequences[0]]
        for positions, pages, slots, places, tokens in self._chunks(list(map(self._lacking, sequences))):
            self._cache(self._attended(tokens, self._features(places)), positions, pages, slots)

        tokens, lengths, tables, *_ = runner.inputs(
            [Row(it.tokens[-1:], _newest(it) - 1, it.pages) for it in sequences]
        )
        ahead = np.zeros((depths, len(sequences)), dtype=np.int64)
        for row, it in enumerate(sequences):
            ahead[: counts[it], row] = self._places(it.pages, _newest(it) - 1, _newest(it) - 1 + counts[it])[3]
        places, unread = upload(ahead, self._device), torch.zeros_like(tokens)
        seats = None if all(is_greedy(it.request) for it in sequences) else self._sampler.begin(sequences)
        drawn = tokens.new_zeros((depths, len(sequences)))
        for depth in range(depths):
            live = slice(sum(counts[sequence] > depth for sequence in sequences))
            features = self._output(places[depth - 1, live]) if depth else self._features(places[0])
            self._give(live, self._joined(drawn[depth - 1, live] if depth else tokens, features), features)
            kernel = runner.kernels[runner.batch_for(live.stop)]
            kernel.step(unread[live], lengths[live] + depth, tables[live])
            if seats is None:
                drawn[depth, live] = self._likeliest(kernel, live)
            else:
                drawn[depth, live] = self._drawn(sequences[live], seats[live], kernel.logits[live])
        return self._end_to_end(drawn, sequences, counts)

    def _lacking(self, sequence: SequenceState) -> NDArray[np.int64]:
        """As `_places`, with the next token, for the positions before the one that its first step takes."""
        start, end = sequence.drafted, _newest(sequence) - 1
        following = np.array(self._text(sequence, start + 1)[:-1], np.int64)
        return np.vstack([self._places(sequence.pages, start, end), following])

    def _joined(self, tokens: Tensor, features: Tensor) -> Tensor:
        embedded = self._normed(self._weights[EMBEDDING].index_select(0, tokens), self.head.embedding_norm)
        return torch.cat((embedded, self._normed(features, self.head.feature_norm)), dim=1)

    def _attended(self, tokens: Tensor, features: Tensor) -> Tensor:
        """The input of its attention."""
        return self._joined(tokens, features)

    def _give(self, rows: slice, joined: Tensor, features: Tensor) -> None:
        self._weights[JOINED][rows] = joined
        self._weights[INPUT][rows] = joined.chunk(2, dim=1)[1] if self.head.norm_before_residual else features

    def _output(self, places: Tensor) -> Tensor:
        assert self.runner.cache.taps is not None
        hidden = self.runner.cache.taps[:, 0].index_select(0, places)
        return self._normed(hidden, FINAL_NORM) if self.head.norm_output else hidden


class Mtp(Eagle):
    """Its features are hidden states after the last norm. `FC` turns one and the next token into its layer's input."""

    def _features(self, places: Tensor) -> Tensor:
        return self._normed(self._taps[:, 0].index_select(0, places), MODEL_NORM)

    def _attended(self, tokens: Tensor, features: Tensor) -> Tensor:
        return self._normed(functional.linear(self._joined(tokens, features), self._weights[FC]), LAYER_NORM)

    def _give(self, rows: slice, joined: Tensor, features: Tensor) -> None:
        self._weights[INPUT][rows] = functional.linear(joined, self._weights[FC])


HEADS: Mapping[str, type[_Head]] = {"eagle3": Eagle, "dflash": DFlash, "mtp": Mtp}


def _newest(sequence: SequenceState) -> int:
    """The position of its newest token. The model has hidden states for those before it."""
    return len(sequence.request.prompt) + len(sequence.tokens) - 1
