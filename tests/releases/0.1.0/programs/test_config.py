"""configuration.md, presets.md, quantization.md, and the pins of method.md."""

import json
from pathlib import Path

import pytest

MODELS = {
    "llama7b": "meta-llama/Llama-2-7b-hf",
    "llama13b": "meta-llama/Llama-2-13b-hf",
    "llama70b": "meta-llama/Llama-2-70b-hf",
    "llama3-8b": "meta-llama/Llama-3.1-8B",
    "llama3.2-1b": "meta-llama/Llama-3.2-1B",
    "mistral7b": "mistralai/Mistral-7B-v0.1",
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B",
    "qwen3-0.6b": "Qwen/Qwen3-0.6B",
    "qwen3-1.7b": "Qwen/Qwen3-1.7B",
    "qwen3-8b": "Qwen/Qwen3-8B",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "phi3-mini": "microsoft/Phi-3-mini-4k-instruct",
    "falcon7b": "tiiuae/falcon-7b-instruct",
    "falcon40b": "tiiuae/falcon-40b",
    "gemma2-2b": "google/gemma-2-2b-it",
    "qwen3-30b-a3b": "Qwen/Qwen3-30B-A3B-Instruct-2507",
    "mixtral": "mistralai/Mixtral-8x7B-v0.1",
}
SMS = {
    "a100": 108, "a100-40gb": 108, "a100-pcie": 108, "a10": 72, "l20": 92, "l4": 58, "l40s": 142, "rtx4090": 128,
    "h100": 132, "h100-pcie": 114, "h20": 78, "h200": 132, "b200": 148, "rtx5090": 170,
}  # fmt: skip
PINS = {
    "page_bytes": (4096, 65536), "pages": (2, 32), "in_flight": (1, 32), "prefetch_pages": (0, 32),
    "loader_warps": (1, 3), "consumer_warps": (4, 8), "pause_cycles": (0, 4000), "arrangement": (0, 1),
    "tile_rows": (8, 32), "chunk_columns": (256, 1024), "block_rows": (8, 256), "whole_tiles": (0, 1),
    "counted": (0, 1), "direct": (0, 1), "digits": (0, 1), "chunk_buffers": (2, 8), "attention_heads": (1, 8),
    "attention_splits": (1, 32), "run_ahead": (0, 1), "page_reuse": (0, 1),
}  # fmt: skip
FILES = {
    "ranker.yaml": """
name: ranker
version: 1.10
model: llama7b
gpu: l20
batch: {sizes: [1, 2, 4], max_context: 2048}
slo: {tpot_ms: 25, ttft_ms: 200}
""",
    "prod.yaml": "defaults: [ranker, gpu: h100, _self_]\nversion: 1.11\nslo: {tpot_ms: 8}",
    "four.yaml": "defaults: [gpu: h100]\nmodel: llama70b\ngpu: {count: 4}",
    "team/staged.yaml": """
defaults: [../ranker, optional local, override gpu: h100, env: prod]
name: ranker-${gpu.name}
""",
    "team/env/prod.yaml": "version: live",
    "team/env/test.yaml": "version: trial",
    "placed.yaml": "defaults: [cards/a40@gpu]\nmodel: mine",
    "model/mine.yaml": "source: org/name",
    "gpu/slow.yaml": "defaults: [l20]\nbandwidth_gb_s: 400",
    "cards/a40.yaml": """
product: NVIDIA A40
compute_capability: 8.6
sms: 84
memory_bytes: 45GiB
bandwidth_gb_s: 696
tensor_tflops: 149.7
""",
    "quantised.yaml": """
gpu: l20
defaults:
  - model: qwen3-1.7b
model:
  quantization: w4a16
  head_quantization: w8a16
  quantization_rules:
    - {modules: [down_proj], quantization: w8a16}
    - {layers: [0, -1], quantization: none}
""",
}
A40 = {
    "product": "NVIDIA A40", "compute_capability": "8.6", "sms": 84, "memory_bytes": 45 << 30, "bandwidth_gb_s": 696,
    "tensor_tflops": 149.7, "smem_bytes": 101376, "registers": 65536, "code_path": "cp.async", "link_gb_s": 32,
}  # fmt: skip
NO_SLO = {"tpot_ms": None, "ttft_ms": None, "request_ms": None}
RESOLVED = {
    "+model=llama7b ++gpu=l20": {
        "name": "llama7b",
        "version": "0",
        "model": {"name": "llama7b", "revision": None, "quantization": None, "architecture": dict},
        "gpu": {"count": 1},
        "batch": {"sizes": [1], "page_tokens": 32},
        "slo": NO_SLO | {"prompt_tokens": 512, "output_tokens": 64, "percentile": 99},
        "search": {"record": None},
        "pipeline": {"passes": [{"_target_": str}]},
        "bundle_weights": False,
    },
    "-f ranker.yaml": {"name": "ranker", "version": "1.10", "batch": {"max_context": 2048}, "slo": {"ttft_ms": 200}},
    "--file ranker.yaml gpu=H-100 batch=8 version=0123456": {
        "version": "0123456",
        "gpu": {"name": "h100"},
        "batch": {"sizes": [8]},
    },
    "-f ranker.yaml slo=none": {"slo": NO_SLO},
    "-f ranker.yaml ~slo.ttft_ms version=null": {"version": "0", "slo": {"tpot_ms": 25, "ttft_ms": None}},
    "-f ranker.yaml 'slo={tpot_ms: 0.02s, request_ms: 900ms}'": {"slo": {"tpot_ms": 20, "request_ms": 900}},
    "-f ranker.yaml slo.prompt_tokens=8 slo.output_tokens=9 slo.percentile=50": {
        "slo": {"prompt_tokens": 8, "output_tokens": 9, "percentile": 50}
    },
    "-f ranker.yaml 'batch.sizes=[16]' batch.max_context=512 batch.page_tokens=16 bundle_weights=true": {
        "batch": {"sizes": [16], "max_context": 512, "page_tokens": 16},
        "bundle_weights": True,
    },
    "-f ranker.yaml model.architecture.num_hidden_layers=2 model.dtype=bf16 model.quantization=fp8 model.name=off": {
        "model": {"architecture": {"num_hidden_layers": 2}, "dtype": "bf16", "quantization": "fp8", "name": "off"}
    },
    "model.source=Qwen/Qwen3-0.6B model.revision=main gpu=l20": {"name": "Qwen3-0.6B", "model": {"revision": "main"}},
    "model=org/name gpu=l20": {"model": {"source": "org/name"}},
    "model=model/mine.yaml gpu=slow": {"model": {"source": "org/name"}, "gpu": {"sms": 92, "bandwidth_gb_s": 400}},
    "model=smollm2 gpu=cards/a40.yaml": {"gpu": A40 | {"name": "a40"}},
    "model=smollm2 gpu=h100 gpu.code_path=cp.async gpu.smem_bytes=99KiB gpu.count=8 gpu.link_gb_s=64": {
        "gpu": {"code_path": "cp.async", "smem_bytes": 101376, "count": 8, "link_gb_s": 64}
    },
    "-f prod.yaml": {"version": "1.11", "gpu": {"name": "h100"}, "slo": {"tpot_ms": 8, "ttft_ms": 200}},
    "-f four.yaml": {"gpu": {"name": "h100", "count": 4}},
    "-f team/staged.yaml": {"name": "ranker-h100", "version": "live"},
    "-f team/staged.yaml env=test": {"version": "trial"},
    "-f placed.yaml": {"model": {"source": "org/name"}, "gpu": A40},
    "-f quantised.yaml": {
        "model": {"quantization": "w4a16", "head_quantization": "w8a16", "quantization_rules": [{"quantization": str}]}
    },
    "-f sample.yaml search.record=null": {"search": {"record": None, "pin": {"pages": 4}}},
}


@pytest.fixture(scope="module", autouse=True)
def files(workplace):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")


@pytest.mark.parametrize("words", RESOLVED)
def test_files_and_overrides(shell, unlike, words):
    assert unlike(shell(f"adamk config {words} --json"), RESOLVED[words]) == []


def test_every_preset(shell):
    for (model, source), (gpu, sms) in zip(MODELS.items(), [*SMS.items()] * 2, strict=False):
        config = shell(f"adamk config model={model} gpu={gpu} --json")
        assert (config["model"]["source"], config["gpu"]["sms"]) == (source, sms)


@pytest.mark.parametrize("end", [0, 1], ids=["low", "high"])
def test_every_pin(shell, end):
    pins = {name: values[end] for name, values in PINS.items()}
    overrides = " ".join(f"search.pin.{name}={value}" for name, value in pins.items())
    assert shell(f"adamk config -f ranker.yaml {overrides} --json")["search"]["pin"] == pins


def test_the_shipped_pipelines(shell):
    default, traced = (shell(f"adamk config -f ranker.yaml +pipeline={name} --json") for name in ("default", "traced"))
    assert default == shell("adamk config -f ranker.yaml --json")
    assert [each.get("trace") for each in traced["pipeline"]["passes"]].count(True) == 1


@pytest.mark.parametrize("override", ["slo.tpot=25", "gpu.count=3", "batch.page_tokens=24", "'name=${oc.env:USER}'"])
def test_a_bad_key_exits_2(shell, unlike, override):
    failure = shell(f"adamk config -f ranker.yaml {override} --json", code=2)
    assert unlike(failure, {"error": {"exit_code": 2, "message": str}}) == []


def test_the_resolved_config_is_a_deployment_file(shell):
    Path("resolved.yaml").write_text(shell("adamk config -f prod.yaml"))
    assert shell("adamk config -f resolved.yaml --json") == shell("adamk config -f prod.yaml --json")


def test_init_writes_a_file_and_its_schema(shell):
    written = shell("adamk init new.yaml model=qwen3-8b gpu=h100 --json")
    assert written["path"] == str(Path("new.yaml").absolute())
    shell("adamk init new.yaml model=smollm2 gpu=l20", code=2)
    shell("adamk init new.yaml model=smollm2 gpu=l20 --force")
    assert shell("adamk config -f new.yaml --json")["name"] == "smollm2"
    Path(written["schema"]).unlink()
    shell("adamk config --schema --out adamk.schema.json")
    assert json.loads(Path(written["schema"]).read_text()) == shell("adamk config --schema --json")
