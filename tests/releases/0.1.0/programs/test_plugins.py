"""engines.md, trtllm.md and vllm.md. The engines are the tests' stand-ins, which share no code with adamk."""

import json
import os
import shlex
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from adamk.artifact.store import open_artifact
from adamk.artifact.vllm import ENVIRONMENT, engine_options
from adamk.runtime.plugins.trtllm import install
from tests import trtllm_stand_in, vllm_stand_in

ON_A_CPU = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}


def test_the_options_for_vllm(unlike):
    artifact = open_artifact("artifact")
    assert Path(artifact.path).samefile("artifact") and ENVIRONMENT["VLLM_KV_CACHE_LAYOUT"] == "LBHNC"
    options = {
        "dtype": "bfloat16",
        "max_model_len": 64,
        "block_size": 32,
        "max_num_seqs": 2,
        "attention_backend": "FLASH_ATTN",
        "disable_hybrid_kv_cache_manager": True,
        "compilation_config": {"decode_cudagraph_capture_request_sizes": list},
    }
    assert unlike(engine_options(artifact), options) == []


@pytest.mark.parametrize("turned_on", [False, True])
def test_vllm_finds_the_plugin_by_its_entry_point(turned_on, monkeypatch):
    monkeypatch.setenv("ADAMK_ARTIFACT", "artifact" if turned_on else "")
    with vllm_stand_in.stand_in() as models:
        entry_points(group="vllm.general_plugins")["adamk"].load()()
    assert models["Qwen3ForCausalLM"].module_name.startswith("adamk") == turned_on


def test_install_makes_tensorrt_llm_decode_with_the_artifact(digest, unlike, tmp_path):
    file = tmp_path / "report.json"
    with trtllm_stand_in.stand_in() as tensorrt_llm:
        os.environ.update(ADAMK_STRICT="1", ADAMK_COMPARE="1", ADAMK_WEIGHTS="model", ADAMK_REPORT=str(file))
        options = install("artifact")
        llm = tensorrt_llm.LLM("./model", **options | ON_A_CPU | {"cuda_graph_config": None})
        llm.generate([[1, 17, 40], [1, 99]], tensorrt_llm.SamplingParams(max_tokens=4))
        llm.shutdown()
    documented = {
        "max_batch_size": 2,
        "cuda_graph_config": {"batch_sizes": [2], "enable_padding": True},
        "max_seq_len": 63,
        "max_num_tokens": 8192,
        "kv_cache_config": {"tokens_per_block": 32},
        "model_kwargs": {"dtype": "bfloat16"},
    }
    assert unlike(options, documented) == []
    report = {"engine": str, "artifact": digest, "batch_sizes": [2], "declined": None, "failure": None}
    counts = {"kernel_steps": int, "engine_steps": int, "comparisons": [dict]}
    assert unlike(json.loads(file.read_text()), report | counts) == []


@pytest.mark.parametrize("strict", ["0", "1"])
def test_a_declined_set_up_is_logged_or_stops_the_engine(strict, caplog, tmp_path):
    file = tmp_path / "report.json"
    with trtllm_stand_in.stand_in() as tensorrt_llm:
        os.environ.update(ADAMK_STRICT=strict, ADAMK_REPORT=str(file))
        too_long = install("artifact") | ON_A_CPU | {"max_seq_len": 128}
        if strict == "1":
            with pytest.raises(Exception, match="context"):
                tensorrt_llm.LLM("./model", **too_long)
        else:
            tensorrt_llm.LLM("./model", **too_long).shutdown()
            assert "adamk.plugin" in {record.name for record in caplog.records}
    assert "context" in json.loads(file.read_text())["declined"]


def test_the_printed_commands(shell):
    commands, folder = shell("adamk inspect artifact --json")["serve_commands"], Path("artifact").absolute()
    shim, options = folder / "trtllm/adamk_trtllm", folder / "trtllm/options.yaml"
    assert {"trtllm-serve", str(shim), str(options)} <= set(shlex.split(commands["trtllm"]))
    assert {f"ADAMK_ARTIFACT={folder}", "VLLM_KV_CACHE_LAYOUT=LBHNC", "vllm"} <= set(shlex.split(commands["vllm"]))
