"""A prompt's log probabilities, and the parameters that steer a draw, over the CPU engine."""

import pytest

PROMPT = [1, 70, 71, 72]
GREEDY = {"temperature": 0, "ignore_eos": True}


def test_an_echoed_reply_scores_as_it_did_when_it_was_drawn(served):
    (drawn,) = served.answer(prompt=PROMPT, max_tokens=1, logprobs=2, return_token_ids=True, **GREEDY)["choices"]
    answer = served.answer(prompt=PROMPT + drawn["token_ids"], max_tokens=0, logprobs=2, echo=True, n=2)
    assert answer["usage"]["completion_tokens"] == 0
    for choice in answer["choices"]:
        logprobs = choice["logprobs"]
        assert (choice["finish_reason"], logprobs["token_logprobs"][0], len(logprobs["tokens"])) == ("length", None, 5)
        assert logprobs["top_logprobs"][-1] == pytest.approx(drawn["logprobs"]["top_logprobs"][0], abs=1e-3)


def test_an_echo_with_new_tokens_has_its_offsets_streamed_or_not(served):
    body = {"prompt": "ab", "max_tokens": 2, "echo": True, "logprobs": 0, "logit_bias": {"70": 100}, **GREEDY}
    (choice,), pieces = served.answer(**body)["choices"], [event["choices"][0] for event in served.events(**body)]
    assert choice["text"] == "".join(piece["text"] for piece in pieces) == "abdd"
    assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (["<s>", *"abdd"], [0, 0, 1, 2, 3])
    for key in ("tokens", "text_offset", "token_logprobs"):
        assert [it for piece in pieces for it in piece["logprobs"][key]] == choice["logprobs"][key]


def test_prompt_logprobs_have_vllms_shape(served):
    (choice,) = served.answer(prompt=PROMPT, max_tokens=0, prompt_logprobs=2, echo=True, logprobs=0)["choices"]
    first, *places = choice["prompt_logprobs"]
    assert first is None and [next(iter(place)) for place in places] == ["70", "71", "72"]
    assert [next(iter(place.values()))["logprob"] for place in places] == choice["logprobs"]["token_logprobs"][1:]
    assert all({1, 2} <= {entry["rank"] for entry in place.values()} for place in places)
    assert [len(top) for top in choice["logprobs"]["top_logprobs"][1:]] == [1, 1, 1]
    chat = served.answer(messages=[{"role": "user", "content": "a"}], max_tokens=1, prompt_logprobs=0)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert served.answer(prompt=[1], max_tokens=0, prompt_logprobs=0)["choices"][0]["prompt_logprobs"] == [None]


def test_min_p_and_min_tokens_reach_the_draw(served):
    def tokens(**body):
        return served.answer(prompt=PROMPT, max_tokens=5, return_token_ids=True, **body)["choices"][0]["token_ids"]

    assert (
        tokens(min_p=1, temperature=50, logit_bias={"9": 50}, seed=0)
        == [9] * 5
        != tokens(temperature=50, logit_bias={"9": 50}, seed=0)
    )
    assert tokens(logit_bias={"2": 100, "70": 50}, min_tokens=2) == [70, 70, 2]
    (choice,) = served.answer(prompt=PROMPT, logit_bias={"70": 100}, stop="d", min_tokens=3)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ddd", "stop")


def test_the_scores_in_one_answer_are_limited(served, artifact, monkeypatch):
    monkeypatch.setattr("adamk.runtime.http.parsing._MOST_SCORES", 0)
    body = {"prompt": PROMPT * (artifact.max_context // 4 - 1), "max_tokens": 0, "prompt_logprobs": 20}
    response = served.post(**body, n=2)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "n")
    assert len(served.answer(**body)["choices"][0]["prompt_logprobs"]) == len(body["prompt"])


@pytest.mark.parametrize("number", [2**31, 2**63, 10**30, -(10**30)])
def test_no_number_fails_the_engine(served, number):
    names = ["min_tokens", "top_k", "seed", "prompt_logprobs", "logprobs", "truncate_prompt_tokens", "n", "min_p"]
    bodies = [{name: number} for name in names] + [{"stop_token_ids": [number], "min_tokens": 1}]
    bodies += [{"logit_bias": {str(number): 1}}, {"logit_bias": {"70": number}}]
    beam = {"use_beam_search": True, "temperature": 0}
    bodies += [beam | {"length_penalty": number}, beam | {"stop_token_ids": [number]}, beam]
    for body in bodies:
        asked = {"prompt": PROMPT * 9, "max_tokens": max(number, 2), "temperature": 1} | body
        assert served.post(**asked).status_code in (200, 400), body
