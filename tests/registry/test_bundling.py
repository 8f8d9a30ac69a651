"""`bundle_weights`, from a checkpoint to a host that has nothing but the registry."""

import re
import shutil
from pathlib import Path

import pytest

from adamk.artifact.manifest import is_bundled
from adamk.artifact.store import open_artifact
from adamk.cli.main import main
from tests.checkpoint.mock_hub import HUB_ID, serving
from tests.checkpoint.samples import INDEX, shard_name, write_checkpoint, write_json, write_tokenizer
from tests.compiler.toy import toy_in

SETTINGS = ("+gpu=l20", "bundle_weights=true", "search.pin.page_bytes=16384", "search.pin.loader_warps=4")
"""The pins only shorten the search."""
PROMPT = ("--prompt", "hello world", "--max-tokens", "4", "--ignore-eos", "--device", "cpu")
SHARDS = (shard_name(1, 2), shard_name(2, 2))
BUNDLING_PASS = """
from dataclasses import replace
from adamk.checkpoint.bundling import bundled_files
from toy_passes import Pack

class Bundling(Pack):
    def run(self, deployment, checkpoint, target, plan):
        return replace(super().run(deployment, checkpoint, target, plan), bundled=bundled_files(checkpoint))
"""


@pytest.fixture
def checkpoint(tmp_path):
    folder = write_tokenizer(write_checkpoint(tmp_path / "tiny", shards=2))
    (folder / "optimizer.pt").write_text("not for serving")
    return folder


def test_a_host_with_no_checkpoint_and_no_hub_runs_what_was_deployed(
    adamk, checkpoint, mock, new_host, tmp_path, capsys
):
    with serving(tmp_path / "downloads") as hub:
        hub.publish(checkpoint)
        built = adamk("deploy", f"model.source={HUB_ID}", *SETTINGS, "--push", mock.reference())
        expected = adamk("run", built["path"], "--weights", checkpoint, *PROMPT)
        for folder in (checkpoint, "downloads", "artifacts"):
            shutil.rmtree(folder)
        new_host()
        hub.requests.clear()
        found = adamk("run", mock.reference(f"@{built['digest']}"), *PROMPT)
        assert (found["token_ids"], found["text"], hub.requests) == (expected["token_ids"], expected["text"], [])

    names = {Path(name).name for name in open_artifact(built["digest"]).folder.blobs if is_bundled(name)}
    assert names == {"config.json", INDEX, *SHARDS, "tokenizer.json", "tokenizer_config.json"}
    assert main(["inspect", built["digest"]]) == 0
    assert re.search("weights +bundled; ", capsys.readouterr().out)


def test_a_new_chat_template_is_a_new_digest_and_the_checkpoint_is_copied(tmp_path):
    with toy_in(tmp_path) as toy:
        (tmp_path / "plugins/bundling_pass.py").write_text(BUNDLING_PASS)
        toy.write_pipeline(pack={"_target_": "bundling_pass.Bundling"})
        (toy.checkpoint / "tokenizer.json").write_bytes(b" " * (2 << 20))
        first = toy.build("bundle_weights=true")
        assert toy.build("bundle_weights=true").cached
        assert not (toy.checkpoint / "tokenizer.json").samefile(first.path / "weights/tokenizer.json")
        write_json(toy.checkpoint / "tokenizer_config.json", {"chat_template": "changed"})
        assert toy.build("bundle_weights=true").digest != first.digest


def test_a_file_slipped_in_beside_the_weights_is_refused_but_not_deleted(adamk, mock, bundle):
    adamk("pull", mock.hold(bundle), "--out", "out")
    (stray := Path("out/weights/chat_template.jinja")).write_text("slipped in")
    assert "chat_template.jinja is not listed" in adamk("inspect", "out", exits=4)
    assert "chat_template.jinja" in adamk("pull", mock.reference(), "--out", "out", exits=2)
    assert stray.exists()


def test_there_must_be_weights_to_bundle(adamk, checkpoint):
    for file in checkpoint.glob("model*"):
        file.unlink()
    assert "holds no weights" in adamk("deploy", f"model.source={checkpoint}", *SETTINGS, exits=2)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", "{", "Cannot load the tokenizer"),
        ("generation_config.json", '{"do_sample": "no"}', "do_sample must be true or false"),
    ],
)
def test_a_bundle_that_cannot_serve_says_so_at_every_build(tmp_path, capsys, name, content, cause):
    with toy_in(tmp_path) as toy:
        (toy.folder / "plugins" / "bundling_pass.py").write_text(BUNDLING_PASS)
        write_tokenizer(toy.checkpoint)
        (toy.checkpoint / name).unlink() if content is None else (toy.checkpoint / name).write_text(content)
        for built in (True, False):
            words = "bundle_weights=true", "pipeline.passes.1._target_=bundling_pass.Bundling"
            assert main(["deploy", "-f", str(toy.file), *words]) == 0
            out, err = capsys.readouterr()
            assert "adamk serve" not in out and ("--token-ids" in out) == built
            printed = " ".join(err.split())
            assert "This artifact cannot serve" in printed and cause in printed and "and tokenizer" not in printed
