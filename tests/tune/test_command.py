"""`adamk tune` on a synthetic card, and the builds that name its record."""

import json
import re
import shlex
import shutil
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from io import StringIO
from pathlib import Path

import pytest
import torch
import yaml

import adamk
from adamk.bench.kernel import predicted_ms
from adamk.cli.main import main
from adamk.compiler import plan_deployment
from adamk.compiler.target import check_timings, record_digest
from adamk.config import gpu_presets, load_deployment, load_gpu
from adamk.config.tuning import read_tuning, tuning_text
from adamk.errors import InputError
from adamk.ir.layout import ProjectionTiling
from adamk.passes.search.costs import Timings, shipped_timings
from adamk.spec import PrefillRates
from adamk.tune import lab, session
from adamk.tune.measurements import PROBES, Survey
from tests.bench.samples import CONFIG
from tests.tune.synthetic import H100, Inline, SyntheticCard, hidden_timings

DEPLOYMENT = """\
model: {source: ./tiny, dtype: bf16}
batch: {sizes: [1, 2], max_context: 200}
search: {record: tuned.yaml, pin: {page_bytes: 4096}}
"""


def prepare(folder, patch):
    (folder / "tiny").mkdir()
    (folder / "tiny/config.json").write_text(json.dumps(CONFIG))
    (folder / "tiny.yaml").write_text(DEPLOYMENT)
    card = SyntheticCard(hidden_timings(), quirk=lambda choices: 1 + 0.02 * choices["loader_warps"])
    patch.chdir(folder)
    patch.setattr("adamk.cli.build.tune._open_card", lambda _, overrides, file: (load_gpu(overrides, file, H100), card))
    patch.setattr(lab, "workers", lambda: nullcontext(Inline()))
    patch.setattr(session, "calibrate", partial(session.calibrate, probes=PROBES[-1:]))
    return card


def tune(*words):
    with redirect_stdout(StringIO()) as output:
        code = main(["tune", *words, "--json"])
    return code, json.loads(output.getvalue(), parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        prepare(folder, patch)
        code, result = tune("-f", "tiny.yaml", "--budget", "6", "--out", "tuned.yaml", "--measurements", "times.json")
    assert code == 0, result
    return folder, result


@pytest.fixture
def card(tmp_path, monkeypatch):
    return prepare(tmp_path, monkeypatch)


@pytest.fixture
def record(tuned, tmp_path, monkeypatch):
    """A copy of the record, in a working folder with its deployment."""
    monkeypatch.chdir(shutil.copytree(tuned[0], tmp_path / "copy"))
    return Path("tuned.yaml")


def plan(*overrides):
    return plan_deployment(load_deployment(overrides, Path("tiny.yaml"), default_gpu=H100))


def test_the_result_gives_the_evidence(tuned):
    folder, result = tuned
    record = read_tuning(folder / "tuned.yaml")
    assert (result["budget"], result["discarded"], result["calibration"]["timings"]) == (6, [], record.timings)
    assert len(Survey.read(folder / "times.json").measurements) == result["calibration"]["measurements"]
    assert [(each["batch"], each["context"], each["measured"]) for each in result["variants"]] == [
        (1, 200, 6),
        (2, 200, 6),
    ]
    for shown, kept in zip(result["variants"], record.variants, strict=True):
        assert shown["predicted_ms"] == shown["candidates"][0]["predicted_ms"]
        assert shown["pick_ms"] == shown["candidates"][0]["measured_ms"] >= shown["best_ms"] == kept.measured_ms
        assert shown["choices"] == kept.choices


def test_the_record_is_commented_and_names_no_place(tuned):
    folder, _ = tuned
    text = (folder / "tuned.yaml").read_text()
    assert yaml.safe_load(text) == yaml.safe_load(tuning_text(read_tuning(folder / "tuned.yaml")))
    assert text.startswith("# Written by `adamk tune`")
    assert "/" not in text
    assert len(text) < 6500


def test_a_record_means_the_same_under_other_default_rates(record, monkeypatch):
    kept = replace(read_tuning(record), prefill=PrefillRates())
    record.write_text(text := tuning_text(kept))
    assert yaml.safe_load(text)["prefill"] == vars(PrefillRates())
    digest = record_digest(kept)
    monkeypatch.setattr(PrefillRates.__dataclass_fields__["op_us"], "default", 99.0)
    assert record_digest(read_tuning(record)) == digest
    record.write_text(text.replace("  op_us:", "  # op_us:"))
    with pytest.raises(InputError, match="op_us"):
        read_tuning(record)


def test_the_suggested_build_has_the_records_schedules_wherever_the_record_lies(tuned, record, empty_cache, capsys):
    words = shlex.split(tuned[1]["command"])
    assert main([*words[1:], "--json"]) == 0
    digest = json.loads(capsys.readouterr().out)["digest"]

    # Moved, without its comments and with its keys in another order.
    Path("elsewhere.yml").write_text(yaml.safe_dump(yaml.safe_load(record.read_text()), sort_keys=True))
    again = adamk.build("gpu=h100", "search.record=elsewhere.yml", file="tiny.yaml")
    assert (again.digest, again.cached, again.plan.calibrated) == (digest, True, True)
    assert again.plan.latency.prefill_basis == "measured" and again.plan.latency.prefill != PrefillRates()
    kept = read_tuning(record)
    assert again.artifact.record.deployment.search.record == kept
    assert [(v.choices, v.predicted_ms) for v in again.plan.variants] == [
        (v.choices, v.predicted_ms) for v in kept.variants
    ]
    assert predicted_ms(again.artifact, 2, 200) == kept.variants[1].predicted_ms
    assert predicted_ms(again.artifact, 2, 199) == pytest.approx(kept.variants[1].predicted_ms, rel=0.01)


def test_a_changed_record_is_not_served_from_the_cache(record):
    before = plan().variants[0].predicted_ms
    record.write_text(re.sub(r"launch: \S+", "launch: 1000000", record.read_text()))
    assert plan().variants[0].predicted_ms > before + 0.9


def test_the_records_pins_hold_without_being_repeated_and_others_may_agree(record):
    assert plan("search.pin.page_bytes=null", "search.pin.run_ahead=1").variants == plan().variants


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["gpu=h200"], r"another card, h100 with gpu.bandwidth_gb_s=3352, not 4800"),
        (["gpu=l20"], r"gpu.compute_capability=9.0, not 8.9"),
        (["gpu.code_path=cp.async"], r"gpu.code_path=bulk, not cp.async"),
        (["batch=4"], r"another workload: batch.sizes=\[1,2\], not \[4\]"),
        (["batch.max_context=100", "batch.page_tokens=16"], r"max_context=200, not 100; batch.page_tokens=32, not 16"),
        (["model.dtype=fp16"], r"model.dtype=bf16, not fp16"),
        (["search.pin.page_bytes=8192"], r"search.pin.page_bytes is 8192, but search.record has 4096"),
        (["search.pin.run_ahead=0"], r"search.pin.run_ahead is 0, but search.record has 1"),
        (["search.pin.page_reuse=0", "search.pin.counted=1"], r"does not go with search.pin.counted=1"),
        (["search.record=nowhere.yaml"], r"nowhere.yaml, which does not exist"),
    ],
)
def test_a_record_for_something_else_is_refused(record, overrides, message):
    with pytest.raises(InputError, match=message + r".*adamk tune"):
        plan(*overrides)


def test_a_record_for_another_model_is_refused(record):
    Path("tiny/config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 3}))
    with pytest.raises(InputError, match=r"another model.*search.record=null"):
        plan()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("adamk_tuning: 1", "adamk_tuning: 2\nnovelty: 1", r"tuned.yaml:2: .*format 2.*Upgrade adamk"),
        ("adamk_tuning: 1", "", "is not a tuning record"),
        ("budget:", "host: a\nbudget:", r"tuned.yaml:\d+: unknown key 'host'"),
        ("  measured_ms:", "  note: a\n  measured_ms:", "unknown key 'variants.0.note'"),
        ("  launch:", "  lunch: 1\n  launch:", "unknown key, timings.lunch"),
        ("  launch: .*", "  launch: -1", "timings.launch is '-1'"),
        ("  stream_share: .*", "  stream_share: 0", "timings.stream_share=0"),
        ("    pages:", "    leaves: 1\n    pages:", "a variant that cannot be built"),
        ("- batch: 2", "- batch: 1", "two variants for one context"),
        ("- batch: 2", "- batch: 3", "no last variant for batch 2"),
        ("  context: 200", "  context: 100", "no last variant for batch 1"),
    ],
)
def test_a_damaged_record_is_refused(record, old, new, message):
    record.write_text(re.sub(old, new, record.read_text(), count=1))
    with pytest.raises(InputError, match=message):
        plan()


def test_a_timing_that_a_record_lacks_takes_its_default(record, caplog):
    whole = record.read_text()
    record.write_text(re.sub("  launch: .*", f"  launch: {Timings().launch}", whole))
    with_default = plan().variants
    assert "lacks" not in caplog.text
    record.write_text(re.sub("  launch: .*\n", "", whole))
    assert plan().variants == with_default and "search.record lacks timings.launch," in caplog.text


def test_a_choice_that_a_record_lacks_takes_its_default_if_it_has_one(record, monkeypatch):
    whole = plan().variants
    record.write_text(re.sub(r".*\.digits: 0\n", "", record.read_text()))
    with pytest.raises(InputError, match="a variant that cannot be built"):
        plan()
    monkeypatch.setattr(ProjectionTiling, "digits", 0, raising=False)
    assert plan().variants == whole


def test_the_summary_and_the_default_name(card, capsys):
    for _ in range(2):  # a record may replace a record
        assert main(["tune", "model.source=tiny", "batch.max_context=64", "--no-calibrate", "--budget", "2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (
        lines[-1] == "adamk deploy model.source=tiny batch.max_context=64 gpu=h100 search.record=tiny-h100.tuning.yaml"
    )
    assert re.fullmatch(r"1 64 [\d.]+ [\d.]+ [-+][\d.]+% [\d.]+ [\d.]+% 2", " ".join(lines[-4].split()))
    assert {schedule.context for schedule in card.seen} == {64}


def test_a_calibration_needs_no_model(card):
    code, result = tune("--calibrate-only")
    assert (code, result["path"]) == (0, "h100.calibration.yaml")
    assert yaml.safe_load(Path(result["path"]).read_text()) == result["calibration"]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("", 2, "No model is chosen"),
        ("-f tiny.yaml --budget 0", 2, "from 1 to 500"),
        ("-f tiny.yaml -f tiny.yaml", 2, "only once"),
        ("-f tiny.yaml --device cpu", 2, "needs a GPU"),
        ("-f tiny.yaml --out tiny.yaml", 2, "not an earlier result"),
        ("-f tiny.yaml --out tiny", 2, "not an earlier result"),
        ("-f tiny.yaml --out tiny.yaml/record.yaml", 2, "Not a directory"),
        ("-f tiny.yaml --measurements tiny/config.json", 2, "not an earlier result"),
        ("-f tiny.yaml --out a --measurements ./a", 2, "a file of its own"),
        ("-f tiny.yaml --no-calibrate --measurements a", 2, "Drop one"),
        ("-f tiny.yaml gpu.count=2", 2, "one GPU only"),
        ("-f tiny.yaml search.pin.pags=3", 2, "Did you mean pages"),
        ("-f tiny.yaml gpu.memory_bytes=100KiB", 3, "would fit"),
        ("--calibrate-only --no-calibrate", 2, "not allowed with"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(card, words, code, message):
    found, result = tune(*words.split())
    assert found == code
    assert message in result["error"]["message"]
    assert not card.seen
    assert Path("tiny.yaml").read_text() == DEPLOYMENT


def test_no_gpu_or_no_extra_is_exit_5(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, result = tune("+model=llama7b")
    assert (code, "on the target card" in result["error"]["message"]) == (5, True)
    monkeypatch.setattr("adamk.cli.build.tune.find_spec", lambda name: None)
    code, result = tune("+model=llama7b")
    assert (code, "pip install scipy scikit-learn" in result["error"]["message"]) == (5, True)


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_a_record_may_hold_any_shipped_calibration(tuned, card):
    record = read_tuning(tuned[0] / "tuned.yaml")
    timings = asdict(shipped_timings(gpu_presets()[card]))
    check_timings(replace(record, timings=timings))
    with pytest.raises(InputError, match=r"timings\.stream_share=0"):
        check_timings(replace(record, timings=timings | {"stream_share": 0}))
