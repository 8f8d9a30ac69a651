"""`adamk bench --serve`, and the arithmetic under it."""

import json
from asyncio import StreamReader
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from adamk.artifact.store import open_artifact
from adamk.bench.served.alone import Alone
from adamk.bench.served.cases import PAPER, SUITE, Case, Figure, Must, case_for
from adamk.bench.served.client import Reply, serving
from adamk.bench.served.end_to_end import ServedRun, figures_of
from adamk.bench.served.rounds import Load, Pace, Shape, Timing
from adamk.cli.main import main
from adamk.compiler import Progress
from adamk.errors import CheckError, InputError, UnavailableError
from adamk.measure.baseline import TorchStep
from adamk.runtime.http.benchmark_tokenizer import stand_in_tokenizer
from tests.bench.samples import write_artifact
from tests.graphs import decoder
from tests.http.harness import Scripted, running

TWICE = Pace(warm_up=0, fewest=2, most=2, seconds=0)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return open_artifact(write_artifact(tmp_path_factory.mktemp("sample"), sizes=(1, 2)))


def test_the_command_measures_a_real_server_that_reads_a_checkpoint(sample, capsys, monkeypatch):
    monkeypatch.setenv("ADAMK_API_KEY", "for another server")
    # Less than a token's event. On a busy machine, one read could bring several, with no time between them.
    monkeypatch.setattr(StreamReader, "read", lambda reader, _, read=StreamReader.read: read(reader, 64))
    monkeypatch.setattr(
        "adamk.bench.served.end_to_end.case_for", lambda *given: replace(case_for(*given), from_disk=True)
    )
    words = [str(sample.path), "--weights", "random", "--device", "cpu", "--seconds", "0", "--json"]
    assert main(["bench", "--serve", *words]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["gpu"], result["megakernel"]) == ("cpu", False)
    assert [(f["measure"], f["prompt_tokens"], f["output_tokens"], f["streams"]) for f in result["served"]] == [
        ("start", None, None, None),
        ("first_token", 64, 1, 1),
        *((measure, 88, 8, 1) for measure in ("per_token", "token_gap", "sampled_per_token", "schema_per_token")),
        ("unforced_per_token", 88, 8, 1),
        *((measure, 64, 8, 2) for measure in ("throughput", "loaded_token_gap")),
        ("request", 64, 12, 1),
    ]
    assert all(f["median"] > 0 and f["kernel"] > 0 and f["met"] is None for f in result["served"][2:])
    assert result["served"][-1]["baseline"] > 0 and result["served"][-1]["samples"] == 2


def test_figures_follow_from_the_times_of_the_tokens():
    class Steady:
        """The first token after 5 ms, and then one every 2 ms."""

        def rounds(self, shape):
            return [[Timing(9, [9.005 + 0.002 * i for i in range(shape.output_tokens)])] * shape.streams] * 3

    case = Case(prompts=(7,), single=Shape(5, 4), many=Shape(5, 11, 4), paper=True)
    figures = {each.measure: each for each in figures_of("tiny", Steady(), case, Alone(1.9, 1.6, 1.5, 3))}
    for measure, expected in {
        "first_token": (5, 3, None, None),
        "per_token": (2, 3, 1.9, None),
        "token_gap": (2, 9, 1.9, None),
        "throughput": (44 / 0.025, 3, 2500, None),
        "request": (27, 3, 5 + 11 * 1.5, 5 + 11 * 3),
    }.items():
        figure = figures[measure]
        assert (figure.median, figure.samples, figure.kernel, figure.baseline) == pytest.approx(expected)
    assert figures["schema_per_token"].free == figures["unforced_per_token"].free == figures["per_token"].median


@pytest.mark.parametrize(
    ("must", "passing", "failing"),
    [
        (Must(at_most=6), {"median": 6}, {"median": 6.01}),
        (Must(over_kernel_us=60, tail=0.15), {"kernel": 0.95}, {"kernel": 0.93}),
        (Must(over_kernel_us=60, tail=0.15), {"p99": 1.14}, {"p99": 1.16}),
        (Must(share_of_kernel=0.92), {"median": 0.93}, {"median": 0.91}),
        (Must(over_free=0.03), {"free": 0.98}, {"free": 0.96}),
    ],
)
def test_a_must_is_judged(must, passing, failing):
    figure = Figure("tiny", "per_token", "ms", median=1, p99=1, samples=1, kernel=1, must=must)
    assert (replace(figure, **passing).met, replace(figure, **failing).met) == (True, False)


def test_a_token_has_the_time_of_its_events_last_byte():
    reply = Reply(0, 200, [(1, b'data: {"a":'), (2, b'1}\n\ndata: {"a":2}\n'), (3, b"\ndata: [DONE]\n\n")])
    assert reply.events() == [(2, {"a": 1}), (3, {"a": 2})]


def test_prompts_are_new_text_of_the_exact_length_and_a_short_answer_does_not_count(tmp_path):
    artifact = open_artifact(write_artifact(tmp_path, decoder(vocabulary=20_000)))
    service = Scripted(artifact, range(300, 312))
    with running(artifact, service=service, tokenizer=stand_in_tokenizer(20_000)) as served:
        load, prompts = Load(served.url, 20_000, TWICE), set()
        for _ in range(2):
            assert [len(timing.tokens_s) for (timing,) in load.rounds(PAPER)] == [12, 12]
            prompts.add(tuple(service.requests[0].prompt[:16]))
        assert load.sends_text and len(prompts) == 2
        with pytest.raises(CheckError, match="had 64 in and 12 out"):
            load.rounds(Shape(64, 13))
        with pytest.raises(CheckError, match="maximum context length"):
            load.rounds(Shape(96, 1))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("limit", [12, 65, 76, 512, 2048])
def test_every_request_of_a_case_fits_its_artifact(tmp_path, device, limit):
    artifact = open_artifact(write_artifact(tmp_path, sizes=(16,), max_context=limit))
    for context in (None, 1, limit):
        case = case_for(artifact, device, context, None)
        shapes = [case.single, case.many, *[PAPER] * case.paper, *(Shape(length, 1) for length in case.prompts)]
        assert all(0 < shape.prompt_tokens <= limit - shape.output_tokens for shape in shapes)
    if (device, limit) == ("cuda", 2048):
        case = case_for(artifact, device, None, None)
        assert (case.single, case.many) == (SUITE["llama7b"].single, SUITE["qwen3-8b"].many)
        assert case.single.context == case.many.context == 512


@pytest.mark.parametrize("kind", [InputError, KeyError])
def test_the_suite_goes_on_past_a_row_that_fails(sample, monkeypatch, kind):
    measured = []
    monkeypatch.setattr("adamk.bench.served.end_to_end.prepare", lambda *_: [kind("Too large."), *[sample] * 3])
    monkeypatch.setattr(ServedRun, "case", lambda self, artifact, weights, case: measured.append(case))
    with pytest.raises(kind, match="Too large"):
        ServedRun(torch.device("cpu"), False, Progress(), print).suite(SUITE)
    assert measured == list(SUITE.values())[1:]


@pytest.mark.parametrize(
    ("step", "kind", "message"),
    [
        (lambda: 1 / 0, UnavailableError, "could not run on this host. ZeroDivisionError"),
        (lambda: (torch.zeros(1), None), CheckError, "baseline are 1 from float32"),
    ],
)
def test_a_failed_or_wrong_baseline_costs_only_its_own_figure(sample, monkeypatch, step, kind, message):
    @contextmanager
    def in_this_process(_):
        service = Scripted(sample, range(100, 112))
        with running(sample, service=service, tokenizer=stand_in_tokenizer(sample.graph.vocabulary)) as served:
            yield SimpleNamespace(url=served.url, start_s=1)

    monkeypatch.setattr("adamk.bench.served.end_to_end.serving", in_this_process)
    monkeypatch.setattr(TorchStep, "bind", lambda _: step)
    figures = []
    with pytest.raises(kind, match=message):
        ServedRun(torch.device("cpu"), True, Progress(), figures.append, 0).case(sample, "random", Case(paper=True))
    assert (figures[-1].measure, figures[-1].baseline) == ("request", None) and figures[-1].median > 0


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(InputError, match="exit code 2") as caught, serving(["x", "--max-queue", "-1"]):
        pass
    assert "--max-queue" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--serve", "--suite", "--rows", "llama7b-l20"], "no row 'llama7b-l20'"),
        (["--serve", "--suite", "--streams", "2"], "Leave out --streams"),
        (["--serve", "--ablation", "+model=llama7b"], "Give one of them"),
        (["--streams", "2", "ARTIFACT"], "Add --serve"),
        (["--seconds", "0", "ARTIFACT"], "--seconds shapes the load"),
        (["--serve", "--streams", "3", "--device", "cpu", "ARTIFACT"], "at most 2 at once"),
    ],
)
def test_bad_arguments_are_exit_2(sample, capsys, words, message):
    assert main(["bench", *(str(sample.path) if word == "ARTIFACT" else word for word in words)]) == 2
    assert message in capsys.readouterr().err
