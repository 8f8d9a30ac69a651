"""The benchmark of beam search, and `verify` of a search's time, with a tiny model on the CPU."""

import json
from dataclasses import replace

import pytest
import torch

import adamk
from adamk.artifact.store import open_artifact
from adamk.bench import beam
from adamk.bench.peers.vllm_run import Result, engine_options
from adamk.cli.main import main
from adamk.runtime.runner import ModelRunner
from adamk.spec import SloSpec
from adamk.verify.latency import time_requests
from tests.artifact.samples import write_sample
from tests.runtime.samples import bundle_of, preset

CPU = torch.device("cpu")


@pytest.fixture
def artifact(tmp_path, monkeypatch):
    bundle, slo = bundle_of(preset(), beam_width=6), SloSpec(request_ms=1e5, prompt_tokens=14, output_tokens=3)
    record = replace(bundle.record, deployment=replace(bundle.record.deployment, slo=slo))
    artifact = open_artifact(write_sample(tmp_path, replace(bundle, record=record)))
    monkeypatch.setattr(beam, "prepare", lambda lines, *_: [artifact] * len(lines))
    return artifact


def bench(capsys, *words):
    code = main(["bench", "--device", "cpu", "--json", *words])
    return code, json.loads(capsys.readouterr().out)


def test_the_lines_are_the_two_published_shapes_or_the_width_that_is_named():
    def shapes(*arguments):
        lines = beam.deployments_of(*arguments, CPU)
        return [(it.model.name, it.beam.width, it.slo.prompt_tokens, it.batch.max_context) for it in lines]

    assert shapes([], None) == [("qwen3-1.7b", 20, 64, 67), ("qwen3-1.7b", 256, 1000, 1003)]
    assert shapes(["+model=smollm2", "beam.width=8"], 30) == [("smollm2", 8, 30, 33)]


def test_a_search_is_timed_and_beams_that_read_the_wrong_keys_fail_it(artifact, capsys, monkeypatch):
    words = "--beam", "beam.width=6", "--items", "3000"
    code, result = bench(capsys, *words)
    (line,) = result["beam"]
    assert (code, line["width"], line["prompt_tokens"], line["items"], line["steps"]) == (0, 6, 14, 3000, 2)
    assert line["request_ms"] > 0
    monkeypatch.setattr(ModelRunner, "copy_pages", lambda *_: None)
    assert bench(capsys, *words)[0] == 4


def test_one_vllm_searches_for_all_lines_and_shares_their_prompts_among_the_beams(artifact, capsys, monkeypatch):
    lines, jobs = (beam.SearchTime("tiny", "bf16", *shape, 9, 2, 5.0, 0.0) for shape in beam.SHAPES), []
    monkeypatch.setattr(beam, "time_search", lambda *_: next(lines))
    monkeypatch.setattr("adamk.cli.host.engines.find_spec", lambda name: True)
    monkeypatch.setattr("adamk.bench.peers.rows.time_vllm", lambda job, _: jobs.append(job) or Result("1", [40, 900]))
    code, result = bench(capsys, "--beam", "--peer", "vllm")
    assert (code, [line["peers"] for line in result["beam"]]) == (0, [{"vllm": 40}, {"vllm": 900}])
    (job,) = jobs
    assert [job.lengths_of(width) for width in job.sizes] == [(64, 3), (1000, 3)]
    assert engine_options(job).items() >= {"enable_prefix_caching": True, "max_model_len": 1004}.items()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--items", "5"], "Add --beam"),
        (["--beam", "--paper"], "with --paper"),
        (["--beam", "--items", "99999999"], "Lower --items"),
    ],
)
def test_what_it_cannot_measure_is_refused(artifact, capsys, words, message):
    code, result = bench(capsys, *words)
    assert code == 2 and message in result["error"]["message"]


def test_verify_times_a_whole_search(artifact):
    engine = adamk.load(artifact, "random", "cpu")
    time = time_requests(engine)
    assert time.beam_width == 6 and time.whole.median_ms > 0
    assert engine.executor.steps[6] == 2 * time.requests and not engine.executor.steps[1]
