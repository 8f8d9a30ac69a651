"""The checker must reject schedules that are broken in each way that it claims to rule out."""

from dataclasses import replace

import pytest

from adamk.errors import CheckError
from adamk.graph import CARRIED, Op, Weight
from adamk.graph.op import Invalid
from adamk.passes.check import Check, dataflow, prove
from adamk.passes.check.tasks import Access, Task
from tests.graphs import decoder, mixture, nemotron, packed, with_shared_expert
from tests.passes.shapes import best, search, target

GRAPH = decoder(hidden=1024, inner=2048, heads=8, kv_heads=2, head_dim=64, layers=3)
PIN = {"attention_splits": 2, "arrangement": 0, "page_bytes": 8192, "consumer_warps": 8, "tile_rows": 8, "counted": 0}
TARGET = target(GRAPH, batch=2, context=128, sms=12, pin=PIN)
EMBED, QKV, ATTEND, JOIN, OUT, GATED, DOWN, HEAD = range(8)


@pytest.fixture(scope="module")
def schedule():
    return best(GRAPH, TARGET)


def phase(index, **changes):
    def alter(schedule):
        old = schedule.phases[index]
        new = replace(old, **{key: change(getattr(old, key)) for key, change in changes.items()})
        return replace(schedule, phases=(*schedule.phases[:index], new, *schedule.phases[index + 1 :]))

    return alter


def tiling(index, **changes):
    return phase(index, tiling=lambda old: replace(old, **changes))


def swapped(first, second):
    def alter(schedule):
        phases = list(schedule.phases)
        phases[first], phases[second] = phases[second], phases[first]
        return replace(schedule, phases=tuple(phases))

    return alter


def at_offset_0(old):
    return replace(old, regions=tuple(replace(region, offset=0) for region in old.regions))


FLAWS = {
    "a phase before its input": (swapped(GATED, DOWN), "deadlock: mlp.down_proj of layer 0 on SM 0 waits for `gated`"),
    "an output left out": (phase(OUT, bounds=lambda b: (1, *b[1:])), "2 words of `middle` are never written"),
    "a token left out": (phase(HEAD, bounds=lambda b: (*b[:-1], b[-1] - 1)), "of `logits` are never written"),
    "a unit left out": (phase(ATTEND, bounds=lambda b: (*b[:-1], b[-1] - 1)), r"`mixed\.splits` are never written"),
    "outputs on two SMs": (phase(OUT, bounds=lambda b: (*b[:2], 0, *b[3:])), "writes `middle` a second time"),
    "a join past the end": (phase(JOIN, bounds=lambda b: (*b[:-1], b[-1] + 1)), "past the end of `mixed`"),
    "an SM with no share": (phase(QKV, bounds=lambda b: b[:-1]), "is not placed on 12 SMs"),
    "loads out of order": (lambda s: replace(s, loads=s.loads[::-1]), "deadlock or wrong frames"),
    "a load missing": (lambda s: replace(s, loads=s.loads[1:]), "deadlock or wrong frames"),
    "a queue deeper than the ring": (lambda s: replace(s, ring=replace(s.ring, in_flight=99)), "deadlock: 99 loads"),
    "more frames than the ring holds": (lambda s: replace(s, ring=replace(s.ring, frames=32)), "bytes for ring"),
    "a tile larger than a frame": (tiling(DOWN, tile_columns=1024), "overruns its frame"),
    "a tile across warps' columns": (tiling(DOWN, tile_columns=256), "columns that another is still gathering"),
    "sums over live activations": (
        tiling(OUT, chunk_columns=1024, activation_row_bytes=2048, partials_reuse_activations=True),
        "overwrite activations that are still live",
    ),
    "too many sums for their region": (tiling(OUT, block_outputs=256), "partial sums overlap"),
    "regions on top of each other": (phase(ATTEND, tiling=at_offset_0), "new_heads and records overlap"),
    "too many tokens in a frame": (tiling(ATTEND, frame_tiles=3), "overrun their frame"),
}


def test_the_searched_schedule_passes(schedule):
    assert prove(schedule, GRAPH, TARGET.gpu) > 100


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_broken_schedule_is_rejected(schedule, flaw):
    alter, message = FLAWS[flaw]
    with pytest.raises(CheckError, match=message):
        prove(alter(schedule), GRAPH, TARGET.gpu)


@pytest.mark.parametrize(
    ("changes", "message"), [({"sms": 11}, "cannot all be resident"), ({"smem_bytes": 8192}, "the card has 8,192")]
)
def test_a_schedule_for_a_larger_card_is_rejected(schedule, changes, message):
    with pytest.raises(CheckError, match=message):
        prove(schedule, GRAPH, replace(TARGET.gpu, **changes))


def test_an_overwrite_that_no_hand_over_orders_is_rejected():
    """Every wait ends, but the last stage gathers the very buffer that it writes, so a quick SM spoils a slow one's."""
    skip = Op("linear", (CARRIED,), "skip", 1024, (Weight("model.layers.{layer}.skip.weight", (1024, 1024)),))
    graph = replace(GRAPH, body=(*GRAPH.body, skip, Op("add", ("out", "skip"), "last", 1024)))
    with pytest.raises(CheckError, match=r"skip of layer 0 on SM \d+ may overwrite `hidden` while skip of layer 0"):
        prove(best(graph, TARGET), graph, TARGET.gpu)


def test_halves_are_rejected_where_their_one_bit_cannot_tell_versions_apart():
    schedule = best(GRAPH, replace(TARGET, pin=PIN | {"direct": 1, "counted": 0}))
    assert "hidden" in schedule.halved_buffers and prove(schedule, GRAPH, TARGET.gpu) > 100
    with pytest.raises(CheckError, match="fp16 has no bit to spare"):
        prove(schedule, replace(GRAPH, dtype="fp16"), TARGET.gpu)
    skipping = phase(HEAD, stage=lambda stage: replace(stage, input=replace(stage.input, offset=GRAPH.layers - 1)))
    with pytest.raises(CheckError, match="may take an old `hidden` for a new one"):
        prove(skipping(schedule), GRAPH, TARGET.gpu)


def test_a_gate_of_one_number_proves_that_its_writer_has_read_the_residual(monkeypatch):
    """On so many SMs, one works out nothing but that gate. A layer of only experts then overwrites its own input."""
    graph = nemotron(with_shared_expert(mixture(decoder(layers=3, inner=64), 4)), [1, 2, 0], 12, 6, key_dim=64)
    wanted = target(graph, "h100", batch=3, context=32, pin={"consumer_warps": 4, "page_bytes": 16384})
    schedule, tasks_of = best(graph, wanted), dataflow.tasks_of
    assert prove(schedule, graph, wanted.gpu) > 100
    monkeypatch.setattr(dataflow, "tasks_of", lambda *given: [replace(it, row_gates=()) for it in tasks_of(*given)])
    with pytest.raises(CheckError, match="may overwrite `hidden`"):
        prove(schedule, graph, wanted.gpu)


def overwriting_behind_a_pair(second_waits=True, pairs="hidden"):
    """The last task learns that `hidden` has been read only from the words of `sum`, each just before its own."""
    old, new = (Access(("hidden", number), 0b11) for number in (0, 1))
    shared, total, other = (Access((name, 0), 0b11) for name in ("shared", "sum", "other"))
    halves = [Access(total.version, words) for words in (0b01, 0b10)]
    paired = {"hidden": ((new, total),), "other": ((other, total),), "nothing": ()}[pairs]
    return [
        Task("embed", 0, (), (), (old,)),
        Task("reader", 1, (old,), (), (shared,)),
        Task("first", 2, (shared,), (), (halves[0],)),
        Task("second", 3, (shared,) * second_waits, (), (halves[1],)),
        Task("last", 4, (), (total,), (other, new), paired=paired),
    ]


@pytest.mark.parametrize("flaw", [{"second_waits": False}, {"pairs": "other"}, {"pairs": "nothing"}], ids=str)
def test_a_pair_proves_only_for_its_own_write_what_all_its_writers_knew(flaw):
    dataflow._check_overwrites(overwriting_behind_a_pair(), 1)
    with pytest.raises(Invalid, match="last may overwrite `hidden` while"):
        dataflow._check_overwrites(overwriting_behind_a_pair(**flaw), 1)


BULK_FLAWS = {
    "one more buffer than there is room for": (tiling(QKV, chunk_buffers=3), "activations"),
    "rows that do not lie in octets": (tiling(QKV, full_tiles=0), "cannot copy its input"),
    "no barriers": (
        lambda it: replace(it, regions=tuple(each for each in it.regions if each.name != "input_barriers")),
        "input_barriers",
    ),
}


@pytest.mark.parametrize("flaw", BULK_FLAWS)
def test_a_broken_schedule_with_bulk_inputs_is_rejected(flaw):
    pin = PIN | {"bulk_inputs": 1, "chunk_buffers": 2, "counted": 1, "tile_rows": 16, "page_bytes": 16384}
    wanted = target(GRAPH, "h100", batch=16, context=128, sms=12, pin=pin)
    schedule, (alter, message) = best(GRAPH, wanted), BULK_FLAWS[flaw]
    assert prove(schedule, GRAPH, wanted.gpu) > 100
    with pytest.raises(CheckError, match=message):
        prove(alter(schedule), GRAPH, wanted.gpu)


@pytest.mark.parametrize(
    ("alter", "card", "message"),
    [
        (tiling(QKV, chunk_buffers=3), "h100", "activations"),
        (tiling(QKV, batch_splits=2), "h100", "warpgroups cannot multiply"),
        (lambda schedule: schedule, "b200", "no product for warpgroups"),
    ],
)
def test_a_broken_schedule_with_warpgroups_is_rejected(alter, card, message):
    pin = {"chunk_buffers": 2, "tile_rows": 32, "page_bytes": 16384, "consumer_warps": 8, "arrangement": 0}
    schedule = best(GRAPH, target(GRAPH, "h100", batch=40, context=128, sms=12, pin=pin))
    assert schedule.in_warpgroups
    with pytest.raises(CheckError, match=message):
        prove(alter(schedule), GRAPH, target(GRAPH, card).gpu)


PACKED = packed(GRAPH, "int4/g128/sym/fp16", ordered=True, down_proj=["int8/row/sym/fp16", None, None])
PACKED_TARGET = replace(TARGET, pin=PIN | {"page_bytes": 17408, "tile_rows": 16, "digits": 1})
PACKED_QKV, PACKED_DOWN = 2, 10
PACKED_FLAWS = {
    "a reordering before its input": (swapped(3, 5), "deadlock"),
    "a column not reordered": (phase(1, bounds=lambda b: (1, *b[1:])), r"2 words of `\S+ordered` are never written"),
    "a share inside a slab": (phase(PACKED_QKV, bounds=lambda b: (0, b[1] + 1, *b[2:])), "starts inside a slab"),
    "one slab to a tile": (tiling(PACKED_QKV, tile_rows=8), "uneven height"),
    "a rarer format's tile too large": (tiling(PACKED_DOWN, rarer_tile_columns=(2048,)), "overruns its frame"),
    "a format without a tile": (tiling(PACKED_DOWN, rarer_tile_columns=()), "lacks a tile"),
    "digits in the room of 16 bits": (tiling(PACKED_QKV, activation_row_bytes=2048), "activations overlap"),
    "digits behind a counter": (tiling(PACKED_QKV, chunk_buffers=2), "cannot gather digits"),
}


@pytest.fixture(scope="module")
def packed_schedule():
    return best(PACKED, PACKED_TARGET)


@pytest.mark.parametrize("flaw", PACKED_FLAWS)
def test_a_broken_schedule_for_packed_weights_is_rejected(packed_schedule, flaw):
    alter, message = PACKED_FLAWS[flaw]
    assert prove(packed_schedule, PACKED, TARGET.gpu) > 100
    with pytest.raises(CheckError, match=message):
        prove(alter(packed_schedule), PACKED, TARGET.gpu)


MIXTURE = mixture(decoder(hidden=1024, inner=768, heads=8, kv_heads=2, head_dim=64, layers=3))
ROUTER, ROUTE, EXPERTS_UP, EXPERTS_DOWN = range(5, 9)
MIXTURE_FLAWS = {
    "a route before its scores": (swapped(ROUTER, ROUTE), "deadlock"),
    "an SM that does not route": (phase(ROUTE, bounds=lambda b: (0, *b[:-1])), "has not chosen its experts"),
    "a score left out": (phase(ROUTER, bounds=lambda b: (*b[:-1], b[-1] - 1)), r"`mlp\.router` are never written"),
    "a tile across two experts": (tiling(EXPERTS_DOWN, tile_columns=512), "straddles two experts"),
    "a chunk that ends inside a round": (tiling(EXPERTS_DOWN, chunk_columns=768), "shares of a chunk overrun it"),
    "no room for the routes": (
        lambda s: replace(s, regions=(*s.regions[:-1], replace(s.regions[-1], size=16))),
        "bytes for routes",
    ),
}


@pytest.fixture(scope="module")
def mixture_schedule():
    return best(MIXTURE, TARGET)


@pytest.mark.parametrize("flaw", MIXTURE_FLAWS)
def test_a_broken_schedule_for_experts_is_rejected(mixture_schedule, flaw):
    alter, message = MIXTURE_FLAWS[flaw]
    assert prove(mixture_schedule, MIXTURE, TARGET.gpu) > 100
    with pytest.raises(CheckError, match=message):
        prove(alter(mixture_schedule), MIXTURE, TARGET.gpu)


def test_a_route_on_an_sm_that_nothing_waits_for_is_rejected(mixture_schedule):
    """It could still be reading one layer's scores when the next layer's arrive."""
    last_left_idle = [phase(i, bounds=lambda b: (*b[:-2], b[-1], b[-1])) for i in range(len(mixture_schedule.phases))]
    schedule = mixture_schedule
    for index, alter in enumerate(last_left_idle):
        schedule = schedule if index == ROUTE else alter(schedule)
    with pytest.raises(CheckError, match=r"may overwrite `mlp\.router` while route of layer 0 on SM 11"):
        prove(schedule, MIXTURE, TARGET.gpu)


def test_an_sm_that_only_reorders_is_proved_safe():
    """It gathers nothing, so all that it knows comes from the few words that it reorders."""
    graph = packed(decoder(), "int4/g128/sym/fp16", ordered=True)
    wanted = target(graph, context=64, pin={"page_bytes": 17408, "consumer_warps": 8})
    assert prove(best(graph, wanted), graph, wanted.gpu) > 1000


def test_an_overwrite_of_what_is_being_reordered_is_rejected():
    """A reordering of the layer's input that nothing waits for may still be reading when the layer ends."""
    stray = Op("reorder", (CARRIED,), "stray", 1024, (Weight("model.layers.{layer}.stray.order", (1024,)),))
    graph = replace(GRAPH, body=(*GRAPH.body[:-2], stray, *GRAPH.body[-2:]))
    with pytest.raises(CheckError, match=r"may overwrite `hidden` while stray of layer 0"):
        prove(best(graph, TARGET), graph, TARGET.gpu)


def test_ranges_must_reach_the_longest_context():
    with pytest.raises(CheckError, match=r"end at \[128\], and must rise to 256"):
        Check().run(search(GRAPH, TARGET), replace(TARGET, max_context=256))
