from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adamk.errors import DoesNotFitError, InputError
from adamk.graph.cost import step_bytes
from adamk.ir.choices import CHOICES
from adamk.ir.dag import RING, Node, dependencies, frame_reuse
from adamk.ir.schedule import AttendPhase, ProjectPhase
from adamk.passes.check import Check
from adamk.passes.fuse import fuse
from adamk.passes.search.costs import costs_for
from adamk.passes.search.searcher import Searcher
from adamk.passes.search.simulate import Simulation
from adamk.passes.shard import shard
from adamk.passes.smem import solve
from tests.graphs import decoder, mixture, packed
from tests.passes.shapes import CARDS, LLAMA_7B, QWEN3_SMALL, best, search, target


def searcher(graph, wanted):
    return Searcher(solve(fuse(graph), wanted), wanted, costs_for(wanted.gpu), beam_width=2)


def predicted(graph, **pin):
    return search(graph, target(graph, pin=pin)).winners[-1].predicted_ms


def test_edges_come_from_reads_writes_and_page_reuse():
    nodes = [
        Node("load", (), (RING,), frames=3),
        Node("gather", ("x",), ("activations",)),
        Node("product", (RING, "activations"), ("sums",), frames=3),
        Node("load", (), (RING,), frames=2),
        Node("gather", ("x",), ("activations",)),
        Node("product", (RING, "activations"), ("sums",), frames=2),
    ]
    assert dependencies(nodes) == [(), (), (0, 1), (), (1, 2), (2, 3, 4)]
    assert (frame_reuse(nodes, 3), frame_reuse(nodes, 4)) == ({3: 2}, {})


def test_the_timeline_keeps_its_edges_and_loads_run_ahead_of_hand_overs():
    events = search(QWEN3_SMALL, target(QWEN3_SMALL)).winners[-1].timeline
    for event in events:
        for earlier in (events[i] for i in event.after):
            assert earlier.end_ns <= (event.end_ns if "load" in (earlier.kind, event.kind) else event.start_ns) or (
                event.kind == "load" and earlier.start_ns <= event.start_ns
            )
    down = [event for event in events if (event.phase, event.layer) == ("mlp.down_proj", 1)]
    load, gather = (next(event for event in down if event.kind in kinds) for kinds in (["load"], ["gather", "count"]))
    assert load.start_ns < gather.start_ns
    assert events[-1].critical
    assert 2 < sum(event.critical for event in events) < len(events)


MIXTRAL = mixture(decoder(4096, 14336, 32, 8, 128, 32, 32000), experts=8, top=2)


def test_experts_load_only_after_their_route_which_is_then_critical():
    (winner,) = search(MIXTRAL, target(MIXTRAL, "h200", context=128)).winners
    events = [event for event in winner.timeline if event.layer == 1]
    (route,) = (event for event in events if event.kind == "route")
    loads = [event for event in events if event.kind == "load" and event.phase.endswith(("up_proj", "down_proj"))]
    assert loads[0].start_ns >= route.end_ns and route.critical
    assert sum(load.size_bytes for load in loads) * 132 == pytest.approx(2 * 3 * 4096 * 14336 * 2, rel=0.03)


@pytest.mark.parametrize(("batch", "reading"), [(1, "row"), (4, "step")])
def test_a_batch_reads_the_experts_that_it_chose_once_each(batch, reading):
    phases = best(MIXTRAL, target(MIXTRAL, "h200", batch, context=128)).phases
    assert [phase.stage.experts.reading for phase in phases if getattr(phase.stage, "experts", None)] == [reading] * 2


def test_a_tree_shares_its_cached_tokens_unless_that_slows_the_batch_that_its_kernel_also_serves():
    def winner(**sizes):
        return searcher(QWEN3_SMALL, replace(target(QWEN3_SMALL, batch=8), **sizes)).variants(8)[-1]

    plain, both, tree = winner(), winner(tree_rows=(8,)), winner(tree_rows=(8,), batch_sizes=(1,))
    assert tree.schedule.choices["attention_rows"] > 1
    assert both.predicted_ms <= 1.01 * plain.predicted_ms < tree.predicted_ms


def test_a_slower_link_between_ranks_is_predicted_to_cost_and_is_not_calibrated():
    graph = shard(LLAMA_7B, 4)
    fast, slow = (search(graph, target(graph, context=128, link_gb_s=rate)) for rate in (450, 8))
    assert slow.winners[0].predicted_ms > 1.05 * fast.winners[0].predicted_ms
    assert not fast.calibrated


@pytest.mark.parametrize("card", ["l4", "l20", "a100", "h100", "h200"])
def test_no_prediction_beats_the_limit(card):
    wanted = target(LLAMA_7B, card)
    limit = step_bytes(LLAMA_7B, 1, 512) / wanted.gpu.bandwidth_gb_s / 1e6
    ranked = searcher(LLAMA_7B, wanted).ranked(1, 512)
    assert limit < ranked[0].predicted_ms < 1.2 * limit
    assert [scored.predicted_ms for scored in ranked] == sorted(scored.predicted_ms for scored in ranked)


@pytest.mark.parametrize("pin", [{"run_ahead": 0}, {"counted": 1}, {"attention_splits": 1}, {"pages": 2}])
def test_the_simulator_sees_what_each_technique_is_worth(pin):
    assert predicted(QWEN3_SMALL, **pin) > 1.03 * predicted(QWEN3_SMALL)


def test_half_empty_pages_queue_only_the_bytes_that_they_hold():
    pin = {"page_bytes": 32768, "pages": 6, "in_flight": 4}
    narrow = decoder(576, 1536, 9, 3, 64, 30, 49152)
    wide, small = (
        Simulation(best(graph, target(graph, pin=pin)), 512, True).in_flight_bytes for graph in (LLAMA_7B, narrow)
    )
    assert 0.8 * 4 * 32768 < wide <= 4 * 32768
    half_a_layer = 2 * 576 * (2 * 576 + 2 * 192 + 3 * 1536) / CARDS["h100"].sms / 2
    assert half_a_layer < small < 1.5 * half_a_layer  # the busiest SM has more than the mean


def test_the_beam_refines_a_layout_of_every_page_size():
    wanted = target(QWEN3_SMALL)
    ranked = Searcher(solve(fuse(QWEN3_SMALL), wanted), wanted, costs_for(wanted.gpu), beam_width=1).ranked(1, 512)
    splits = defaultdict(set)
    for scored in ranked:
        splits[scored.schedule.ring.frame_bytes].add(scored.schedule.choices["attention_splits"])
    assert len(splits) > 2
    assert all(len(tried) > 1 for tried in splits.values())


def test_the_prefetcher_is_used_only_where_it_was_measured_to_gain():
    leads = {card: best(LLAMA_7B, target(LLAMA_7B, card)).ring.prefetch_frames for card in ("h100", "h200")}
    assert leads["h100"] > leads["h200"] == 0
    assert best(LLAMA_7B, target(LLAMA_7B, batch=8)).ring.prefetch_frames == 0
    assert best(LLAMA_7B, target(LLAMA_7B, batch=8, pin={"prefetch_pages": 4})).ring.prefetch_frames == 4
    assert best(LLAMA_7B, target(LLAMA_7B)).ring.loader_warps == 3


def test_packed_weights_take_digits_at_batch_1_and_no_prefetcher():
    graph = packed(LLAMA_7B, "int4/g128/sym/fp16")
    schedule = best(graph, target(graph, pin={"page_bytes": 17408}))
    assert schedule.choices["mlp.gate_proj+up_proj.digits"] == 1
    assert (schedule.ring.prefetch_frames, schedule.ring.loader_warps >= 3) == (0, True)


def test_the_choice_follows_the_workload():
    def counted(batch):
        phases = best(LLAMA_7B, target(LLAMA_7B, batch=batch)).phases
        return [phase.tiling.counted for phase in phases if isinstance(phase, ProjectPhase)]

    assert not counted(1)[0]
    assert all(counted(16))
    winners = search(QWEN3_SMALL, target(QWEN3_SMALL, context=8192)).winners
    contexts = [winner.schedule.context for winner in winners]
    assert len(contexts) > 1
    assert contexts == sorted(contexts)
    short, long = (winner.schedule.choices["attention_splits"] for winner in (winners[0], winners[-1]))
    assert short < long


@pytest.mark.parametrize(
    "pin",
    [
        {"page_bytes": 24576, "pages": 5, "in_flight": 5, "loader_warps": 2, "prefetch_pages": 7, "arrangement": 2},
        {"consumer_warps": 4, "pause_cycles": 0, "attention_splits": 7, "attention_heads": 2, "run_ahead": 0},
    ],
)
def test_pins_hold_in_every_range(pin):
    for winner in search(QWEN3_SMALL, target(QWEN3_SMALL, context=2048, pin=pin)).winners:
        assert pin.items() <= winner.schedule.choices.items()


def test_choices_that_were_tuned_without_trees_serve_a_kernel_with_them():
    plain = target(QWEN3_SMALL, batch=4, pin={"page_bytes": 16384, "pages": 6})
    choices = best(QWEN3_SMALL, plain).choices
    schedule = searcher(QWEN3_SMALL, replace(plain, tree_rows=(4,))).from_choices(4, 512, choices)
    assert schedule.choices == choices | {"attention_rows": 1}


def test_choices_name_one_schedule():
    finder = searcher(QWEN3_SMALL, target(QWEN3_SMALL, batch=4))
    winner = finder.ranked(4, 512)[0]
    for schedule in (winner.schedule, *finder.neighbours(winner.schedule)):
        assert finder.from_choices(4, 512, schedule.choices) == schedule
    assert Simulation(winner.schedule, 512, True).predict_ms(costs_for(CARDS["h100"])) == pytest.approx(
        winner.predicted_ms, abs=1e-6
    )
    for change in ({"pages": 31}, {"in_flight": 30}, {"logits.tile_rows": 24}, {"arrangement": -1}, {"other": 1}):
        with pytest.raises(InputError):
            finder.from_choices(4, 512, winner.schedule.choices | change)


@st.composite
def deployments(draw):
    kv_heads, layers = draw(st.integers(1, 8)), draw(st.integers(1, 6))
    graph = decoder(
        hidden=8 * draw(st.integers(1, 700)),
        inner=8 * draw(st.integers(1, 2500)),
        heads=kv_heads * draw(st.sampled_from([1, 2, 3, 6, 7, 16])),
        kv_heads=kv_heads,
        head_dim=16 * draw(st.integers(1, 16)),
        layers=layers,
        vocabulary=draw(st.integers(1, 40000)),
        bias=draw(st.booleans()),
        windows=[draw(st.sampled_from([0, 1, 100])) for _ in range(layers)],
    )
    names = draw(st.lists(st.sampled_from(sorted(CHOICES)), max_size=3, unique=True))
    pin = {name: draw(st.sampled_from(CHOICES[name].allowed[:24])) for name in names}
    card = {"sms": draw(st.integers(1, 170)), "smem_bytes": 1024 * draw(st.integers(8, 227))}
    batch, context = draw(st.integers(1, 16)), draw(st.integers(1, 9000))
    return graph, target(graph, draw(st.sampled_from(["l20", "h100"])), batch, context, pin, **card)


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(deployments())
def test_any_shape_on_any_card_is_proven_and_fits_or_is_refused_clearly(deployment):
    graph, wanted = deployment
    try:
        schedules = search(graph, wanted, beam_width=1)
    except DoesNotFitError as error:
        assert f"has {wanted.gpu.smem_bytes:,}" in str(error)
        return
    except InputError as error:
        assert wanted.pin
        assert "search.pin." in str(error)
        return
    Check().run(schedules, wanted)
    for winner in schedules.winners:
        schedule = winner.schedule
        assert schedule.smem_bytes <= wanted.gpu.smem_bytes
        assert any(isinstance(phase, AttendPhase) for phase in schedule.phases)
        assert (
            replace(schedule.ring, **{k: v for k, v in wanted.pin.items() if hasattr(schedule.ring, k)})
            == schedule.ring
        )


def test_a_batch_of_4_bits_splits_its_widest_input_and_takes_subnormals_where_blocks_are_tall():
    graph = packed(decoder(4096, 12288, 32, 8, 128, layers=2), "int4/g128/sym/fp16")

    def ways(card):
        schedule = best(graph, target(graph, card, batch=16, pin={"page_bytes": 17408, "consumer_warps": 8}))
        tilings = {phase.stage.name: phase.tiling for phase in schedule.phases if isinstance(phase, ProjectPhase)}
        split = {name for name, tiling in tilings.items() if tiling.column_splits > 1}
        return split, {name for name, tiling in tilings.items() if tiling.subnormals}

    assert ways("h100") == ({"mlp.down_proj"}, {"mlp.down_proj", "mlp.gate_proj+up_proj"})
    assert ways("l20") == (set(), set())
