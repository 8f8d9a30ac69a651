"""Drafts from EAGLE-3, DFlash and MTP heads, queued on the device ahead of the step that verifies them.

The model's kernels and prefill keep the hidden states that a head reads, in pages numbered like the KV cache's. So
plain steps owe the head nothing: when it next drafts for a sequence, it first turns the new hidden states into its own
keys and values. Those depend on no attention, so that takes a few matrix products and no pass through its layers.
After a round it does the same for every row, kept or not, so the next round need not know which were.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from adamk.graph.heads import EMBEDDING, FC, FINAL_NORM, INPUT, JOINED, LAYER_NORM, MODEL_NORM, OFFSETS, DraftHead
from adamk.graph.ops import Rope
from adamk.runtime.device.megakernel import Tree
from adamk.runtime.device.streams import upload
from adamk.runtime.runner import Kernel, ModelRunner, StepInputs
from adamk.runtime.serving.draft_model import DraftModel
from adamk.runtime.serving.rounds import Round, newest_position
from adamk.runtime.serving.sampler import NEVER
from adamk.scheduling.sequences import SequenceState
from adamk.spec import MOST_ROWS


class _Head(DraftModel):
    head: DraftHead

    def __init__(self, head: DraftHead, runner: ModelRunner, weights: Mapping[str, Tensor], model: ModelRunner) -> None:
        super().__init__(runner)
        assert model.cache.taps is not None
        graph = runner.artifact.graph
        if offset := graph.epilogue[0].attrs.get("offset"):
            weights = {name: it + offset if "norm" in name else it for name, it in weights.items()}
        self.head, self._weights, self._taps = head, weights, model.cache.taps
        self._eps = graph.epilogue[0].attrs["eps"]
        self._tokens = torch.arange(graph.vocabulary, device=self._device) + weights.get(OFFSETS, 0)
        self._unread = torch.zeros(MOST_ROWS, dtype=torch.int32, device=self._device)
        """Its steps' tokens. Their inputs are given, but the kernel refuses a token that its logits do not cover."""

        def stacked(*names: str) -> Tensor | None:
            each = [weights.get(f"model.layers.{n}.self_attn.{name}") for n in range(graph.layers) for name in names]
            return torch.cat(present) if (present := [it for it in each if it is not None]) else None

        self._kv_matrix, self._kv_bias = (stacked(f"k_proj.{part}", f"v_proj.{part}") for part in ("weight", "bias"))
        self._key_gains = stacked("k_norm.weight")
        rope = next(op for op in graph.body if op.is_a(Rope))
        positions = torch.arange(runner.artifact.max_context, device=self._device)
        frequencies = torch.tensor(rope.attrs["frequencies"], dtype=torch.float32, device=self._device)
        angles = torch.outer(positions.float(), frequencies)
        cos, sin = angles.cos(), angles.sin()
        self._turns = (torch.stack((cos, cos, -sin, sin), dim=1) * rope.attrs["scale"]).to(self._taps.dtype)

    def _places(self, table: Sequence[int], start: int, end: int) -> NDArray[np.int64]:
        """Rows of each position, its page, its slot there, and its place among the hidden states."""
        size, positions = self.runner.cache.page_tokens, np.arange(start, end)
        pages = np.array(table[start // size : end // size + 1])[positions // size - start // size]
        return np.stack([positions, pages, positions % size, pages * size + positions % size])

    def _placed(self, tables: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As `_places`, on the device, for a position or a row of them in each table."""
        size, positions = self.runner.cache.page_tokens, positions.long()
        pages = tables.gather(1, positions.view(len(tables), -1) // size).view_as(positions).long()
        return positions, pages, (slots := positions % size), slots.add(pages, alpha=size)

    def _chunks(self, columns: Sequence[NDArray[np.int64]]) -> Sequence[Tensor]:
        """On the device, side by side, and no wider than a pass of prefill."""
        if not columns:
            return ()
        joined = upload(np.concatenate(columns, axis=1), self._device)
        return torch.split(joined, self.runner.capacity.chunk_tokens, dim=1)

    def _normed(self, x: Tensor, gain: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._weights[gain], self._eps)

    def _features(self, places: Tensor) -> Tensor:
        hidden = self._taps[places].flatten(1)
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
        cos, sin = self._turns[positions].view(len(x), 2, 1, 1, -1).unbind(1)
        if (turned := cos.shape[-1]) < size:
            entries[:, :, 0], keys = keys, keys[..., :turned]
        entries[:, :, 0, :, :turned] = torch.addcmul(keys * cos, keys.roll(turned // 2, dims=-1), sin)
        pool[:, :, pages, :, slots] = entries

    def _likeliest(self, kernel: Kernel, rows: Tensor | slice) -> Tensor:
        return self._tokens[kernel.next_tokens[rows]].int()

    def _drawn(self, round_: Round, owners: Sequence[SequenceState], places: Tensor, logits: Tensor) -> Tensor:
        if OFFSETS in self._weights:
            logits = logits.new_full((len(logits), self.head.vocabulary), NEVER).index_copy_(1, self._tokens, logits)
        return super()._drawn(round_, owners, places, logits)


class DFlash(_Head):
    """One step drafts a whole block: the newest token and a mask token for each guess, all of which see each other."""

    def draft(self, round_: Round) -> Tensor:
        """Its step has the rows of the step that verifies. Those of sequences that it does not draft for go unread."""
        counts, inputs, layout = round_.counts, round_.inputs, round_.layout
        behind = (it for it in counts if it not in round_.step.ahead and it.drafted < newest_position(it))
        for chunk in self._chunks([self._places(it.pages, it.drafted, newest_position(it)) for it in behind]):
            self._catch_up(*chunk)
        embedded = self._weights[INPUT][: len(inputs.tokens)]
        torch.index_select(self._weights[EMBEDDING], 0, inputs.tokens, out=embedded)
        if self.head.embedding_scale != 1:
            embedded *= self.head.embedding_scale
        tree = Tree(layout.blocks, round_.positions) if self.runner.artifact.graph.bidirectional else inputs.tree
        kernel = self.runner.queue(StepInputs(self._unread[: len(embedded)], inputs.lengths, inputs.tables, tree))

        likeliest = self._likeliest(kernel, layout.guesses)
        if round_.is_guessed_greedily:
            return likeliest
        # Penalties count the earlier guesses. They are drawn at the same time, so the likeliest stand for them.
        round_.take(likeliest)
        owners = [sequence for sequence, count in counts.items() for _ in range(count)]
        return self._drawn(round_, owners, round_.fork()[layout.guesses - 1], kernel.logits[layout.guesses])

    def follow(self, round_: Round, chosen: Tensor, lasts: Tensor) -> None:
        self._catch_up(*self._placed(round_.inputs.tables, round_.positions))

    def _catch_up(self, positions: Tensor, pages: Tensor, slots: Tensor, places: Tensor) -> None:
        self._cache(self._normed(self._features(places), self.head.feature_norm), positions, pages, slots)


class Eagle(_Head):
    """A step for each token. It reads a position's feature and the next token, and its output is the next feature.

    The last entry of a reused page was made for the token that followed there. That may only lower acceptance.
    """

    def draft(self, round_: Round) -> Tensor:
        runner, counts, sequences = self.runner, round_.counts, self._longest_first(round_)
        behind = (it for it in counts if it not in round_.step.ahead and it.drafted < newest_position(it) - 1)
        for chunk in self._chunks(list(map(self._lacking, behind))):
            self._catch_up(*chunk)

        rows, depths = round_.firsts(sequences), counts[sequences[0]]
        tokens, tables = round_.inputs.tokens[rows], round_.inputs.tables[rows]
        lengths = round_.positions[rows] + torch.arange(depths, dtype=torch.int32, device=self._device)[:, None]
        # A shorter draft may end with the context.
        places = self._placed(tables, (lengths.T - 1).clamp(max=runner.artifact.max_context - 1).contiguous())[3]
        forks = None if round_.is_guessed_greedily else round_.sampler.fork(sequences, round_.layout.owners[rows])
        drawn = tokens.new_zeros((depths, len(sequences)))
        for depth in range(depths):
            live = slice(sum(counts[sequence] > depth for sequence in sequences))
            features = self._output(places[live, depth - 1]) if depth else self._features(places[:, 0])
            self._give(live, self._joined(drawn[depth - 1, live] if depth else tokens, features), features)
            kernel = runner.kernels[runner.batch_for(live.stop)]
            kernel.step(self._unread[live], lengths[depth, live], tables[live])
            if forks is None:
                drawn[depth, live] = self._likeliest(kernel, live)
            else:
                drawn[depth, live] = self._drawn(round_, sequences[live], forks[live], kernel.logits[live])
        return self._end_to_end(drawn, sequences, counts)

    def follow(self, round_: Round, chosen: Tensor, lasts: Tensor) -> None:
        self._catch_up(*self._placed(round_.inputs.tables, round_.positions), chosen.clamp(min=0))

    def _catch_up(self, positions: Tensor, pages: Tensor, slots: Tensor, places: Tensor, following: Tensor) -> None:
        self._cache(self._attended(following, self._features(places)), positions, pages, slots)

    def _lacking(self, sequence: SequenceState) -> NDArray[np.int64]:
        """As `_places`, with the next token, for the positions before the one that its first step takes."""
        start, end = sequence.drafted, newest_position(sequence) - 1
        return np.vstack([self._places(sequence.pages, start, end), self._text(sequence, start + 1)])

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
