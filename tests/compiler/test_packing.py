"""Lossless packing, from `model.packing` to the plan, the artifact's kernels, and what hosts do with them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import adamk
from adamk import vllm_plugin
from adamk.artifact.engines import ENGINE_BYTES
from adamk.errors import CheckError, InputError
from adamk.graph import cost
from adamk.passes.codegen.program import included_headers
from adamk.passes.fuse import fuse
from adamk.passes.plan.estimates import memory_of
from adamk.passes.plan.packing import most_bytes, with_packable
from adamk.runtime import FrozenWeights
from adamk.runtime.model import open_model
from adamk.runtime.plugins import delegate
from adamk.runtime.plugins.copies import WOULD_GO_STALE, copies_for
from adamk.runtime.plugins.fit import Host
from adamk.runtime.weights import lossless
from adamk.spec import TunedVariant
from adamk.store.places import remembered_weights
from tests import vllm_stand_in
from tests.emulator import EmulatedKernel, compile_for_host
from tests.graphs import decoder, mixture, packed
from tests.kernels.rig import TOLERANCES, distance
from tests.models import FAMILIES, save_tiny
from tests.passes.shapes import LLAMA_7B, search, target

QWEN3_8B = decoder(4096, 12288, 32, 8, 128, 36, 151936, head_norm=True)
QUICK = {"page_bytes": 25600, "loader_warps": 3, "consumer_warps": 8, "attention_splits": 4, "arrangement": 0}
TINY = ("+gpu=l20", "gpu.sms=3", "batch.max_context=32", "model.dtype=bf16", "search.pin.page_bytes=13312")


def settled(graph, packing="auto", card="h100", **changes):
    return with_packable(fuse(graph), replace(target(graph, card, context=128, pin=QUICK, **changes), packing=packing))


def kinds(wanted):
    return {name.split(".")[-2] for name in wanted.packable}


def test_auto_packs_a_large_model_and_keeps_the_plain_schedule():
    found = search(QWEN3_8B, settled(QWEN3_8B), beam_width=1)
    (winner,), (plain,) = found.winners, found.plain
    assert len(winner.schedule.packed_matrices) == 8
    assert 0.75 < winner.predicted_ms / plain.predicted_ms < 0.85
    assert plain.schedule == search(QWEN3_8B, settled(QWEN3_8B, "none"), beam_width=1).winners[0].schedule


def test_auto_leaves_what_does_not_gain():
    assert not settled(decoder()).packable and not settled(LLAMA_7B).packable
    assert not settled(decoder(576, 1536, 9, 3, 64, 30, 49152)).packable  # Its head would be padded to 768 columns.
    assert kinds(settled(packed(QWEN3_8B, "int4/g128/sym/fp16"))) == {"lm_head"}
    small_head = packed(decoder(4096, 12288, 32, 8, 128, 36, 1024), "int4/g128/sym/fp16")
    found = search(small_head, wanted := settled(small_head), beam_width=1)
    assert wanted.packable and not found.winners[0].schedule.packed_matrices and not found.plain


def test_whatever_fits_without_copies_fits_with_auto():
    needed, taken = memory_of(QWEN3_8B, settled(QWEN3_8B, "none")).needed_bytes, []
    for gibibytes in range(15):
        memory = memory_of(QWEN3_8B, settled(QWEN3_8B, memory_bytes=needed + gibibytes * 2**30))
        assert memory.fits and memory.needed_bytes == needed + memory.packed_bytes
        taken.append(memory.packed_bytes)
    assert taken == sorted(taken) and taken[0] == 0 and len(set(taken)) > 4
    assert taken[-1] == most_bytes(QWEN3_8B, settled(QWEN3_8B, "none")) - needed
    assert not memory_of(QWEN3_8B, settled(QWEN3_8B, "lossless", memory_bytes=needed)).fits


def test_a_draft_and_experts_get_the_room_that_is_left():
    wanted = replace(target(QWEN3_8B), packing="auto")
    assert not with_packable(fuse(QWEN3_8B), replace(wanted, reserved_bytes=60 * 2**30)).packable
    experts = mixture(decoder(2048, 768, 32, 4, 128, 48, 151936), experts=128, top=8)
    assert kinds(settled(experts)) == {"q_proj", "k_proj", "v_proj", "o_proj", "lm_head"}
    assert {"gate_proj", "down_proj"} < kinds(settled(experts, card="h200"))


def test_fp16_cannot_be_packed():
    with pytest.raises(InputError, match="packs bf16 weights, and this model runs in fp16"):
        settled(LLAMA_7B, "lossless")


@pytest.mark.parametrize("packing", ["none", "auto"])
def test_a_tuning_record_holds_with_or_without_copies(packing):
    wanted = settled(QWEN3_8B)
    tuned = search(QWEN3_8B, settled(QWEN3_8B, packing), beam_width=1).winners[0].schedule
    record = SimpleNamespace(timings={}, variants=[TunedVariant(1, 128, tuned.choices, 1, 1)])
    found = search(QWEN3_8B, replace(wanted, tuning=record), beam_width=1)
    assert found.winners[0].schedule == tuned and bool(found.plain) == (packing == "auto")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packing")
    source = save_tiny(folder / "tiny", FAMILIES["qwen3"])
    return adamk.build(f"model.source={source}", *TINY, "model.packing=lossless", out=folder).artifact


def test_the_plan_says_what_was_chosen_and_what_it_costs(built):
    plan, (kernel,), (variant,) = built.plan, built.kernels, built.plan.variants
    copies = lossless.packed_copies([kernel], open_model(built, None, "cpu").weights)
    assert plan.to_json()["model"]["packing"] == "lossless" and len(copies) == 7 * built.graph.layers + 1
    assert plan.memory.packed_bytes == sum(copy.records.nbytes for copy in copies.values())
    sizes = cost.tensor_bytes(built.graph)
    read = cost.step_bytes(built.graph, 1, 32) + plan.memory.packed_bytes - sum(sizes[name] for name in copies)
    assert variant.limit_ms == plan.latency.tpot.limit_ms == round(read / built.gpu.bandwidth_gb_s / 1e6, 6)
    assert variant.plain_ms and sum(name.endswith(".lossless") for name in variant.choices) >= 5


def test_a_cpu_computes_with_what_the_codec_gives_back(built, monkeypatch):
    def logits(artifact):
        return adamk.load(artifact, device="cpu").teacher_force([5, 9], [7, 3])

    expected = logits(built.without_copies())
    assert torch.equal(logits(built), expected)
    monkeypatch.setattr(lossless, "unpack", lambda copy, real=lossless.unpack: real(copy).roll(1, 0))
    assert not torch.equal(logits(built), expected)


def emulated(artifact, info, weights, cache, _=None, copies=None):
    assert bool(info.packed) == bool(copies)
    source = artifact.read(info.cubin.replace("kernels", "source").replace(".cubin", ".cu")).decode()
    image = compile_for_host(SimpleNamespace(source=source, headers=included_headers(source)))
    return EmulatedKernel(info, image, artifact.graph, weights, cache.keys, cache.values, copies=copies)


def on_a_card(built, monkeypatch, spare_bytes):
    """As if `auto` had chosen its packing, and a GPU had this much more than the plan needs."""
    deployment, memory = built.record.deployment, built.plan.memory
    chosen = replace(built.record, deployment=replace(deployment, model=replace(deployment.model, packing="auto")))
    monkeypatch.setattr(lossless, "reads_copies", lambda _: True)
    free = memory.needed_bytes - memory.weight_bytes + spare_bytes
    monkeypatch.setattr(lossless, "room_for_cache", lambda _: (free, free))
    return replace(built, record=chosen)


def test_copies_give_way_to_a_larger_cache(built, monkeypatch):
    artifact = on_a_card(built, monkeypatch, spare_bytes=32 * cost.token_bytes(built.graph))
    assert [bool(open_model(artifact, None, "cpu", tokens).copies) for tokens in (64, 65)] == [True, False]
    assert open_model(built, None, "cpu", 65).copies


@pytest.mark.parametrize("room", [True, False])
def test_a_host_runs_the_kernels_that_it_has_room_for(built, monkeypatch, room):
    expected = adamk.load(built, device="cpu").teacher_force([5, 9], [7])
    monkeypatch.setattr("adamk.runtime.runner.bind_kernel", emulated)
    engine = adamk.load(on_a_card(built, monkeypatch, spare_bytes=room - 1), device="cpu")
    assert (lossless.NO_ROOM in engine.notes) != room == bool(engine.artifact.kernels[0].packed)
    assert distance(engine.teacher_force([5, 9], [7]), expected) < 2 * TOLERANCES["bf16"]  # Both round.


def test_a_write_into_given_tensors_takes_effect(built, monkeypatch):
    monkeypatch.setattr(lossless, "reads_copies", lambda _: True)
    tensors = open_model(built, None, "cpu").weights
    engine = adamk.load(built, tensors, "cpu")
    assert lossless.MAY_CHANGE in engine.notes and not any(info.packed for info in engine.artifact.kernels)
    before = engine.teacher_force([5, 9], [7])
    tensors["model.layers.0.mlp.down_proj.weight"].data.neg_()
    after = engine.teacher_force([5, 9], [7])
    assert torch.equal(after, adamk.load(built, tensors, "cpu").teacher_force([5, 9], [7]))
    assert not torch.equal(after, before)


def test_given_tensors_are_packed_if_they_are_frozen_or_were_copied(built, monkeypatch):
    monkeypatch.setattr(lossless, "reads_copies", lambda _: True)
    tensors = open_model(built, None, "cpu").weights
    for given in (FrozenWeights(tensors), {name: tensor.half() for name, tensor in tensors.items()}):
        assert open_model(built, given, "cpu").copies.keys() == set(built.kernels[0].packed)


def test_prefill_keeps_no_copy_of_quantised_tensors_that_can_change(tmp_path, monkeypatch):
    monkeypatch.setattr(lossless, "reads_copies", lambda _: True)
    source = save_tiny(tmp_path / "tiny", FAMILIES["qwen3"])
    artifact = adamk.build(f"model.source={source}", *TINY, "model.quantization=w4a16", out=tmp_path).artifact
    tensors, planned = open_model(artifact, None, "cpu").weights, artifact.plan.memory.unpacked_bytes
    models = [open_model(artifact, given, "cpu") for given in (tensors, FrozenWeights(tensors))]
    assert planned and [model.artifact.plan.memory.unpacked_bytes for model in models] == [0, planned]


def test_a_plugin_packs_only_what_leaves_its_engine_room(built, monkeypatch):
    artifact, weights = on_a_card(built, monkeypatch, ENGINE_BYTES), open_model(built, None, "cpu").weights
    host, cache_bytes = Host(torch.device("cpu"), torch.bfloat16, 32), built.plan.memory.cache_bytes
    assert copies_for(artifact, host, weights).keys() == set(built.kernels[0].packed)
    assert copies_for(artifact, replace(host, cache_bytes=cache_bytes + 1), weights) == lossless.NO_ROOM
    assert copies_for(artifact, replace(host, changes_weights=True), weights) == WOULD_GO_STALE
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70, 100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 20)
    has_room = [copies_for(artifact, replace(host, share=share), weights) != lossless.NO_ROOM for share in (0.9, 0.89)]
    assert has_room == [True, False]


@pytest.mark.parametrize("sleeps", [False, True])
def test_a_plugins_kernel_follows_weights_that_are_written_in_place(built, monkeypatch, sleeps):
    """The second write goes to an address that was taken before, so PyTorch does not see it."""
    monkeypatch.setattr(lossless, "reads_copies", lambda _: True)
    monkeypatch.setattr(delegate, "bind_kernel", emulated)
    monkeypatch.setenv("ADAMK_ARTIFACT", str(built.path))
    monkeypatch.setenv("ADAMK_STRICT", "1")
    with vllm_stand_in.stand_in():
        vllm_plugin.register()
        config = vllm_stand_in.engine_config(remembered_weights(built.digest), torch.bfloat16, 32)
        config.model_config.enable_sleep_mode = sleeps
        runner = vllm_stand_in.Runner(config, open_model(built, None, "cpu").weights, "cpu", (1,), built.page_tokens)
        plugin, table = runner.model.adamk.delegate, runner.model.model.embed_tokens.weight
        before, steps = runner.step({"a": [5]})[0, 100:], plugin.share.kernel_steps
        assert plugin.report()["packed_bytes"] == built.plan.memory.packed_bytes * (not sleeps)
        outside = table.view(torch.int16).numpy()
        table.data[100:].neg_()
        after = runner.step({"b": [5]})[0, 100:]
        assert distance(after, -before) < 2 * TOLERANCES["bf16"] and not plugin.report()["packed_bytes"]
        outside[100:] ^= -0x8000
        runner.finish("a")
        assert torch.equal(runner.step({"c": [5]})[0, 100:], -after) and plugin.share.kernel_steps == steps + 2
        with pytest.raises(CheckError, match="outside the vocabulary"):
            runner.step({"c": [2**30]})
