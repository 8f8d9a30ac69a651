"""The paper's experiment, with a tiny model on the CPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from adamk.artifact.store import open_artifact
from adamk.bench.paper import experiment as run
from adamk.bench.paper import experiment as served
from adamk.bench.paper import rivals
from adamk.bench.paper.requests import last_logits, prompts_of
from adamk.bench.paper.torch_request import TorchRequest
from adamk.bench.peers.vllm_run import Result
from adamk.cli.main import main
from adamk.errors import DoesNotFitError, InputError
from adamk.measure.local import build_in_cache
from adamk.measure.prompts import weights_of
from adamk.measure.reference import MAX_ERROR, distance
from tests.bench.samples import CONFIG, write_artifact
from tests.bench.test_bench import bench
from tests.graphs import decoder, packed

CPU = torch.device("cpu")
GRAPH = packed(decoder(bias=True, head_norm=True, tied=True), "int4/g128/sym/fp16")


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Overrides for two lines, with nothing built and no process started."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    artifact = open_artifact(write_artifact(tmp_path, GRAPH, sizes=(1, 3), max_context=76))
    monkeypatch.setattr(run, "prepare", lambda lines, *_: [artifact] * len(lines))
    monkeypatch.setattr(run, "processes", ThreadPoolExecutor)
    monkeypatch.setattr(rivals, "graph_of", lambda deployment: GRAPH)
    return "--paper", f"model.source={tmp_path}", "batch.sizes=[1,3]"


def test_the_lines_are_the_papers():
    lines = run.deployments_of([], CPU)
    assert [(line.model.name, *line.batch.sizes) for line in lines] == [
        (model, batch) for model in ("qwen3-1.7b", "qwen2.5-1.5b") for batch in (1, 2, 4, 8, 16)
    ]
    assert {(line.model.quantization, line.batch.max_context) for line in lines} == {("w4a16", 76)}
    (other,) = run.deployments_of(["+model=llama7b", "model.quantization=fp8", "batch=8"], CPU)
    assert (other.model.name, other.model.quantization, other.batch.sizes) == ("llama7b", "fp8", (8,))


def test_a_model_is_built_and_timed_beside_both_baselines(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run, "prepare", lambda lines, *_: list(map(build_in_cache, lines)))  # spares a process
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    pins = "search.pin.page_bytes=16384", "search.pin.loader_warps=4"  # They only shorten the search.
    code, result, notes = bench(capsys, "--paper", f"model.source={tmp_path}", "batch=2", *pins)
    assert code == 0, result
    (line,) = result["paper"]
    assert line.items() >= {"format": "w4a16", "batch": 2, "prompt_tokens": 64, "output_tokens": 12}.items()
    assert 0 < line["first_token_ms"] < line["request_ms"] == pytest.approx(24_000 / line["tokens_per_s"])
    assert [each["format"] for each in line["baselines"]] == ["w4a16", "bf16"]
    assert all(0 < each["error"] < 0.02 for each in (line, *line["baselines"]))
    assert "batch 2, first token ms" in notes


def test_the_table(tiny, capsys):
    assert main(["bench", *tiny, "--device", "cpu"]) == 0
    title, header, *lines = capsys.readouterr().out.splitlines()
    assert "64 tokens in and 12 out" in title
    assert "PyTorch 16-bit ms" in header
    assert [line.split()[1:3] for line in lines] == [["w4a16", "1"], ["w4a16", "3"]]


def test_one_vllm_times_the_same_requests_once_the_weights_are_gone(tiny, capsys, monkeypatch):
    jobs, made = [], []

    def time_vllm(job, _):
        assert made == [{}]
        return jobs.append(job) or Result("1", [30.0, "No room."])

    monkeypatch.setattr(run, "weights_of", lambda *given: made.append(weights_of(*given)) or made[-1])
    monkeypatch.setattr("adamk.cli.host.engines.find_spec", lambda name: True)
    monkeypatch.setattr("adamk.bench.peers.rows.time_vllm", time_vllm)
    code, result, notes = bench(capsys, *tiny, "--no-baseline", "--peer", "vllm")
    assert [line["peers"] for line in result["paper"]] == [{"vllm": 30}, {}] and "vLLM ms 30.00" in notes
    assert code == 5 and "vLLM has no time for batch 3. No room." in result["error"]["message"]
    assert [(job.timed, job.sizes, job.lengths_of(3)) for job in jobs] == [("request", [1, 3], (64, 12))]


def test_every_round_prefills_all_its_prompts(tiny, capsys, monkeypatch):
    services, open_service = [], served.open_service
    monkeypatch.setattr(served, "open_service", lambda *given: services.append(open_service(*given)) or services[-1])
    assert bench(capsys, *tiny, "--no-baseline")[0] == 0
    figures = services[-1].statistics()
    assert (figures.cached_prompt_tokens, figures.prefill_chunks, figures.steps) == (0, 2, {1: 0, 3: 22})


def test_wrong_logits_do_not_count(tiny, capsys, monkeypatch):
    def of_other_prompts(graph, weights, prompts, replies):
        return last_logits(graph, weights, [prompt[::-1] for prompt in prompts], replies)

    for module in (served, rivals):
        monkeypatch.setattr(module, "last_logits", of_other_prompts)
    code, result, _ = bench(capsys, *tiny)
    assert (code, len(result["paper"])) == (4, 2)
    assert all(each["error"] > MAX_ERROR for line in result["paper"] for each in (line, *line["baselines"]))


@pytest.mark.parametrize("kind", [RuntimeError, AssertionError])
def test_a_failed_baseline_or_build_costs_no_other_figure(tiny, capsys, monkeypatch, kind):
    def without_int4(graph, *rest):
        if graph.formats():
            raise kind("not available for build")
        return TorchRequest(graph, *rest)

    monkeypatch.setattr(rivals, "TorchRequest", without_int4)
    code, result, _ = bench(capsys, *tiny)
    assert code == 5
    assert [[each["format"] for each in line["baselines"]] for line in result["paper"]] == [["bf16"]] * 2

    prepare = run.prepare
    monkeypatch.setattr(run, "prepare", lambda lines, *_: [DoesNotFitError("too large"), *prepare(lines[1:])])
    code, result, _ = bench(capsys, *tiny, "--no-baseline")
    assert (code, [line["batch"] for line in result["paper"]]) == (3, [3])


@pytest.mark.parametrize("batch", [1, 3])
def test_a_request_compiles_once_for_prefill_and_once_for_its_steps(batch):
    weights, prompts, compiled = weights_of(GRAPH, CPU), prompts_of(GRAPH, batch), []
    model = TorchRequest(GRAPH, dict(weights), torch.tensor(prompts), 12)
    torch.compiler.reset()
    replies, logits = model.bind(backend=lambda module, _: compiled.append(module) or module)()
    assert len(compiled) == 5  # both parts of a layer twice, and the head
    assert distance(logits, last_logits(GRAPH, weights, prompts, replies.tolist())) < 0.02


def test_the_baseline_refuses_a_window_that_it_would_ignore():
    graph = decoder(windows=[0, 75])
    with pytest.raises(InputError, match="at least 76"):
        TorchRequest(graph, weights_of(graph, CPU), torch.tensor(prompts_of(graph, 1)), 12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--suite"], "--suite"), (["--context", "9"], "--context"), (["--serve"], "--serve"), (["a"], "only overrides")],
)
def test_bad_input(capsys, arguments, message):
    code, result, _ = bench(capsys, "--paper", *arguments)
    assert code == 2
    assert message in result["error"]["message"]


@pytest.mark.parametrize("mode", ["--paper", "--plugins", "--registry"])
@pytest.mark.parametrize("option", ["--seconds=0", "--streams=2", "--serve"])
def test_another_benchmarks_option_is_refused(capsys, mode, option):
    code, result, _ = bench(capsys, mode, option)
    assert code == 2
    assert mode in result["error"]["message"]
