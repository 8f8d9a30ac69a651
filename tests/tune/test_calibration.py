import json
from dataclasses import asdict, replace
from math import log

import pytest
import yaml

from adamk.compiler import Progress
from adamk.config import gpu_presets, load_deployment, model_presets
from adamk.errors import CheckError, InputError
from adamk.graph.cost import step_bytes
from adamk.ir.choices import CHOICES
from adamk.passes.search import costs
from adamk.tune.fit import fit, refit
from adamk.tune.lab import Lab
from adamk.tune.measurements import PROBES, Shape, Survey
from adamk.tune.session import calibrate, survey
from adamk.tune.workers import log_predictions, lower
from tests.sizes import FULL_SIZE
from tests.tune.synthetic import H100, Inline, SyntheticCard, hidden_timings, space_of

QUICK = tuple(PROBES[index] for index in ((1, 3, 4, 6, 7, 8, 11, 12, 14) if FULL_SIZE else (6, 7, 12, 14, 15)))
UNSEEN = [(Shape(2048, 8192, 32, 8, 64, 16, 128256), 1)]
if FULL_SIZE:  # Four decoders are too few to predict this one.
    UNSEEN += [(Shape(1024, 3072, 16, 8, 128, 28, 99000), 4)]


@pytest.fixture(scope="module")
def calibrated():
    card, kept = SyntheticCard(hidden_timings(), noise=0.005), []
    # The deployment's own code path must not narrow the card's calibration.
    gpu = replace(H100, code_path="cp.async", smem_bytes=101376)
    return card, calibrate(Lab(card, Inline()), gpu, Progress(), kept.append, QUICK), kept[0]


def test_the_decoders_span_the_range_and_leave_the_presets_out():
    configs = [load_deployment([f"model={name}", "gpu=h100"]).model.architecture for name in model_presets()]
    # Falcon's MLP is four times as wide as the model, and no key says so.
    presets = {(each["hidden_size"], each.get("intermediate_size", 4 * each["hidden_size"])) for each in configs}
    assert not presets & {(probe.shape.hidden, probe.shape.inner) for probe in PROBES}
    assert {768, 5120} <= {probe.shape.hidden for probe in PROBES}
    assert {probe.batch for probe in PROBES} == {1, 2, 4, 6, 8, 16, 32, 64}
    assert {probe.batch for probe in PROBES if probe.lossless} == {1, 8, 16, 32}
    assert {probe.shape.top for probe in PROBES} == {0, 2, 12}
    assert {probe.batch for probe in PROBES if probe.shape.packing} == {1, 6, 16}
    assert {64, 8192} <= {probe.context for probe in PROBES}
    assert {1, 2, 4, 8} <= {probe.shape.heads // probe.shape.kv_heads for probe in PROBES}
    assert all(step_bytes(probe.shape.graph(), probe.batch, min(probe.lengths)) >= 512 << 20 for probe in PROBES)


def test_every_searched_choice_varies_on_both_code_paths(calibrated):
    measurements = calibrated[2].measurements
    assert {each.target.gpu.code_path for each in measurements} == {"bulk", "cp.async"}
    values = {}
    for each in measurements:
        for name, value in each.choices.items():
            values.setdefault(name.rpartition(".")[2], set()).add(value)
    values.get("column_splits", set()).add(1)  # A record leaves it out for the stages that have one.
    fixed = {name for name, choice in CHOICES.items() if len(choice.searched) == 1}
    assert {name for name, seen in values.items() if len(seen) == 1} <= fixed


def test_a_card_without_bulk_copies_keeps_its_own_path_and_every_run_is_the_same():
    a100 = gpu_presets()["a100"]
    first, second = (list(survey(Lab(SyntheticCard(), Inline()), a100, PROBES[-1:])) for _ in range(2))
    assert first == second
    assert {each.target.gpu for each in first} == {a100}


def test_the_fit_recovers_hidden_timings(calibrated):
    card, calibration, taken = calibrated
    assert calibration.measurements == len(taken.measurements) == (84 if FULL_SIZE else 42)
    assert calibration.median_error < 0.007
    assert calibration.timings["stream_share"] == pytest.approx(card.timings.stream_share, rel=0.04)

    fitted = costs.Timings(**calibration.timings)
    for shape, batch in UNSEEN:
        pick = space_of(shape, batch, 512, fitted).best(batch, 512)[0]
        true_ms = card.true_ms(pick.schedule, H100, 512)
        assert pick.predicted_ms == pytest.approx(true_ms, rel=0.03)
        assert SyntheticCard().true_ms(pick.schedule, H100, 512) != pytest.approx(true_ms, rel=0.03)  # the defaults


def test_a_replay_skips_only_the_settings_that_change_nothing(calibrated):
    replay, usual = lower(calibrated[2].measurements[:3]), costs.Timings()
    settings = [usual, *(replace(usual, **{name: 1.1 * value}) for name, value in asdict(usual).items())]
    played = [[log(one.predict_ms(costs.Costs(replay.gpu, each))) for each in settings] for one in replay.simulations]
    assert log_predictions(settings, replay) == played


def test_stray_times_do_not_pull_the_fit(calibrated):
    *_, taken = calibrated
    some = taken.measurements[-21:]
    spoilt = tuple(replace(each, ms=3 * each.ms) if index % 10 == 3 else each for index, each in enumerate(some))
    calibration = fit(replace(taken, measurements=spoilt), Inline())
    assert calibration.median_error < 0.02
    assert calibration.worst_error > 0.6


def test_a_calibration_file_is_one_that_builds_read(calibrated, tmp_path, monkeypatch):
    _, calibration, _ = calibrated
    (tmp_path / "calibration").mkdir()
    (tmp_path / "calibration/h100.yaml").write_text(calibration.text())
    assert yaml.safe_load(calibration.text()).items() >= {"card": "h100", "read_gb_s": 3000}.items()
    monkeypatch.setattr(costs, "CONF", tmp_path)
    assert asdict(costs.costs_for(H100).timings) == calibration.timings
    assert costs.shipped_timings(gpu_presets()["h200"]) is None


def test_saved_measurements_refit_in_other_processes_to_the_same_result(calibrated, tmp_path):
    few = replace(calibrated[2], measurements=calibrated[2].measurements[-7:])
    (tmp_path / "times.json").write_bytes(few.to_bytes())
    assert Survey.read(tmp_path / "times.json") == few
    assert refit(tmp_path / "times.json") == fit(few, Inline())


@pytest.mark.parametrize(
    ("change", "named"), [({"format": 2}, "format"), ({"measurements": []}, "needs measurements"), ({"gpu": 1}, "gpu")]
)
def test_a_bad_file_of_measurements(calibrated, tmp_path, change, named):
    (tmp_path / "times.json").write_text(json.dumps(json.loads(calibrated[2].to_bytes()) | change))
    with pytest.raises(InputError, match=rf"times\.json is not.*{named}"):
        refit(tmp_path / "times.json")


def test_a_survey_that_is_cut_short_keeps_its_times():
    def quirk(_):
        if len(card.seen) == 4:
            raise KeyboardInterrupt
        return 1

    card, kept = SyntheticCard(quirk=quirk), []
    with pytest.raises(KeyboardInterrupt):
        calibrate(Lab(card, Inline()), H100, Progress(), kept.append, PROBES[-1:])
    assert len(kept[0].measurements) == 3


def test_a_card_that_fails_most_kernels_is_not_calibrated():
    def quirk(_):
        raise CheckError("Wrong logits.")

    with pytest.raises(CheckError, match=r"too many.*Wrong logits"):
        calibrate(Lab(SyntheticCard(quirk=quirk), Inline()), H100, Progress(), pytest.fail, PROBES[-1:])
