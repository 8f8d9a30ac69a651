"""Hybrids in the real vLLM on the CPU, with recurrent_shim.py for its recurrent layers."""

import json
import re
from random import Random

import pytest
import torch

from adamk.cli.host import engines
from adamk.cli.main import main
from adamk.verify import engine_process
from tests.models import save_tiny
from tests.plugins.samples import rounded_model
from tests.vllm_engine.hybrid_samples import TAKEN, save_as_published
from tests.vllm_engine.samples import (
    NEEDS_VLLM,
    PYTHON,
    SIZES,
    assert_taken,
    build,
    in_own_type,
    log_probabilities,
    run_jobs,
)

pytestmark = NEEDS_VLLM

# Five requests for four places, so one takes over the blocks of another. Two decode past position 64.
PROMPTS = [Random(seed).choices(range(200), k=count) for seed, count in enumerate((29, 1, 60, 7, 61))]
TOKENS = [12, 20, 14, 6, 9]
SERVED = TAKEN | {
    "published": TAKEN["qwen3.5"],
    # The others' blocks have three pages, which is the whole context.
    "blocks of 64": TAKEN["qwen3.5"] | {"linear_value_head_dim": 32},
}
RIGHT = {name: (name, {}, {}) for name in SERVED} | {
    "qwen3.5": ("qwen3.5", {}, {"breakable": True}),
    "compared": ("nemotron-3", {}, {"compare": True}),
    "compared without attention": ("mamba2", {}, {"compare": True}),
    "near-ties": ("qwen3.5-moe", {}, {"always_follow": True}),
    "prefixes": ("blocks of 64", {"enable_prefix_caching": True}, {"continued": True}),
}
"""Each job's model, vLLM's options and the driver's."""
WRONG = {"reversed": ("qwen3.5", {}, {"reverse_states": True})}


@pytest.fixture(scope="module")
def results(environment, tmp_path_factory):
    models, folder = {}, tmp_path_factory.mktemp("jobs")
    for name, config in SERVED.items():
        own = tmp_path_factory.mktemp("model") / "checkpoint"
        saved = save_as_published(own, config) if name == "published" else save_tiny(own, config, 0, torch.bfloat16)
        models[name] = build(saved, config) | {"prompts": PROMPTS, "tokens": TOKENS}
    jobs = {
        name: models[family] | {"options": {"dtype": "float32"} | options} | others
        for name, (family, options, others) in (RIGHT | WRONG).items()
    }
    return run_jobs(folder, jobs | {f"{name} in bf16": in_own_type(models[name]) for name in TAKEN})


@pytest.mark.parametrize("family", TAKEN)
def test_the_megakernel_would_take_the_engines_tensors(results, family):
    assert_taken(results[f"{family} in bf16"])


@pytest.mark.parametrize("job", RIGHT)
def test_both_paths_share_the_state_and_give_the_tokens_of_transformers(results, job):
    result, report, model = results[job], results[job]["report"], rounded_model(SERVED[RIGHT[job][0]], torch.bfloat16)
    assert (report["declined"], report["batch_sizes"]) == (None, list(SIZES))
    assert report["kernel_steps"] >= 10 and report["engine_steps"] >= 3
    for prompt, tokens, logprobs in zip(PROMPTS, result["tokens"], result["logprobs"], strict=True):
        torch.testing.assert_close(torch.tensor(logprobs), log_probabilities(model, prompt, tokens), atol=1e-3, rtol=0)
    assert 0 < max(step["states"] for step in report["comparisons"]) < 1e-4
    assert all(re.search(r"experts|\.gate\.|conv1d|A_log|dt_bias|\.D$|attn\.norm", name) for name in result["copied"])


def test_a_prefix_is_reused_from_a_state_that_the_kernel_left(results):
    cached, again = zip(*results["prefixes"]["before"]["continued"], strict=True)
    assert cached == (0, 0, 64, 0, 64)
    for logprobs, first in zip(again, results["prefixes"]["logprobs"], strict=True):
        assert logprobs == pytest.approx(first[-3:], abs=1e-3)


def test_a_breakable_graph_does_not_count_as_a_writer_of_the_weights(results):
    assert results["qwen3.5"]["before"]["exposed"] == []


def test_another_layout_is_declined_and_the_check_leaves_the_state_alone(results):
    result = results["reversed"]
    assert "recurrent states differ" in result["report"]["declined"] and result["report"]["kernel_steps"] == 0
    assert result["tokens"] == results["qwen3.5"]["tokens"]


def test_verify_takes_a_published_checkpoint(environment, tmp_path, monkeypatch, capsys):
    built = build(save_as_published(tmp_path / "checkpoint", config := SERVED["blocks of 64"]), config, sizes=(2,))
    monkeypatch.setattr(engine_process, "COMMAND", (PYTHON, "-m", "tests.vllm_engine.shim", engine_process.COMMAND[-1]))
    monkeypatch.setattr(engines, "find_spec", lambda name: True)
    code = main(["verify", built["artifact"], "--engine", "vllm", "--device", "cpu", "--json", "--seconds=1"])
    output = capsys.readouterr()
    assert code == 0, output.err
    (path,) = json.loads(output.out)["paths"]
    assert path["steps"] > 8 and path["longest"] > 64
