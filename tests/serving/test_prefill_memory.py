"""What prefill takes of the spare memory: in the plan, and on a host."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from adamk.artifact.helpers import activation_bytes, attention_bytes, unpacked_copies
from adamk.passes.plan.estimates import memory_of, prefill_of
from adamk.runtime import runner
from adamk.runtime.serving import opening
from adamk.runtime.serving.api import Options
from adamk.runtime.weights.given import random_weights
from adamk.spec import PrefillRates
from tests.graphs import decoder, mixture, packed
from tests.passes.shapes import LLAMA_7B, target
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


@pytest.mark.parametrize("graph", [QWEN3_8B, LLAMA_7B], ids=["grouped heads", "a KV head for each"])
def test_gathering_keys_needs_no_more_than_activations_were_given(graph):
    for rows, context in ((1, 16), (64, 512), (8, 4096), (64, 32768)):
        assert attention_bytes(graph, min(context, 512), rows, context) <= activation_bytes(graph, context)


def test_a_plan_counts_on_long_passes_only_where_there_is_room():
    costs = [prefill_of(QWEN3_8B, with_spare(QWEN3_8B, spare), PrefillRates()) for spare in (GIB, 2 * GIB)]
    assert [(it.chunk_tokens, it.long_tokens) for it in costs] == [(1024, 1024), (1024, 4096)]


@pytest.mark.parametrize(
    ("options", "free_bytes", "tokens"),
    [
        ({}, 9 * GIB, 4096),
        ({}, 2 * GIB, 1024),
        ({"chunk_tokens": 256}, 9 * GIB, 256),
        ({"chunk_tokens": 256, "long_chunk_tokens": 9000}, 0, 8192),
        ({"long_chunk_tokens": 16}, 9 * GIB, 1024),
    ],
)
def test_a_server_takes_long_passes_where_its_card_has_room_or_it_is_told_to(options, free_bytes, tokens, monkeypatch):
    plan = SimpleNamespace(memory=memory_of(QWEN3_8B, with_spare(QWEN3_8B, 9 * GIB)))
    artifact, device = SimpleNamespace(graph=QWEN3_8B, max_context=8192, plan=plan), SimpleNamespace(type="cuda")
    monkeypatch.setattr(opening, "room_for_cache", lambda _: (free_bytes, free_bytes))
    model = SimpleNamespace(artifact=artifact, device=device, group=None, cache_bytes=lambda pages, *_: pages << 20)
    assert opening.longest_pass(model, Options(**options), rows=4, pages=256) == tokens


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_host_makes_the_planned_copies_only_if_they_leave_room_to_work_in(lacking, monkeypatch):
    graph = PACKED["packed, fp16"]
    memory = memory_of(graph, with_spare(graph, GIB, context=64))
    monkeypatch.setattr(runner, "room_for_cache", lambda _: [memory.unpacked_bytes + memory.working_bytes - lacking])
    products = runner.open_products(graph, memory, random_weights(graph, "cpu"), helpers_of("packed, fp16"))
    assert products.unpacked_bytes == memory.unpacked_bytes * (not lacking) and memory.unpacked_bytes
