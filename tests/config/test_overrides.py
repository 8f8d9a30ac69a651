from dataclasses import replace
from pathlib import Path

import pytest

from adamk.checkpoint import open_checkpoint
from adamk.config import gpu_presets, load_deployment
from adamk.errors import InputError
from adamk.spec import BatchSpec, SloSpec


def load(*overrides):
    return load_deployment(["+model=llama7b", "+gpu=l20", *overrides])


def test_a_model_and_a_card_are_enough():
    deployment = load()
    assert (deployment.name, deployment.version) == ("llama7b", "0")
    assert (deployment.model.source, deployment.model.dtype) == ("meta-llama/Llama-2-7b-hf", None)
    assert deployment.gpu == gpu_presets()["l20"]
    assert (deployment.batch, deployment.slo, deployment.search.pin) == (BatchSpec(), SloSpec(), {})
    names = [entry["_target_"].rpartition(".")[2] for entry in deployment.pipeline]
    assert (names[0], names[-1]) == ("Capture", "TrtLlm")


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_plus_changes_nothing(prefix):
    words = ["model=llama7b", "gpu=l20", "batch=8", "slo.tpot_ms=25", "search.pin.pages=4"]
    deployment = load_deployment([prefix + word for word in words])
    assert (deployment.batch.sizes, deployment.slo.tpot_ms, deployment.search.pin) == ((8,), 25, {"pages": 4})


@pytest.mark.parametrize("name", ["4090", "rtx4090", "RTX4090", "rtx-4090", "NVIDIA GeForce RTX 4090"])
def test_group_names_are_text(name):
    assert load_deployment(["model=llama7b", f"+gpu={name}"]).gpu == gpu_presets()["rtx4090"]


@pytest.mark.parametrize("text", ["1.10", "0123456", "695e051", "1e-5", "off", "true", "1_0", "12:30", "[a", "a #b"])
def test_text_stays_text(text):
    deployment = load(f"version={text}", f"name={text}", f"model.revision={text}")
    assert deployment.version == deployment.name == deployment.model.revision == text


def test_quotes_inside_an_argument_are_dropped():
    assert load("version='1.10'").version == "1.10"
    assert load('version="null"').version == "null"


@pytest.mark.parametrize(
    "path", ["/c/step=100", "/c/模型", "/c/a,b", "/c/my model (2)", "/c/{x}[1]", "/c/it's", "/c/$x"]
)
def test_a_path_is_taken_as_it_stands(path):
    model = load_deployment([f"model.source={path}", "gpu=l20"]).model
    assert (model.source, model.name, model.architecture) == (path, Path(path).name, None)


def test_paths_start_from_home_or_the_working_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/op")
    Path("runs/best").mkdir(parents=True)
    expected = {
        "~/ckpt": "/home/op/ckpt",
        "./ckpt/": f"{Path.cwd()}/ckpt",
        "../ckpt": f"{Path.cwd().parent}/ckpt",
        "runs/best": f"{Path.cwd()}/runs/best",
        "org/model": "org/model",
    }
    for text, source in expected.items():
        assert load_deployment([f"model.source={text}", "gpu=l20"]).model.source == source
        assert load_deployment([f"model={text}", "gpu=l20"]).model.source == source


@pytest.mark.parametrize("download", ["Qwen/Qwen3-0.6B", "Qwen/other"])
def test_a_download_in_the_working_folder_leaves_a_preset_alone(download):
    Path(download).mkdir(parents=True)
    checkpoint = open_checkpoint(load_deployment(["model=qwen3-0.6b", "gpu=l20"]).model)
    assert (checkpoint.hub_id, checkpoint.folder) == ("Qwen/Qwen3-0.6B", None)


def test_a_snapshot_in_the_hub_cache_is_named_after_its_model():
    assert load_deployment(["model.source=/hub/models--org--tiny/snapshots/0123abc", "gpu=l20"]).name == "tiny"


@pytest.mark.parametrize("step", [1, -1])
def test_a_checkpoint_wins_over_a_presets_architecture(step):
    model = load_deployment(["model=llama7b", "model.revision=v2", "model.source=org/tuned", "gpu=l20"][::step]).model
    assert (model.name, model.source, model.revision, model.architecture) == ("llama7b", "org/tuned", "v2", None)


def test_a_presets_architecture_can_be_changed():
    changed = load("model.architecture.num_hidden_layers=2", "model.architecture.attention_bias=true").model
    assert changed.architecture == {**load().model.architecture, "num_hidden_layers": 2, "attention_bias": True}


@pytest.mark.parametrize(
    "override", ["batch.sizes=[1,8]", "batch.sizes=8,1", "batch=[8, 1, 8]", "batch=1,8", "batch={sizes:[1,8]}"]
)
def test_sizes_come_sorted_and_once(override):
    assert load(override).batch == BatchSpec(sizes=(1, 8))


@pytest.mark.parametrize("text", ["33.3", "33.3ms", "33.3 MS", "0.0333s", "33300us", "33300\u00b5s", "3.33e1"])
def test_times_take_units(text):
    assert load(f"slo.tpot_ms={text}").slo.tpot_ms == 33.3


def test_writing_a_default_leaves_no_trace():
    """By repr, since 99 and 99.0 are equal here but not in a manifest."""
    spelt = load("slo.percentile=p99", "batch=1", "version=0", "gpu.smem_bytes=99KiB", "model.dtype=auto", "slo=none")
    assert repr(spelt) == repr(load())


@pytest.mark.parametrize(("text", "dtype"), [("float16", "fp16"), ("BF16", "bf16"), ("torch.bfloat16", "bf16")])
def test_dtype_spellings(text, dtype):
    assert load(f"model.dtype={text}").model.dtype == dtype


def test_any_choice_can_be_pinned_even_to_zero():
    assert load("search.pin.my_choice=0", "search.pin.pages=4").search.pin == {"my_choice": 0, "pages": 4}


def test_a_pass_takes_options_by_position():
    assert load("pipeline.passes.1.depth=3").pipeline[1] == {**load().pipeline[1], "depth": 3}


def test_a_card_can_borrow_another_code_path_and_budget():
    gpu = load_deployment(["gpu.code_path=cp.async", "gpu.smem_bytes=101376", "model=llama7b", "gpu=h100"]).gpu
    assert gpu == replace(gpu_presets()["h100"], code_path="cp.async", smem_bytes=101376)


def test_the_default_card_applies_only_when_none_is_chosen():
    at_hand = replace(gpu_presets()["h200"], name="this-one", sms=130, bandwidth_gb_s=4814.3)
    assert load_deployment(["model=llama7b"], default_gpu=at_hand).gpu == at_hand
    tweaked = load_deployment(["model=llama7b", "gpu.code_path=cp.async"], default_gpu=at_hand)
    assert tweaked.gpu == replace(at_hand, code_path="cp.async")
    assert load_deployment(["model=llama7b", "gpu=l20"], default_gpu=at_hand).gpu == gpu_presets()["l20"]


def test_references_name_other_keys():
    assert load("name=${model.name}-${gpu.name}-${version}", "version=1.10").name == "llama7b-l20-1.10"
    assert load(r"name=\${oc.env:HOME}").name == "${oc.env:HOME}"


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("+slo.tpot_sm=5", "Did you mean slo.tpot_ms?"),
        ("slo.tpot_sm=null", "Did you mean slo.tpot_ms?"),
        ("+modle=llama7b", "Did you mean model?"),
        ("max_context=512", "Did you mean batch.max_context?"),
        ("batch_size=8", "Did you mean batch.sizes?"),
        ("model.architecture.num_hiden_layers=2", "Did you mean num_hidden_layers?"),
        ("gpu=h100", "chosen twice"),
        ("slo=25", "slo.tpot_ms=25"),
        ("slo.tpot_ms=", "has no value"),
        ("slo.tpot_ms", "KEY=VALUE"),
        ("prod.yaml", "-f prod.yaml"),
        ("slo.tpot_ms=fast", "25ms"),
        ("slo.tpot_ms=25,5", "25ms"),
        ("slo.tpot_ms=0", "more than 0"),
        ("slo.tpot_ms=1e999", "finite"),
        ("slo.percentile=0.99", "such as 99"),
        ("batch=0", "at least 1"),
        ("batch.sizes=[1,65]", "at most 64"),
        ("batch.sizes=[]", "at least one"),
        ("batch.sizes=[1,8", "bad YAML"),
        ("batch.sizes=[1,", "Put quotes around"),
        ("batch.max_context=2.5", "whole number"),
        ("batch.page_tokens=24", "power of two"),
        ("model.dtype=float32", "fp16 or bf16"),
        ("gpu.code_path=bulk", "Hopper"),
        ("gpu.smem_bytes=101377", "at most 101,376"),
        ("gpu.memory_bytes=48", "add a unit"),
        ("gpu.memory_bytes=45,589 MiB", "expected a size"),
        ("bundle_weights=maybe", "true or false"),
        ("gpu.compute_capability=7.5", "before Ampere"),
        ("gpu.compute_capability=89", "one of 8.0"),
        ("search.pin.pages=many", "whole number"),
        ("pipeline.passes.99.depth=1", "no entry '99'"),
        ("pipeline=[{depth: 1}]", "_target_ is missing"),
        ("name=two\nlines", "one line"),
        ("name=${oc.env:HOME}", "environment"),
        ("name=${oc.${version}:HOME}", "environment"),
        (r"name=\\${oc.env:HOME}", "environment"),
        ("version=${now:%Y}", "clock"),
        ("name=${nope}", "'nope' not found"),
        ("name=${name}", "cannot resolve"),
        ("name=a-${slo.tpot_ms}", "one value"),
        ("name=a-${.slo}", "may only name another key"),
        ("version=???", "Give it a value"),
    ],
)
def test_a_bad_override_is_named_with_its_remedy(override, says):
    with pytest.raises(InputError) as caught:
        load(override)
    assert repr(override) in str(caught.value)
    assert says in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        (["gpu=l20"], "No model is chosen.*llama7b"),
        (["model=llama7b", "gpu.code_path=bulk"], "No GPU is chosen.*l20"),
        (["model=lama7b", "gpu=l20"], r"Did you mean llama7b\?"),
        (["model=qwen3-17b", "gpu=l20"], r"Did you mean qwen3-1\.7b\?"),
        (["model=llama7b", "gpu=card.yaml"], "card.yaml does not exist"),
        (["model=llama7b", "gpu=l20", "batch=8", "batch.sizes=[1]"], "batch.sizes is set twice.*batch=8"),
        (["model=llama7b", "gpu=l20", "model.source=./x", "model.architecture.vocab_size=8"], "own config.json"),
    ],
)
def test_a_bad_command_line(overrides, says):
    with pytest.raises(InputError, match=says):
        load_deployment(overrides)
