import json
import shlex

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.cli.main import main
from adamk.config import load_deployment
from adamk.errors import CheckError
from adamk.ir.schedule import phase_name
from adamk.measure.workload import random_workload
from adamk.view import recording
from adamk.view.schedules import Phase, Ring, Run, Schedule, read_schedules
from adamk.view.trace import Spread, Subject, encode_trace, from_marks, phase_times, read_trace
from tests.graphs import decoder, mixture
from tests.kernels.rig import Rig
from tests.view.checks import assert_causal, assert_whole
from tests.view.emulated import emulate

SUBJECT = Subject("tiny", "a card", "sha256:0", 1, 1, 8)
RUNS = (Run(0, "first", None), Run(1, "second", 0))


def as_int32(time):
    return (time + 2**31) % 2**32 - 2**31


@settings(derandomize=True)
@given(
    origin=st.sampled_from([0, 2**31, 2**32]).flatmap(lambda edge: st.integers(edge - 50, edge + 50)),
    lines=st.lists(st.lists(st.integers(0, 40) | st.just(10**9), min_size=7, max_size=7), min_size=1, max_size=4),
)
def test_times_survive_the_timers_wrap(origin, lines):
    times = [[sum(gaps[: index + 1]) for index in range(7)] for gaps in lines]
    marks = [[*(as_int32(origin + time) for time in line), 12345] for line in times]
    first = min(line[0] for line in times)
    assert from_marks(SUBJECT, RUNS, marks).times_ns == tuple(tuple(time - first for time in line) for line in times)


@pytest.mark.parametrize("line", [[10, 11, 12, 13, 3, 4, 5], [10, 11, 12]])
def test_marks_of_another_launch_are_refused(line):
    with pytest.raises(CheckError, match="SM 1"):
        from_marks(SUBJECT, RUNS, [list(range(10, 17)), line])


def test_spreads_leave_out_idle_sms():
    phases = (Phase("first", "prologue", (0, 1, 2, 2)), Phase("second", "body", (0, 1, 2, 3)))
    schedule = Schedule(1, 8, 1, 3, Ring(8192, 2), (), phases, ())
    marks = [[0, 10, 30, 60, 60, 60, 100], [0, 20, 60, 60, 60, 60, 100], [0, 0, 0, 0, 60, 60, 100]]
    trace = from_marks(SUBJECT, RUNS, marks)
    first, second = phase_times(trace, schedule)
    assert (first.wait, first.work, first.share) == (Spread(10, 10, 20), Spread(20, 20, 40), 0.4)
    assert (second.wait, second.finish, second.share) == (Spread(0, 0, 60), Spread(40, 40, 40), 0.6)
    assert (trace.duration_ns, trace.tick_ns) == (100, 10)


def test_each_range_of_contexts_leaves_the_marks_of_its_own_phases(monkeypatch):
    monkeypatch.setattr(recording, "WARM_STEPS", 0)
    rig = Rig(decoder(), trace=True, shorter=[(40, {"attention_splits": 1})], attention_splits=2)
    short, long = rig.schedules[0], rig.schedules[-1]
    assert len(short.phases) < len(long.phases)
    # The longer one first, so that its last marks are still there when the shorter has run.
    for built, context in ((long, 41), (short, 40)):
        phases = tuple(Phase(phase_name(phase), phase.stage.section, phase.bounds) for phase in built.phases)
        schedule = Schedule(1, built.context, built.layers, built.sms, Ring(0, 0), (), phases, ())
        workload = random_workload(rig.graph, rig.cache, 1, context, 160)
        trace = recording.sample(rig.kernel, workload, SUBJECT, schedule)
        assert_causal(assert_whole(json.loads(encode_trace(trace)), schedule), schedule)


def test_rows_that_take_turns_at_experts_leave_one_phases_marks(monkeypatch):
    monkeypatch.setattr(recording, "WARM_STEPS", 0)
    monkeypatch.setattr(recording, "SAMPLES", 1)
    rig = Rig(mixture(decoder(inner=64)), batch=3, max_context=32, trace=True, arrangement=0)
    (built,) = rig.schedules
    phases = tuple(Phase(phase_name(phase), phase.stage.section, phase.bounds) for phase in built.phases)
    schedule = Schedule(3, built.context, built.layers, built.sms, Ring(0, 0), (), phases, ())
    trace = recording.sample(rig.kernel, random_workload(rig.graph, rig.cache, 2, 20, 32), SUBJECT, schedule)
    assert_causal(assert_whole(json.loads(encode_trace(trace)), schedule), schedule)


def test_the_traced_pipeline_is_the_default_one_but_for_the_flag():
    default, traced = (load_deployment(["model=llama7b", "gpu=l20", f"pipeline={n}"]) for n in ("default", "traced"))
    assert list(traced.pipeline) == [
        {**entry, "trace": True} if entry["_target_"].endswith("Codegen") else entry for entry in default.pipeline
    ]


def test_a_trace_goes_from_the_kernel_to_perfettos_format_and_onto_the_page(
    traced, plain, tmp_path, monkeypatch, capsys
):
    emulate(monkeypatch, traced)
    monkeypatch.chdir(tmp_path)
    assert main(["trace", str(traced.path), "--out", "new/t.json", "--batch", "2", "--context", "40", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    schedule = next(s for s in read_schedules(traced).values() if s.batch == 3 and s.context >= 40)
    assert (result["batch"], result["context"], result["variant"]["batch"]) == (2, 40, 3)
    assert [row["step"] for row in result["steps"]] == [phase.name for phase in schedule.phases]
    assert sum(row["share"] for row in result["steps"]) == pytest.approx(1)
    file = tmp_path / "new/t.json"
    assert_causal(assert_whole(json.loads(file.read_bytes()), schedule), schedule)

    trace = read_trace(file, traced)
    assert encode_trace(trace) == file.read_bytes() and trace.duration_ns == round(result["step_ms"] * 1e6)
    # The untraced build has the same schedules.
    assert main(["inspect", str(plain.path), "--html", "page.html", "--trace", str(file)]) == 0
    assert "with 2 rows at context 40 on the emulator" in (tmp_path / "page.html").read_text()
    assert main(["inspect", str(plain.path), "--html", "page.html", *["--trace", str(file)] * 2]) == 2

    capsys.readouterr()
    monkeypatch.setattr(recording, "record", lambda *_: [trace])
    assert main(["trace", str(traced.path), "--out", "t.json", "--context", "40"]) == 0
    *table, _, command = capsys.readouterr().out.splitlines()[1:]
    assert "measured, the median of 1" in table[1] and max(map(len, table)) <= 80
    assert main(shlex.split(command)[1:]) == 0


def test_the_command_for_an_untraced_artifact_builds_the_same_schedules_traced(plain, traced):
    assert all(kernel.trace_marks for kernel in traced.kernels)
    assert not any(kernel.trace_marks for kernel in plain.kernels)
    assert read_schedules(traced).keys() == read_schedules(plain).keys()


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("--batch 4", 2, "--batch is 4, but"),
        ("--context 257", 2, "at most 256"),
        ("--context 0", 2, "1 or more"),
        ("--device cpu", 2, "does not run on --device cpu"),
        ("--out .", 2, "Is a directory"),
        ("", 5, "needs the artifact's GPU"),
    ],
)
def test_what_cannot_be_traced_is_refused_and_leaves_the_file(
    traced, tmp_path, monkeypatch, capsys, words, code, message
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.json").write_text("older")
    assert main(["trace", str(traced.path), "--out", "t.json", *words.split()]) == code
    assert message in capsys.readouterr().err and (tmp_path / "t.json").read_text() == "older"
