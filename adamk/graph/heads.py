"""Draft heads: EAGLE-3, DFlash and MTP drafts, which read their model's hidden states and share its vocabulary.

A head's step is the captured step of an ordinary small model, its trunk, with the inputs given to it. What makes those
inputs, from the model's hidden states and from tokens, is a few products and norms that run before the step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from adamk.graph.blocks import Graph
from adamk.graph.op import Op, Weight
from adamk.graph.ops import Given
from adamk.graph.quantised import HEAD
from adamk.spec import MOST_ROWS

INPUT, JOINED = "input", "joined_input"
"""The tables of its `given` ops. EAGLE-3's attention reads the second: the embedding and the feature, normed."""
FINAL_NORM = "model.norm.weight"
FC, EMBEDDING, OFFSETS = "fc.weight", "embed_tokens.weight", "d2t"
MODEL_NORM = "model_norm.weight"
"""Among a head's weights, the gain of its model's last norm."""
MTP = "mtp."
"""An MTP head's tensors lie in its model's checkpoint, and their names begin so."""
_LAYER_NORM = "input_layernorm"
LAYER_NORM = f"model.layers.0.{_LAYER_NORM}.weight"


@dataclass(frozen=True)
class DraftHead:
    kind: Literal["eagle3", "dflash", "mtp"]
    taps: tuple[int, ...]
    """The model's layers whose input it reads, in order. The number of layers stands for the last one's output."""
    vocabulary: int
    """Its embedding's. Its logits may cover fewer tokens: number i is then token i + `OFFSETS`[i]."""
    windows: tuple[int, ...]
    own_embedding: bool
    own_lm_head: bool
    """Without these two it uses the model's."""
    block: int = 0
    """DFlash's rows: the newest token, and a mask token for each that is drafted."""
    mask_token: int = 0
    bidirectional: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    """EAGLE-3's variants, as the speculators package names them."""

    @property
    def label(self) -> str:
        return {"eagle3": "EAGLE-3", "dflash": "DFlash", "mtp": "MTP"}[self.kind]

    @property
    def own_taps(self) -> tuple[int, ...]:
        """Unless it drafts in blocks, its next step reads its one layer's output."""
        return () if self.block else (1,)

    @property
    def feature_norm(self) -> str:
        if self.kind == "mtp":
            return "pre_fc_norm_hidden.weight"
        return "hidden_norm.weight" if self.block else "model.layers.0.hidden_norm.weight"

    @property
    def embedding_norm(self) -> str:
        """DFlash has none."""
        return "pre_fc_norm_embedding.weight" if self.kind == "mtp" else LAYER_NORM

    @property
    def tap_norms(self) -> list[str]:
        """Before `FC`: none, one over all hidden states together, or one for each."""
        each = [f"fc_norm.{index}.weight" for index in range(len(self.taps))]
        return ["input_norm.weight"] if self.norm_before_fc else each * self.fc_norm

    def step(self, trunk: Graph, lm_head: Sequence[Op] = ()) -> Graph:
        """`lm_head` has the ops after the model's last norm, unless the head has its own."""
        hidden, norm = trunk.prologue[-1].width, trunk.epilogue[0]
        ending = (replace(lm_head[0], inputs=(norm.output,)), *lm_head[1:]) if lm_head else trunk.epilogue[1:]
        body = tuple(self._layer(trunk.body, hidden))
        return replace(trunk, prologue=(_given(INPUT, hidden),), body=body, epilogue=(norm, *ending))

    def borrowed(self, step: Graph) -> list[str]:
        """The tensors of its step that are the model's."""
        return [] if self.own_lm_head else [weight.name for op in step.epilogue[1:] for weight in op.weights]

    def tensors(self, step: Graph) -> dict[str, tuple[int, ...]]:
        """The shape of each that its checkpoint must hold."""
        hidden, others = step.prologue[-1].width, {INPUT, JOINED, *self.borrowed(step)}
        tapped = (len(self.taps) + (self.kind == "mtp")) * hidden
        shapes = {name: shape for name, shape in step.tensors().items() if name not in others}
        shapes |= {FC: (hidden, tapped), self.feature_norm: (hidden,)}
        shapes |= {name: (tapped // len(self.tap_norms),) for name in self.tap_norms}
        if not self.block:
            shapes[self.embedding_norm] = (hidden,)
        if self.own_embedding:
            shapes[EMBEDDING] = (self.vocabulary, hidden)
        if HEAD in shapes and step.vocabulary != self.vocabulary:
            shapes[OFFSETS] = (step.vocabulary,)
        return shapes

    def _layer(self, ops: Sequence[Op], hidden: int) -> Iterator[Op]:
        for op in ops:
            if op.kind == "attention":
                both_ways = {"bidirectional": self.bidirectional} if any(self.bidirectional) else {}
                yield replace(op, attrs={**op.attrs, "windows": self.windows, **both_ways})
            elif self.kind == "eagle3" and op.output == _LAYER_NORM:
                yield _given(JOINED, 2 * hidden)
            elif self.kind == "eagle3" and op.inputs == (_LAYER_NORM,):
                matrix, *bias = op.weights
                yield replace(op, inputs=(JOINED,), weights=(replace(matrix, shape=(op.width, 2 * hidden)), *bias))
            else:
                yield op


def _given(name: str, width: int) -> Op:
    return Op(Given.kind, (), name, width, (Weight(name, (MOST_ROWS, width)),))
