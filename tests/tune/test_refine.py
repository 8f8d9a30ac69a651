from dataclasses import replace
from itertools import product

import pytest

from adamk.compiler import Progress
from adamk.errors import CheckError
from adamk.tune.lab import Lab, Trial
from adamk.tune.optimise import suggest
from adamk.tune.refine import refine
from tests.tune.synthetic import H100, Inline, SyntheticCard, space_of


@pytest.fixture(scope="module")
def space():
    return space_of()


@pytest.fixture(scope="module")
def pick(space):
    ((first, *_),) = space.variants(1)
    return first


def run(space, card, budget):
    lab = Lab(card, Inline())
    (outcome,) = refine(lab, space, budget, Progress())
    return outcome, lab.discards


def test_the_optimiser_combines_gains_that_the_model_calls_losses():
    choices = [dict(zip("abcdef", values, strict=True)) for values in product(range(3), repeat=6)]
    predicted = [1 + 0.005 * sum(each.values()) for each in choices]
    effects = {"a": -0.02, "b": 0.02, "c": 0.01, "d": -0.025, "e": 0.03, "f": 0.0}
    true = [ms + sum(effects[name] * each[name] for name in each) for ms, each in zip(predicted, choices, strict=True)]
    tried = {}
    for count in (10, 5, 5):
        tried |= {index: true[index] for index in suggest(choices, predicted, tried, count)}
    assert (len(tried), next(iter(tried))) == (20, 0)
    assert min(tried.values()) == min(true)
    assert sorted(predicted).index(predicted[true.index(min(true))]) > 20  # out of reach for the model's best 20


@pytest.mark.parametrize("penalty", [0.03, 0.06, 0.1])
def test_near_ties_do_not_crowd_out_a_candidate_that_the_model_calls_much_slower(penalty):
    ties = [dict(zip("abcde", values, strict=True)) | {"z": 0} for values in product(range(3), repeat=5)]
    choices, predicted = [*ties, ties[0] | {"z": 1}], [1.0] * len(ties) + [1 + penalty]
    tried = {}
    for count in (10, 5, 5):
        tried |= {index: 1 - 0.05 * choices[index]["z"] for index in suggest(choices, predicted, tried, count)}
    assert min(tried.values()) == 0.95


def test_the_optimiser_stops_when_all_are_tried_and_outlives_a_failed_pick():
    choices, predicted = [{"a": 1}, {"a": 2}, {"a": 3}], [1.0, 1.1, 1.2]
    assert suggest(choices, predicted, {}, 9) == [0, 1, 2]
    assert suggest(choices, predicted, {0: None}, 1) == [1]
    assert suggest(choices, predicted, {0: 1.0, 1: None, 2: 1.0}, 5) == []
    assert suggest(choices[:1], predicted[:1], {}, 5) == [0]


@pytest.mark.parametrize("name", ["loader_warps", "prefetch_pages"])
def test_a_planted_best_that_the_model_misjudges_is_found(space, pick, name):
    """The search passed over every other value. On this card, the best of them gains 7%."""
    rival = min(each.predicted_ms for each in space.neighbours(pick) if name in each.changes(pick))
    factor = 0.93 * pick.predicted_ms / rival
    card = SyntheticCard(quirk=lambda choices: 1 if choices[name] == pick.choices[name] else factor)

    outcome, discards = run(space, card, 20)
    assert outcome.best.choices[name] != pick.choices[name]
    assert outcome.best.measured_ms < 0.95 * outcome.pick.measured_ms
    assert (outcome.pick.choices, outcome.pick.predicted_ms) == (pick.choices, pick.predicted_ms)
    assert len({str(schedule.choices) for schedule in card.seen}) == len(outcome.candidates) == 20
    assert not discards


def test_a_budget_of_one_measures_the_searchs_pick(space, pick):
    outcome, _ = run(space, SyntheticCard(), 1)
    assert [each.choices for each in outcome.candidates] == [outcome.best.choices] == [pick.choices]


def test_a_lucky_time_does_not_win(space, pick):
    card = SyntheticCard(quirk=lambda choices: 0.5 if len(card.seen) == 3 else 1 + 0.1 * (choices != pick.choices))
    outcome, _ = run(space, card, 5)
    assert outcome.best == outcome.pick
    assert min(each.measured_ms for each in outcome.candidates) == outcome.pick.measured_ms


@pytest.mark.parametrize("passes", [0, 1])
def test_a_fast_candidate_that_fails_at_once_or_on_a_repeat_is_discarded(space, pick, passes):
    def quirk(choices):
        if choices != pick.choices:
            return 1
        if card.seen.count(pick.schedule) > passes:
            raise CheckError("Wrong logits.")
        return 0.5

    card = SyntheticCard(quirk=quirk)
    outcome, (discard,) = run(space, card, 5)
    assert (discard.choices, discard.reason) == (pick.choices, "Wrong logits.")
    assert (outcome.pick.measured_ms, len(outcome.candidates)) == (None, 4)
    assert outcome.best.choices != pick.choices


def test_no_sound_candidate_is_an_error(space):
    def quirk(_):
        raise CheckError("Wrong logits.")

    with pytest.raises(CheckError, match=r"No candidate for batch 1 and context 200.*Wrong logits"):
        run(space, SyntheticCard(quirk=quirk), 2)


def test_an_unsafe_schedule_never_reaches_the_card(space, pick):
    card = SyntheticCard()
    lab = Lab(card, Inline())
    cramped = replace(space.target, gpu=replace(H100, smem_bytes=pick.schedule.smem_bytes - 16))
    assert lab.measure(lab.enter(Trial(space.layouts.stages.graph, cramped, pick.schedule)), 200) is None
    assert "unsafe" in lab.discards[0].reason
    assert not card.seen
