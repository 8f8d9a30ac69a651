import json
import os
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from adamk.gitops.diff import Diff, Side
from adamk.gitops.summary import markdown
from tests.artifact.samples import sample_bundle, sample_plan, write_sample
from tests.checkpoint.mock_hub import HUB_ID, serving
from tests.config.test_properties import examples

DIFF = ("diff", "toy.yaml", "toy.yaml")


@pytest.mark.parametrize(
    ("override", "keys", "kernels"),
    [
        ("slo.tpot_ms=25ms", ["slo.tpot_ms"], []),
        ("version=1.10", ["version"], []),
        ("batch.sizes=[1,8]", ["batch.sizes"], [8]),
        ("batch.max_context=128", ["batch.max_context"], [1]),
        ("model.dtype=bf16", ["model.dtype"], [1]),
        ("search.pin.pages=4", ["search.pin.pages"], [1]),
        ("gpu.memory_bytes=40GiB", ["gpu.memory_bytes"], []),
        ("gpu.smem_bytes=90KiB", ["gpu.smem_bytes"], [1]),
    ],
)
def test_what_a_change_rebuilds(toy, adamk, override, keys, kernels):
    diff = adamk(*DIFF, override, "--json")
    assert [change["key"] for change in diff["config"]] == keys
    assert diff["rebuild"] == {"artifact": True, "kernels": kernels, "weights": False, "certain": False}
    assert "pack" not in toy.passes_run() and not toy.out.exists() and not (toy.folder / "toy.lock").exists()


def test_other_spellings_are_no_change(toy, adamk):
    (toy.folder / "other.yaml").write_bytes("defaults: [toy]\r\ngpu: L20\r\nbatch.max_context: 256".encode("utf-16"))
    assert adamk("diff", "toy.yaml", "other.yaml", "--json")["changed"] is False
    assert "Nothing: both are the same artifact." in adamk("diff", "toy.yaml", "other.yaml").out


def test_a_bad_verdict_is_a_result_and_no_error(toy, adamk):
    shutil.copy(toy.file, "old.yaml")
    toy.write_pipeline(judge={"verdict": "impossible", "needed_gib": 100})
    diff = adamk("diff", "old.yaml", "toy.yaml", "--json")
    assert diff["verdict"] == {"old": "no-slo", "new": "impossible"}
    assert diff["memory"]["needed_bytes"] == {"old": 1 << 30, "new": 100 << 30}
    assert json.loads(adamk("diff", "old.yaml", "toy.yaml", "--format", "json").out) == diff
    for form in ("text", "markdown"):
        text = adamk("diff", "old.yaml", "toy.yaml", "--format", form).out
        for expected in (
            "impossible (was no-slo)",
            "Try a larger card.",
            "+9900.0%",
            "No change in predicted latency.",
        ):
            assert expected in text
        assert "toy_passes.Pack" not in text


def test_new_weights_on_the_hub_are_seen_without_a_download(toy, adamk):
    with serving(toy.folder / "downloads") as hub:
        old = hub.publish(shutil.copytree(toy.checkpoint, toy.folder / "first"))
        toy.file.write_text(toy.file.read_text().replace("./tiny", HUB_ID))
        adamk("deploy", "-f", "toy.yaml")
        toy.write_weights(1)
        new = hub.publish(toy.checkpoint)
        assert adamk(*DIFF, "--json")["rebuild"] == {
            "artifact": False,
            "kernels": [],
            "weights": False,
            "certain": True,
        }
        diff = adamk(*DIFF, "model.revision=main", "--json")
    assert diff["config"][0] == {"key": "model.revision", "old": old, "new": new}
    assert (diff["rebuild"]["weights"], diff["rebuild"]["kernels"]) == (True, [])
    assert "model.safetensors" not in hub.downloads


def test_artifacts_are_judged_by_their_digests(tmp_path, adamk):
    plan = sample_plan()
    slower = replace(plan, variants=(replace(plan.variants[0], predicted_ms=3.0),))
    old, renamed, recompiled = (
        write_sample(tmp_path, bundle)
        for bundle in (sample_bundle(), sample_bundle("other"), sample_bundle(plan=slower, cubin=b"new code"))
    )
    assert adamk("diff", old, renamed, "--json")["rebuild"]["kernels"] == []
    diff = adamk("diff", old, recompiled, "--json")
    assert (diff["config"], diff["changed"], diff["rebuild"]["kernels"]) == ([], True, [1])
    assert diff["variants"] == [{"batch": 1, "context": 64, "old_ms": 1.5, "new_ms": 3.0}]
    assert re.search(r"context up to 64 +1.50 ms +3.00 ms +\+100.0%", adamk("diff", old, recompiled).out)


def test_an_edit_is_compared_with_the_lock_and_the_reviewer_hears_that_it_is_stale(toy, adamk):
    digest = adamk("deploy", "-f", "toy.yaml", "--json")["digest"]
    assert "stale" not in adamk(*DIFF, "version=2").out
    toy.write_weights(1)
    diff = adamk("diff", "toy.lock", "toy.yaml", "--json")
    assert (diff["old"]["digest"], diff["new"]["digest"], diff["new"]["stale_lock"]) == (digest, None, True)
    for form in ("text", "markdown"):
        assert "lock is stale" in adamk("diff", "toy.lock", "toy.yaml", "--format", form).out


def test_a_deployment_file_may_have_any_name_or_be_a_pipe(toy, adamk):
    adamk("config", "-f", "toy.yaml", "--out", "toy.yaml.orig")
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        pipe.write(adamk("config", "-f", "toy.yaml", "version=2").out)
        pipe.close()
        diff = adamk("diff", "toy.yaml.orig", f"/dev/fd/{reading}", "--json")
    assert diff["config"] == [{"key": "version", "old": "0", "new": "2"}]


def test_an_exported_file_is_an_artifact(toy, adamk):
    adamk("export", toy.build().path, "--out", "exported")
    assert adamk("diff", "exported", "toy.lock", "--json")["changed"] is False


def test_mistakes(toy, adamk):
    built = adamk("deploy", "-f", "toy.yaml", "--json")["path"]
    assert "Overrides apply to a deployment file" in adamk("diff", "toy.yaml", built, "gpu=l4", code=2).err
    assert "no lock file absent.lock" in adamk("diff", "absent.lock", "toy.yaml", code=2).err
    assert "Give its folder" in adamk("diff", f"{built}/adamk.json", "toy.yaml", code=2).err
    shutil.rmtree(toy.folder / "cache")
    assert "HOST/REPOSITORY@sha256:" in adamk("diff", "toy.lock", "toy.yaml", code=2).err
    assert "Cannot read absent.yaml" in adamk("diff", "absent.yaml", "toy.yaml", code=2).err


MARKUP = ["`", "```", "|", "\\", "<img src=x>", "[a](b)", "@team", "**", "_", " ", "&amp;", "</code>", "~~", "模"]


@examples(150)
@given(text=st.lists(st.sampled_from(MARKUP), min_size=1, max_size=5).map("".join))
def test_the_operators_text_is_not_markup(inputs, text):
    renamed = replace(inputs, deployment=replace(inputs.deployment, name=text))
    refused = replace(sample_plan("misses"), reasons=(text,))
    page = markdown(Diff(Side("old", inputs, {}, sample_plan()), Side(text, renamed, {}, refused)))
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(page)
    root = ElementTree.fromstring(f"<page>{rendered}</page>")
    assert [[code.text for code in row.iter("code")] for row in root.iter("tbody")] == [["name", "tiny", text]]
    assert [code.text for code in root.find("h3")] == ["old", text]
    assert all(len(code) == 0 for code in root.iter("code")) and "Try a larger card." in root.find("pre/code").text
