import hashlib
import json
import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.errors import InputError
from adamk.spec import QuantizationRule
from tests.artifact.samples import CUBIN, sample_bundle


def sha256(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def test_the_manifest_is_a_modelpack_manifest_over_every_file():
    bundle = sample_bundle()
    files = dict(bundle.files())
    assert bundle.digest == sha256(files["manifest.json"])
    manifest, config = json.loads(files.pop("manifest.json")), files.pop("modelpack.json")
    assert manifest["schemaVersion"] == 2
    assert manifest["mediaType"] == "application/vnd.oci.image.manifest.v1+json"
    assert manifest["artifactType"] == "application/vnd.cncf.model.manifest.v1+json"
    assert manifest["config"] == {
        "mediaType": "application/vnd.cncf.model.config.v1+json",
        "digest": sha256(config),
        "size": len(config),
    }
    layers = {layer["annotations"]["org.cncf.model.filepath"]: layer for layer in manifest["layers"]}
    assert {path: (layer["digest"], layer["size"]) for path, layer in layers.items()} == {
        path: (sha256(data), len(data)) for path, data in files.items()
    }
    assert layers[CUBIN]["mediaType"] == "application/vnd.cncf.model.code.v1.raw"
    assert layers["model/config.json"]["mediaType"] == "application/vnd.cncf.model.weight.config.v1.raw"
    assert json.loads(config) == {
        "descriptor": {"name": "tiny", "version": "0"},
        "config": {"architecture": "transformer", "format": "adamk", "precision": "bfloat16"},
        "modelfs": {"type": "layers", "diffIds": [layer["digest"] for layer in manifest["layers"]]},
    }


@pytest.mark.parametrize(
    ("asked", "stored", "expected"),
    [
        ({"dtype": "fp16"}, None, {"precision": "float16"}),
        ({}, {"quant_method": "awq"}, {"quantization": "awq"}),
        ({"quantization": "fp8", "head_quantization": "fp8"}, None, {"quantization": "fp8"}),
        ({"head_quantization": "w8a16"}, {"quant_method": "gptq"}, {"quantization": "gptq,w8a16"}),
        ({"quantization_rules": tuple(map(QuantizationRule, ("w4a16", "none")))}, None, {"quantization": "w4a16"}),
    ],
)
def test_precision_and_quantisation_are_in_modelpacks_words(asked, stored, expected):
    bundle = sample_bundle()
    deployment = replace(bundle.record.deployment, model=replace(bundle.record.deployment.model, **asked))
    layers = {**bundle.layers, "model/config.json": json.dumps({"quantization_config": stored}).encode()}
    files = replace(bundle, record=replace(bundle.record, deployment=deployment), layers=layers).files()
    plain = {"architecture": "transformer", "format": "adamk", "precision": "bfloat16"}
    assert json.loads(files["modelpack.json"])["config"] == plain | expected


def test_a_summary_claims_no_tokenizer():
    summary = replace(sample_bundle(), bundled={"weights/model.safetensors": bytes(2 << 20)}).summary()
    assert "2 MiB" in summary and "tokenizer" not in summary


def test_the_digest_follows_content_and_not_the_order_of_files():
    bundle = sample_bundle()
    assert replace(bundle, layers=dict(reversed(bundle.layers.items()))).digest == bundle.digest
    others = [bundle.with_files({"notes.txt": b""}), sample_bundle(version="1"), sample_bundle(cubin=b"other")]
    assert len({bundle.digest, *(other.digest for other in others)}) == 4


@pytest.mark.parametrize(
    "path", ["../x", "/x", "a//b", ".hidden", "a\\b", "", "x\n", "manifest.json", "Plan.json", "model", "plan.json/x"]
)
def test_a_pass_cannot_add_a_file_that_is_unsafe_or_taken(path):
    with pytest.raises(InputError, match="A pass gave the artifact"):
        sample_bundle().with_files({path: b""})


def test_the_folder_is_named_from_name_version_gpu_and_digest():
    bundle = sample_bundle("ranker", "1.10")
    assert bundle.record.folder_name(bundle.digest) == f"ranker-1.10-l20-{bundle.digest[7:19]}"
    assert sample_bundle("../../a b", "模型").record.folder_name("sha256:" + "0" * 64) == "a_b-模型-l20-000000000000"


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(max_size=300) | st.sampled_from(["..", "-rf", "\udcff", "𠀀" * 200, "a\0b"]), st.text())
def test_any_name_gives_one_harmless_folder_name(name, version):
    folder = sample_bundle(name, version).record.folder_name("sha256:" + "0" * 64)
    assert len(folder.encode()) <= 255
    assert folder[0] not in ".-" and "/" not in folder and "\0" not in folder
    assert shlex.split(folder) == [folder]
