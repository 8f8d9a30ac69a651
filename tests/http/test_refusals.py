"""Requests and command lines that are refused, and what the refusal says."""

import gzip
import json
import logging
import random
import socket

import openai
import pytest

from adamk.cli.main import main
from adamk.runtime.http.apis.completions import CompletionEncoder
from adamk.runtime.http.schema import ChatBody, CompletionBody
from adamk.store.places import last_time
from tests.checkpoint.samples import read, write_checkpoint, write_json, write_tokenizer
from tests.http.harness import running
from tests.runtime.samples import write_artifact

TEXT = {"prompt": "a", "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}


def saying(**message):
    return CHAT | {"messages": [{"role": "user", "content": "a"} | message]}


REFUSED = [
    (CHAT | {"echo": True}, "echo", "not supported. Leave it out, or set it to false"),
    (TEXT | {"prompt_logprobs": 0, "stream": True}, "prompt_logprobs", "needs stream to be false"),
    (TEXT | {"best_of": 2}, "best_of", "not supported"),
    (TEXT | {"suffix": "x"}, "suffix", "not supported"),
    (TEXT | {"logit_bias": {"a": 5}}, "logit_bias", "token ids"),
    (TEXT | {"logit_bias": {"320": 5}}, "logit_bias", "outside the model's vocabulary"),
    (TEXT | {"min_p": 1.1}, "min_p", "from 0 to 1"),
    (TEXT | {"min_tokens": 2}, "min_tokens", "above max_tokens"),
    (TEXT | {"max_tokens": 0, "guided_choice": ["a"]}, "max_tokens", "no room"),
    (TEXT | {"temprature": 0}, "temprature", "Did you mean temperature?"),
    (TEXT | {"stream": True, "stream_options": {"other": 1}}, "stream_options.other", "not supported"),
    (TEXT | {"structured_outputs": {"regex": "("}}, "structured_outputs.regex", "cannot be enforced"),
    (TEXT | {"structured_outputs": {"json": []}}, "structured_outputs.json", "a JSON schema"),
    (TEXT | {"structured_outputs": {}}, "structured_outputs", "should have a choice"),
    (CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "template takes no tools"),
    (CHAT | {"response_format": {"type": "json_object"}, "min_tokens": 1}, "min_tokens", "grammar"),
    (CHAT | {"reasoning_effort": "low"}, "reasoning_effort", "not supported"),
    (CHAT | {"prompt": "a"}, "prompt", "not supported"),
    (saying(content=None, tool_calls=[{"id": "1"}]), "messages[0].tool_calls[0].function", "is required"),
    (saying(content=[{"type": "image_url", "image_url": {}}]), "messages[0].content[0].type", "takes only text"),
    (saying(role="function"), "messages[0].role", "'assistant'"),
    (saying(content=None), "messages[0].content", "is required"),
    (saying(content="refuse"), "messages", "failed: not refuse"),
    (CHAT | {"messages": []}, "messages", "at least 1"),
    (CHAT | {"messages": ["a"]}, "messages[0]", "should be an object"),
    (CHAT | {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "chat_template is a setting"),
    (CHAT | {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT | {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
    (CHAT | {"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt", "only one"),
    ({"max_tokens": 1}, "prompt", "is required"),
    (TEXT | {"prompt": []}, "prompt", "empty"),
    (TEXT | {"prompt": "", "add_special_tokens": False}, "prompt", "empty"),
    (TEXT | {"prompt": [1, True]}, "prompt", "list of token ids"),
    (TEXT | {"prompt": [1, 320]}, "prompt", "320, outside the vocabulary, 0 to 319"),
    (TEXT | {"prompt": [[1], [-1]]}, "prompt", "-1, outside"),
    (CHAT | {"max_tokens": 0}, "max_tokens", "greater than or equal to 1. It is 0"),
    (TEXT | {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "leave nothing"),
    (TEXT | {"max_tokens": "5"}, "max_tokens", 'integer. It is "5"'),
    (TEXT | {"logprobs": True}, "logprobs", "integer"),
    (TEXT | {"temperature": -1}, "temperature", "0 or more"),
    (TEXT | {"top_p": -0.1}, "top_p", "from 0 to 1"),
    (TEXT | {"top_k": -2}, "top_k", "-1"),
    (TEXT | {"presence_penalty": 3}, "presence_penalty", "from -2 to 2"),
    (TEXT | {"n": 10**12}, "n", "at most 258"),
    (TEXT | {"prompt": ["a"] * 259}, "prompt", "at most 258"),
    (TEXT | {"stop": "a" * 257}, "stop[0]", "at most 256 characters"),
    (TEXT | {"stop": ["a"] * 33}, "stop", "at most 32"),
    (TEXT | {"stop_token_ids": [320]}, "stop_token_ids", "outside the vocabulary"),
    (TEXT | {"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
    (TEXT | {"guided_choice": []}, "guided_choice", "at least 1"),
    (TEXT | {"guided_choice": ["a</s>"]}, "guided_choice", "cannot write the choice 'a</s>'"),
    (TEXT | {"guided_choice": ["a"], "choice_list": ""}, "choice_list", "only one"),
    (TEXT | {"choice_list": "ads"}, "choice_list", "--choice-list"),
]


def test_a_bad_parameter_gets_a_400_that_names_it(served):
    for body, parameter, words in REFUSED:
        response = served.post(**body)
        error = response.json().get("error", {})
        assert (response.status_code, error.get("param")) == (400, parameter), response.text
        assert words in error["message"] and parameter in error["message"], error


def test_values_that_ask_for_nothing_are_taken(served):
    idle = {"logit_bias": {}, "best_of": 1, "echo": False, "stop": None, "seed": None, "user": "me", "min_p": 0.0}
    served.answer(**TEXT, **idle, suffix=None, logprobs=None, stream_options=None)
    served.answer(**CHAT, **idle, tools=[], tool_choice="none", response_format={"type": "text"}, store=False)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b'{"prompt": "a"', b'{"top_p": NaN}', b'{"prompt": "\\ud800"}', b'"\xe9"', b"[" * 10**5]
)
def test_a_body_that_is_no_json_object_gets_a_400(served, content):
    response = served.http.post("/v1/completions", content=content)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_json")


def test_a_compressed_body_is_refused_by_name(served):
    content = gzip.compress(json.dumps(TEXT).encode())
    response = served.http.post("/v1/completions", content=content, headers={"content-encoding": "gzip"})
    assert response.status_code == 400 and "Content-Encoding" in response.text


def test_no_value_of_any_parameter_is_the_servers_fault(served):
    values = [True, False, 0, -1, 2, 1.5, 10**400, 1e308, "", "a", [], [0], ["a"], [[]], [None], {}, {"choice": ["a"]}]
    generator = random.Random(0)
    # Prompts that leave room for only a few tokens.
    for base, kind in ((TEXT | {"prompt": [5] * 126}, CompletionBody), (saying(content="a" * 115), ChatBody)):
        for name in kind.model_fields:
            for value in generator.sample(values, 8):
                response = served.post(**base | {name: value})
                assert response.status_code in (200, 400, 404), (name, value, response.text)


@pytest.mark.parametrize(
    ("body", "count"),
    [({"prompt": "a" * 127}, "128"), ({"prompt": [5] * 5000}, "5000"), (saying(content="a" * 10**6), "more than 128")],
)
def test_an_overlong_prompt_gets_a_400_with_the_limit(served, body, count):
    response = served.post(**body, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "length is 128 tokens" in error["message"] and f"has {count} tokens" in error["message"]


def test_the_longest_prompt_gets_one_token(served):
    answer = served.answer(prompt="a" * 126, max_tokens=50, ignore_eos=True)
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (128, "length")


@pytest.fixture(scope="module")
def guarded(artifact):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADAMK_API_KEY", "open-sesame\n")
        with running(artifact, "--max-body-bytes", "200") as guarded:
            patch.undo()
            yield guarded


def test_the_key_guards_the_api_and_not_the_probes(guarded):
    assert guarded.openai("open-sesame").completions.create(model=guarded.server.state.artifact.name, **TEXT).choices
    with pytest.raises(openai.AuthenticationError):
        guarded.openai("open-sesam").models.list()
    routes = {route.path: route.methods for route in guarded.server.app.routes}
    assert len(routes) == 14
    for path, methods in routes.items():
        for header in (b"", b"Bearer", b"open-sesame", b"Basic open-sesame", b"Bearer \xe9"):
            response = guarded.http.request(min(methods), path, headers={"authorization": header})
            assert response.status_code == (200 if path.startswith(("/health", "/version", "/metrics")) else 401), path


def test_an_oversized_body_gets_a_413_with_the_limit(guarded):
    def post(content):
        return guarded.http.post("/v1/completions", content=content, headers={"authorization": "bearer open-sesame"})

    fitting = json.dumps(TEXT).encode().ljust(200)
    assert post(fitting).status_code == 200
    for content in (fitting + b" ", fitting.ljust(5 * 10**6), iter([fitting, b" "])):
        response = post(content)
        assert response.status_code == 413 and "limit of 200 bytes" in response.json()["error"]["message"]
    with socket.create_connection(("127.0.0.1", guarded.http.base_url.port), timeout=30) as raw:
        head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer open-sesame\r\nContent-Length: 201"
        raw.sendall(f"{head}\r\n\r\n".encode())
        assert raw.recv(12) == b"HTTP/1.1 413"  # Before any of the body is sent.


def test_the_log_holds_no_prompt_and_no_output(served, caplog, monkeypatch):
    def buggy(*_):
        raise ValueError(secret)

    secret = "hunter" + "2"
    monkeypatch.setattr(logging.getLogger("httpx"), "disabled", True)  # The client's.
    with caplog.at_level(logging.INFO):
        name = served.answer(prompt=secret, guided_choice=[secret], user=secret)["id"]
        assert served.post(prompt=secret, **{secret: 1}).status_code == 400
        assert served.post(prompt=secret, model=secret).status_code == 404
        assert served.http.post(f"/v1/completions?prompt={secret}", content=secret).status_code == 400
        monkeypatch.setattr(CompletionEncoder, "whole", buggy)
        assert served.post(prompt=secret, max_tokens=1).status_code == 500
        served.http.get("/health")
    assert f"{name} status=200 prompt_tokens=8 completion_tokens=7 first_token_ms=" in caplog.text
    assert "status=400 code=unsupported_parameter" in caplog.text and "failed with ValueError" in caplog.text
    assert secret not in caplog.text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key", ""], "--api-key must be visible ASCII"),
        (["--port", "65536"], "from 0 to 65535"),
        (["--host", ""], "not empty"),
        (["--drain-seconds", "nan"], "not a number of seconds"),
        (["--stall-seconds", "0"], "must be above 0"),
        (["--choice-list", "ads"], "not NAME=FILE"),
        (["--choice-list", "ads=none.txt"], "Cannot read the choices in none.txt"),
        (["--choice-list", "ads=empty.txt"], "at least one choice"),
        (["--choice-list", "ads=odd.txt"] * 2, "names ads twice"),
        (["--choice-list", "ads=odd.txt"], "odd.txt, line 2: The model cannot write the choice 'a</s>'"),
    ],
)
def test_a_bad_flag_is_exit_2(artifact, capsys, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "odd.txt").write_text("a\na</s>\n")
    assert main(["serve", str(artifact.path), "--device", "cpu", "--port", "0", *flags]) == 2
    assert words in capsys.readouterr().err


def test_a_port_in_use_is_exit_5(artifact, served, capsys):
    assert main(["serve", str(artifact.path), "--device", "cpu", "--port", str(served.http.base_url.port)]) == 5
    assert "on 127.0.0.1 is in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "words"),
    [(None, "Serving needs the tokenizer"), ({"top_p": 7}, "top_p must be"), ({"top_k": "5"}, "a whole number")],
)
def test_a_checkpoint_that_cannot_be_served_is_exit_2(tmp_path, capsys, settings, words):
    folder = write_checkpoint(tmp_path / "model")
    if settings:
        write_json(write_tokenizer(folder) / "generation_config.json", settings)
    artifact = write_artifact(tmp_path, read(folder))
    assert main(["serve", str(artifact.path), "--device", "cpu", "--port", "0"]) == 2
    assert not last_time("served", artifact.digest)
    assert words in capsys.readouterr().err
