import json
import weakref
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

import adamk
from adamk.artifact.store import open_artifact
from adamk.bench import kernel as measure
from adamk.bench import modes, prepare
from adamk.bench.kernel import predicted_ms
from adamk.bench.results import Row
from adamk.bench.suite import ARMS, SUITE, Case, select
from adamk.cli.main import main
from adamk.cli.measure.kernel import _print_table
from adamk.cli.measure.tables import is_override
from adamk.compiler import Progress, plan_deployment
from adamk.errors import CheckError, DoesNotFitError
from adamk.graph.cost import step_bytes
from adamk.measure.baseline import TorchStep
from adamk.measure.local import build_in_cache, local_deployment
from adamk.measure.timing import Baselines, BaselineTime
from adamk.measure.workload import KernelStep
from adamk.runtime.weights.given import random_weights
from tests.bench.samples import CONFIG, interpreted_step, workload_of, write_artifact
from tests.graphs import decoder
from tests.models import save_tiny
from tests.sizes import FULL_SIZE

CPU = torch.device("cpu")
READ_BYTES_PER_MS = 1e8
ROW = Row("llama7b", "fp16", 1, 512, "bulk", 200_000, step_ms=4.5, limit_ms=4.23, error=0.01, repeatable=True)
QUICK = ("search.pin.page_bytes=16384", "search.pin.consumer_warps=8")
"""The pins only shorten the search."""


@pytest.fixture
def known_rate(monkeypatch):
    monkeypatch.setattr(measure, "read_bytes_per_ms", lambda device: READ_BYTES_PER_MS)


def bench(capsys, *arguments):
    code = main(["bench", *map(str, arguments), "--device", "cpu", "--json"])
    captured = capsys.readouterr()
    return code, json.loads(captured.out, parse_constant=pytest.fail), captured.err


def test_an_artifact_gives_a_row_for_each_batch_size(tmp_path, capsys, known_rate):
    code, result, notes = bench(capsys, write_artifact(tmp_path, sizes=(1, 3)), "--weights", "random", "--context", 40)
    assert (code, result["gpu"], result["megakernel"]) == (0, "cpu", False)
    assert "megakernel is not in use" in notes
    assert [row["batch"] for row in result["rows"]] == [1, 3]
    for row in result["rows"]:
        expected = {"model": "tiny", "format": "bf16", "context": 40, "code_path": "cp.async", "smem_bytes": 90112}
        assert row.items() >= expected.items()
        assert row["limit_ms"] == step_bytes(decoder(), row["batch"], 40) / READ_BYTES_PER_MS
        assert row["step_ms"] > 0
        assert row["baseline_ms"] > 0
        assert 0 < row["error"] < 0.02
        assert f"batch {row['batch']}, context 40" in notes


def test_overrides_are_built_into_the_cache_with_random_weights(tmp_path, capsys, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"max_position_embeddings": 48}))
    monkeypatch.chdir(tmp_path)
    code, result, _ = bench(capsys, f"model.source={tmp_path}", "gpu.code_path=cp.async", *QUICK, "--no-baseline")
    assert code == 0, result
    (row,) = result["rows"]
    assert (row["context"], row["code_path"], row["baseline_ms"]) == (48, "cp.async", None)
    assert 0 < row["limit_ms"] < row["step_ms"]
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_a_deep_tied_model_counts_with_random_weights(tmp_path, capsys, known_rate):
    graph = decoder(hidden=256, inner=768, head_dim=128, layers=28, head_norm=True, tied=True)
    code, result, _ = bench(capsys, write_artifact(tmp_path, graph, max_context=512), "--weights", "random")
    assert code == 0, result


def test_real_weights_are_measured_over_their_own_keys_and_values(tmp_path, capsys, monkeypatch, known_rate):
    seen = []
    monkeypatch.setattr(measure, "time_baselines", lambda _, workload, *__, **___: seen.append(workload) or Baselines())
    checkpoint = save_tiny(tmp_path / "checkpoint", CONFIG, dtype=torch.bfloat16)
    for context in (1, 40):
        code, result, _ = bench(
            capsys, write_artifact(tmp_path, sizes=(2,)), "--weights", checkpoint, "--context", context
        )
        assert code == 0, result
    # The model's values have a deviation near 1, and the random ones that they replace 1.5.
    assert all(row.float().std() < 1.25 for layer in (0, 1) for row in seen[1].in_view(layer)[1])


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_wrong_logits_do_not_count_but_are_still_shown(tmp_path, capsys, monkeypatch, known_rate, factor):
    logits = KernelStep.logits
    monkeypatch.setattr(KernelStep, "logits", lambda self: logits(self) * factor)
    code, result, _ = bench(capsys, write_artifact(tmp_path), "--weights", "random")
    assert (code, len(result["rows"])) == (4, 1)
    assert "counts only below 0.04" in result["error"]["message"]


def test_a_suite_shares_baselines_and_outlives_a_failed_case(tmp_path, monkeypatch, known_rate):
    folders = [write_artifact(tmp_path, decoder(inner=inner)) for inner in (256, 64)]
    same, other = map(open_artifact, folders)
    monkeypatch.setattr(modes, "prepare", lambda *_: [same, DoesNotFitError("too large"), other, same])
    rows = []
    with pytest.raises(DoesNotFitError, match="too large"):
        modes.Run(CPU, True, Progress(), rows.append).suite(
            [Case("a", ("+model=smollm2",), 40, n / 10) for n in range(4)]
        )
    assert [row.must for row in rows] == [0, 0.2, 0.3]
    assert rows[0].baselines is rows[2].baselines is not rows[1].baselines


def test_a_suite_outlives_a_bug_and_frees_that_rows_weights(tmp_path, monkeypatch, known_rate):
    artifact, progress, notes, rows, tables = open_artifact(write_artifact(tmp_path)), Progress(), [], [], []

    def reference(weights, workload, real=measure.float32_logits):
        assert not any(table() is not None for table in tables)
        tables.append(weakref.ref(next(iter(weights.values()))))
        if len(tables) == 1:
            raise KeyError("a bug")
        return real(weights, workload)

    monkeypatch.setattr(modes, "prepare", lambda *_: [artifact] * 3)
    monkeypatch.setattr(measure, "float32_logits", reference)
    monkeypatch.setattr(type(progress), "note", lambda _, text: notes.append(text))
    with pytest.raises(KeyError, match="a bug"):
        modes.Run(CPU, True, progress, rows.append).suite([Case(name, ("+model=smollm2",), 40, 0.5) for name in "abc"])
    assert [row.name for row in rows] == ["b", "c"]
    assert notes[0].startswith("a failed: Traceback") and "in reference" in notes[0]


@pytest.mark.parametrize("method", ["__init__", "bind"])
def test_a_row_outlives_any_error_of_its_baseline(tmp_path, monkeypatch, known_rate, method):
    def fail(*_):
        raise AssertionError("in the compiler")

    monkeypatch.setattr(TorchStep, method, fail)
    (row,) = measure.Bench(CPU, True, Progress()).rows(open_artifact(write_artifact(tmp_path)), "random", 40)
    assert row.step_ms > 0 and "AssertionError: in the compiler" in row.baseline_failures[0]


def test_a_bug_in_one_build_is_that_rows_outcome():
    build, error = Future(), KeyError("a bug")
    build.set_exception(error)
    assert prepare._outcome(build) is error


def test_a_suite_builds_in_other_processes(tmp_path, monkeypatch, known_rate):
    if not FULL_SIZE:  # Each process takes seconds to import torch.
        monkeypatch.setattr(prepare, "processes", lambda _, start=prepare.processes: start(1))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    words, rows = (f"model.source={tmp_path}", *QUICK), []
    with pytest.raises(DoesNotFitError):
        cases = [Case("small", (*words, "gpu.memory_bytes=1MiB"), 20, 0.5), Case("a", words, 24, 0.99)]
        modes.Run(CPU, False, Progress(), rows.append).suite(cases)
    assert [(row.context, row.faults, row.met) for row in rows] == [(24, [], False)]


@pytest.mark.parametrize(
    ("changes", "met"),
    [
        ({}, True),
        ({"must": 0.95}, False),
        ({"error": 0.04}, False),
        ({"repeatable": False}, False),
        ({"baselines": (BaselineTime("slow", 6, 0.01), BaselineTime("fast", 4.5, 0.01))}, False),
        ({"baselines": (BaselineTime("wrong", 6, 0.5),)}, False),
        ({"baselines": (BaselineTime("slow", 6, 0.01),)}, True),
        ({"baselines": (BaselineTime("near", 4.9, 0.01),)}, False),
        ({"baselines": (BaselineTime("near", 4.9, 0.01),), "batch": 8}, True),
        ({"baselines": (BaselineTime("level", 4.5, 0.01),), "batch": 8}, False),
        ({"baselines": (BaselineTime("slow", 6, 0.01),), "lead": 1.5}, False),
        ({"baselines": (BaselineTime("slower", 6.75, 0.01),), "lead": 1.5}, True),
        ({"baselines": (BaselineTime("near", 4.6, 0.01),), "lead": 1}, True),
        ({"baselines": (BaselineTime("level", 4.5, 0.01),), "lead": 1}, False),
        ({"baselines": (BaselineTime("slow", 6, 0.01),), "baseline_failures": ("the fast one broke",)}, False),
        ({"must": None}, None),
    ],
)
def test_what_meets_a_must(changes, met):
    assert replace(ROW, **{"must": 0.92} | changes).met is met


def test_the_table_is_never_cut_short(capsys):
    row = replace(ROW, must=0.95, aim=0.97, predicted_ms=4.4, baselines=(BaselineTime("cuBLAS", 5.85, 0.01),))
    _print_table("NVIDIA H100", [row])
    line = capsys.readouterr().out.splitlines()[2]
    assert " ".join(line.split()) == "llama7b fp16 1 512 bulk 195 4.500 4.400 4.230 94.0% 5.850 1.30 0.0100 95% 97% NO"


def test_an_ablations_table_sets_each_arm_against_the_searched_one(capsys):
    _print_table("H100", [replace(ROW, name="searched"), replace(ROW, name="no run-ahead", step_ms=4.95)], True)
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[2:]] == ["+0.0%", "+10.0%"]


def test_rows_of_the_suite_are_picked_by_name():
    assert select([]) == SUITE
    assert [case.name for case in select(["qwen3-8b-batch16", "llama7b"])] == ["llama7b", "qwen3-8b-batch16"]
    assert [case.must for case in select(["*w4a16*"])] == [0.78, 0.85, 0.75, 0.56, 0.50, 0.78]
    assert len({case.name for case in SUITE}) == len(SUITE)
    for case in SUITE:
        assert local_deployment(case.overrides, case.context, CPU).batch.max_context == case.context


def test_an_ablation_builds_each_arm_under_its_pins_and_has_no_baselines(tmp_path, monkeypatch, known_rate):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    sample, plans, rows = open_artifact(write_artifact(tmp_path)), [], []

    def build(deployments, device, baselines, progress):
        plans.extend((each.search.pin, plan_deployment(each).variants[0].choices) for each in deployments)
        return [sample] * len(deployments)

    monkeypatch.setattr(modes, "prepare", build)
    modes.Run(CPU, True, Progress(), rows.append).ablation([f"model.source={tmp_path}", "search.pin.pages=4"], None, 40)
    assert [(row.name, row.baselines) for row in rows] == [(name, ()) for name in ARMS]
    assert [pin for pin, _ in plans] == [{"pages": 4, **pin} for pin in ARMS.values()]
    assert all(choices[name] == pin[name] for pin, choices in plans for name in pin.keys() & choices.keys())


def test_a_prediction_is_for_the_context_that_is_measured(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    overrides = f"model.source={tmp_path}", "gpu=l20", "batch.max_context=2000", "search.pin.attention_splits=1"
    artifact = adamk.build(*overrides, out=tmp_path).artifact
    last = artifact.plan.variants[-1].predicted_ms
    assert predicted_ms(artifact, 1, 2000) == last
    assert predicted_ms(artifact, 1, 1999) == pytest.approx(last, rel=0.01)
    assert predicted_ms(artifact, 1, 100) < predicted_ms(artifact, 1, 1000) < last
    assert predicted_ms(open_artifact(write_artifact(tmp_path)), 1, 40) is None  # its choices are made up


def test_a_warm_up_gets_the_graph_that_the_build_has(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    seen, deployment = [], local_deployment([f"model.source={tmp_path}", *QUICK], 24, CPU)
    monkeypatch.setattr(prepare, "warm_up", lambda *arguments: seen.append(arguments))
    prepare._warm(deployment, 1, {}, CPU, tmp_path / "lock")
    assert seen == [(build_in_cache(deployment).graph, 1, 24, {}, CPU, tmp_path / "lock")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give an artifact, overrides"),
        (("--suite", "+model=llama7b"), "--suite has its own"),
        (("--suite", "--context", "64"), "--suite has its own"),
        (("--suite",), "needs a GPU"),
        (("--suite", "--rows", "llama7b,llama8b"), "no row 'llama8b'"),
        (("--rows", "llama7b"), "Add --suite"),
        (("--ablation",), "only overrides"),
        (("--ablation", "ARTIFACT"), "only overrides"),
        (("--ablation", "+model=llama7b"), "need a GPU"),
        (("ARTIFACT", "batch.sizes=[2]"), "is not an override"),
        (("ARTIFACT", "--context", "97"), "--context 96 or less"),
        (("ARTIFACT", "--context", "0"), "1 or more"),
        (("llama7b",), "no artifact at llama7b"),
        (("+modle=llama7b",), "model"),
        (("+model=llama7b", "--context", "5000"), "4096"),
    ],
)
def test_bad_input(tmp_path, capsys, arguments, message):
    code, result, _ = bench(capsys, *(write_artifact(tmp_path) if word == "ARTIFACT" else word for word in arguments))
    assert code == 2
    assert message in result["error"]["message"]


def test_a_path_with_an_equals_sign_is_not_an_override(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step=100").mkdir()
    assert not any(map(is_override, ["step=100", "runs/step=5", "~/artifact", "sha256:ab12cd"]))
    assert all(map(is_override, ["+model=llama7b", "model.source=/c/step=100", "~slo.tpot_ms"]))


class FakeKernel:
    """Writes the first `written` logits, and picks the best one plus `slip`."""

    def __init__(self, logits, written=None, slip=0):
        self._result, self._written, self._slip = logits, written, slip
        self.logits, self.expert_choices = logits.clone(), None

    def step(self, tokens, lengths, tables, tree, seats):
        self.logits[:, : self._written] = self._result[:, : self._written]
        self.next_tokens = self._result.argmax(-1) + self._slip

    def check(self):
        pass


def test_a_kernel_must_write_every_logit_and_pick_the_best():
    graph = decoder()
    workload = workload_of(graph)
    logits = interpreted_step(random_weights(graph, "cpu"), workload).logits()
    assert torch.equal(KernelStep(FakeKernel(logits), workload).logits(), logits)
    for kernel in (FakeKernel(logits, written=202), FakeKernel(logits, slip=1)):
        with pytest.raises(CheckError, match="chose the tokens"):
            KernelStep(kernel, workload).logits()
