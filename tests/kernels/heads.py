"""For draft heads, kernels keep hidden states, take given inputs, and let a block's rows see each other."""

from random import Random

import pytest
import torch

from adamk.errors import CheckError
from adamk.graph.heads import DraftHead
from adamk.runtime.eager.interpreter import InterpretedKernel, Interpreter
from tests.graphs import decoder, gated, mixture, packed, sandwiched, with_shared_expert
from tests.kernels.rig import TOLERANCES, distance
from tests.kernels.trees import Forest, chain, draw_forest


def eagle(trunk):
    return DraftHead("eagle3", (0,), trunk.vocabulary, (0,), False, True).step(trunk)


def mtp(trunk):
    return DraftHead("mtp", (0,), trunk.vocabulary, (0,), False, False).step(trunk)


def dflash(trunk, windows, bidirectional):
    return DraftHead("dflash", (0,), trunk.vocabulary, windows, False, True, 16, 0, bidirectional).step(trunk)


TAPS = {
    "the embedding and the last layer, out of order": (decoder(layers=3), {"batch": 5, "taps": (3, 0, 1)}),
    "norms before residuals, 4 bits, direct gathers, cp.async": (
        packed(sandwiched(decoder()), "int4/g128/sym/fp16"),
        {"batch": 4, "taps": (1,), "direct": 1, "code_path": "cp.async", "page_tokens": 16},
    ),
    "experts in turns, fp16": (mixture(decoder(dtype="fp16")), {"batch": 3, "taps": (1, 2), "arrangement": 0}),
    "EAGLE-3's step": (eagle(decoder(layers=1, bias=True)), {"batch": 3, "taps": (1,)}),
    "an MTP step": (mtp(with_shared_expert(mixture(gated(decoder(layers=1))))), {"batch": 2, "taps": (1,)}),
}
BLOCKS = {
    "the most rows": (
        dflash(decoder(layers=1, heads=2, kv_heads=1, head_norm=True), (0,), (1,)),
        {"batch": 64, "attention_splits": 1},
    ),
    "causal and windowed layers among them, in splits, fp16, cp.async": (
        dflash(decoder(layers=3, dtype="fp16"), (64, 5, 0), (1, 0, 1)),
        {"batch": 9, "attention_splits": 3, "attention_rows": 4, "code_path": "cp.async", "page_tokens": 16},
    ),
}


def _in_float32(rig, forest):
    """The PyTorch engine's logits for the same step. It leaves its entries in `rig.exact`."""
    weights = {name: each.float() if each.is_floating_point() else each for name, each in rig.weights.items()}
    for op, _ in rig.graph.unrolled():  # The engine leaves idle rows out.
        weights |= {op.output: weights[op.output][forest.live]} if op.kind == "given" else {}
    interpreter = Interpreter(rig.graph, weights, rig.exact)
    if rig.graph.route:
        forward, choices = interpreter.forward, rig.kernel.expert_choices()[:, forest.live]
        interpreter.forward = lambda rows: forward(rows, choices)
    kernel = InterpretedKernel(interpreter, rig.batch, rig.max_context, takes_trees=True)
    tokens, lengths, tables = rig.inputs(forest.tokens, forest.lengths)
    kernel.step(tokens, lengths, tables[forest.roots], tree=forest.tree(rig.device))
    kernel.check()
    return kernel.logits


def _assert_step_matches(rig, forest):
    """Logits, and that the very same places of the pools were written, with the same numbers."""
    forest.fill(rig)
    pairs = list(zip(rig.pools(rig.cache), rig.pools(rig.exact), strict=True))
    if rig.cache.tapped:
        pairs.append((rig.cache.taps.fill_(torch.nan), rig.exact.taps.fill_(torch.nan)))
    unwritten = [pool.isnan() for pool, _ in pairs]
    logits, expected, tolerance = forest.step(rig), _in_float32(rig, forest), TOLERANCES[rig.graph.dtype]
    for row in forest.live:
        assert distance(logits[row], expected[row]) < tolerance, f"row {row} of {forest}"
    for (pool, exact), before in zip(pairs, unwritten, strict=True):
        assert torch.equal(pool.isnan(), exact.isnan()), forest
        assert distance(pool[new := before & ~exact.isnan()], exact[new]) < tolerance, forest


def assert_hidden_states_are_kept(rig, count):
    random = Random(0)
    for forest in (chain(rig.batch, 13), *(draw_forest(random, rig) for _ in range(count))):
        _assert_step_matches(rig, forest)


class Blocks(Forest):
    """Each sequence is a chain whose rows also see the later ones."""

    def later(self, row):
        return [other for other in self.live if other > row and self.roots[other] == self.roots[row]]


def draw_blocks(random, rig):
    """Their rows are mingled, with idle ones between."""
    paths, cached, chains = [], [], {}
    for row in range(random.randint(2, rig.batch)):
        number = random.choices((0, 1, None), (5, 3, 1))[0] if row else 0
        start = random.choice((0, 1, 12, 15, 16, 30, rig.max_context - rig.batch))
        path, start = chains[number] = [*chains.get(number, [[]])[0], row], chains.get(number, (0, start))[1]
        paths.append([] if number is None else path)
        cached.append(start)
    return Blocks([0] * len(paths), paths, cached)


def whole_block(rows, cached):
    return Blocks(**vars(chain(rows, cached)))


def assert_blocks_match(rig, count):
    random = Random(0)
    for blocks in (whole_block(rig.batch, 13), *(draw_blocks(random, rig) for _ in range(count))):
        _assert_step_matches(rig, blocks)
    block = whole_block(3, 0)
    block.fill(rig)
    assert distance(block.step(rig)[0], Forest(**vars(block)).step(rig)[0].float()) > 0.1


def assert_rows_beyond_the_step_are_refused(rig):
    block = whole_block(3, 9)
    block.fill(rig)
    tokens, lengths, tables = rig.inputs(block.tokens, block.lengths)
    for bit in (1, 3, 40):  # itself, and two that are not there
        tree = block.tree(rig.device)
        tree.ancestors[1] |= 1 << bit
        rig.kernel.step(tokens, lengths, tables[block.roots], tree=tree)
        with pytest.raises(CheckError, match="refused its input: a length"):
            rig.kernel.check()
        rig.kernel.reset()
