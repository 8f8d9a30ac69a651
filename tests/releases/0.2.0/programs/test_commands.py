"""What the pages for operators add to 0.1.0's commands: their keys, flags, exit codes and JSON."""

import json
from pathlib import Path

import pytest

NUMBER = int | float
PLAN = "adamk plan model.source=./model +gpu=h100 batch.max_context=64 batch.chains=never"
TRAFFIC = "slo.requests_per_s=50 slo.tpot_ms=20 slo.ttft_ms=100 slo.prompt_tokens=16 slo.output_tokens=8"
PLACES = "--repository registry.example.com/sample --image registry.example.com/adamk:1"


@pytest.fixture(scope="module", autouse=True)
def _featured(shell, workplace):
    shell("adamk pull featured.tar --out featured")


def test_a_plan_with_a_rate(shell, unlike):
    keys = "speculation.draft=lookup speculation.tokens=1 batch.cache_tokens=128 model.cache_quantization=fp8"
    plan = shell(f"{PLAN} {TRAFFIC} {keys} model.packing=none slo.trace=trace.csv --json")
    times = dict.fromkeys(("requests_per_s", "ttft_ms", "tpot_ms", "request_ms"), NUMBER)
    pattern = {
        "verdict": "meets",
        "model": {"packing": "none"},
        "memory": {"packed_bytes": 0},
        "capacity": {"replicas": 1, **times},
        "latency": {"prefill": dict, "prefill_basis": "measured"},
        "plugins_decline": [str],
    }
    assert unlike(plan, pattern) == []


def test_a_request_that_the_context_cannot_hold_is_impossible(shell):
    assert shell(f"{PLAN} slo.tpot_ms=20 slo.prompt_tokens=100 --json", code=3)["verdict"] == "impossible"


def test_compare(shell, unlike):
    options = "--gpus h100=3,l4=0.5 --counts 1 --batches 1 --formats none --html cards.html --json"
    found = shell(f"adamk compare model.source=./model batch.max_context=64 {TRAFFIC} {options}")
    offer = {
        **dict.fromkeys(("count", "batch", "replicas", "cards"), 1),
        **dict.fromkeys(("cost", "requests_per_s", "ttft_ms", "tpot_ms"), NUMBER),
        **{"gpu": str, "format": str, "overrides": [str]},
    }
    assert unlike(found, {"html": str, "options": [offer]}) == []
    assert [each["gpu"] for each in found["options"]] == ["l4", "h100"] and Path(found["html"]).exists()


def test_run_searches_a_catalogue(shell, unlike):
    run = "adamk run featured --device cpu --prompt 'Wear a' --beam-width 4 --length-penalty 0 --json --choice-list"
    found = shell(f"{run} products")
    item = {"text": str, "token_ids": [int], "score": float, "finish_reason": "stop", "item_ids": [str]}
    assert unlike(found, {"steps": int, "ranked": [item]}) == []
    assert shell(f"{run} products.csv")["ranked"] == found["ranked"]


def test_verify_takes_a_threshold(shell):
    Path("held-out.jsonl").write_text(json.dumps({"text": "Wear a hat when it rains. " * 2}) + "\n")
    verify = "adamk verify artifact --device cpu --text held-out.jsonl --seconds 1 --min-agreement 1% --max-kl"
    shell(f"{verify} 0.000001", code=4)
    shell(f"{verify} 1")


def test_render_scales_the_stored_lock_without_a_build(shell):
    options = "--max-replicas 4 --queue-target 3 --namespace shop --allow-namespace gateway --disk 1Gi"
    found = shell(f"adamk render featured.lock {PLACES} {options} --json")
    assert found["digest"] == json.loads(Path("expected.json").read_text())["featured"]["digest"]
    assert {"HorizontalPodAutoscaler", "NetworkPolicy"} <= {item["kind"] for item in found["items"]}
