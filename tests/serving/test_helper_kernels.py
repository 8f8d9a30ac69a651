"""The helper kernels' own source, run on the emulator."""

from functools import cache

import pytest
import torch

from adamk.runtime.device import attention, library
from adamk.scheduling import prefill_routes
from adamk.scheduling.memory import workspace
from adamk.scheduling.prefill_routes import Form
from tests.graphs import decoder, packed
from tests.serving import helper_cases as cases
from tests.serving import library_stand_in
from tests.serving.helper_rig import (
    PrefillRig,
    assert_a_nan_stays_in_its_sequence,
    assert_few_tokens_need_no_unpacking,
    assert_unpacks_exactly,
    helpers_for,
)
from tests.serving.wide_rig import (
    WIDE_CASES,
    assert_a_prompts_scores_match,
    assert_a_wide_pass_matches,
    assert_fused_choices_match,
)


@cache
def helpers_of(case):
    graph, page_tokens, _ = cases.PREFILLS[case]
    return helpers_for(graph, "cpu", page_tokens, beam_width=256 if case in WIDE_CASES else None)


@pytest.mark.parametrize("case", cases.PREFILLS)
def test_prefill_matches_float32(case):
    graph, page_tokens, passes = cases.PREFILLS[case]
    rig = PrefillRig(graph, "cpu", helpers_of(case), 80, page_tokens)
    for counts in passes:
        rig.assert_matches(counts)


@pytest.mark.parametrize(("case", "cudnn"), [("an FP8 cache", False), ("4-bit floats, sinks", True)])
def test_a_shared_start_is_attended_to_apart(case, cudnn, monkeypatch):
    """Each case also has a window, which shares nothing. The last two passes are shared by two rows of three."""
    sizes = {"CUDNN_QUERIES": 8, "CUDNN_PIECES": (16, 8), "FEWEST_SHARED": 16, "RUN_TOKENS": 8}
    for name, size in (sizes | {"_QUEUED_FLOPS": 0, "_SHORT_TOKENS": 0}).items():
        for module in (prefill_routes, workspace, attention):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(library, "has_cudnn", lambda device: cudnn)
    rig = PrefillRig(cases.PREFILLS[case][0], "cpu", helpers_of(case), 80)
    for counts in ([24], [11], [9]):
        rig.assert_matches(counts)
    rig.share(32)
    rig.assert_matches([2, 3, 3])
    rig.assert_matches([2, 9, 3])
    assert rig.fused._attention._views[0].words["sharers"].tolist() == [0, 11]
    lone, later = [Form(single=True, lone=True, pieces=it) for it in ((), (16, 8))], Form(pieces=(16, 16))
    by_cudnn = [*lone, later._replace(single=True), Form(shares=True), later]
    by_flash = [Form(single=True)] * 3 + [Form(shares=True)] * 2
    assert rig.forms == (by_cudnn if cudnn else by_flash)


def test_cudnn_is_not_used_if_it_fails_or_disagrees(monkeypatch):
    def failing(*given):
        raise RuntimeError("cuDNN Frontend error: No execution plans support the graph.")

    library_stand_in.install()
    given, real = (torch.empty(8, 4, 16), torch.empty(16, 2, 16), [(8, 16, False), (8, 8, True)]), library.by_cudnn
    assert library.prepare_cudnn(*given)
    for wrong in (failing, lambda *it: real(*it[:4]), lambda *it: real(*it)._replace(sums=real(*it).sums.roll(1, 1))):
        monkeypatch.setattr(library, "by_cudnn", wrong)
        assert not library.prepare_cudnn(*given)


def test_rows_with_more_keys_than_can_be_gathered_take_several_passes():
    case = "Mamba-2 and a norm in groups"
    rig = PrefillRig(cases.PREFILLS[case][0], "cpu", helpers_of(case), 40, room=0)
    rig.assert_matches([19, 18, 3])
    rig.assert_matches([4, 5, 2])
    assert len(rig.forms) == 3


def test_a_pass_with_no_room_to_spare_holds_one_rows_keys_and_one_querys_scores():
    case = "soft caps, two ropes"
    rig = PrefillRig(cases.PREFILLS[case][0], "cpu", helpers_of(case), 24, chunk=12, room=0)
    for counts in ([12], [7, 5], [5, 2, 1]):
        rig.assert_matches(counts)
        assert all((q.stop - q.start) * (k.stop - k.start) <= 32 for q, k in rig.fused._attention._views[0].rectangles)
    assert [form.scored_keys for form in rig.forms] == [None] * 4


def test_scores_that_outgrow_their_memory_are_worked_out_in_rectangles(monkeypatch):
    case = "soft caps, two ropes"
    monkeypatch.setattr(workspace, "_MOST_SCORES", 4 * 16 * 16)
    rig = PrefillRig(cases.PREFILLS[case][0], "cpu", helpers_of(case), 80)
    for counts in ([9, 7], [21, 0, 3], [2, 1, 1]):
        rig.assert_matches(counts)
        for queries, keys in rig.fused._attention._views[0].rectangles:
            assert (queries.stop - queries.start) * (keys.stop - keys.start) <= 16 * 16
    assert [form.scored_keys for form in rig.forms] == [16, None, None]


@pytest.mark.parametrize("case", ["rearranged", "soft caps, two ropes"])
def test_a_nan_stays_in_its_sequence(case):
    assert_a_nan_stays_in_its_sequence(cases.PREFILLS[case][0], "cpu", helpers_of(case))


@pytest.mark.parametrize("case", ["packed, reordered", "4-bit floats, sinks", "packed, fp16"])
def test_with_unpacked_copies_a_pass_unpacks_nothing_and_neighbours_are_one_matrix(case):
    rig = PrefillRig(cases.PACKED[case], "cpu", helpers_of(case), 80, unpacked=True)
    rig.fused.products.unpack = None
    rig.assert_matches([14, 7])
    assert any(rig.fused.products._joins.values())


def test_a_prompts_scores_match_float32():
    assert_a_prompts_scores_match(cases.PREFILLS["rearranged"][0], "cpu", helpers_of("rearranged"))


@pytest.mark.parametrize("case", WIDE_CASES)
def test_a_wide_pass_matches_float32(case):
    graph, page_tokens, _ = cases.PREFILLS[case]
    assert_a_wide_pass_matches(graph, "cpu", helpers_of(case), 27, page_tokens)


@pytest.mark.parametrize("seed", range(10))
def test_the_kernels_choose_the_beams_that_pytorch_does(seed):
    assert_fused_choices_match(203, "cpu", helpers_of("rearranged"), seed, width=40 if seed == 5 else 3)


@pytest.mark.parametrize("case", cases.PACKED)
def test_unpacking_gives_the_bits_of_pytorch(case):
    assert_unpacks_exactly(cases.PACKED[case], "cpu", helpers_of(case))


@pytest.mark.parametrize("case", cases.PACKED)
def test_few_tokens_need_no_unpacking(case):
    assert_few_tokens_need_no_unpacking(cases.PACKED[case], "cpu", helpers_of(case))


def test_a_product_of_few_tokens_takes_rows_longer_than_its_warps():
    graph = packed(decoder(hidden=1160, inner=8, heads=1, kv_heads=1, layers=1), None, q_proj="int4/g64/asym/fp16")
    assert_few_tokens_need_no_unpacking(graph, "cpu", helpers_for(graph, "cpu"))


def test_a_matrix_larger_than_the_buffer_goes_in_pieces(monkeypatch):
    graph = cases.PACKED["packed, fp16"]
    monkeypatch.setattr(workspace, "_PIECE_BYTES", 1)
    monkeypatch.setattr(workspace, "_PIECE_ROWS", 56)
    assert workspace.unpack_scratch_bytes(graph) == 56 * 384 * 2
    PrefillRig(graph, "cpu", helpers_of("packed, fp16"), 80).assert_matches([60, 7])


@pytest.mark.parametrize("check", cases.SAMPLER_CHECKS)
def test_sampler(check):
    check(203, "cpu", helpers_of("rearranged"))


def test_the_sampler_of_a_large_vocabulary_matches_pytorch():
    cases.draws_match_pytorch(9001, "cpu", helpers_of("widest heads"))
