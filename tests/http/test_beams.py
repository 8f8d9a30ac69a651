"""Beam search as clients see it."""

import pytest

import adamk
from adamk.runtime.serving.api import Admission, Event, Ranked
from tests.checkpoint.samples import read, write_checkpoint, write_tokenizer
from tests.http.harness import TEMPLATE, running
from tests.runtime.samples import write_artifact

BEAM = {"use_beam_search": True, "n": 3}
MESSAGES = [{"role": "user", "content": "a"}]
ITEMS = {"hello": ["1", "2"], "hello world": ["3"], "<b_3>": ["4"], "do": []}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Its tokenizer can start a text with or without a space."""
    folder = write_checkpoint(tmp_path_factory.mktemp("shop") / "model", eos_token_id=2)
    write_tokenizer(folder, "sentencepiece", ["<b_3>"], chat_template=TEMPLATE)
    (file := folder.parent / "ads.csv").write_text("id,text\n1,hello\n2,hello\n3,hello world\n4,<b_3>\n,do")
    artifact = write_artifact(folder.parent, read(folder), batch_sizes=(8,), max_context=64, beam_width=16)
    with running(artifact, "--choice-list", f"ads={file}", "--no-prefix-reuse") as served:
        served.engine = adamk.load(artifact.path, device="cpu")
        yield served


def test_a_catalogues_items_come_best_first_with_their_scores_and_ids(shop):
    answer = shop.answer(prompt=["do", "hello"], choice_list="ads", use_beam_search=True, n=5, return_token_ids=True)
    assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2, 3, 5, 6, 7, 8]
    for prompt, choices in (("do", answer["choices"][:4]), ("hello", answer["choices"][4:])):
        assert {choice["text"]: choice["item_ids"] for choice in choices} == ITEMS
        expected = shop.engine.beam_search(prompt, 5, choices=list(ITEMS))
        assert [choice["text"] for choice in choices] == [item.text for item in expected]
        assert [choice["score"] for choice in choices] == pytest.approx([item.score for item in expected])
    assert answer["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in answer["choices"])
    assert answer["usage"]["prompt_tokens"] == 4


def test_a_chat_gets_each_item_once_however_it_can_be_spelt(shop):
    choices = shop.answer(messages=MESSAGES, guided_choice=list(ITEMS), use_beam_search=True, n=16)["choices"]
    assert sorted(choice["message"]["content"] for choice in choices) == sorted(ITEMS)
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    assert (scores := [choice["score"] for choice in choices]) == sorted(scores, reverse=True)


def test_free_text_is_what_the_engine_finds_streamed_or_not(shop):
    body = {"prompt": "hello", "max_tokens": 3, "length_penalty": 1, "temperature": 0, **BEAM}
    before = shop.metric("generation_tokens_total")
    answer = shop.answer(**body)
    assert shop.metric("generation_tokens_total") - before == answer["usage"]["completion_tokens"] == 9
    expected = shop.engine.beam_search("hello", 3, max_tokens=3, length_penalty=1)
    found = [(choice["text"], choice["score"], choice["finish_reason"]) for choice in answer["choices"]]
    assert found == [(item.text, pytest.approx(item.score), "length") for item in expected]
    assert [event["choices"][0] for event in shop.events(**body)] == answer["choices"]


def test_the_reasoning_of_each_output_comes_apart(actor, monkeypatch):
    tokens = [tuple(actor.tokenizer.encode(text, special_tokens=False)) for text in ("<think>a</think>b", "<think>c")]
    ranked = [Ranked(tokens[0], -1, "stop", 2), Ranked(tokens[1], -2, "length")]
    last = {"admission": Admission(0, 0), "ranked": ranked}
    monkeypatch.setattr(actor.service, "_events", lambda it: iter([Event(it.id, None, "stop", **last)]))
    choices = actor.answer(messages=MESSAGES, **BEAM)["choices"]
    found = [(it["message"]["reasoning"], it["message"]["content"], it["finish_reason"]) for it in choices]
    assert found == [("a", "b", "stop"), ("c", "", "length")] and actor.service.requests[0].max_tokens == 16


def test_what_a_search_cannot_do_gets_a_400(shop):
    for body, parameter in (
        ({"n": 257}, "n"),
        ({"n": 33, "max_tokens": 1}, "n"),
        ({"n": 32, "max_tokens": 60}, "n"),
        ({"temperature": 0.5}, "temperature"),
        ({"top_k": 5}, "top_k"),
        ({"logprobs": 0}, "logprobs"),
        ({"stop": "a"}, "stop"),
        ({"length_penalty": 5}, "length_penalty"),
        ({"use_beam_search": False, "length_penalty": 2}, "length_penalty"),
    ):
        response = shop.post(prompt="a", **BEAM | body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, parameter), response.text
