"""Deployments that speculate or share a cache, through the real passes."""

import json
import shutil

import pytest
import torch
import yaml

import adamk
from adamk.artifact.store import open_artifact
from adamk.cli.main import main
from adamk.compiler import plan_deployment
from adamk.compiler.deploy import Source
from adamk.compiler.inputs import Inputs
from adamk.config import load_deployment
from adamk.errors import CheckError, InputError
from adamk.spec import SpeculationSpec
from tests.checkpoint.mock_hub import HUB_ID, serving
from tests.checkpoint.samples import write_json, write_tokenizer
from tests.models import FAMILIES, save_tiny

CONFIG = FAMILIES["qwen3"] | {"vocab_size": 300, "tie_word_embeddings": False}
TARGET = {"gpu": "l20", "batch": {"max_context": 64}, "search": {"pin": {"page_bytes": 16384, "loader_warps": 4}}}


def write_deployment(file, **speculation):
    file.write_text(yaml.safe_dump({"model": {"source": "./model"}, **TARGET, "speculation": speculation}))
    return file


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculation")
    for name in ("model", "draft"):
        save_tiny(folder / name, CONFIG)
        write_tokenizer(folder / name)
    file = write_deployment(folder / "app.yaml", draft="./draft", tokens=3)
    assert main(["deploy", "-f", str(file), "--out", str(folder / "out")]) == 0
    return folder


@pytest.fixture(scope="module")
def built(work):
    return open_artifact(next((work / "out").iterdir()))


def test_a_draft_from_a_folder_travels_in_the_artifact(work, built, tmp_path, empty_cache, capsys):
    assert [(kernel.batch, kernel.takes_trees) for kernel in built.kernels] == [(1, False), (4, True)]
    assert built.draft.bundles_weights and not built.bundles_weights
    assert str(work) not in built.read("adamk.json").decode() + (work / "app.lock").read_text()
    own, draft = built.plan.memory, built.draft.plan.memory
    assert own.draft_bytes == draft.weight_bytes + draft.cache_bytes == own.weight_bytes + own.cache_bytes
    assert own.needed_bytes == own.weight_bytes + own.cache_bytes + own.working_bytes + own.draft_bytes

    assert main(["export", str(built.path), "--out", str(tmp_path / "app.tar")]) == 0
    assert main(["pull", str(tmp_path / "app.tar")]) == 0
    capsys.readouterr()
    words = ["--token-ids", "5,6,7", "--max-tokens", "21", "--ignore-eos", "--device", "cpu", "--json"]
    assert main(["run", built.digest, "--weights", str(work / "model"), *words]) == 0
    assert 5 <= json.loads(capsys.readouterr().out)["steps"] <= 7  # A model drafts for itself, up to near-ties.


def test_a_changed_draft_is_refused(built, tmp_path):
    copy = shutil.copytree(built.path, tmp_path / built.path.name)
    (weights := copy / "draft/weights/model.safetensors").chmod(0o644)
    weights.write_bytes(weights.read_bytes()[:-1] + b"\xff")
    with pytest.raises(CheckError, match=r"draft/weights/model\.safetensors does not match"):
        open_artifact(copy)


def test_bench_times_a_tree_against_the_limit_of_one_sequence(built, capsys):
    assert main(["bench", str(built.path), "--device", "cpu", "--no-baseline", "--context", "40", "--json"]) == 0
    plain, tree = json.loads(capsys.readouterr().out)["rows"]
    assert (plain["rows"], tree["batch"], tree["rows"], tree["limit_ms"]) == (1, 1, 4, plain["limit_ms"])


def test_the_lock_covers_the_draft(work, built, tmp_path, capsys):
    copy = shutil.copytree(work, tmp_path / "copy", ignore=shutil.ignore_patterns("out"))
    words = ["deploy", "-f", str(copy / "app.yaml"), "--locked", "--out", str(tmp_path / "out")]
    assert main(words) == 0
    assert open_artifact(next((tmp_path / "out").iterdir())).digest == built.digest
    save_tiny(copy / "draft", CONFIG, seed=1)
    assert main(words) == 4
    assert "checkpoint.draft.files.model.safetensors" in capsys.readouterr().err
    assert main(["diff", str(built.path), str(copy / "app.yaml"), "--json"]) in (0, 1)
    assert json.loads(capsys.readouterr().out)["rebuild"] | {"certain": 0} == {
        "artifact": True, "kernels": [], "weights": True, "certain": 0,
    }  # fmt: skip


def test_a_draft_on_the_hub_is_held_at_its_commit(work, tmp_path):
    shutil.copytree(work / "model", tmp_path / "model")
    file = write_deployment(tmp_path / "app.yaml", draft=HUB_ID, revision="main", tokens=3)
    with serving(tmp_path / "downloads") as hub:
        first = hub.publish(work / "draft")
        assert main(["deploy", "-f", str(file), "--out", str(tmp_path / "out")]) == 0
        artifact = open_artifact(next((tmp_path / "out").iterdir()))
        assert (artifact.draft.revision, artifact.draft.bundles_weights) == (first, False)
        save_tiny(tmp_path / "newer", CONFIG, seed=1)
        second = hub.publish(tmp_path / "newer")
        assert main(["deploy", "-f", str(file), "--locked", "--out", str(tmp_path / "out")]) == 0
        assert adamk.load(artifact, device="cpu").generate([5, 6], 9, ignore_eos=True).steps <= 3
        newest = Source.load([], file, update=True)
        assert Inputs.of_deployment(newest.deployment, newest.checkpoint()).deployment.speculation.revision == second
        write_deployment(file, draft=HUB_ID, revision=first, tokens=3)
        assert main(["deploy", "-f", str(file), "--locked", "--out", str(tmp_path / "out")]) == 4


@pytest.mark.parametrize(
    ("config", "tokenizer", "reason"),
    [
        ({}, "bytes", "Token 3 is '!' in the draft and '▁' in the model"),
        ({"vocab_size": 400}, None, "a vocabulary of 400 tokens, and the model one of 300"),
        ({"max_position_embeddings": 32}, None, "only 32 positions"),
        ({"architectures": ["MedusaModel"]}, None, "adamk does not run that kind"),
    ],
)
def test_a_draft_that_does_not_match_is_refused_with_the_reason(work, tmp_path, config, tokenizer, reason):
    write_json(tmp_path / "config.json", CONFIG | config)
    if tokenizer:
        write_tokenizer(tmp_path, tokenizer)
    with pytest.raises(InputError, match=f"^speculation.draft: .*{reason}"):
        plan_deployment(load_deployment([f"speculation.draft={tmp_path}"], work / "app.yaml"))


@pytest.mark.parametrize(
    ("overrides", "expected", "tree_rows"),
    [
        ("", SpeculationSpec(), ()),
        ("speculation.draft=Lookup batch=1,24", SpeculationSpec("lookup"), (4, 8, 16, 24)),
        ("speculation.draft=ngram speculation.tokens=4 batch=1,8,16", SpeculationSpec("lookup", 4), (5, 40, 64)),
        ("speculation.draft=off speculation.tokens=4", SpeculationSpec(), ()),
        ("speculation.draft=Qwen3_0.6B", SpeculationSpec("qwen3-0.6b"), (4, 8, 16)),
        ("speculation.draft=acme/small speculation.revision=v2", SpeculationSpec("acme/small", None, "v2"), (4, 8, 16)),
    ],
)
def test_spellings(overrides, expected, tree_rows):
    deployment = load_deployment(["model=qwen3-8b", "gpu=h100", *overrides.split()])
    assert (deployment.speculation, deployment.tree_rows) == (expected, tree_rows)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("speculation.draft=lokup", "Did you mean lookup"),
        ("speculation.draft=mtp", "the MTP heads of Qwen3.5 and Qwen3-Next, and this model is a"),
        ("speculation.draft=medusa", "It takes none, lookup, mtp, or a smaller model"),
        ("speculation.draft=./nowhere", "speculation.draft: the folder .*nowhere does not exist"),
        ("speculation.draft=llama3.2-1b", "a vocabulary of 128,256 tokens"),
        ("speculation.tokens=4", "nothing drafts them"),
        ("batch.cache_tokens=100", "cannot hold one sequence"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(InputError, match=message):
        plan_deployment(load_deployment(["model=qwen3-8b", "gpu=h100", override]))


def test_a_small_cache_is_planned_verified_and_shared(work, tmp_path, capsys):
    overrides = ["batch.sizes=4", "batch.page_tokens=16", "speculation.draft=none"]
    whole, shared = (
        plan_deployment(load_deployment([*overrides, *more], work / "app.yaml"))
        for more in ([], ["batch.cache_tokens=96"])
    )
    assert shared.memory.cache_bytes * 4 * 64 == whole.memory.cache_bytes * 96
    assert "up to about 24 tokens a sequence" in shared.reasons[-1]
    room = f"gpu.memory_bytes={whole.memory.needed_bytes - 1}"
    advice = plan_deployment(load_deployment([*overrides, room], work / "app.yaml")).advice
    assert "Sequences that share a smaller KV cache would pass: batch.cache_tokens=192" in advice
    huge = plan_deployment(load_deployment([*overrides, room, "batch.cache_tokens=999999"], work / "app.yaml"))
    assert huge.advice[0].endswith("would pass: batch.cache_tokens=192")

    words = [*overrides, "batch.cache_tokens=96", "-f", str(work / "app.yaml"), "--out", str(tmp_path)]
    assert main(["deploy", *words]) == 0
    (folder,) = tmp_path.iterdir()
    assert main(["verify", str(folder), "--device", "cpu"]) == 0
    engine = adamk.load(
        folder, {name: it.float() for name, it in adamk.load(folder, device="cpu").weights.items()}, "cpu"
    )
    prompts = [[3 + row] * 5 for row in range(4)]
    assert engine.runner.cache.pages == 6 and engine.weights["model.norm.weight"].dtype == torch.float32
    assert engine.generate_batch(prompts, 50, ignore_eos=True) == [
        engine.generate(it, 50, ignore_eos=True) for it in prompts
    ]
