"""What http-api.md, structured-output.md, catalogues.md and serving.md add to 0.1.0's server."""

import json
import re
import sys
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import adamk

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def call(shell, start_server):
    shell("adamk pull featured.tar --out featured")
    flags = "--port PORT --device cpu --api-key one --api-key two --share-prefixes --upload-seconds 30"
    words = [sys.executable, "-m", "adamk", "serve", "featured", *flags.split()]
    _, port = start_server(words, "/health", PYTHONPATH=str(Path(adamk.__file__).parents[1]))

    def call(route, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(f"http://127.0.0.1:{port}{route}", data, {"x-api-key": "two", "x-request-id": "mine"})
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            assert not body or response.headers["x-request-id"] == "mine"
            return response.read().decode() if route == "/metrics" else json.load(response)

    return call


def test_beam_search(call, unlike):
    choices = call("/v1/completions", prompt="Wear a", use_beam_search=True, n=4, choice_list="products")["choices"]
    assert unlike(choices, [{"text": str, "score": float, "item_ids": [str]}]) == []
    assert sorted(choice["text"] for choice in choices) == [" boots", " cap", " hat", " hats"]
    assert list(call("/version")["catalogues"]) == ["products"]


def test_structured_output(call):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    message = call("/v1/chat/completions", messages=HELLO, response_format=form)["choices"][0]["message"]
    assert json.loads(message["content"]) in ({"ok": True}, {"ok": False})
    (choice,) = call("/v1/completions", prompt="Call ", structured_outputs={"regex": r"\d{3}"})["choices"]
    assert re.fullmatch(r"\d{3}", choice["text"])


def test_scoring_and_sampling(call):
    tokens = call("/tokenize", prompt="Wear a", add_special_tokens=False)["tokens"]
    assert call("/detokenize", tokens=tokens)["prompt"] == "Wear a"
    (scored,) = call("/v1/completions", prompt=tokens, echo=True, max_tokens=0, logprobs=1)["choices"]
    assert scored["text"] == "Wear a" and len(scored["logprobs"]["token_logprobs"]) == len(tokens)
    settings = {"logit_bias": {str(tokens[0]): 100}, "min_p": 0.1, "min_tokens": 2, "truncate_prompt_tokens": 3}
    (drawn,) = call("/v1/completions", prompt=tokens, max_tokens=3, prompt_logprobs=1, **settings)["choices"]
    assert (drawn["text"], len(drawn["prompt_logprobs"])) == ("WWW", 3)


def test_responses_and_messages(call, unlike):
    response = call("/v1/responses", input="Hello", instructions="Be brief.", max_output_tokens=2, ignore_eos=True)
    assert unlike(response, {"status": "incomplete", "output": [{"type": "message"}], "usage": dict}) == []
    message = call("/v1/messages", messages=HELLO, max_tokens=2, ignore_eos=True)
    assert unlike(message, {"stop_reason": "max_tokens", "usage": {"output_tokens": 2}}) == []
    assert call("/v1/messages/count_tokens", messages=HELLO)["input_tokens"] > len("Hello")
    assert {"/v1/responses", "/v1/messages", "/tokenize"} <= set(call("/openapi.json")["paths"])


def test_metrics(call):
    call("/v1/completions", prompt="Wear a", max_tokens=9, ignore_eos=True)
    counters = ("drafts_total", "draft_tokens_total", "accepted_tokens_total", "accepted_tokens_per_pos_total")
    names = ["adamk:num_preemptions_total", *(f"adamk:spec_decode_num_{name}" for name in counters)]
    names += ["vllm:num_requests_waiting", "vllm:kv_cache_usage_perc", "vllm:cache_config_info"]
    text = call("/metrics")
    assert [name for name in names if f"\n{name}{{" not in text] == []
