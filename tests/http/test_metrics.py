import re

import pytest

from adamk.artifact.store import open_artifact
from adamk.runtime.http.metrics import Metrics
from adamk.runtime.serving.api import Statistics
from tests.bench.samples import write_artifact
from tests.http.harness import metric

ALIKE_IN_OTHER_ENGINES = (
    "time_to_first_token_seconds", "e2e_request_latency_seconds", "request_queue_time_seconds", "num_requests_running",
    "num_requests_waiting", "prompt_tokens_total", "generation_tokens_total", "request_success_total",
    "inter_token_latency_seconds", "kv_cache_usage_perc",
)  # fmt: skip


def test_the_figures_agree_with_usage(served, artifact):
    assert served.http.get("/health_generate").status_code == 200  # A probe is no request.
    served.answer(prompt="abc", n=2, max_tokens=5, ignore_eos=True)
    served.events(prompt="a", guided_choice=["abc"])
    served.post(prompt="a", best_of=2)
    response = served.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    for name, labels, expected in (
        ("prompt_tokens_total", {}, 4 + 2),
        ("generation_tokens_total", {}, 5 + 5 + 3),
        ("request_success_total", {"finished_reason": "length"}, 2),
        ("request_success_total", {"finished_reason": "stop"}, 1),
        ("request_failure_total", {"status": "400"}, 1),
        ("time_to_first_token_seconds_count", {}, 3),
        ("request_queue_time_seconds_count", {}, 3),
        ("e2e_request_latency_seconds_count", {}, 3),
        ("request_time_per_output_token_seconds_count", {}, 3),
        ("inter_token_latency_seconds_count", {}, 4 + 4 + 2),
        ("batch_limit", {}, 2),
        ("artifact_info", {"digest": artifact.digest, "kernel_digest": artifact.kernel_digest}, 1),
    ):
        assert metric(response.text, name, model_name="tiny", **labels) == expected, name
    first, gaps, whole = (
        metric(response.text, f"{name}_seconds_sum")
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert first + gaps == pytest.approx(whole) and first > metric(response.text, "request_queue_time_seconds_sum") > 0
    for name in ALIKE_IN_OTHER_ENGINES:
        assert f"# TYPE adamk:{name} " in response.text


def test_a_gateway_finds_the_load_under_the_names_of_vllm(artifact):
    """The names and labels are the defaults of the inference extension's `core-metrics-extractor`."""
    metrics = Metrics(artifact, "tiny", lambda: True)
    metrics.statistics = lambda: Statistics(running=3, waiting=5, pages=40, pages_used=10)
    text = metrics.text().decode()
    names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    assert [metric(text, f"vllm:{name}", model_name="tiny") for name in names] == [3, 5, 0.25]
    assert metric(text, "vllm:cache_config_info", block_size=str(artifact.page_tokens), num_gpu_blocks="40") == 1


def test_acceptance_has_the_names_of_vllm(artifact):
    metrics = Metrics(artifact, "tiny", lambda: True)
    metrics.statistics = lambda: Statistics(drafts=7, draft_tokens=20, accepted_tokens=(6, 3))
    text, names = metrics.text().decode(), ("drafts", "draft_tokens", "accepted_tokens")
    assert [metric(text, f"spec_decode_num_{name}_total") for name in names] == [7, 20, 9]
    assert metric(text, "spec_decode_num_accepted_tokens_per_pos_total", position="1") == 3


def test_histograms_have_an_edge_at_the_slo_and_resolve_fractions_of_a_millisecond(tmp_path):
    artifact = open_artifact(write_artifact(tmp_path, tpot_ms=4.1, ttft_ms=200, request_ms=777))
    text = Metrics(artifact, "tiny", lambda: True).text().decode()
    for name, slo in (
        ("inter_token_latency", "0.0041"),
        ("request_time_per_output_token", "0.0041"),
        ("time_to_first_token", "0.2"),
        ("e2e_request_latency", "0.777"),
    ):
        edges = re.findall(rf'adamk:{name}_seconds_bucket{{le="(.+?)"', text)
        assert edges.count(slo) == 1 and {"0.0001", "0.0002", "0.00125", "0.0045"} < set(edges)
