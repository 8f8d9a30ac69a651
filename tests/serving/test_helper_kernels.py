"""The helper kernels' own source, run on the emulator."""

from functools import cache

import pytest

from adamk.artifact import helpers
from tests.graphs import decoder, packed
from tests.serving import helper_cases as cases
from tests.serving.helper_rig import (
    PrefillRig,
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
    monkeypatch.setattr(helpers, "_PIECE_BYTES", 1)
    monkeypatch.setattr(helpers, "_PIECE_ROWS", 56)
    assert helpers.unpack_scratch_bytes(graph) == 56 * 384 * 2
    PrefillRig(graph, "cpu", helpers_of("packed, fp16"), 80).assert_matches([60, 7])


@pytest.mark.parametrize("check", cases.SAMPLER_CHECKS)
def test_sampler(check):
    check(203, "cpu", helpers_of("rearranged"))


def test_the_sampler_of_a_large_vocabulary_matches_pytorch():
    cases.draws_match_pytorch(9001, "cpu", helpers_of("widest heads"))
