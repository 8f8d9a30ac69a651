"""Presets compile for every architecture with no spills. ADAMK_TEST_ALL_PRESETS=1 tries every pair, as CI does."""

import os
from functools import cache
from itertools import cycle, product

import pytest

from adamk.compiler import Progress
from adamk.compiler.driver import open_target
from adamk.config import load_deployment, model_presets
from adamk.passes.capture import Capture
from adamk.passes.check import prove
from adamk.passes.codegen.build import compile_kernel
from tests.passes.shapes import CARDS, best, target

ARCHITECTURES = ("a100", "a10", "l20", "h100", "b200", "rtx5090")
if os.environ.get("ADAMK_TEST_ALL_PRESETS"):
    CASES = [(*pair, batch) for pair in product(model_presets(), ARCHITECTURES) for batch in (1, 16)]
else:
    CASES = list(zip(model_presets(), cycle(ARCHITECTURES), cycle((1, 1, 1, 8, 16))))
PACKED = [
    ("llama7b", "w4a16", "l20", 1), ("qwen3-1.7b", "w4a16", "a100", 16), ("qwen2.5-1.5b", "fp8", "h100", 4),
]  # fmt: skip
if os.environ.get("ADAMK_TEST_ALL_PRESETS"):
    models = cycle(
        (
            ("llama7b", "w4a16"),
            ("qwen3-1.7b", "w4a16"),
            ("qwen3-8b", "w8a16"),
            ("llama70b", "w4a16"),
            ("smollm2", "fp8"),
        )
    )
    PACKED += [(*next(models), card, batch) for card in ARCHITECTURES for batch in (1, 4, 16)]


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


def assert_no_spills(graph, card, batch):
    wanted = target(graph, card, batch, context=2048)
    schedule = best(graph, wanted)
    prove(schedule, graph, wanted.gpu)
    built = compile_kernel(graph, [schedule], wanted)
    assert built.local_bytes == 0
    assert built.info.registers * built.info.threads <= wanted.gpu.registers
