"""What `adamk config` and `adamk init` write loads as the command line that it came from."""

import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate

from adamk.config import load_deployment
from adamk.config.deployment import record_file, resolved
from adamk.config.starter import json_schema, starter
from adamk.config.tuning import tuning_text
from adamk.config.yaml_text import to_yaml
from adamk.errors import InputError
from adamk.spec import TunedVariant, Tuning
from tests.config.test_properties import examples

CARD = "gpu={compute_capability: 8.6, sms: 84, memory_bytes: 45GiB, bandwidth_gb_s: 696, tensor_tflops: 149.7}"
COMMAND_LINES = [
    ["model=llama7b", "gpu=l20"],
    ["model=llama3-8b", "gpu=4090", "version=1.10", "batch=8,1", "slo.tpot_ms=0.0333s", "bundle_weights=yes"],
    ["model=qwen3-8b", "model.dtype=fp16", "model.revision=695e051", "gpu=h100", "gpu.smem_bytes=99KiB", "name=no"],
    ["model=smollm2", "model.architecture.num_hidden_layers=2", "gpu=l4", "search.pin.pages=4", "pipeline=traced"],
    ["model=smollm2", "model.source=org/tuned", "gpu=l4", "gpu.name=mine"],
    ["model=org/name", "model.revision=0123456", CARD],
    ["model.source=./checkpoints/step=100", "gpu=l20", "search.record=records/l20.yaml"],
    ["model=llama7b", "gpu=l20", "pipeline=[{_target_: a.B, text: '1', number: 1.0e-7, word: 'off', nothing: null}]"],
]
TRAPS = [
    "1.10",
    "no",
    "y",
    "1e3",
    "0o7",
    "null",
    "~",
    "#",
    ": ",
    "- ",
    "'",
    '"',
    "\\",
    "\\${",
    "{",
    "*",
    "\u2028",
    "模🙂",
]


@pytest.fixture(autouse=True)
def _named_files(_in_an_empty_folder):
    Path("checkpoints/step=100").mkdir(parents=True)
    Path("records").mkdir()
    variant = TunedVariant(1, 64, {"pages": 4}, 1.0, 1.0)
    record = Tuning(
        "l20", "8.9", 92, 101376, 864, "cp.async", "sha256:" + "0" * 64, "bf16", (1,), 64, 32, 8, {}, (variant,)
    )
    Path("records/l20.yaml").write_text(tuning_text(record))


def resolved_text(overrides, folder):
    return to_yaml(resolved(load_deployment(overrides), record_file(overrides, None), folder))


@pytest.mark.parametrize("make", [resolved_text, starter])
@pytest.mark.parametrize("overrides", COMMAND_LINES, ids=" ".join)
def test_the_file_loads_as_its_command_line(write, make, overrides):
    path = write("deep/d.yaml", "")
    path.write_text(text := make(overrides, path.parent), encoding="utf-8")
    assert repr(load_deployment(file=path)) == repr(load_deployment(overrides))
    assert str(Path.cwd()) not in text
    validate(yaml.safe_load(text), json_schema(path.parent))


@examples(12)
@given(text=st.lists(st.sampled_from(TRAPS), min_size=1, max_size=4).map("".join))
def test_text_stays_text(write, text):
    overrides = ["model=llama7b", "gpu=l20", f"name='x{text}'", f"version='{text}'"]
    try:
        deployment = load_deployment(overrides)
    except InputError:
        return  # Blank, or a backslash before the escape has made it a reference.
    for make in (resolved_text, starter):
        path = write("d.yaml", "")
        path.write_text(make(overrides, path.parent), encoding="utf-8")
        assert load_deployment(file=path) == deployment
    assert yaml.safe_load(to_yaml({text: [text]})) == {text: [text]}


def test_a_resolved_file_moves_with_its_repository(tmp_path):
    overrides = ["model.source=./checkpoints/step=100", "gpu=l20", "search.record=records/l20.yaml"]
    Path("d.yaml").write_text(resolved_text(overrides, Path.cwd()))
    moved = shutil.copytree(Path.cwd(), tmp_path / "moved")
    shutil.rmtree("records")
    assert load_deployment(file=moved / "d.yaml").model.source == str(moved / "checkpoints/step=100")


def test_a_resolved_file_does_not_follow_a_preset(write):
    path = write("d.yaml", resolved_text(COMMAND_LINES[0], None))
    write("gpu/l20.yaml", "defaults: [l4]")
    assert load_deployment(file=path).gpu.sms == 92


def test_a_starter_names_presets_and_explains_every_line():
    lines = starter(["slo.tpot_ms=25ms"], Path.cwd()).splitlines()
    assert {'model: "llama7b"', 'gpu: "l20"', "  tpot_ms: 25.0", 'pipeline: "default"'} <= set(lines)
    for above, line in pairwise(lines):
        assert not line or "#" in (line.strip()[0], above.strip()[:1]), line
