"""What routing promises besides right logits. The same checks run on the emulator and on a GPU."""

import torch

from tests.graphs import decoder, mixture
from tests.kernels.cases import ALL_EXPERTS, STEP_EXPERTS
from tests.kernels.contract import (
    a_row_that_is_not_finite_fails_alone,
    changed,
    repeats_are_bit_identical_whatever_the_neighbour_does,
)

GRAPH = mixture(decoder(dtype="fp16", inner=64, layers=1), experts=40, top=3)
OPTIONS = {
    "each row's own": {"batch": 2, "max_context": 64, "arrangement": 0},
    "all at once": {"batch": 2, "max_context": 64, "arrangement": ALL_EXPERTS},
    "the step's": {"batch": 2, "max_context": 64, "arrangement": STEP_EXPERTS},
}
ROUTER = "model.layers.0.mlp.router.weight"


def the_lower_expert_wins_a_tie(rig):
    rig.fill([9])
    rig.step([4], [9])
    best = int(rig.kernel.expert_choices()[0, 0, 0])
    with changed(rig.weights[ROUTER]) as (router,):
        leading = router[best].clone()
        for sign in (1, -1):  # above every other score, and below 0 but still above them
            router[:] = -2 * leading
            router[[39, 33, 7, 1]] = sign * leading
            rig.step([4], [9])
            assert rig.kernel.expert_choices()[0, 0].tolist() == [1, 7, 33]


def an_expert_that_a_row_did_not_choose_cannot_spoil_it(rig):
    rig.fill([9, 9])
    clean = rig.step([4, 5], [9, 9])
    first, second = map(set, rig.kernel.expert_choices()[0].tolist())
    with changed(rig.weights["model.layers.0.mlp.up_proj.weight"]) as (stack,):
        stack[min(second - first)] = torch.nan
        logits = rig.step([4, 5], [9, 9])
    assert torch.equal(logits[0], clean[0])
    assert rig.kernel.next_tokens.tolist() == [int(clean[0].argmax()), -1]


def a_score_that_is_not_finite_fails_the_row(rig):
    """Whichever end of the order it takes, and with no address out of range."""
    rig.fill([9])
    for bad in (torch.nan, torch.inf, -torch.inf):
        with changed(rig.weights[ROUTER]) as (router,):
            router[38, 5] = bad
            rig.step([4], [9])
        assert rig.kernel.next_tokens[0] == -1
        assert len(set(rig.kernel.expert_choices()[0, 0].tolist()) & set(range(40))) == 3


CHECKS = (
    repeats_are_bit_identical_whatever_the_neighbour_does,
    a_row_that_is_not_finite_fails_alone,
    the_lower_expert_wins_a_tie,
    an_expert_that_a_row_did_not_choose_cannot_spoil_it,
    a_score_that_is_not_finite_fails_the_row,
)
