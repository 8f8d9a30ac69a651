"""The benchmark of the first token, with a tiny model on the CPU."""

import json

import pytest
import torch

from adamk.artifact.store import open_artifact
from adamk.bench import first_token
from adamk.bench.peers import rows, steps
from adamk.bench.peers.vllm_run import Job, Result, engine_options
from adamk.cli.host import engines
from adamk.cli.main import main
from adamk.runtime.eager.interpreter import Interpreter
from tests.bench.samples import write_artifact


@pytest.fixture(autouse=True)
def tiny(tmp_path, monkeypatch):
    monkeypatch.setattr(first_token, "build_in_cache", lambda *_: open_artifact(write_artifact(tmp_path)))
    monkeypatch.setattr(first_token, "PROMPTS", (20, 70))
    monkeypatch.setattr(steps, "_MOST_ROUNDS", 3)


def bench(capsys, *words):
    code = main(["bench", "--first-token", "--device", "cpu", "--json", *words])
    return code, json.loads(capsys.readouterr().out)


def test_only_the_prompts_that_the_model_can_hold_are_timed(monkeypatch):
    def lengths(*words, prompt=None):
        deployment, prompts = first_token.deployment_of(words, prompt, torch.device("cpu"))
        return deployment.model.name, deployment.batch.max_context, prompts

    monkeypatch.undo()
    assert lengths() == ("qwen3-8b", 30001, [512, 4096, 8192, 30000])
    assert lengths("+model=smollm2") == ("smollm2", 8192, [512, 4096])
    assert lengths(prompt=64) == ("qwen3-8b", 65, [64])


def test_each_prompt_is_timed_beside_transformers_and_a_wrong_prefill_fails(capsys, monkeypatch):
    code, result = bench(capsys)
    assert (code, [line["prompt_tokens"] for line in result["first_token"]]) == (0, [20, 70])
    assert all(min(it["first_token_ms"], it["transformers_ms"], it["predicted_ms"]) > 0 for it in result["first_token"])
    real = Interpreter.forward
    monkeypatch.setattr(Interpreter, "forward", lambda *given: real(*given).roll(1, dims=-1))
    code, result = bench(capsys, "--no-baseline")
    assert code == 4 and "from transformers'" in result["error"]["message"]
    assert [line["transformers_ms"] for line in result["first_token"]] == [None, None]


def test_a_prompt_that_the_peer_fails_costs_no_other_figure(capsys, monkeypatch):
    jobs = []
    monkeypatch.setattr(engines, "find_spec", lambda name: True)
    monkeypatch.setattr(rows, "time_vllm", lambda job, _: jobs.append(job) or Result("1", [2.5, "No room."]))
    code, result = bench(capsys, "--peer", "vllm", "--no-baseline")
    assert [line["peers"] for line in result["first_token"]] == [{"vllm": 2.5}, {}]
    assert (code, result["error"]["message"]) == (5, "vLLM has no time for 70 tokens. No room.")
    assert [(job.sizes, job.context, job.timed) for job in jobs] == [([20, 70], 71, "first token")]


def test_vllm_keeps_its_defaults_but_reuses_no_prefix():
    options = engine_options(Job({"dtype": "bfloat16"}, False, 71, [20, 70], timed="first token"))
    assert not {"max_num_seqs", "compilation_config"} & options.keys()
    assert (options["max_model_len"], options["enable_prefix_caching"]) == (71, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--paper"], "with --paper"),
        (["some/folder"], "only overrides"),
        (["batch.max_context=20"], "cannot hold a prompt of 20"),
    ],
)
def test_what_it_cannot_measure_is_refused(capsys, words, message):
    code, result = bench(capsys, *words)
    assert code == 2 and message in result["error"]["message"]
