import shlex
from dataclasses import replace

import pytest

from adamk.artifact.record import origin_of
from adamk.checkpoint import open_checkpoint
from adamk.config import load_deployment, model_presets
from adamk.runtime.rebuild import deploy_command
from tests.artifact.samples import sample_bundle
from tests.checkpoint.samples import CONFIG, write_json


def built(*overrides):
    """What an artifact would record of its model, and the command that it would give."""
    deployment = load_deployment(overrides)
    checkpoint = open_checkpoint(deployment.model)
    model = checkpoint.settled()
    record = replace(
        sample_bundle().record,
        deployment=replace(deployment, model=model),
        model_origin=origin_of(deployment.model, checkpoint.hub_id),
    )
    command = deploy_command(record, checkpoint.config, checkpoint.folder, "h100")
    return (deployment.name, model, checkpoint.config, checkpoint.folder), shlex.split(command)[2:]


@pytest.mark.parametrize("name", model_presets())
def test_a_preset_as_shipped_goes_by_its_name(name):
    assert built(f"model={name}", "gpu=l20")[1][:2] == [f"+model={name}", "+gpu=h100"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=llama3.2-1b", "model.architecture.num_hidden_layers=2", "model.architecture.rope_theta=1e4"],
        ["model=mistral7b", "model.architecture.sliding_window=null"],
        ["model=smollm2", "model.name=llama7b"],
        ["model=smollm2", "model.name=mine", "model.revision=0123456", "model.dtype=fp16"],
        ["model=smollm2", "model.quantization=fp8", "model.head_quantization=w8a16"],
        ["model=smollm2", "model.quantization_rules=[{layers: [0, -1], quantization: w4a16}]"],
        ["model=smollm2", "model.architecture.quantization_config={quant_method: gptq, bits: 4, desc_act: true}"],
        ["model=own.yaml"],
        ["model=with-folder.yaml"],
        ["model.source=step=100 模型"],
        ["model.source=step=100 模型", "model.name=mine"],
    ],
)
def test_the_command_builds_the_same_model(tmp_path, monkeypatch, overrides):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "step=100 模型" / "config.json", CONFIG)
    write_json(tmp_path / "own.yaml", {"architecture": CONFIG})
    (tmp_path / "with-folder.yaml").write_text(f"source: step=100 模型\narchitecture: {CONFIG}", encoding="utf-8")
    first, words = built(*overrides, "gpu=l20")
    assert built(*words)[0] == first


def test_a_traced_kernel_stays_traced():
    record = sample_bundle().record
    traced = replace(record, kernels=(replace(record.kernels[0], trace_marks=8),))
    assert ["+pipeline=traced" in deploy_command(it, {}, None, "h100") for it in (record, traced)] == [False, True]
