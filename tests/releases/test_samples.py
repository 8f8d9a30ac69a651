"""What each release wrote opens, whole, in this one. Nothing here depends on today's kernels, search or timings.

When one of these fails, mend the code, with a default or a migration. A release's folder is never edited.
"""

import json
import re
import tarfile
from dataclasses import asdict, fields
from pathlib import Path

import pytest
import torch
import yaml

import adamk
from adamk.artifact.encoding import encode
from adamk.artifact.engines import check_plugin, read_options
from adamk.artifact.graph import SHARDING
from adamk.artifact.helpers import HELPERS
from adamk.artifact.kernel import Arguments
from adamk.artifact.store import open_artifact
from adamk.cli.main import main
from adamk.compiler.deploy import Source
from adamk.compiler.inputs import Inputs
from adamk.compiler.lock import read_lock
from adamk.compiler.pass_runner import Runner
from adamk.config.tuning import FORMAT_KEY, read_tuning
from adamk.runtime.device.helper_kernels import read_helper_info
from adamk.runtime.device.megakernel import bind
from adamk.view.schedules import read_schedules
from tests.artifact.samples import read_tree
from tests.graphs import attention_of
from tests.releases.samples import (
    EXPORT,
    FILE,
    FORCED,
    LOCK,
    PROMPT,
    RECORD,
    RELEASES,
    SHARDED,
    device_layouts,
    run,
    tensor_digests,
)

PLACES = ("--repository", "registry.example.com/sample", "--image", "registry.example.com/adamk:1")
RENAMED = {"steps": "phases", "step": "phase", "pages": "frames", "page_bytes": "frame_bytes", "ledger": "counters"}
"""Format 1's keys in the schedules and helpers.json, and today's. A copy, so as to catch a change to the real one."""
REGION = dict.fromkeys(("name", "offset", "size"))
SCHEDULE = {
    **dict.fromkeys(("batch", "context", "layers", "sms")),
    "ring": dict.fromkeys(("frame_bytes", "frames")),
    "regions": REGION,
    "phases": {**dict.fromkeys(("name", "section", "bounds")), "tiling": {"regions": REGION}},
    "timeline": dict.fromkeys(
        ("kind", "phase", "layer", "start_ns", "end_ns", "frames", "size_bytes", "after", "critical")
    ),
}
"""What `inspect` and `trace` read of a schedule. The rest of the file is for people, and no release has read it."""
APART = {"schedule", "weights", "adapter", "draft"}
"""Folders whose JSON files are tested by themselves, or are not adamk's."""
COUNTERS = "fault next_tokens rows finite steps host_steps host_fault host_sound host_lowest"
"""0.1.0's expected.json leaves out this struct. Its source/helpers.cu has it."""


@pytest.fixture
def expected(release):
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def artifact(release):
    return open_artifact("artifact")


def lost(written, read, where=""):
    """The keys of `written` whose values are not in `read`, which may have more."""
    if isinstance(written, dict) and isinstance(read, dict):
        return [key for name in written for key in lost(written[name], read.get(name, ...), f"{where}.{name}")]
    if isinstance(written, list) and isinstance(read, list) and len(written) == len(read):
        return [key for pair in zip(written, read, strict=True) for key in lost(*pair, f"{where}[]")]
    return [] if written == read else [where]


def stored(artifact, name):
    """One of the artifact's JSON files, under today's keys."""
    format_1 = json.loads((artifact.path / "manifest.json").read_text())["annotations"]["adamk.format-version"] == "1"
    renamed = RENAMED if format_1 and (name == HELPERS or name.startswith("schedule/")) else {}
    return json.loads(
        artifact.read(name), object_hook=lambda entry: {renamed.get(key, key): value for key, value in entry.items()}
    )


def only(keys, value):
    if isinstance(value, list) and keys:
        return [only(keys, item) for item in value]
    return {key: only(keys[key], value[key]) for key in keys if key in value} if keys else value


def test_there_are_samples_of_this_release():
    assert adamk.__version__ in [folder.name for folder in RELEASES], "Run `python -m tests.releases.write`."


def test_every_value_of_the_artifacts_is_read(release):
    for folder in ("artifact", "sharded", *Path().glob("featured/draft"), *Path().glob("featured")):
        assert_every_value_is_read(folder)


def assert_every_value_is_read(folder):
    artifact = open_artifact(folder)
    weights = {"files": artifact.weight_files, "text_files": artifact.text_files}
    files = {
        "adamk.json": artifact.record,
        "plan.json": artifact.plan.to_json(),
        "graph.json": artifact.graph,
        "model/config.json": artifact.model_config,
        "model/weights.json": weights | {"tensors": artifact.whole_graph.tensors()},
        HELPERS: read_helper_info(artifact),
        **({SHARDING: artifact.sharding} if folder == "sharded" else {}),
    }
    for name, value in files.items():
        assert lost(stored(artifact, name), json.loads(encode(value))) == [], name
    others = {name for name in artifact.folder.blobs if name.endswith(".json")} - set(files) - {"modelpack.json"}
    assert {name.partition("/")[0] for name in others} <= APART, "A JSON file is not checked."
    assert read_options(artifact) == yaml.safe_load(Path(folder, "trtllm/options.yaml").read_text())
    for kernel in artifact.kernels:
        assert set(kernel.arguments) <= {field.name for field in fields(Arguments)}
    assert Path(run("inspect", folder, "--html", "page.html")["html"]).stat().st_size > 0
    assert main(["inspect", str(folder)]) == 0


@pytest.mark.parametrize("folder", ["artifact", "sharded"])
def test_the_schedules_of_an_artifact_are_read(release, folder):
    artifact = open_artifact(folder)
    (file,), (schedule,) = Path(folder).glob("schedule/*.json"), read_schedules(artifact).values()
    written = only(SCHEDULE, stored(artifact, f"schedule/{file.name}"))
    assert set(written) == set(SCHEDULE) and lost(written, json.loads(encode(schedule))) == []


@pytest.mark.parametrize(("folder", "export"), [("artifact", EXPORT), ("sharded", SHARDED)])
def test_every_file_of_an_export_arrives_under_its_digest(release, folder, export):
    artifact = open_artifact(folder)
    with tarfile.open(export) as archive:

        def blob(entry):
            return archive.extractfile(f"blobs/{entry['digest'].replace(':', '/')}").read()

        (entry,) = json.load(archive.extractfile("index.json"))["manifests"]
        assert artifact.digest == entry["digest"]
        for layer in json.loads(blob(entry))["layers"]:
            assert artifact.read(layer["annotations"]["org.cncf.model.filepath"]) == blob(layer)


def test_tensorrt_llm_may_still_import_its_shim(artifact):
    check_plugin(artifact)


def test_an_export_comes_out_as_it_went_in(release, tmp_path):
    run("export", "artifact", "--out", tmp_path / EXPORT)
    run("pull", tmp_path / EXPORT, "--out", tmp_path / "again")
    assert read_tree(tmp_path / "again") == read_tree(release / "artifact")


def test_the_artifact_gives_the_same_logits(artifact, expected):
    logits = adamk.load(artifact, device="cpu").teacher_force(PROMPT, FORCED)[-1]
    then = torch.tensor(expected["logits"])
    assert (logits - then).norm() / then.norm() < 0.04  # CPUs differ in how they round bf16.


def test_its_kernels_get_the_layouts_that_they_were_compiled_for(artifact, expected):
    engine, attention = adamk.load(artifact, device="cpu"), attention_of(artifact.graph).attrs
    assert tensor_digests(engine) == expected["tensors"]
    assert lost({"CounterArguments": COUNTERS.split()} | expected["layouts"], device_layouts()) == []
    shape = (artifact.graph.layers, 2, attention["kv_heads"], artifact.page_tokens, attention["head_dim"])
    pool = list(torch.zeros(shape, dtype=torch.bfloat16))
    for kernel in artifact.kernels:
        assert len(bind(kernel, artifact.graph, engine.weights, pool, pool).pointers) == len(kernel.pointers)


def test_every_value_of_the_locks_is_read(release):
    def as_text(value):
        if isinstance(value, dict):
            return {key: as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(as_text, value))
        return value if isinstance(value, str) else json.dumps(value)

    for lock in (Path(LOCK), *Path().glob("featured.lock")):
        written = yaml.load(lock.read_text(), yaml.BaseLoader)
        assert lost(written, as_text(read_lock(lock).model_dump())) == []


def test_the_lock_is_current_and_rolls_out_its_artifact_without_a_build(artifact, expected, monkeypatch):
    monkeypatch.setattr(Runner, "__init__", lambda *_: pytest.fail("a pass ran"))
    source = Source.load([], Path(FILE))
    assert source.lock.stale(Inputs.of_deployment(source.deployment, source.checkpoint())) == []
    for name in (FILE, LOCK):
        assert run("render", name, *PLACES)["digest"] == expected["digest"]
    assert not run("diff", LOCK, "artifact")["changed"]


@pytest.mark.parametrize("override", ["slo.tpot_ms=30", "gpu.link_gb_s=1", "pipeline=traced"])
def test_the_lock_still_notices_a_change(release, override):
    source = Source.load([override], Path(FILE))
    stale = source.lock.stale(Inputs.of_deployment(source.deployment, source.checkpoint()))
    assert [change.key.partition(".")[0] for change in stale] == [re.match(r"\w+", override)[0]]


def test_every_value_of_the_tuning_record_is_read(artifact):
    written, record = yaml.safe_load(Path(RECORD).read_text()), read_tuning(Path(RECORD))
    del written[FORMAT_KEY]
    assert lost(written, json.loads(json.dumps(asdict(record)))) == []
    assert artifact.record.deployment.search.record == record


@pytest.mark.parametrize("pipeline", ["today's", "its own"])
def test_the_tuning_record_gives_its_schedules(artifact, pipeline):
    """An operator's pipeline file is a copy of the release's, and lacks any pass that came later."""
    passes = json.dumps(artifact.record.deployment.pipeline)
    plan = run("plan", "-f", FILE, *[f"pipeline.passes={passes}"] * (pipeline == "its own"))
    tuned = [
        {"batch": each.batch, "context": each.context, "choices": dict(each.choices)}
        for each in read_tuning(Path(RECORD)).variants
    ]
    assert plan["calibrated"] and lost(tuned, plan["variants"]) == []


def test_the_samples_hold_no_path(release):
    for name in (FILE, LOCK, RECORD, EXPORT, SHARDED, "expected.json", *Path().glob("featured.*")):
        assert not re.findall(rb"(?<![\w.>/-])/(?:tmp|home|root|work|usr|opt|var)/[!-~]*", Path(name).read_bytes())
