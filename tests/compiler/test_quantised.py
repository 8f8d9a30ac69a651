"""Quantised checkpoints through whole builds, the hub, bundles, locks and diffs."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import adamk
from adamk.capture import capture
from adamk.cli.main import main
from adamk.errors import CheckError, UnavailableError
from adamk.runtime.weights.sources import find_weights
from tests.checkpoint.mock_hub import HUB_ID, serving
from tests.checkpoint.samples import GRAPH, read, write_checkpoint
from tests.compiler.test_builds import TARGET
from tests.loading import load_weights
from tests.quantised import write_awq, write_gptq
from tests.runtime.gptqmodel.make import HERE
from tests.runtime.samples import write_artifact
from tests.runtime.test_against_transformers import SMOLLM2
from tests.runtime.test_quantised_loading import relabel
from tests.sizes import FULL_SIZE

PUBLISHED = HERE / "v1-ordered"


def test_a_published_checkpoint_is_locked_bundled_described_and_compared(tmp_path, capsys):
    def run(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    folder, file = shutil.copytree(PUBLISHED, tmp_path / "model"), tmp_path / "it.yaml"
    file.write_text("model: {source: ./model}\nbundle_weights: true\nbatch: {max_context: 64}\n")
    file.write_text(run("config", "-f", file, *TARGET))
    built = json.loads(run("deploy", "-f", file, "--out", tmp_path / "out", "--json"))
    assert json.loads(run("deploy", "-f", file, "--out", tmp_path / "out", "--json", "--locked")) == built | {
        "cached": True
    }

    text = " ".join(run("inspect", built["path"]).split())
    assert (
        "12 matrices in int4/g32/sym/fp16, 1 matrix in int8/g32/sym/fp16, 1 matrix in int8/g64/sym/fp16" in text
        and "with a second copy of" in text
    )

    rule = "model.quantization_rules=[{layers: 0, modules: v_proj, quantization: fp8}]"
    diff = json.loads(run("diff", built["path"], file, rule, "--json"))
    assert [change["key"] for change in diff["config"]] == ["model.quantization_rules"]
    assert (diff["rebuild"]["kernels"], diff["rebuild"]["weights"]) == ([1], False)

    relabel(folder, desc_act=False)
    (folder / "quantize_config.json").unlink()
    assert main(["deploy", "-f", str(file), "--locked"]) == 4 and "checkpoint.config" in capsys.readouterr().err

    shutil.rmtree(folder)
    engine = adamk.load(built["path"], device="cpu")
    torch.testing.assert_close(engine.weights, load_weights(PUBLISHED, engine.graph, "cpu"), rtol=0, atol=0)


def test_the_hub_gives_the_formats_before_any_weights_move_and_hashes_still_hold(tmp_path, empty_cache):
    folder = tmp_path / "packed"
    write_gptq(write_checkpoint(tmp_path / "plain"), folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    with serving(tmp_path / "downloads") as hub:
        hub.publish(folder)
        checkpoint = read(HUB_ID)
        graph = checkpoint.quantised(GRAPH)
        checkpoint.account_for(graph)
        assert len(graph.formats()) == 14 and "model.safetensors" not in hub.downloads
        artifact = write_artifact(tmp_path / "a", checkpoint, graph)
        torch.testing.assert_close(adamk.load(artifact, device="cpu").weights, load_weights(folder, graph, "cpu"))

    write_gptq(tmp_path / "plain", tmp_path / "other", version=2)
    with pytest.raises(CheckError, match="other weights than the artifact was built for"):
        adamk.load(artifact, tmp_path / "other", "cpu")


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    try:
        checkpoint = read(SMOLLM2)
        graph = capture(checkpoint.config, checkpoint.dtype)
        artifact = write_artifact(tmp_path_factory.mktemp("smollm2"), checkpoint, graph)
        folder = find_weights(artifact, None).folder.path
    except UnavailableError as error:
        pytest.skip(f"SmolLM2 cannot be had: {error}")
    if FULL_SIZE:
        return folder, graph
    checkpoint = read(short := first_layers(folder, tmp_path_factory.mktemp("short"), 3))
    return short, capture(checkpoint.config, checkpoint.dtype)


def first_layers(source, folder, count):
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))
    kept = {
        name: tensor
        for name, tensor in load_file(source / "model.safetensors").items()
        if not (layer := re.search(r"\.layers\.(\d+)\.", name)) or int(layer[1]) < count
    }
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def transformers_on(folder, values, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    assert model.load_state_dict(values, strict=False).missing_keys == ["lm_head.weight"]  # It is tied.
    return model


@pytest.mark.parametrize("write", [write_awq, write_gptq])
def test_quantised_smollm2_answers_as_transformers_does_on_the_dequantised_weights(tmp_path, smollm2, write):
    """Without a reorder, the bits are equal. With one the sums run in another order, so float32 is compared."""
    source, plain = smollm2
    values = write(source, tmp_path / "packed", group=64 if write is write_awq else 128)
    checkpoint = read(tmp_path / "packed")
    graph = checkpoint.quantised(plain)
    artifact = write_artifact(tmp_path, checkpoint, graph, max_context=64)
    question = "The capital of France is"
    prompt = AutoTokenizer.from_pretrained(source).encode(question)
    dtype = torch.float32 if graph.orders() else torch.bfloat16
    theirs = transformers_on(source, values, dtype).generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    new, logits = theirs.sequences[0, len(prompt) :].tolist(), torch.cat(theirs.logits[1:])

    weights = load_weights(tmp_path / "packed", graph, "cpu", dtype) if graph.orders() else None
    engine = adamk.load(artifact, weights, "cpu")
    assert engine.generate(question, 3).token_ids == new
    error = (engine.teacher_force(prompt, new[:-1]) - logits).abs().max()
    assert error <= (1e-4 * logits.abs().max() if graph.orders() else 0)
