"""What prefill takes of the spare memory: in the plan, and on a host."""

from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest

from adamk.passes.plan.estimates import memory_of, prefill_of
from adamk.runtime import runner
from adamk.runtime.serving import opening
from adamk.runtime.serving.api import Options
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.memory.workspace import pass_bytes, pass_tokens, planned_bytes, unpacked_copies, workspace_in
from adamk.spec import PrefillRates
from tests.graphs import decoder, mixture, packed, sandwiched
from tests.passes.shapes import target
from tests.serving.helper_cases import PACKED
from tests.serving.test_helper_kernels import helpers_of

GIB = 2**30
QWEN3_8B = decoder(4096, 12288, 32, 8, 128, 36, 151936)
W4 = "int4/g128/sym/fp16"


def with_spare(graph, spare_bytes, context=8192, packing="auto"):
    wanted = replace(target(graph, context=context), packing=packing)
    return replace(wanted, gpu=replace(wanted.gpu, memory_bytes=memory_of(graph, wanted).needed_bytes + spare_bytes))


def test_copies_take_half_of_the_spare_memory_at_most_and_are_never_needed():
    graph, whole = packed(QWEN3_8B, W4), 36 * 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    found = [memory_of(graph, with_spare(graph, spare)) for spare in (0, 2 * whole - 2, 2 * whole)]
    assert [it.unpacked_bytes for it in found] == [0, 0, whole]
    assert all(it.fits for it in found) and len({it.needed_bytes for it in found}) == 1
    assert not memory_of(graph, with_spare(graph, 60 * GIB, packing="none")).unpacked_bytes
    assert not memory_of(QWEN3_8B, with_spare(QWEN3_8B, 60 * GIB)).unpacked_bytes


def test_experts_get_copies_last_and_a_plans_bytes_name_the_same_copies():
    graph = packed(mixture(decoder(), experts=8, top=2), W4, router=None)
    every = unpacked_copies(graph, GIB)
    fewer = unpacked_copies(graph, sum(every.values()) - 1)
    assert list(every)[: len(fewer)] == list(fewer) == [name for name in graph.formats() if "self_attn" in name]
    assert all(unpacked_copies(graph, sum(copies.values())) == copies for copies in (every, fewer))


@pytest.mark.parametrize("seed", range(4))
def test_passes_fit_whatever_room_there_is_and_more_room_never_shrinks_them(seed):
    random = Random(seed)
    heads = random.choice((4, 32))
    plain = decoder(1024, random.choice((1024, 8192)), heads, heads // random.choice((1, 4)), 128, 2, 1000)
    for graph in (plain, sandwiched(plain), mixture(plain, experts=8, top=2)):
        for _ in range(10):
            rows, context, earlier = random.randint(1, 64), int(2 ** random.uniform(1, 16)), 0
            for room in (planned_bytes(graph, context) + spare for spare in (0, 2**22, 2**26, 2**33)):
                it = workspace_in(graph, pass_tokens(graph, rows, context, room), rows, context, room)
                assert 2 * pass_bytes(graph, it) <= room and it.keys >= context and it.tokens >= earlier
                earlier = it.tokens
            assert it == workspace_in(graph, it.tokens, rows, context) and it.tokens >= min(rows * context, 1024)


def test_a_plan_counts_on_long_passes_only_where_there_is_room():
    costs = [prefill_of(QWEN3_8B, with_spare(QWEN3_8B, spare, 4096), PrefillRates()) for spare in (0, 2 * GIB)]
    costs += [prefill_of(QWEN3_8B, with_spare(QWEN3_8B, spare, 1024), PrefillRates()) for spare in (0, GIB)]
    assert [(it.chunk_tokens, it.long_tokens) for it in costs] == [(1024, 1024), (1024, 4096), (512, 512), (1024, 1024)]


@pytest.mark.parametrize(
    ("options", "free_bytes", "tokens"),
    [
        ({}, 9 * GIB, 4096),
        ({}, 3 * GIB // 2, 1024),
        ({"chunk_tokens": 256}, 9 * GIB, 256),
        ({"chunk_tokens": 256, "long_chunk_tokens": 9000}, 0, 4096),
        ({"long_chunk_tokens": 16}, 9 * GIB, 1024),
    ],
)
def test_a_server_takes_long_passes_where_its_card_has_room_or_it_is_told_to(options, free_bytes, tokens, monkeypatch):
    plan = SimpleNamespace(memory=memory_of(QWEN3_8B, with_spare(QWEN3_8B, 9 * GIB, 4096)))
    artifact, device = SimpleNamespace(graph=QWEN3_8B, max_context=4096, plan=plan), SimpleNamespace(type="cuda")
    monkeypatch.setattr(opening, "room_for_cache", lambda _: (free_bytes, free_bytes))
    model = SimpleNamespace(artifact=artifact, device=device, group=None, cache_bytes=lambda pages, *_: pages << 20)
    assert opening.longest_pass(artifact, Options(**options), 4, opening.prefill_room(model, 4, pages=256)) == tokens


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_host_makes_the_planned_copies_only_if_they_leave_room_to_work_in(lacking, monkeypatch):
    graph = PACKED["packed, fp16"]
    memory = memory_of(graph, with_spare(graph, GIB, context=64))
    monkeypatch.setattr(runner, "room_for_cache", lambda _: [memory.unpacked_bytes + memory.working_bytes - lacking])
    products = runner.open_products(graph, memory, random_weights(graph, "cpu"), helpers_of("packed, fp16"))
    assert products.unpacked_bytes == memory.unpacked_bytes * (not lacking) and memory.unpacked_bytes
