"""What ranks promise besides right logits. The same checks run on the emulator and on one GPU."""

import pytest
import torch

from adamk.errors import CheckError, InputError
from tests.graphs import decoder, parallel
from tests.kernels.contract import (
    advancing_feeds_each_token_into_the_next_step,
    bad_inputs_are_refused_until_a_reset,
    changed,
    repeats_are_bit_identical_whatever_the_neighbour_does,
)

GRAPH = parallel(decoder(dtype="fp16", layers=3, vocabulary=200), norms=2)
"""With one all-reduce a layer, and an odd number of them in a launch, a quick rank gets furthest ahead."""
OPTIONS = {"batch": 2, "max_context": 64}


def the_first_of_logits_tied_across_ranks_wins(rig):
    rig.fill([5])
    best = rig.weights["lm_head.weight"][int(rig.step([1], [5])[0].argmax())]
    first, *_, last = (weights["lm_head.weight"] for weights in rig.kernel.weights)
    with changed(first, last):
        first[-1] = last[0] = 2 * best
        logits = rig.step([1], [5])[0]
    assert logits[len(first) - 1] == logits[-len(last)] == logits.max()
    assert rig.kernel.next_tokens[0] == len(first) - 1


def a_logit_that_is_not_finite_on_one_rank_fails_the_row_on_all(rig):
    rig.fill([5])
    with changed(rig.kernel.weights[-1]["lm_head.weight"]) as (part,):
        part[3] = torch.nan
        rig.step([1], [5])
    assert [int(kernel.next_tokens[0]) for kernel in rig.kernel.kernels] == [-1] * len(rig.kernel.kernels)


def a_rank_that_stays_away_is_named_and_a_reset_mends_it(rig):
    rig.fill([8])
    good = rig.step([1], [8])
    *waiting, absent = rig.kernel.kernels
    usual = absent.timeout_us
    for kernel in waiting:
        kernel.timeout_us = 50_000 if rig.device == "cuda" else 10_000
    inputs = [rig.inputs([-1 if kernel is absent else 1], [8])[:2] for kernel in rig.kernel.kernels]
    rig.kernel.step_each(inputs, rig.tables[:1])
    for kernel in waiting:
        kernel.timeout_us = usual
        assert kernel.next_tokens[0] == -1
        with pytest.raises(CheckError, match=r"in layer 0, SM \d+ was waiting for|failed on another rank"):
            kernel.check()
    rig.kernel.reset()
    assert torch.equal(rig.step([1], [8]), good)


def a_rank_needs_every_address_and_its_own_in_place(rig):
    kernel = rig.kernel.kernels[0]
    peers = [tuple(tensor.data_ptr() for tensor in each.exposed) for each in rig.kernel.kernels]
    for rank, given in ((0, peers[:-1]), (1, peers), (len(peers), peers)):
        with pytest.raises(InputError, match=f"addresses of {len(peers)} ranks"):
            kernel.connect(rank, given)


CHECKS = (
    repeats_are_bit_identical_whatever_the_neighbour_does,
    advancing_feeds_each_token_into_the_next_step,
    bad_inputs_are_refused_until_a_reset,
    the_first_of_logits_tied_across_ranks_wins,
    a_logit_that_is_not_finite_on_one_rank_fails_the_row_on_all,
    a_rank_that_stays_away_is_named_and_a_reset_mends_it,
    a_rank_needs_every_address_and_its_own_in_place,
)
