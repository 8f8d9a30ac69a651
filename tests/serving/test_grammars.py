"""Grammars on the CPU, without drafts and with a head's. The contract of speculation has the other drafts."""

from functools import partial
from itertools import count

import pytest

from adamk.errors import InputError
from adamk.runtime.serving import grammar
from adamk.runtime.serving.api import Beam
from adamk.runtime.serving.executor import Executor, PendingStep
from adamk.runtime.weights.given import random_weights
from tests.drafts import samples as heads
from tests.runtime.samples import preset, write_artifact
from tests.serving import contract, grammar_contract
from tests.serving.clients import serving
from tests.serving.grammar_contract import PIECES, RECORD, SAMPLINGS, drawn_outputs, matcher_of

BUILDS = {"plain": {}, "trees": {"beam_width": 8}, "chains": {"chain_rows": 16}}
pytestmark = pytest.mark.usefixtures("two_steps_in_flight")


@pytest.fixture(scope="module", params=BUILDS)
def open_built(request, artifact, weights, tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("grammars"), (contract.BATCH_SIZES, contract.CONTEXT)
    built = write_artifact(folder, preset(eos_token_id=[0, 2]), artifact.graph, *shape, **BUILDS[request.param])
    return partial(serving, built, weights)


@pytest.mark.parametrize("check", grammar_contract.CHECKS)
def test_contract(check, open_built, reference):
    check(open_built, reference)


@pytest.mark.parametrize("open_built", ["trees", "chains"], indirect=True)
def test_forced_tokens_that_share_a_step_change_no_draw(open_built, open_client):
    with open_built() as client, open_client() as plain:
        assert drawn_outputs(client) == drawn_outputs(plain)


@pytest.mark.parametrize("open_built", ["trees"], indirect=True)
def test_steps_with_chains_and_beams_are_masked_too(open_built, open_client, monkeypatch):
    monkeypatch.setattr("adamk.runtime.serving.admission._prefill_ms", lambda _: 1e9)
    with open_built() as client, open_client() as plain:
        client.service.submit([search := client.request([5, 6], 40, beam=Beam(3))])
        assert drawn_outputs(client) == drawn_outputs(plain)
        assert client.finish(search)[0][-1].ranked and not client.service.statistics().prefill_chunks


@pytest.mark.parametrize("kind", heads.HEADS)
def test_a_draft_head_changes_no_draw(tmp_path, kind):
    config, tensors = heads.HEADS[kind]
    built = heads.artifact_with(heads.write_head(tmp_path / "head", config, tensors()))
    plain = write_artifact(tmp_path / "plain", preset(), heads.GRAPH, contract.BATCH_SIZES, contract.CONTEXT)
    weights = {name: tensor.float() for name, tensor in random_weights(heads.GRAPH, "cpu").items()}
    with serving(built, weights) as client, serving(plain, weights) as other:
        assert drawn_outputs(client, SAMPLINGS[-1:]) == drawn_outputs(other, SAMPLINGS[-1:])
        figures = client.service.statistics()
        assert 0 < sum(figures.accepted_tokens) < figures.draft_tokens


def test_a_pass_is_queued_before_the_last_step_is_awaited_and_its_mask_after(open_client, monkeypatch):
    order = []

    def note(kind, name, letter):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given: order.append(letter) or method(*given))

    with open_client() as client:
        request = client.request([5], 3, matcher=matcher_of(RECORD))
        note(Executor, "launch_masked", "p")
        note(grammar.Matcher, "masks", "m")
        note(PendingStep, "wait", "w")
        client.run(request)
    assert "".join(order) == "pm" + "pwm" * 2 + "w"


def test_a_grammar_that_stays_slow_fails(monkeypatch):
    matcher, token = matcher_of("a+"), PIECES.index(b"a")
    monkeypatch.setattr(grammar, "thread_time", partial(next, count(step=0.1)))
    for _ in range(5):
        matcher.advance(token)
    assert matcher.error is None
    for _ in range(10):
        matcher.advance(token)
    assert "ms a token" in matcher.error and not matcher.masks()


def test_a_grammar_that_allows_nothing_is_refused():
    with pytest.raises(InputError, match="No token can continue"):
        matcher_of("[éè]")
