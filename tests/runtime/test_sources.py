import shutil

import pytest
import torch

from adamk.errors import CheckError, InputError, UnavailableError
from adamk.runtime import load
from tests.checkpoint.mock_hub import HUB_ID, go_offline
from tests.checkpoint.samples import CONFIG, HEAD, read, tensors, write_checkpoint, write_json, write_tokenizer
from tests.runtime.samples import preset, write_artifact


def has_seed(engine, seed):
    return torch.equal(engine.weights[HEAD], tensors(seed=seed)[HEAD])


def test_the_builds_folder_is_remembered_and_a_copy_of_it_is_as_good(tmp_path):
    folder = write_checkpoint(tmp_path / "built", tensors(seed=1), shards=2)
    artifact = write_artifact(tmp_path, read(folder))
    assert has_seed(load(artifact.path, device="cpu"), 1)
    shutil.move(folder, tmp_path / "moved")
    with pytest.raises(UnavailableError, match="--weights DIR"):
        load(artifact, device="cpu")
    assert has_seed(load(artifact, tmp_path / "moved", "cpu"), 1)


def test_other_weights_than_the_artifact_lists_are_refused(tmp_path):
    artifact = write_artifact(tmp_path, read(write_checkpoint(tmp_path / "built")))
    with pytest.raises(CheckError, match=f"SHA-256 of model.safetensors differs.*model.source={tmp_path}/tuned"):
        load(artifact, write_checkpoint(tmp_path / "tuned", tensors(seed=1)), "cpu")
    write_checkpoint(tmp_path / "built", tensors(seed=2))
    with pytest.raises(CheckError, match="holds other weights"):
        load(artifact, device="cpu")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer.json", "differs"),
        ("tokenizer_config.json", "is missing"),
        ("chat_template.jinja", "is new"),
        ("generation_config.json", "is new"),
    ],
)
def test_the_digest_covers_the_tokenizer_wherever_it_is_found(tmp_path, name, change):
    folder = write_tokenizer(write_checkpoint(tmp_path / "built"))
    artifact, bare = write_artifact(tmp_path, read(folder)), write_checkpoint(tmp_path / "bare")
    assert load(artifact, bare, "cpu").generate("hello", 2) == load(artifact, device="cpu").generate("hello", 2)
    (folder / name).unlink() if change == "is missing" else (folder / name).write_text("{}")
    assert write_artifact(tmp_path, read(folder)).digest != artifact.digest
    for weights in (None, bare, tensors()):
        with pytest.raises(CheckError, match=f"another tokenizer.*{name} {change}"):
            load(artifact, weights, "cpu").generate("hello", 2)


def test_a_preset_takes_any_weights_of_its_model_with_their_end_tokens(tmp_path):
    artifact = write_artifact(tmp_path)
    folder = write_checkpoint(tmp_path / "tuned", {name: tensor.float() for name, tensor in tensors(seed=1).items()})
    engine = load(artifact, folder, "cpu")
    assert has_seed(engine, 1)
    assert "stored in float32 and run in bf16" in engine.notes[0]
    write_json(folder / "generation_config.json", {"eos_token_id": engine.generate([1], 1).token_ids})
    assert load(artifact, folder, "cpu").generate([1], 5).finish_reason == "stop"


def test_a_preset_refuses_weights_of_its_shape_that_were_trained_with_other_maths(tmp_path):
    with pytest.raises(InputError, match=r"another model than the artifact's: 'rope_parameters'"):
        load(write_artifact(tmp_path), write_checkpoint(tmp_path / "other", rope_theta=1e6), "cpu")


def test_a_given_folder_that_will_not_do_is_never_replaced_by_the_remembered_one(tmp_path):
    artifact = write_artifact(tmp_path, read(write_checkpoint(tmp_path / "built")))
    write_json(tmp_path / "bare" / "config.json", CONFIG)
    for given, message in ((tmp_path / "typo", "does not exist"), (tmp_path / "bare", "no weights"), ("", "empty")):
        with pytest.raises(InputError, match=message):
            load(artifact, given, "cpu")


def test_the_hub_serves_the_pinned_commit_and_only_the_files_in_use(tmp_path, hub, monkeypatch):
    folder = write_tokenizer(write_checkpoint(tmp_path / "first", tensors(seed=1), shards=2))
    used = sorted(path.name for path in folder.iterdir())
    for stray in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py"):
        (folder / stray).write_text("unused")
    hub.publish(folder)
    artifact = write_artifact(tmp_path, read(HUB_ID))
    hub.publish(write_checkpoint(tmp_path / "second", tensors(seed=2)))
    assert has_seed(load(artifact, device="cpu"), 1)
    assert sorted(hub.downloads) == used
    go_offline(monkeypatch)
    assert load(artifact, device="cpu").generate("hello", 2).text is not None


def test_weights_that_do_not_match_are_refused_before_they_are_downloaded(tmp_path, hub):
    hub.publish(write_checkpoint(tmp_path / "other", rms_norm_eps=1e-6))
    with pytest.raises(InputError, match="rms_norm_eps"):
        load(write_artifact(tmp_path, preset(HUB_ID)), device="cpu")
    assert hub.downloads == ["config.json"]


def test_a_hub_that_withholds_the_weights_leaves_two_ways(tmp_path, hub):
    hub.refusal = "GatedRepo"
    with pytest.raises(UnavailableError, match=r"gated.*--weights DIR, or use --weights random"):
        load(write_artifact(tmp_path, preset(HUB_ID)), device="cpu")


def test_random_weights_fetch_the_tokenizer_only_for_text(tmp_path, hub):
    hub.publish(write_tokenizer(write_checkpoint(tmp_path / "repository")))
    engine = load(write_artifact(tmp_path, preset(HUB_ID)), "random", "cpu")
    assert engine.generate([1], 2).text is None
    assert not hub.requests
    assert engine.generate("hello", 2).text is not None
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json", "tokenizer_config.json"]


def test_token_ids_need_no_tokenizer_and_text_says_that_it_does(tmp_path):
    folder = write_checkpoint(tmp_path / "built")
    for message in ("has none.*--token-ids", "Cannot load the tokenizer.*--token-ids"):
        engine = load(write_artifact(tmp_path, read(folder)), device="cpu")
        assert engine.generate([1], 2).text is None
        with pytest.raises(InputError, match=message):
            engine.generate("hello")
        (folder / "tokenizer.json").write_text("{")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_nothing_falls_back_and_no_weights_are_sought(tmp_path, hub):
    with pytest.raises(UnavailableError, match="--device cpu"):
        load(write_artifact(tmp_path, preset(HUB_ID)))
    assert not hub.requests


def test_a_folder_built_without_weights_gives_its_tokenizer_and_later_its_weights(tmp_path):
    folder = write_tokenizer(tmp_path / "built")
    write_json(folder / "config.json", CONFIG)
    artifact = write_artifact(tmp_path, read(folder))
    assert load(artifact, "random", "cpu").generate("hello", 2).text is not None
    with pytest.raises(UnavailableError, match="--weights DIR"):
        load(artifact, device="cpu")
    write_checkpoint(folder, tensors(seed=1))
    assert has_seed(load(artifact, device="cpu"), 1)


def test_a_written_architecture_takes_its_weights_from_a_folder_and_records_no_path(tmp_path):
    checkpoint = preset(str(write_checkpoint(tmp_path / "built", tensors(seed=1))))
    assert checkpoint.hub_id is None
    assert has_seed(load(write_artifact(tmp_path, checkpoint), device="cpu"), 1)
    with pytest.raises(InputError, match="does not exist"):
        preset(str(tmp_path / "typo"))


def test_a_config_edited_since_the_build_is_noted(tmp_path):
    folder = write_checkpoint(tmp_path / "built")
    artifact = write_artifact(tmp_path, read(folder))
    assert len(load(artifact, device="cpu").notes) == 1
    write_json(folder / "config.json", CONFIG | {"rope_theta": 1e6})
    note, _ = load(artifact, device="cpu").notes
    assert "'rope_parameters' is" in note
    assert "keeps the artifact's settings" in note


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.0, "num_beams": 1, "bad_words_ids": None}, None),
        ({"do_sample": True, "repetition_penalty": 1.05}, "repetition_penalty (1.05)"),
        ({"forced_eos_token_id": 0, "suppress_tokens": [7]}, "forced_eos_token_id (0), suppress_tokens"),
    ],
)
def test_settings_that_change_transformers_greedy_text_are_noted(tmp_path, settings, named):
    folder = write_checkpoint(tmp_path / "tuned")
    write_json(folder / "generation_config.json", settings)
    notes = load(write_artifact(tmp_path), folder, "cpu").notes[:-1]
    assert [note.partition(", which")[0] for note in notes] == [f"generation_config.json sets {named}"] * bool(named)
