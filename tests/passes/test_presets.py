"""Presets compile for every architecture with no spills. ADAMK_TEST_ALL_PRESETS=1 tries every pair, as CI does."""

from dataclasses import replace
from functools import cache
from itertools import cycle, product

import pytest

from adamk.compiler import Progress
from adamk.compiler.driver import open_target
from adamk.config import load_deployment, model_presets
from adamk.passes.capture import Capture
from adamk.passes.check import prove
from adamk.passes.codegen.build import compile_kernel
from adamk.passes.fuse import fuse
from adamk.passes.plan.packing import with_packable
from adamk.passes.shard import shard
from adamk.spec import MOST_ROWS
from tests.passes.shapes import CARDS, best, target
from tests.sizes import FULL_SIZE

ARCHITECTURES = ("a100", "a10", "l20", "h100", "b200", "rtx5090")
CASES = [("gemma2-2b", "a10", 1), ("falcon7b", "b200", 1), ("qwen3-0.6b", "h100", 8), ("qwen3-30b-a3b", "rtx5090", 1)]
PACKED = [("llama7b", "w4a16", "l20", 1), ("qwen3-1.7b", "w4a16", "a100", 16)]
SHARDED = [("llama70b", 4, "h100", 1)]
LOSSLESS = [("llama3.2-1b", "l20", 1)]
if FULL_SIZE:
    # The batch sizes alternate as on a chessboard, so each preset and each card meets both.
    # Devstral and Ministral 3 differ from a Llama by one multiplication, so they take only some of the cards.
    own = [("devstral-24b", "h100", 1), ("devstral-24b", "l20", 16), ("ministral3-8b", "a100", 16)]
    own += [("phi4-mini", card, (16, 1)[column % 2]) for column, card in enumerate(ARCHITECTURES)]
    own += [("qwen3.5-9b", "h100", 1), ("qwen3.5-9b", "l20", 16), ("qwen3.5-35b-a3b", "h100", 1)]
    own += [("nemotron3-nano", "h100", 1)]
    own += [("gemma4-26b-a4b", "h100", 1), ("gemma4-31b", "a100", 16), ("glm4.7-flash", "h100", 1)]
    others = [preset for preset in model_presets() if preset not in {name for name, _, _ in own}]
    pairs = product(enumerate(others), enumerate(ARCHITECTURES))
    CASES = [(preset, card, (1, 16)[(row + column) % 2]) for (row, preset), (column, card) in pairs] + own
    formats = cycle((
        ("llama7b", "w4a16"), ("qwen3-1.7b", "w4a16"), ("qwen3-8b", "w8a16"), ("llama70b", "w4a16"), ("smollm2", "fp8"),
    ))  # fmt: skip
    PACKED += [(*next(formats), card, batch) for card in ARCHITECTURES for batch in (1, 4, 16)]
    PACKED += [("qwen2.5-1.5b", "fp8", "h100", 4), ("qwen3-30b-a3b", "w4a16", "l20", 1), ("mixtral", "fp8", "h100", 8)]
    counts = cycle((("llama70b", 8), ("mixtral", 2), ("falcon40b", 4)))
    SHARDED += [(*next(counts), card, batch) for card in ARCHITECTURES for batch in (1, 16)]
    LOSSLESS += [("qwen3-8b", "h100", 8), ("qwen3-8b", "l20", 16), ("qwen3-30b-a3b", "a100", 1), ("smollm2", "a10", 4)]
    LOSSLESS += [("qwen3-1.7b", "b200", 8), ("gemma2-2b", "rtx5090", 1)]


@cache
def graph_of(preset, *overrides):
    deployment = load_deployment([f"+model={preset}", "+gpu=h100", *overrides])
    return Capture().run(*open_target(deployment, Progress())).graph


def test_these_cards_stand_for_every_architecture():
    assert sorted(CARDS[card].arch for card in ARCHITECTURES) == sorted({card.arch for card in CARDS.values()})


@pytest.mark.parametrize(("preset", "card", "batch"), CASES)
def test_a_preset_compiles_without_spills(preset, card, batch):
    assert_no_spills(graph_of(preset), card, batch)


@pytest.mark.parametrize(("preset", "form", "card", "batch"), PACKED)
def test_a_packed_preset_compiles_without_spills(preset, form, card, batch):
    graph = graph_of(preset, f"model.quantization={form}")
    assert graph.formats()
    assert_no_spills(graph, card, batch)


@pytest.mark.parametrize(("preset", "count", "card", "batch"), SHARDED)
def test_a_sharded_preset_compiles_without_spills(preset, count, card, batch):
    assert_no_spills(shard(graph_of(preset), count), card, batch)


@pytest.mark.parametrize(("preset", "card", "batch"), LOSSLESS)
def test_a_losslessly_packed_preset_compiles_without_spills(preset, card, batch):
    assert_no_spills(graph_of(preset), card, batch, packing="lossless")


@pytest.mark.skipif(not FULL_SIZE, reason="set ADAMK_TEST_ALL_PRESETS=1")
@pytest.mark.parametrize(("preset", "card", "batch"), [("qwen3-8b", "h100", 1), ("qwen3-1.7b", "a100", 8)])
def test_an_fp8_cache_compiles_without_spills(preset, card, batch):
    assert_no_spills(graph_of(preset, "model.cache_quantization=fp8"), card, batch)


@pytest.mark.skipif(not FULL_SIZE, reason="set ADAMK_TEST_ALL_PRESETS=1")
@pytest.mark.parametrize(("card", "form"), [("l20", "none"), ("l20", "w4a16"), ("h100", "none")])
def test_a_tree_of_the_most_rows_fits_without_spills(card, form):
    assert_no_spills(graph_of("qwen3-8b", f"model.quantization={form}"), card, MOST_ROWS, tree_rows=(MOST_ROWS,))


def assert_no_spills(graph, card, batch, tree_rows=(), packing="none"):
    wanted = replace(target(graph, card, batch, context=2048), tree_rows=tree_rows, packing=packing)
    schedule = best(graph, with_packable(fuse(graph), wanted))
    assert bool(schedule.packed_matrices) == (packing == "lossless")
    prove(schedule, graph, wanted.gpu)
    built = compile_kernel(graph, [schedule], wanted)
    assert built.local_bytes == 0
    assert built.info.registers * built.info.threads <= wanted.gpu.registers
