"""Catalogues that a deployment file names, through the real passes."""

import json
import shutil

import pytest
import yaml

from adamk.artifact.store import open_artifact
from adamk.cli.main import main
from adamk.compiler import deploy as deploying
from adamk.config import load_deployment
from adamk.errors import CheckError, InputError
from tests.checkpoint.samples import write_tokenizer
from tests.compiler.test_speculation import CONFIG, TARGET
from tests.http.test_catalogues import offered, serving_process, write_catalogue
from tests.models import save_tiny

LAYER = "catalogues/ads.safetensors"


def deploy(folder, *words):
    assert main(["deploy", "-f", str(folder / "app.yaml"), "--out", str(folder / "out"), *words]) == 0
    digest = yaml.safe_load((folder / "app.lock").read_text())["digest"]
    return open_artifact(next((folder / "out").glob(f"*-{digest[7:19]}")))


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """The folder, and for each of two catalogues what a server should offer and the artifact."""
    folder = tmp_path_factory.mktemp("catalogues")
    save_tiny(folder / "model", CONFIG)
    write_tokenizer(folder / "model", "bytes")
    deployment = {"model": {"source": "./model"}, **TARGET, "catalogues": {"ads": "ads.csv"}}
    (folder / "app.yaml").write_text(yaml.safe_dump(deployment))
    return folder, *((write_catalogue(folder / "ads.csv", *row), deploy(folder)) for row in (("a", "1"), ("b", "2")))


def test_a_new_catalogue_moves_nothing_else(days, capsys):
    folder, (monday, old), (tuesday, new) = days
    changed = {path for path, blob in new.folder.blobs.items() if old.folder.blobs[path] != blob}
    assert changed == {LAYER, "adamk.json", "modelpack.json"}
    assert str(folder) not in new.read("adamk.json").decode() + (folder / "app.lock").read_text()
    capsys.readouterr()
    main(["diff", str(old.path), str(folder / "app.yaml"), "--format", "json"])
    diff = json.loads(capsys.readouterr().out)
    assert diff["config"] == [{"key": "catalogues.ads", "old": f"csv@{monday[2]}", "new": f"csv@{tuesday[2]}"}]
    assert (diff["rebuild"]["kernels"], diff["rebuild"]["weights"]) == ([], False)


def test_the_plan_counts_it_and_an_unused_beam_leaves_no_trace(days, capsys):
    folder, _, (_, artifact) = days
    assert b"beam" not in artifact.read("plan.json") and b'"beam"' not in artifact.read("adamk.json")
    capsys.readouterr()
    assert main(["plan", "-f", str(folder / "app.yaml"), "--json", "slo.tpot_ms=1000"]) == 0
    memory = json.loads(capsys.readouterr().out)["memory"]
    assert memory["catalogue_bytes"] == artifact.plan.memory.catalogue_bytes == 2**20
    assert memory["needed_bytes"] == sum(
        memory[f"{part}_bytes"] for part in ("weight", "cache", "working", "catalogue")
    )


def test_the_lock_and_the_digest_cover_it(days, tmp_path, capsys):
    folder, (_, old), (_, new) = days
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert deploy(copy, "--locked").digest == new.digest
    write_catalogue(copy / "ads.csv", "c", "3")
    assert main(["deploy", "-f", str(copy / "app.yaml"), "--locked"]) == CheckError.exit_code
    assert "catalogues.ads: locked csv@sha256:" in capsys.readouterr().err

    (layer := copy / "out" / new.path.name / LAYER).unlink()
    layer.write_bytes(old.read(LAYER))
    with pytest.raises(CheckError, match="does not match its digest"):
        open_artifact(copy / "out" / new.path.name)


def test_the_lock_records_the_file_that_was_built(days, tmp_path, monkeypatch):
    copy, build = shutil.copytree(days[0], tmp_path / "copy"), deploying.build_deployment

    def overtaken(*arguments, **options):
        result = build(*arguments, **options)
        write_catalogue(copy / "ads.csv", "c", "3")
        return result

    monkeypatch.setattr(deploying, "build_deployment", overtaken)
    built = deploy(copy)
    assert yaml.safe_load((copy / "app.lock").read_text())["config"]["catalogues"] == built.catalogues


def test_a_server_follows_its_artifact_while_the_model_is_the_same(days, tmp_path):
    folder, (monday, old), (tuesday, new) = days
    copy = shutil.copytree(folder, tmp_path / "copy")
    without = deploy(copy, "catalogues.ads=null", "--update")
    write_catalogue(copy / "ads.csv", "c", "3")
    write_tokenizer(copy / "model", "sentencepiece")
    other = deploy(copy)

    def release(artifact):
        (tmp_path / "app.tar").unlink(missing_ok=True)
        assert main(["export", str(artifact.path), "--out", str(tmp_path / "app.tar")]) == 0

    release(old)
    with serving_process(tmp_path / "app.tar", "--weights", folder / "model") as (served, reload):
        assert offered(served) == monday
        release(new)
        assert tuesday[2] in reload() and offered(served) == tuesday
        release(without)
        assert "names other catalogues" in reload()
        release(other)
        assert "another tokenizer" in reload() and offered(served) == tuesday


def test_mistakes_are_named(days, tmp_path, capsys):
    file = days[0] / "app.yaml"
    (tmp_path / "bad.jsonl").write_text("[5]\n[300]")
    for words, cause in (
        (["-f", str(file), f"catalogues.ads={tmp_path}/bad.jsonl"], "line 2: The model cannot write"),
        (["-f", str(file), "catalogues.more=absent.txt"], "Cannot read the choices in"),
        (["+model=qwen3-0.6b", "+gpu=l20", f"catalogues.ads={tmp_path}/bad.jsonl"], "need a tokenizer"),
    ):
        assert main(["deploy", *words, "--out", str(tmp_path / "out")]) == InputError.exit_code
        assert cause in " ".join(capsys.readouterr().err.split())
    with pytest.raises(InputError, match=r"catalogues\.My ads is 'My ads': expected a name"):
        load_deployment(["catalogues={My ads: a.txt}"], file)
    assert load_deployment(["catalogues.ads=null"], file).catalogues == {}
