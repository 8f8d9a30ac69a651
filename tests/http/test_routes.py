"""What the routes share, the routes beside generation, and the parameters that the engine never sees."""

import logging

import jsonschema
import pytest

from tests.checkpoint.dialects import TOOL
from tests.http.harness import eventually

MESSAGES = [{"role": "user", "content": "a</s>"}]
CHATS = {
    "/v1/chat/completions": lambda user: {"messages": MESSAGES, "user": user},
    "/v1/responses": lambda user: {"input": "a</s>", "user": user},
    "/v1/messages": lambda user: {"messages": MESSAGES, "max_tokens": 9, "metadata": {"user_id": user}},
}


def test_every_api_makes_the_same_request_in_the_same_scope_and_is_counted(actor):
    def request(path, user, **headers):
        body = CHATS[path](user) | {"temperature": 0.5, "top_k": 3}
        assert actor.http.post(path, json=body, headers=headers).status_code == 200
        (made,) = actor.service.requests
        return tuple(made.prompt), made.sampling, made.cache_scope

    actor.says("a")
    before = actor.metric("request_success_total", finished_reason="stop")
    second = {"authorization": "", "x-api-key": "two"}
    made = [{request(path, user, **key) for path in CHATS} for user, key in (("a", {}), ("b", {}), ("a", second))]
    assert [len(each) for each in made] == [1, 1, 1] and len(set.union(*made)) == 3
    assert actor.metric("request_success_total", finished_reason="stop") == before + 9


def test_a_clients_request_id_is_kept_but_names_no_scope(actor, caplog):
    actor.says("a")
    scopes = set()
    with caplog.at_level(logging.INFO, "adamk.server"):
        for body in ({"prompt": "a"}, {"prompt": "a", "stream": True}, {}):
            response = actor.http.post("/v1/completions", json=body, headers={"x-request-id": "mine-7"})
            assert response.headers["x-request-id"] == "mine-7"
            scopes.add(actor.service.requests[0].cache_scope)
        odd = actor.http.post("/v1/completions", json={"prompt": "a"}, headers={"x-request-id": "a status=500"})
        eventually(lambda: odd.json()["id"] in caplog.text)
    assert len(scopes) == 2 and "request_id=mine-7" in caplog.text
    assert odd.headers["x-request-id"] == odd.json()["id"] and "status=500" not in caplog.text


def test_tokenize_gives_the_prompt_that_generation_gets_and_detokenize_its_text(actor):
    actor.says("a")
    for body in (
        {"prompt": "聪</s>"},
        {"prompt": "a", "add_special_tokens": False},
        {"messages": MESSAGES, "tools": [TOOL]},
    ):
        actor.answer(**body)
        prompt = actor.service.requests[0].prompt
        expected = {"count": len(prompt), "max_model_len": 2048, "tokens": prompt, "token_strs": None}
        assert actor.http.post("/tokenize", json=body).json() == expected
        assert actor.http.post("/detokenize", json={"tokens": prompt}).json() == {"prompt": actor.prompt()}
    long = actor.http.post("/tokenize", json={"prompt": "a" * 5000, "return_token_strs": True}).json()
    assert long["token_strs"] == ["<s>", *"a" * 5000]
    for path, body, status in (
        ("/tokenize", {"prompt": "a" * (10**6 + 1)}, 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404),
        ("/detokenize", {"tokens": [320]}, 400),
    ):
        assert actor.http.post(path, json=body).status_code == status


def test_the_description_has_every_route_and_its_schemas_fit_real_bodies(actor):
    document = actor.http.get("/openapi.json").json()
    assert document["paths"].keys() == {route.path_format for route in actor.server.app.routes}
    for path, body in CHATS.items():
        schema = document | document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema).validate(body("a"))
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.Draft202012Validator(schema).validate(body("a") | {"stream": "yes"})


def test_echo_repeats_each_prompt_and_special_tokens_show_on_request(actor):
    def texts(**body):
        choices, pieces = actor.answer(**body)["choices"], [event["choices"][0] for event in actor.events(**body)]
        for choice in choices:
            assert "".join(piece["text"] for piece in pieces if piece["index"] == choice["index"]) == choice["text"]
        return [choice["text"] for choice in choices]

    actor.says("x<s>y")
    assert texts(prompt=["a</s>", "b"], echo=True, n=2) == ["a</s>xy", "a</s>xy", "bxy", "bxy"]
    assert texts(prompt=actor.tokenizer.encode("ab"), echo=True, skip_special_tokens=False) == ["<s>abx<s>y"]
    assert texts(prompt="abc", echo=True, truncate_prompt_tokens=2) == ["bcxy"]
    *start, last = actor.tokenizer.encode("a聪")
    actor.service.script = [last, 2]
    assert texts(prompt=start, echo=True) == ["a聪"]


def test_a_prompt_is_truncated_on_request(actor):
    actor.says("a")
    text = "a" * 50_000 + "bc"
    for body, expected in (
        ({"prompt": text, "truncate_prompt_tokens": 3}, "abc"),
        ({"prompt": text, "truncate_prompt_tokens": 3, "truncation_side": "right"}, "<s>aa"),
        ({"prompt": text, "truncate_prompt_tokens": -1, "max_tokens": 2046}, "bc"),
        ({"prompt": "a", "truncate_prompt_tokens": 10**6}, "<s>a"),
        ({"messages": MESSAGES, "truncate_prompt_tokens": 11}, "<s>assistant:"),
    ):
        actor.answer(**body)
        assert actor.prompt() == expected


def test_usage_can_come_with_every_token(actor):
    actor.says("ab")
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, total = actor.events(prompt="a", n=2, stream_options=options, store=True)
    for choice in (0, 1):
        counts = [tuple(event["usage"].values()) for event in events if event["choices"][0]["index"] == choice]
        assert counts == [(2, 1, 3), (2, 2, 4), (2, 3, 5)]
    assert total["usage"]["completion_tokens"] == 6
