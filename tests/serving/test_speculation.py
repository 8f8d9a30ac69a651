"""Lookup, the choice of drafts, and a service that speculates on the CPU."""

from itertools import islice
from random import Random

import pytest

from adamk.runtime import load
from adamk.scheduling.lookup import Lookup
from adamk.scheduling.sequences import CheckedRequest, SequenceState
from adamk.scheduling.speculation import Speculation
from adamk.spec import SpeculationSpec
from tests.runtime.samples import preset, write_artifact
from tests.serving import contract, speculation_contract
from tests.serving.clients import serving


@pytest.fixture(scope="module", params=[None, 5], ids=["adaptive", "fixed"])
def speculating(request, artifact, tmp_path_factory):
    shape, speculation = (contract.BATCH_SIZES, contract.CONTEXT), SpeculationSpec("lookup", request.param)
    folder, checkpoint = tmp_path_factory.mktemp("lookup"), preset(eos_token_id=[0, 2])
    return write_artifact(folder, checkpoint, artifact.graph, *shape, speculation=speculation)


@pytest.mark.parametrize("check", speculation_contract.CHECKS)
def test_contract(check, speculating, weights, reference, open_client):
    def open_speculating(poisoned=None, **options):
        return serving(speculating, contract.with_poison(weights, poisoned), **options)

    check(open_speculating, reference, open_client)


def test_generate_gives_the_same_tokens_in_fewer_steps(artifact, speculating, weights):
    prompts = [contract.prompt_of(8) * 3, speculation_contract.EVERY_TOKEN, [5]]
    plain, drafted = (
        load(it, weights, "cpu").generate_batch(prompts, 150, ignore_eos=True) for it in (artifact, speculating)
    )
    assert drafted == plain
    assert [each.steps for each in plain] == [len(each.token_ids) - 1 for each in plain]
    assert sum(each.steps for each in drafted) < sum(each.steps for each in plain)


@pytest.mark.parametrize("seed", range(30))
def test_a_lookup_goes_on_from_a_longest_match(seed):
    random = Random(seed)
    text = random.choices(range(random.randint(2, 9)), k=80)
    start = random.randint(1, 20)
    lookup = Lookup(text[:start], 80)
    for end in range(start, 80):
        lookup.follow(text[start:end])
        seen, drafts = text[:end], []
        for size in range(1, 9):
            places = [at for at in range(size, end) if seen[at - size : at] == seen[-size:]]
            drafts = [(seen[at:] * 5)[:5] for at in places] or drafts
        assert [token for token, _ in islice(lookup.guesses(), 5)] in (drafts or [[]])


def sequence_of(prompt, tokens, **fields):
    request = CheckedRequest("", prompt, 10_000, **fields)
    return SequenceState(request, False, prompt, launched=len(tokens), tokens=tokens)


def costing(base_ms, row_ms, **fields):
    return Speculation(
        [4, 8, 16], lambda rows, _: base_ms + row_ms * next(n for n in (1, 4, 8, 16) if n >= rows), **fields
    )


def test_drafts_are_as_long_as_pays():
    copying = sequence_of(list(range(100)), list(range(40)))
    assert costing(5, 0.02).drafts([copying], [99]) == [list(range(40, 55))]
    assert costing(5, 0.02).drafts([copying], [2]) == [[40, 41]]
    assert costing(5, 0.1, budget_ms=6.1).drafts([copying], [99]) == [list(range(40, 47))]
    assert costing(0, 1).drafts([copying], [99]) == []
    assert costing(0, 1, tokens=2).drafts([copying], [99]) == [[40, 41]]
    assert costing(0, 1, tokens=9, budget_ms=4.5).drafts([copying], [99]) == [[40, 41, 42]]
    assert costing(5, 0).drafts([copying] * 16, [99] * 16) == []


def test_spare_rows_go_to_the_likeliest_tokens_and_none_to_an_end_token():
    ending = sequence_of(list(range(100)), list(range(40)), end_tokens=frozenset({43}))
    copying, fresh, unsure = (sequence_of(list(range(100)), tokens) for tokens in (list(range(40)), [500], [7]))
    assert costing(5, 0.02).drafts([fresh, unsure, ending, copying], [99] * 4) == [
        [],
        [],
        [40, 41, 42],
        list(range(40, 49)),
    ]


@pytest.mark.parametrize("repeats", [0, 0.1, 0.3, 0.5, 0.9])
@pytest.mark.parametrize(("base_ms", "row_ms"), [(4.9, 0.025), (0.43, 0.03), (1.3, 1)])
def test_on_a_simulated_clock_speculation_costs_under_2_percent(base_ms, row_ms, repeats):
    """Text over few tokens is full of short matches that mislead. With the chance `repeats`, a token is a copy."""
    random, speculation = Random(0), costing(base_ms, row_ms)
    text = random.choices(range(30), k=300)
    while len(text) < 1300:
        text.append(text[-250] if random.random() < repeats else random.randrange(30))
    sequence, spent = sequence_of(text[:300], text[300:301]), 0
    while (at := 300 + len(sequence.tokens)) < 1280:
        (draft,) = speculation.drafts([sequence], [15]) or [[]]
        spent += speculation.step_ms(1 + len(draft), at) + speculation.host_ms * bool(draft)
        kept = next((n for n, token in enumerate(draft) if token != text[at + n]), len(draft))
        sequence.tokens += text[at : at + kept + 1]
    plain = (len(sequence.tokens) - 1) * speculation.step_ms(1, 0)
    assert spent < plain * (0.5 if repeats == 0.9 and base_ms > 4 else 1.02)
