import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from itertools import pairwise

import pytest

from adamk.cli.main import main
from adamk.spec import SearchSpec, TunedVariant, Tuning
from adamk.view.critical_path import Link, consumer_path, critical_path, spending
from adamk.view.memory_map import lifetimes
from adamk.view.page import render_page
from adamk.view.schedules import Node, Phase, Region, Ring, Schedule, read_schedules
from adamk.view.svg import LETTER, WIDTH, spread_out
from adamk.view.timeline import predicted_layer
from adamk.view.trace import Subject, encode_trace, from_marks
from adamk.view.wording import short, size
from tests.artifact.samples import read_tree, replace_file, write_sample
from tests.mlir import mlir_opt


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.open, self.tags, self.text = [], [], ""
        self.feed(page.decode())
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.open += [tag] * (tag not in ("meta", "br"))

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


def test_the_page_names_the_cards_the_active_parameters_and_the_formats(plain):
    model = replace(plain.plan.model, active_parameters=3_350_000_000, formats={"int4/g128/sym/fp16": 14})
    deployment = replace(plain.record.deployment, gpu=replace(plain.gpu, count=4))

    other = replace(plain, plan=replace(plain.plan, model=model), record=replace(plain.record, deployment=deployment))
    for words in ("4 x NVIDIA L20", "3.35 billion parameters active", "14 matrices packed as int4/g128/sym/fp16"):
        assert words in Parsed(render_page(other)).text
        assert words not in Parsed(render_page(plain)).text


def test_the_page_shows_every_variant(plain):
    page = Parsed(render_page(plain))
    assert [tag for tag, _ in page.tags].count("svg") == 4 * len(plain.plan.variants) >= 8
    assert "not calibrated" in page.text and "figures are assumed" in page.text
    assert all(sentence in page.text for sentence in (*plain.plan.reasons, *plain.plan.advice))
    for variant in plain.plan.variants:
        assert f"{variant.smem_peaks.without_either:,} bytes" in page.text
        assert variant.runners_up and all(loser.lost_on in page.text for loser in variant.runners_up)
    for _, attributes in (entry for entry in page.tags if entry[0] == "svg"):
        assert attributes["aria-label"]


def test_a_tuned_variant_shows_what_was_measured(plain):
    variant = plain.plan.variants[-1]
    measured = TunedVariant(variant.batch, variant.context, variant.choices, 7.25, variant.predicted_ms)
    search = SearchSpec(record=Tuning(**dict.fromkeys(Tuning.__dataclass_fields__) | {"variants": (measured,)}))
    record = replace(plain.record, deployment=replace(plain.record.deployment, search=search))
    text = Parsed(render_page(replace(plain, record=record))).text
    assert text.count("7.25 ms measured") == 2 and text.count("adamk tune found") == 1


def test_the_page_loads_nothing_and_shows_a_name_as_text(plain):
    data = render_page(plain)
    page = Parsed(data)
    assert "<script>" in plain.name and plain.name in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe", "object"}
    ids = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    assert {attributes["href"] for _, attributes in page.tags if "href" in attributes} == ids
    assert not re.search(rb"url\(|@import|https?:|src=", data)


def test_another_process_and_folder_give_the_same_page(plain, tmp_path):
    shutil.copytree(plain.path, tmp_path / "copy")
    command = [sys.executable, "-X", "importtime", "-m", "adamk", "inspect", tmp_path / "copy", "--html", "/dev/stdout"]
    done = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "77"}, capture_output=True, check=True)
    assert done.stdout == render_page(plain)
    assert not re.search(rb"\| +(torch|xdsl|hydra)$", done.stderr, re.MULTILINE)


def test_both_paths_add_up_to_the_prediction(plain):
    for schedule, variant in zip(read_schedules(plain).values(), plain.plan.variants, strict=True):
        for path in (critical_path(schedule), consumer_path(schedule)):
            assert path[-1].end_ns == max(node.end_ns for node in schedule.timeline)
            *phases, launch = spending(schedule, path, variant.predicted_ms)
            assert sum(row.total_ns for row in (*phases, launch)) == pytest.approx(variant.predicted_ms * 1e6)
            assert 1000 < launch.total_ns < 10_000  # all else is in the timeline


def test_later_layers_repeat_the_last_one_that_was_simulated():
    phases = (Phase("o", "body", (0, 1)), Phase("head", "epilogue", (0, 1)))
    spans = [("product", "o", 0, 50), ("product", "o", 1, 80), ("handover", "o", 1, 90), ("load", "head", 2, 200)]
    nodes = tuple(Node(kind, phase, layer, 0, end, 0, 0, (), kind != "handover") for kind, phase, layer, end in spans)
    schedule = Schedule(1, 8, 10, 1, Ring(0, 0), (), phases, nodes)
    rows = spending(schedule, critical_path(schedule), (200 + 8 * 40 + 7) / 1e6)
    assert [row.total_ns for row in rows] == pytest.approx([80 + 8 * 40, 120, 7])


def test_a_copy_counts_only_for_as_long_as_it_holds_the_consumers_up():
    spans = [("load", 0, 90), ("copy", 0, 10), ("copy", 0, 30), ("product", 10, 100), ("handover", 100, 120)]
    nodes = tuple(Node(kind, "o", 0, start, end, 0, 0, (), False) for kind, start, end in spans)
    schedule = Schedule(1, 8, 1, 1, Ring(0, 0), (), (), nodes)
    assert consumer_path(schedule) == [Link(1, 0, 10), Link(3, 10, 100), Link(4, 100, 120)]


def test_the_names_of_short_phases_do_not_touch():
    first, *crowd = spread_out(["name"] * 4, [300, 970, 975, 980])
    assert first == 300 and crowd[-1] + 2 * LETTER <= WIDTH
    assert all(right - left >= 4 * LETTER for left, right in pairwise(crowd))


def test_an_sm_with_less_to_do_waits_for_longer(plain):
    for schedule in read_schedules(plain).values():
        layer = predicted_layer(schedule)
        assert all(a <= b for times in layer.times_ns for a, b in pairwise(times))
        assert [times[-1] - times[0] for times in layer.times_ns] == pytest.approx([layer.duration_ns] * schedule.sms)
        for index, phase in enumerate(phase for phase in schedule.phases if phase.section == "body"):
            work = [times[3 * index + 2] - times[3 * index + 1] for times in layer.times_ns]
            assert [time / max(work) for time in work] == pytest.approx([n / max(phase.shares) for n in phase.shares])


def test_a_region_that_overlaps_another_comes_after_it():
    sums, inputs, empty = Region("sums", 0, 128), Region("activations", 128, 1024), Region("none", 0, 0)
    apart, reusing = Region("partials", 1152, 64), Region("partials", 128, 64)
    assert lifetimes([empty, sums, inputs, apart]) == [[sums, inputs, apart]]
    assert lifetimes([sums, inputs, reusing]) == [[sums, inputs], [sums, reusing]]


def test_short_names():
    names = ("self_attn.q_proj+k_proj+v_proj", "mlp.down_proj", "logits", "a+b")
    assert list(map(short, names)) == ["q+k+v_proj", "down_proj", "logits", "a+b"]


def test_the_text_shows_ranges_and_peaks_within_80_columns(plain, capsys):
    assert main(["inspect", str(plain.path)]) == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    # The engines' commands stay on one line each, to be copied.
    assert max(len(line) for line in lines if not line.startswith("ADAMK_STRICT=")) <= 80
    low = {}
    for variant in plain.plan.variants:
        contexts = f"{low.get(variant.batch, 0) + 1}-{variant.context}"
        row = next(line for line in lines if line.split()[:2] == [str(variant.batch), contexts])
        assert size(variant.smem_bytes) in row and size(variant.smem_peaks.without_either) in row
        low[variant.batch] = variant.context


def test_upstream_mlir_reads_the_dags_of_a_build(plain):
    for schedule in read_schedules(plain).values():
        text = mlir_opt(plain.read(f"schedule/batch{schedule.batch}-context{schedule.context}.mlir").decode())
        operands = re.findall(r'"adamk_dag\.\w+"\((.*?)\)', text)
        assert [found.count("%") for found in operands] == [len(node.after) for node in schedule.timeline]


def steady_trace(artifact):
    digest, schedule = next(iter(read_schedules(artifact).items()))
    runs = schedule.runs()
    marks = [list(range(0, 100 * (3 * len(runs) + 1), 100))] * schedule.sms
    return json.loads(encode_trace(from_marks(Subject("tiny", "a card", digest, 1, 1, 8), runs, marks)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda trace: trace["traceEvents"].pop(-2), "SM 2 do not follow"),
        (lambda trace: trace["traceEvents"][-1].update(ts=0), "SM 2 do not follow"),
        (lambda trace: trace["traceEvents"][-1].update(dur=float("nan")), "not a whole trace"),
        (lambda trace: trace["traceEvents"].append(7), "not a whole trace"),
        (lambda trace: trace.pop("otherData"), "not a whole trace"),
        (lambda trace: trace["otherData"]["adamk"].update(schedule_digest="other"), "this artifact does not have"),
    ],
)
def test_a_trace_that_does_not_belong_is_refused(plain, tmp_path, capsys, spoil, message):
    trace = steady_trace(plain)
    spoil(trace)
    (tmp_path / "t.json").write_text(json.dumps(trace))
    words = ["inspect", str(plain.path), "--html", str(tmp_path / "p.html"), "--trace", str(tmp_path / "t.json")]
    assert main(words) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "p.html").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--trace t.json", "--trace needs --html"),
        ("--html p.html --trace absent.json", "Cannot read the trace absent.json"),
        ("--html t.json --trace t.json", "would replace"),
        ("--html copy/plan.json", "would replace"),
        ("--html copy", "Is a directory"),
        ("--html t.json/p.html", "Not a directory"),
    ],
)
def test_bad_paths_exit_2_and_change_nothing(plain, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(plain.path, "copy")
    (tmp_path / "t.json").write_text("{}")
    before = read_tree(tmp_path)
    assert main(["inspect", "copy", *words.split()]) == 2
    assert message in capsys.readouterr().err and read_tree(tmp_path) == before


def test_a_missing_or_damaged_schedule_is_named(plain, tmp_path, capsys):
    words = ["--html", str(tmp_path / "p.html")]
    assert main(["inspect", str(write_sample(tmp_path)), *words]) == 2
    assert "no schedule for batch 1" in capsys.readouterr().err
    shutil.copytree(plain.path, tmp_path / "copy")
    replace_file(tmp_path / "copy", "schedule/batch1-context256.json", b"{}")
    assert main(["inspect", str(tmp_path / "copy"), *words]) == 4
    assert "batch1-context256.json is not valid" in capsys.readouterr().err
