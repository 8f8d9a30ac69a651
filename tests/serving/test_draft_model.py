"""A service with a draft model, on the CPU."""

from functools import partial
from itertools import cycle
from random import Random
from types import SimpleNamespace

import pytest

from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.serving.api import Sampling
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.sequences import CheckedRequest, SequenceState
from adamk.scheduling.speculation import Speculation
from adamk.spec import SpeculationSpec
from tests.graphs import decoder
from tests.runtime.samples import bundle_of, preset, write_artifact
from tests.serving import contract, draft_contract, speculation_contract
from tests.serving.clients import serving


def with_draft(folder, graph, draft_graph):
    checkpoint, shape = preset(eos_token_id=[0, 2]), (contract.BATCH_SIZES, contract.CONTEXT)
    draft = bundle_of(checkpoint, draft_graph, *shape, speculation=SpeculationSpec("lookup", 1))
    speculation = SpeculationSpec("acme/draft", draft_contract.TOKENS)
    return write_artifact(folder, checkpoint, graph, *shape, speculation=speculation, draft=draft)


pytestmark = pytest.mark.usefixtures("two_steps_in_flight")


@pytest.fixture(scope="module")
def drafted(artifact, tmp_path_factory):
    return with_draft(tmp_path_factory.mktemp("drafted"), artifact.graph, artifact.graph)


@pytest.mark.parametrize("check", draft_contract.CHECKS)
def test_contract(check, drafted, weights, reference):
    check(partial(draft_contract.drafting, drafted, weights), weights, reference)


@pytest.mark.parametrize(
    "check", [check for check in speculation_contract.CHECKS if "not_finite" not in check.__name__]
)
def test_contract_of_speculation(check, drafted, weights, reference, open_client):
    check(partial(draft_contract.drafting, drafted, weights, draft_contract.disturbed(weights)), reference, open_client)


@pytest.mark.parametrize("vocabulary", [150, 260])
def test_the_vocabularies_may_differ_in_size(tmp_path, artifact, weights, reference, vocabulary):
    graph = decoder(hidden=64, inner=64, heads=1, kv_heads=1, layers=1, vocabulary=vocabulary)
    drafted = with_draft(tmp_path, artifact.graph, graph)
    with draft_contract.drafting(drafted, weights, random_weights(graph, "cpu")) as client:
        contract.assert_all_greedy(client, reference, [contract.prompt_of(40), [202] * 3], 30)
        client.generate([[202] * 3], 30, sampling=Sampling(temperature=9, repetition_penalty=1.2))


def test_the_draft_does_not_prefill_a_prefix_again(drafted, weights, monkeypatch):
    prompt, forward, passes = contract.prompt_of(100), Interpreter.forward, []
    with draft_contract.drafting(drafted, weights, weights) as client:
        client.generate([prompt], 5)
        monkeypatch.setattr(Interpreter, "forward", lambda self, rows: passes.extend(rows) or forward(self, rows))
        client.generate([prompt], 5)
    assert min(row.start for row in passes) == 96


def simulated(chance, length, tokens, host_ms=0.2, draft_ms=0.46, misjudged=1, head=None, stalls=()):
    """The gain over plain decoding, and the `Speculation`, whose time for a plain step is `misjudged`-fold.

    The first rounds take longer by `stalls`, in ms.
    """
    random, spent, made, stalls = Random(0), 0, 0, iter(stalls)

    def step_ms(rows):
        return 4.9 + 0.025 * next(size for size in (1, 4, 8, 16) if size >= rows)

    speculation = Speculation(
        [4, 8, 16], lambda rows, _: step_ms(rows) * (misjudged if rows == 1 else 1), draft_ms=lambda *_: draft_ms,
        clock=lambda: spent / 1e3, head=head,
    )  # fmt: skip
    while made < tokens:
        sequence = SequenceState(CheckedRequest("", [1] * 9, length), False, [1] * 9, launched=1, tokens=[1], drafted=9)
        while sequence.launched < length:
            (draft,) = speculation.drafts([sequence], [length - sequence.launched - 1]) or [[]]
            sequence.launched += 1
            kept = next((at for at in range(len(draft)) if random.random() >= chance), len(draft))
            spent += step_ms(1 + len(draft)) + (host_ms + draft_ms * (1 if head else len(draft))) * bool(draft)
            if draft:
                spent += next(stalls, 0)
                speculation.note_round([sequence], [len(draft)], [kept])
            else:
                speculation.note_plain_step([sequence])
                speculation.note_landing([sequence])
            sequence.launched, made = sequence.launched + kept, made + 1 + kept
            sequence.tokens += [1] * (1 + kept)
            sequence.drafted = sequence.length - 1
    return made * step_ms(1) / spent, speculation


@pytest.mark.parametrize(("chance", "least_gain"), [(0, 0.98), (0.1, 0.98), (0.3, 0.98), (0.6, 1.3), (0.9, 2.5)])
@pytest.mark.parametrize(("length", "host_ms"), [(20, 0.2), (1000, 0.2), (1000, 1.0)])
def test_on_a_simulated_clock_a_poor_draft_costs_under_2_percent(chance, least_gain, length, host_ms):
    gain, speculation = simulated(chance, length, 6000, host_ms)
    assert gain > least_gain
    assert chance < 0.6 or speculation.host_ms == pytest.approx(host_ms, rel=0.2)


def test_a_first_request_does_not_spend_the_allowance_on_a_useless_head():
    assert simulated(0, 200, 199, draft_ms=1.1, head=SimpleNamespace(block=16))[0] > 0.98


def test_a_plain_step_that_was_timed_in_a_busy_moment_hides_no_loss():
    assert simulated(0, 100, 6000, draft_ms=1.1, misjudged=1.25, head=SimpleNamespace(block=16))[0] > 0.98


@pytest.mark.parametrize("stalls", [[30], [0, 0, 100], [0] * 9 + [300]])
def test_rounds_that_gain_nothing_answer_for_a_busy_hosts_stalls(stalls):
    head = SimpleNamespace(block=16)
    assert simulated(0, 500, 20_000, draft_ms=1.1, head=head, stalls=cycle(stalls))[0] > 0.98


@pytest.mark.parametrize("stall_ms", [0, 30])
@pytest.mark.parametrize(("source", "round_ms"), [("lookup", 5.3), ("lookup", 9), ("grammar", 14)])
def test_drafts_from_the_host_that_gain_nothing_cost_under_2_percent(source, round_ms, stall_ms):
    """The text breaks every match that is drafted. The grammar forces one token, in a round that was timed too low."""
    random, spent, rounds = Random(0), 0, 0
    speculation = Speculation([16], lambda *_: 4.9, clock=lambda: spent / 1e3, guesses=source == "lookup")
    for _ in range(40):
        prompt = list(range(8)) * 9
        sequence = SequenceState(CheckedRequest("", prompt, 500), False, prompt, launched=1, tokens=[0])
        while sequence.launched < 490:
            sequence.forced = [0] * (source == "grammar")
            (draft,) = speculation.drafts([sequence], [8]) or [[]]
            kept, rounds = len(sequence.forced) * bool(draft), rounds + bool(draft)
            spent += round_ms + stall_ms * (random.random() < 0.3) if draft else 4.9
            if draft:
                speculation.note_round([sequence], [len(draft)], [kept])
            else:
                speculation.note_plain_step([sequence])
                speculation.note_landing([sequence])
            sequence.tokens += [(draft[0] + 1 if draft else sequence.tokens[-1] + 1) % 8] * (1 + kept)
            sequence.launched += 1 + kept
    assert rounds > 20 and 40 * 489 * 4.9 / spent > 0.98


def test_a_stall_does_not_end_rounds_that_gain():
    stalled, calm = (simulated(0.8, 500, 2000, stalls=stalls)[0] for stalls in ([300], []))
    assert 1 / stalled < 1.02 / calm + 300 / (2000 * 4.9)


def test_after_a_slow_spell_rounds_come_back():
    speculation = Speculation([4], lambda *_: 5, draft_ms=lambda *_: 0.8, host_ms=50)
    sequence = SequenceState(CheckedRequest("", [1], 9999), False, [1], launched=1, drafted=1)
    assert not speculation.drafts([sequence], [3])
    for _ in range(1000):
        speculation.note_plain_step([sequence])
    assert speculation.drafts([sequence], [3])


def test_without_its_weights_the_draft_gives_way_to_lookup(drafted, weights, reference):
    with serving(drafted, weights) as client:
        assert "The draft model is not in use" in client.service.notes[-1]
        contract.assert_all_greedy(client, reference, [speculation_contract.EVERY_TOKEN], 20)
        assert client.service.statistics().draft_tokens
