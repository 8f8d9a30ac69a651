"""Recurrent state under batches, reused prefixes, pauses, drafts and beams. A reference runs each text afresh."""

from random import Random

import pytest
import torch

from adamk.runtime import load
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.serving import opening
from adamk.runtime.serving.api import Beam, ParameterError, Sampling
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.rows import Row
from adamk.spec import SpeculationSpec
from tests.graphs import decoder, hybrid
from tests.runtime.samples import preset, write_artifact
from tests.serving.clients import serving, tokens_of

GRAPH = hybrid(decoder(hidden=64, inner=64, heads=2, kv_heads=1), [1, 0], 2, 1, 32, 32)
WEIGHTS = {name: tensor.float() for name, tensor in random_weights(GRAPH, "cpu").items()}
CONTEXT, PAGE = 96, 16


def text(seed, length):
    return Random(seed).choices(range(3, GRAPH.vocabulary), k=length)


def logprobs_after(tokens):
    cache = PagedCache(GRAPH, 1, CONTEXT, "cpu", torch.float32)
    return Interpreter(GRAPH, WEIGHTS, cache).forward([Row(tokens, 0, [0])])[0].log_softmax(-1)


def run(client, *prompts, tokens=3, **fields):
    """Checks every token and its probability. Gives the prompt's tokens that each request found cached."""
    results = client.run(*(client.request(it, tokens, sampling=Sampling(logprobs=0), **fields) for it in prompts))
    for prompt, events in zip(prompts, results, strict=True):
        reply = tokens_of(events)
        assert len(reply) == tokens
        for at, event in enumerate(events):
            wanted = logprobs_after([*prompt, *reply[:at]])
            assert event.logprobs.chosen == pytest.approx(float(wanted.max()), abs=1e-4), (len(prompt), at)
    return [events[0].admission.cached_tokens for events in results]


def artifact_in(folder, graph=GRAPH, **options):
    return write_artifact(folder, preset(), graph, (1, 3), CONTEXT, **options)


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return artifact_in(tmp_path_factory.mktemp("hybrid"), beam_width=3)


def test_a_prefix_is_reused_only_up_to_a_snapshot(artifact):
    system, first = text(0, 2 * PAGE + 3), text(1, 30)
    with serving(artifact, WEIGHTS) as client:
        assert run(client, system + first) == [0]
        assert run(client, system + first) == [4 * PAGE]
        assert run(client, system + first + text(2, 20)) == [4 * PAGE]
        assert run(client, system + text(3, 20)) == [0]  # The pages are there. It leaves a snapshot where it parts.
        assert run(client, system + text(4, 20), system + text(5, 2)) == [2 * PAGE] * 2
        assert run(client, system + first, cache_scope="another") == [0]


@pytest.mark.parametrize("chunk_tokens", [7, 200])
def test_random_traffic_over_two_snapshots(artifact, monkeypatch, chunk_tokens):
    monkeypatch.setattr(opening, "_snapshots", lambda *_: 2)
    random, found = Random(chunk_tokens), []
    with serving(artifact, WEIGHTS, chunk_tokens=chunk_tokens) as client:
        for _ in range(8):
            prompts = [text(random.randrange(2), random.choice((1, 16, 17, 33, 40, 50))) for _ in range(4)]
            found += run(client, *prompts, tokens=2)
    assert any(found)


def test_a_paused_sequence_goes_on_where_it_was(artifact):
    with serving(artifact, WEIGHTS, cache_tokens=CONTEXT) as client:
        run(client, text(0, 18), text(1, 19), tokens=34)
        assert client.service.statistics().preemptions


def test_drafts_that_are_kept_in_part(tmp_path, monkeypatch):
    """The drafts are the true reply, with every third or fifth token spoilt. They are cut to the graph's chains."""
    prompts, replies = [text(0, 9), text(1, 20)], []
    for prompt in prompts:
        replies.append(whole := list(prompt))
        whole += (int(logprobs_after(whole).argmax()) for _ in range(20))

    def guesses(_, sequence):
        whole, every = (replies[0], 3) if sequence.request.prompt[0] == prompts[0][0] else (replies[1], 5)
        start = len(sequence.request.prompt) + len(sequence.tokens)
        return ((whole[at] if at % every else 1, 1.0) for at in range(start, len(whole)))

    monkeypatch.setattr("adamk.scheduling.speculation.Speculation._likely", guesses)
    artifact = artifact_in(tmp_path, GRAPH.with_chain_rows(4), speculation=SpeculationSpec("lookup", tokens=6))
    with serving(artifact, WEIGHTS) as client:
        run(client, *prompts, tokens=20)
        statistics = client.service.statistics()
    assert 0 < sum(statistics.accepted_tokens) < statistics.draft_tokens
    assert statistics.accepted_tokens[2] and not statistics.accepted_tokens[3]


def best_beams(prompt, width, depth):
    beams = [(0.0, [])]
    for _ in range(depth):
        tops = ((score, tokens, logprobs_after(prompt + tokens).topk(width)) for score, tokens in beams)
        longer = ((score + float(it), [*own, int(at)]) for score, own, top in tops for it, at in zip(*top, strict=True))
        beams = sorted(longer, reverse=True)[:width]
    return beams


def test_beams_beside_each_other_and_beside_plain_requests(artifact):
    prompts = text(0, 14), text(1, 20)
    with serving(artifact, WEIGHTS) as client:
        searches = [client.request(prompt, 5, beam=Beam(3)) for prompt in prompts]
        client.service.submit(searches[:1])
        run(client, text(2, 9), tokens=6)
        again = client.request(prompts[0], 5, beam=Beam(3))
        results = [*client.finish(searches[0]), *client.run(searches[1], again)]
    for prompt, (event,) in zip((*prompts, prompts[0]), results, strict=True):
        scores, tokens = zip(*best_beams(prompt, 3, 5), strict=True)
        assert [list(it.token_ids) for it in event.ranked] == list(tokens)
        assert [it.score for it in event.ranked] == pytest.approx(scores, abs=1e-4)


def test_choices_are_ranked_and_a_wider_beam_is_refused(artifact):
    engine, prompt = load(artifact, WEIGHTS, "cpu"), text(0, 14)
    for item in engine.beam_search(prompt, 3, choices=[[5, 6, 7], [5, 8, 9], [4, 6, 7]]):
        own = item.token_ids
        assert item.score == pytest.approx(
            sum(float(logprobs_after(prompt + own[:at])[own[at]]) for at in range(3)), abs=1e-4
        )
    with pytest.raises(ParameterError, match=r"room for 3\. .* deploy with beam.width=4"):
        engine.beam_search(prompt, 4)
