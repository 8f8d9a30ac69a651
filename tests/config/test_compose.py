"""Defaults lists, the operator's own groups, and what a new choice replaces."""

from dataclasses import replace
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from adamk.config import gpu_presets, load_deployment
from adamk.errors import InputError
from adamk.presets import CONF
from adamk.spec import GpuSpec, ModelSpec, SloSpec

BASE = "name: ranker\nversion: 1\nmodel: llama7b\ngpu: l20\nslo: {tpot_ms: 25, ttft_ms: 200}\n"
CARD = "{compute_capability: 8.6, sms: 84, memory_bytes: 48GiB, bandwidth_gb_s: 696, tensor_tflops: 149.7}"


@pytest.mark.parametrize(
    ("defaults", "version"), [("[base]", "2"), ("[base.yaml, _self_]", "2"), ("[_self_, base]", "1")]
)
def test_an_environment_overlays_its_base(write, defaults, version):
    write("base.yaml", BASE)
    deployment = load_deployment(file=write("prod.yaml", f"defaults: {defaults}\nversion: 2\nslo: {{request_ms: 900}}"))
    assert (deployment.name, deployment.version) == ("ranker", version)
    assert deployment.slo == SloSpec(25, 200, 900)


@pytest.mark.parametrize("base", ["gpu: l20", "defaults: [gpu: l20]", f"gpu: {CARD}", ""])
@pytest.mark.parametrize(
    "overlay",
    ["[base]\ngpu: h100", "[base, gpu: h100]", "[base, override /gpu: h100]", "[gpu: h100, base]", "[base, gpu/h100]"],
)
def test_an_overlay_changes_the_card_however_either_chose_it(write, base, overlay):
    write("base.yaml", f"model: llama7b\n{base}")
    path = write("prod.yaml", f"defaults: {overlay}")
    assert load_deployment(file=path).gpu == gpu_presets()["h100"]
    assert load_deployment(["+gpu=l4"], path).gpu == gpu_presets()["l4"]


def test_false_zero_and_null_win_over_a_base(write):
    write("base.yaml", BASE + "search: {pin: {a: 4, b: 2}}\npipeline: [{_target_: a.B, fast: true, depth: 3}]")
    overlay = """
        defaults: [base]
        slo: {ttft_ms: null}
        search: {pin: {a: 0, b: null}}
        pipeline.passes.0: {fast: false, depth: 0}
    """
    deployment = load_deployment(file=write("prod.yaml", overlay))
    assert (deployment.slo, deployment.search.pin) == (SloSpec(tpot_ms=25), {"a": 0})
    assert repr(deployment.pipeline) == repr(({"_target_": "a.B", "depth": 0, "fast": False},))


def test_an_empty_section_says_nothing(write):
    write("base.yaml", BASE)
    path = write("prod.yaml", "defaults: [base]\nslo:\n  # tpot_ms: 20\n")
    assert load_deployment(file=path).slo == SloSpec(25, 200)


def test_a_new_model_leaves_nothing_of_the_old_but_the_dtype(write):
    path = write("d.yaml", "model: {name: tuned, source: org/tuned, revision: abc, dtype: bf16}\ngpu: l20")
    preset = load_deployment(["model=llama13b", "gpu=l20"]).model
    assert load_deployment(["+model=llama13b"], path).model == replace(preset, dtype="bf16")
    assert load_deployment(["model.source=org/other"], path).model == ModelSpec("tuned", "org/other", None, "bf16")


def test_changes_to_a_preset_outlive_a_change_of_preset(write):
    path = write("d.yaml", "defaults: [model: llama7b, gpu: l20]\ngpu: {smem_bytes: 64KiB, code_path: cp.async}")
    gpu = load_deployment(["gpu=h100"], path).gpu
    assert gpu == replace(gpu_presets()["h100"], smem_bytes=65536, code_path="cp.async")


@pytest.mark.parametrize(
    ("name", "text", "choice"),
    [
        ("cards/a40.yaml", CARD, "gpu: ./cards/a40.yaml"),
        ("cards/a40.yml", f"gpu: {CARD}", "gpu: cards/a40.yml"),
        ("gpu/a40.yaml", CARD, "gpu: A40"),
        ("conf/gpu/a40.yaml", f"# @package _global_\ngpu: {CARD}", "defaults: [gpu: a40]"),
        ("a40.yaml", CARD, "defaults: [a40@gpu]\ngpu: {name: a40}"),
    ],
)
def test_the_operators_own_card(write, name, text, choice):
    write(name, text)
    gpu = load_deployment(file=write("d.yaml", f"{choice}\nmodel: llama7b")).gpu
    assert gpu == GpuSpec("a40", "a40", "8.6", 84, 101_376, 65_536, 48 << 30, 696, 149.7, "cp.async")


def test_an_incomplete_card_is_not_filled_in_from_the_default_one(write):
    card = write("card.yaml", "compute_capability: 9.0\nmemory_bytes: 80GiB")
    with pytest.raises(InputError, match=r"card\.yaml:1: gpu\.sms is missing"):
        load_deployment(["model=llama7b", f"gpu={card}"], default_gpu=gpu_presets()["h100"])


@pytest.mark.parametrize("own", ["defaults: [l20]\nsms: 46", "defaults: [gpu: l20]\ngpu: {sms: 46}"])
def test_the_operators_preset_wins_over_the_shipped_one_and_may_extend_it(write, own):
    write("gpu/l20.yaml", own)
    path = write("d.yaml", BASE)
    assert load_deployment(file=path).gpu == load_deployment(["gpu=l20"], path).gpu
    assert load_deployment(file=path).gpu == replace(gpu_presets()["l20"], sms=46)


def test_the_working_folder_adds_choices_but_hides_none():
    Path("conf/gpu").mkdir(parents=True)
    for name in ("l20", "a40"):
        Path(f"conf/gpu/{name}.yaml").write_text(CARD)
    assert load_deployment(["model=llama7b", "gpu=a40"]).gpu.sms == 84
    assert load_deployment(["model=llama7b", "gpu=l20"]).gpu.sms == 92


@pytest.mark.parametrize("way", ["inline", "name", "path"])
def test_a_third_partys_pipeline(write, way):
    passes = '[{_target_: acme.Scale, by: 1e-5, label: "1.10", layers: [0, 2]}, {_target_: acme.Ship}]'
    own = write("pipeline/acme.yaml", f"passes: {passes}")
    path = write("d.yaml", BASE + "pipeline: " + {"inline": passes, "name": "acme", "path": str(own)}[way])
    scale = {"_target_": "acme.Scale", "by": 1e-5, "label": "1.10", "layers": [0, 2]}
    assert load_deployment(file=path).pipeline == (scale, {"_target_": "acme.Ship"})
    shipped = load_deployment(["model=llama7b", "gpu=l20"]).pipeline
    for override in ("pipeline=default", "pipeline=null"):
        assert load_deployment([override], path).pipeline == shipped


@pytest.mark.parametrize("defaults", ["[base]", "[base, env: prod]", "[base, optional env: none, optional local]"])
def test_a_group_of_the_operators_own(write, defaults):
    write("base.yaml", BASE)
    write("env/prod.yaml", "version: prod\ngpu: h100")
    write("env/test.yaml", "# @package _global_\ndefaults:\n  - override /gpu: l4\nname: trial")
    path = write("d.yaml", f"defaults: {defaults}")
    plain, trial = load_deployment(file=path), load_deployment(["env=test"], path)
    assert (plain.version, plain.gpu.name) == (("prod", "h100") if "prod" in defaults else ("1", "l20"))
    assert (trial.name, trial.version, trial.gpu.name) == ("trial", "1", "l4")


@pytest.mark.parametrize(
    ("defaults", "says"),
    [
        ("[bsae]", r"d.yaml:1: .*Did you mean base\?"),
        ("[loop]", "loop.yaml:1: .*d.yaml is included in itself"),
        ("[typo]", r"typo.yaml:2: .*Did you mean slo.tpot_ms\?"),
        ("[gup: l20]", r"d.yaml:1: .*Did you mean gpu\?"),
        ("[gpu: l20, gpu: l4]", "d.yaml:1: gpu is chosen twice"),
        ("[base, override env: prod]", "d.yaml:1.*Could not override 'env'"),
        ("[env: nested]", "d.yaml:1: .*nested.yaml chooses from its own group"),
        ("[_self_, _self_]", "d.yaml:1: .*twice"),
        ("base", "d.yaml:1: defaults must be a list"),
        ("[[base]]", "d.yaml:1: an entry of defaults"),
    ],
)
def test_a_bad_defaults_list(write, defaults, says):
    write("base.yaml", BASE)
    write("loop.yaml", "defaults: [d]")
    write("typo.yaml", "slo:\n  tpot: 1")
    write("env/prod.yaml", "version: prod")
    write("env/nested.yaml", "defaults: [env: prod]")
    with pytest.raises(InputError, match=says):
        load_deployment(file=write("d.yaml", f"defaults: {defaults}"))


def test_conf_means_the_same_to_plain_hydra_and_loads_inside_a_hydra_app():
    overrides = ["+model=llama3.2-1b", "+gpu=l20"]
    with initialize_config_dir(str(CONF), version_base=None):
        ours = load_deployment(overrides)
        theirs = OmegaConf.to_container(compose("config", overrides))
    assert ours.model.architecture == theirs["model"]["architecture"]
    assert list(ours.pipeline) == theirs["pipeline"]["passes"]
    assert (ours.gpu.sms, ours.version) == (theirs["gpu"]["sms"], theirs["version"])


@pytest.mark.parametrize(
    ("defaults", "overrides"),
    [
        ("[a, b, _self_]", []),
        ("[_self_, b, a]", []),
        ("[b, _self_, {env: prod}]", []),
        ("[a, {env: prod}, b, _self_]", ["env=test"]),
        ("[staged, b, _self_, {override env: test}]", []),
        ("[_self_, staged, {override env: test}]", ["env=prod"]),
        ("[staged, _self_]", ["region=us"]),
        ("[a, _self_]", ["+env=prod"]),
        ("[a, pins@search.pin, _self_, {optional env: none}]", []),
    ],
)
def test_files_come_in_hydras_order(write, defaults, overrides):
    """For each pair of files there is a pin that only those two set, so the pins give the whole order."""
    lists = {
        "d": defaults,
        "a": "[]",
        "b": "[_self_, c]",
        "c": "[]",
        "pins": "[]",
        "staged": "[{env: prod}, _self_]",
        "env/prod": "[{/region: eu}, _self_]",
        "env/test": "[]",
        "region/eu": "[]",
        "region/us": "[]",
    }
    for number, (name, listed) in enumerate(lists.items()):
        pins = {f"p{min(number, other)}{max(number, other)}": number for other in range(len(lists))}
        body = f"{pins}"[1:-1].replace(", ", "\n") if name == "pins" else f"search: {{pin: {pins}}}"
        path = write(f"{name}.yaml", "# @package _global_\n" * ("/" in name) + f"defaults: {listed}\n{body}")
    folder = path.parents[1]
    with initialize_config_dir(str(folder), version_base=None):
        theirs = OmegaConf.to_container(compose("d", overrides).search.pin)
    assert load_deployment(["model=llama7b", "gpu=l20", *overrides], folder / "d.yaml").search.pin == theirs


def test_a_later_file_changes_a_group_of_the_operators_own_by_overriding_it(write):
    write("base.yaml", "defaults: [env: prod]\nmodel: llama7b\ngpu: l20")
    write("env/prod.yaml", "version: prod\nname: live")
    write("env/test.yaml", "version: test")
    with pytest.raises(InputError, match=r"base.yaml:1: env is chosen again.*`override env:`"):
        load_deployment(file=write("d.yaml", "defaults: [base, env: test]"))
    deployment = load_deployment(file=write("d.yaml", "defaults: [base, override env: test]"))
    assert (deployment.name, deployment.version) == ("llama7b", "test")
