"""What fitted a card in 0.1.0 still fits. memory.csv has that release's `needed_bytes`, by batch and context."""

import csv
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pytest

from adamk.passes.fuse import fuse
from adamk.passes.plan.estimates import memory_of
from adamk.passes.plan.packing import with_packable
from adamk.passes.shard import shard
from adamk.scheduling.memory.workspace import pass_bytes, pass_tokens, planned_bytes, workspace_in
from tests.passes.shapes import CARDS, target
from tests.passes.test_presets import graph_of
from tests.sizes import FULL_SIZE

with (Path(__file__).parent / "0.1.0" / "memory.csv").open() as file:
    NEEDED = {row.pop("model"): row for row in csv.DictReader(file)}
SOME = ("gemma2-2b", "gemma2-2b gpu.count=2", "qwen3-0.6b", "qwen3-30b-a3b", "llama7b model.quantization=w4a16")


@pytest.mark.parametrize("model", NEEDED if FULL_SIZE else SOME)
def test_a_card_with_just_the_memory_that_0_1_0_needed_holds_the_plan_and_its_passes(model):
    model, _, count = (name := model).partition(" gpu.count=")
    graph = shard(graph_of(*model.split()), int(count)) if count else graph_of(*model.split())
    stages = fuse(graph)
    for (shape, needed), card in zip(NEEDED[name].items(), cycle(CARDS)):
        batch, context = map(int, shape.split("x"))
        wanted = replace(target(graph, card, batch, context, memory_bytes=int(needed)), packing="auto")
        assert memory_of(graph, with_packable(stages, wanted)).fits, (shape, card)
        room = planned_bytes(graph, context)
        tokens = pass_tokens(graph, batch, context, room)
        assert 2 * pass_bytes(graph, workspace_in(graph, tokens, batch, context, room)) <= room, shape
        assert tokens >= min(context // 8, 1024), shape
