"""What python.md, retrieval.md and speculation.md add to 0.1.0's."""

from queue import SimpleQueue

import pytest
from safetensors.torch import load_file

import adamk
from adamk.runtime import FrozenWeights
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import Beam, Options, Request, Sampling

PROMPT = [1, 17, 40, 99]


@pytest.fixture(scope="module")
def engine(shell, workplace):
    shell("adamk pull featured.tar --out featured")
    with adamk.load("featured", device="cpu") as engine:
        yield engine


def events_of(request):
    steps = SimpleQueue()
    service = open_service("featured", device="cpu", options=Options(long_chunk_tokens=64))
    service.start(steps.put)
    service.submit([request])
    service.drain()
    service.close()
    return [event for _ in range(steps.qsize()) for event in steps.get()]


def test_beam_search(engine):
    ranked = engine.beam_search("Wear a", 4, choices="products")
    assert {item.text: list(item.item_ids) for item in ranked}[" hats"] == ["sku-2"]
    assert [item.score for item in ranked] == sorted((item.score for item in ranked), reverse=True)
    tree = engine.choice_tree([" cap", " boots"], chat=False, on_progress=None)
    (best,) = engine.beam_search("Wear a", 1, choices=tree, length_penalty=1)
    assert best.text in (" cap", " boots") and best.finish_reason == "stop"
    free = engine.beam_search(PROMPT, 3, max_tokens=2, ignore_eos=True, chat=False)
    assert len({tuple(item.token_ids) for item in free}) == 3


def test_a_completion_counts_its_steps(engine):
    assert 2 <= engine.generate(PROMPT, 9, ignore_eos=True).steps <= 8


def test_frozen_weights():
    with adamk.load("artifact", device="cpu") as stored:
        expected = stored.generate(PROMPT, 4).token_ids
    with adamk.load("artifact", weights=FrozenWeights(load_file("model/model.safetensors")), device="cpu") as given:
        assert given.generate(PROMPT, 4).token_ids == expected


@pytest.mark.usefixtures("engine")
def test_the_service():
    (event,) = events_of(Request("a", PROMPT, 2, beam=Beam(3), cache_scope="tenant"))
    assert len(event.ranked) == 3
    sampling = Sampling(temperature=1, logit_bias={77: 100}, min_tokens=2, min_p=0.5, prompt_logprobs=2)
    first, *rest = events_of(Request("b", PROMPT, 3, sampling=sampling))
    assert [event.token for event in (first, *rest)] == [77] * 3 and len(first.prompt_logprobs) == len(PROMPT) - 1
