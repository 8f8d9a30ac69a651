import re
from itertools import pairwise

import pytest

from adamk.errors import DoesNotFitError, InputError
from adamk.ir.layout import ProjectionTiling, extent
from adamk.passes.check import prove
from adamk.passes.fuse import fuse
from adamk.passes.plan.judge import smem_peaks
from adamk.passes.smem import solve
from tests.graphs import decoder, packed
from tests.passes.shapes import LLAMA_7B, LLAMA_13B, best, target


def layouts(graph, wanted):
    return solve(fuse(graph), wanted).by_batch[wanted.batch_sizes[0]]


@pytest.mark.parametrize("card", ["l20", "a100", "h100"])
def test_every_layout_fits_and_no_deeper_ring_does(card):
    wanted = target(LLAMA_7B, card, pin={"page_bytes": 16384, "consumer_warps": 8})
    found = layouts(LLAMA_7B, wanted)
    for layout in found:
        largest = max(extent(tiling.regions) for options in layout.tilings.values() for tiling in options)
        assert extent(layout.regions) + largest <= wanted.gpu.smem_bytes
    assert [layout.frames for layout in found] == list(range(2, {"l20": 5, "a100": 9, "h100": 13}[card] + 1))


def test_weights_and_activations_are_both_split_along_k():
    deepest = layouts(LLAMA_7B, target(LLAMA_7B, "l20", pin={"page_bytes": 16384, "consumer_warps": 8}))[-1]
    for tiling in deepest.tilings["mlp.down_proj"]:
        assert tiling.tile_columns <= tiling.chunk_columns < 11008


def test_fewer_registers_rule_tilings_out():
    def longest_chunk(registers):
        (layout,) = layouts(LLAMA_7B, target(LLAMA_7B, pin=pin, registers=registers))
        return max(tiling.chunk_columns for tiling in layout.tilings["mlp.down_proj"])

    pin = {"page_bytes": 16384, "pages": 4, "consumer_warps": 8, "counted": 0}
    assert (longest_chunk(65536), longest_chunk(43008)) == (11008, 8192)


def test_direct_gathers_leave_their_shared_memory_to_the_ring():
    graph = packed(decoder(2048, 6144, 16, 8, 128, layers=28), "int4/g128/sym/fp16")
    direct, staged = (best(graph, target(graph, "h100", batch=16, pin=pin)) for pin in ({}, {"direct": 0}))
    assert direct.halved_buffers >= {"hidden", "mixed", "middle", "gated"} and not staged.halved_buffers
    assert direct.ring.frames * direct.ring.frame_bytes > 1.5 * staged.ring.frames * staged.ring.frame_bytes


def test_llama_13b_at_batch_16_fits_an_l20():
    wanted = target(LLAMA_13B, "l20", batch=16)
    schedule = best(LLAMA_13B, wanted)
    assert prove(schedule, LLAMA_13B, wanted.gpu) > 0
    peaks = smem_peaks(schedule)
    assert peaks.with_both <= 99 * 1024 < peaks.without_reuse < peaks.without_either
    # Whole rows of the widest matrix in each page, and its whole input beside them.
    assert peaks.without_k_split > (schedule.ring.frames * 8 + 16) * 13824 * 2


def test_without_reuse_no_two_regions_share_a_byte():
    schedule = best(LLAMA_7B, target(LLAMA_7B, batch=8, pin={"page_reuse": 0}))
    tilings = [step.tiling for step in schedule.phases if hasattr(step, "tiling")]
    spans = sorted((region.offset, region.end) for tiling in tilings for region in tiling.regions if region.size)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    assert not any(isinstance(t, ProjectionTiling) and t.partials_reuse_activations for t in tilings)


def test_a_misfit_gives_needed_and_available_bytes_and_that_much_is_enough():
    with pytest.raises(DoesNotFitError, match=r"for 2 frames, [\d,]+ for \S+, .* and l20 has 16,384") as error:
        layouts(LLAMA_7B, target(LLAMA_7B, "l20", batch=16, smem_bytes=16384))
    needed = int(re.search(r"needs ([\d,]+) bytes", str(error.value))[1].replace(",", ""))
    assert layouts(LLAMA_7B, target(LLAMA_7B, "l20", batch=16, smem_bytes=needed))
    with pytest.raises(DoesNotFitError):
        layouts(LLAMA_7B, target(LLAMA_7B, "l20", batch=16, smem_bytes=needed - 1))


@pytest.mark.parametrize(
    ("pin", "kind", "message"),
    [
        ({"page": 4}, InputError, "search.pin.page is not a choice. Did you mean pages"),
        ({"pages": 1}, InputError, "search.pin.pages is 1; it must be from 2 to 32"),
        ({"tile_rows": 12}, InputError, "one of 8, 16, 32"),
        ({"pages": 3, "in_flight": 4}, InputError, "in_flight cannot exceed pages"),
        ({"page_bytes": 4096}, InputError, "16 cached tokens"),
        ({"prefetch_pages": 4, "loader_warps": 4}, InputError, "loader_warps must be under 4"),
        ({"pages": 8, "page_bytes": 16384}, DoesNotFitError, "Change or drop search.pin.page_bytes=16384"),
    ],
)
def test_bad_pins_are_named(pin, kind, message):
    graph = decoder(head_dim=128)
    with pytest.raises(kind, match=message):
        layouts(graph, target(graph, "l20", pin=pin))
