"""serving.md and http-api.md, against one `adamk serve` process."""

import json
import signal
import sys
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import adamk

FLAGS = """
    --host 127.0.0.1 --port PORT --device cpu --weights model --served-model-name ranker --served-model-name alias
    --max-queue 8 --max-body-bytes 4096 --drain-seconds 20 --choice-list ads=keywords.txt --choice-list more=more.json
    --max-batch 2 --cache-tokens 512 --chunk-tokens 32 --no-cuda-graphs --stall-seconds 120
"""
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
USAGE = {"prompt_tokens": int, "completion_tokens": int, "total_tokens": int}
HISTOGRAMS = """
    time_to_first_token_seconds request_queue_time_seconds inter_token_latency_seconds
    request_time_per_output_token_seconds e2e_request_latency_seconds
"""
METRICS = """
    num_requests_running num_requests_waiting batch_limit prompt_tokens_total generation_tokens_total
    prompt_tokens_cached_total kv_cache_usage_perc kv_cache_pages kv_cache_pages_used kv_cache_pages_cached
    non_finite_logits_total ready
"""


@pytest.fixture(scope="module")
def server(start_server):
    Path("keywords.txt").write_text(" boots\n sandals\n")
    Path("more.json").write_text('[" hats"]')
    words = [sys.executable, "-m", "adamk", "serve", "artifact", *FLAGS.split()]
    process, port = start_server(
        words, "/health", ADAMK_API_KEY="secret", PYTHONPATH=str(Path(adamk.__file__).parents[1])
    )
    yield port
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0


@pytest.fixture
def call(server):
    """Gives the response, with its `text` and, where that is JSON, its `json`."""

    def call(route, body=None, status=200, key="secret"):
        connection = HTTPConnection("127.0.0.1", server, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", route, data, {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        assert response.status == status, response.text
        response.json = json.loads(response.text) if response.text.startswith("{") else None
        return response

    return call


def test_the_openai_client_streams_a_chat(server, call):
    openai = pytest.importorskip("openai")
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server}/v1", api_key="secret") as client:
        chunks = client.chat.completions.create(model="alias", messages=HELLO, stream=True, temperature=0, max_tokens=8)
        streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    whole = call(CHAT, {"messages": HELLO, "temperature": 0, "max_tokens": 8}).json
    assert streamed == whole["choices"][0]["message"]["content"] != ""


def test_the_routes_that_describe_the_server(call, unlike, digest):
    model = {"id": str, "max_model_len": 64, "digest": digest}
    models = call("/v1/models").json
    assert unlike(models, {"data": [model]}) == [] and [each["id"] for each in models["data"]] == ["ranker", "alias"]
    assert unlike(call("/v1/models/alias").json, model) == []
    assert [call(route, key="").json["status"] for route in ("/health", "/health_generate")] == ["ready", "ready"]
    assert unlike(call("/version", key="").json, {"version": str, "digest": digest}) == []


def test_a_completion_with_every_parameter(call, unlike):
    body = {
        "model": "alias", "prompt": ["red shoes", "hats"], "add_special_tokens": False, "max_tokens": 3, "n": 2,
        "logprobs": 20, "stop": ["never said"], "stop_token_ids": [], "ignore_eos": True, "return_token_ids": True,
        "user": "a", "echo": False, "logit_bias": None, "repetition_penalty": 1.1, "presence_penalty": -2,
        "frequency_penalty": 2, "temperature": 0.8, "top_k": -1, "top_p": 0.9, "seed": 7,
    }  # fmt: skip
    response = call(COMPLETIONS, body)
    choice = {"index": int, "text": str, "finish_reason": "length", "token_ids": [int], "prompt_token_ids": [int]}
    logprobs = {"tokens": [str], "token_logprobs": [float], "top_logprobs": [dict]}
    answer = {"id": response.getheader("x-request-id"), "object": "text_completion", "created": int, "model": "ranker"}
    usage = USAGE | {"completion_tokens": 12}
    assert unlike(response.json, answer | {"choices": [choice | {"logprobs": logprobs}], "usage": usage}) == []


def test_a_completion_has_16_tokens_unless_it_is_stopped(call):
    body = {"prompt": [1, 17, 40, 99], "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    tokens = call(COMPLETIONS, body).json["choices"][0]["token_ids"]
    stopped = call(COMPLETIONS, body | {"stop_token_ids": tokens[:1]}).json
    assert len(tokens) == 16 and stopped["usage"]["completion_tokens"] == 1
    assert (stopped["choices"][0]["text"], stopped["choices"][0]["finish_reason"]) == ("", "stop")


def test_a_chat_with_every_parameter(call, unlike):
    def prompt(**body):
        answer = call(CHAT, {"max_completion_tokens": 1, "ignore_eos": True, "return_token_ids": True} | body).json
        return tuple(answer["choices"][0]["prompt_token_ids"])

    begun = [*HELLO, {"role": "assistant", "content": "Hi"}]
    prompts = [
        prompt(messages=HELLO),
        prompt(messages=HELLO, add_generation_prompt=False),
        prompt(messages=HELLO, chat_template_kwargs={"mood": "calm"}),
        prompt(messages=begun, add_generation_prompt=False),
        prompt(messages=begun, add_generation_prompt=False, continue_final_message=True),
    ]
    assert len(set(prompts)) == len(prompts)
    system, developer = (prompt(messages=[{"role": role, "content": "A"}, *HELLO]) for role in ("system", "developer"))
    assert system == developer

    answer = call(CHAT, {"messages": HELLO, "max_tokens": 2, "ignore_eos": True, "logprobs": True, "top_logprobs": 2})
    token = {"token": str, "logprob": float, "bytes": list}
    choice = {
        "message": {"role": "assistant", "content": str},
        "logprobs": {"content": [token | {"top_logprobs": [token]}]},
    }
    assert unlike(answer.json, {"object": "chat.completion", "choices": [choice], "usage": USAGE}) == []


def test_a_stream_ends_with_its_usage_which_counts_reused_tokens(call):
    body = {"prompt": "x" * 40, "max_tokens": 2, "ignore_eos": True, "user": "a"}
    call(COMPLETIONS, body)
    text = call(COMPLETIONS, body | {"stream": True, "stream_options": {"include_usage": True}}).text
    *tokens, usage, end = (line.removeprefix("data: ") for line in text.splitlines() if line)
    assert [json.loads(event)["choices"][0]["finish_reason"] for event in tokens] == [None, "length"]
    assert (json.loads(usage)["usage"]["prompt_tokens_details"]["cached_tokens"], end) == (32, "[DONE]")


@pytest.mark.parametrize(
    ("restriction", "allowed"),
    [
        ({"guided_choice": [" yes", " no"]}, {" yes", " no"}),
        ({"structured_outputs": {"choice": [" yes", " no"]}}, {" yes", " no"}),
        ({"choice_list": "ads", "n": 8}, {" boots", " sandals"}),
        ({"choice_list": "more"}, {" hats"}),
    ],
)
def test_restricted_output(call, restriction, allowed):
    choices = call(COMPLETIONS, {"prompt": "Query: red shoes\nKeyword:"} | restriction).json["choices"]
    assert len(choices) == restriction.get("n", 1) and {choice["text"] for choice in choices} <= allowed


@pytest.mark.parametrize(
    ("route", "body", "status", "code", "param"),
    [
        (COMPLETIONS, "{", 400, "invalid_json", object),
        (COMPLETIONS, {"prompt": "a", "temperature": -1}, 400, "invalid_value", "temperature"),
        (CHAT, {}, 400, "missing_parameter", "messages"),
        (COMPLETIONS, {"prompt": "a", "no_such_parameter": 1}, 400, "unsupported_parameter", "no_such_parameter"),
        (COMPLETIONS, {"prompt": "a" * 64}, 400, "context_length_exceeded", object),
        ("/v1/models", None, 401, "invalid_api_key", object),
        (COMPLETIONS, {"prompt": "a", "model": "other"}, 404, "model_not_found", object),
        ("/v1/nothing", None, 404, "no_route", object),
        (COMPLETIONS, None, 405, "no_route", object),
        (COMPLETIONS, {"prompt": "a" * 4096}, 413, "body_too_large", object),
    ],
)
def test_errors(call, unlike, route, body, status, code, param):
    response = call(route, body, status, key="wrong" if status == 401 else "secret")
    assert unlike(response.json, {"error": {"message": str, "type": str, "param": param, "code": code}}) == []


def test_metrics(call, digest):
    call(COMPLETIONS, {"prompt": "a", "max_tokens": 3, "ignore_eos": True})
    call(COMPLETIONS, {"prompt": "a", "n": 0}, 400)
    samples = [each for family in text_string_to_metric_families(call("/metrics").text) for each in family.samples]

    def has(name, **labels):
        return any(
            each.name == f"adamk:{name}" and (labels | served).items() <= each.labels.items() for each in samples
        )

    served = {"model_name": "ranker"}
    names = [
        *METRICS.split(),
        *(f"{name}_{part}" for name in HISTOGRAMS.split() for part in ("bucket", "count", "sum")),
    ]
    assert [name for name in names if not has(name)] == []
    assert has("inter_token_latency_seconds_bucket", le="0.025")
    assert has("request_success_total", finished_reason="length") and has("request_failure_total", status="400")
    assert has("decode_steps_total", batch="2")
    version, kernels = call("/version").json["version"], json.loads(Path("artifact/adamk.json").read_text())
    assert has("artifact_info", digest=digest, kernel_digest=kernels["kernel_digest"], adamk_version=version)
    assert any(each.name.startswith("process_") for each in samples)
