from dataclasses import replace
from pathlib import Path

import pytest

from adamk.config import gpu_presets, load_deployment
from adamk.errors import InputError
from adamk.spec import BatchSpec, ModelSpec, SloSpec

RANKER = """\
# Für die Suche
name: ranker
version: 1.10
model: llama7b
gpu: l20
batch: {sizes: [1, 2, 4], max_context: 2048}
slo: {tpot_ms: 25, ttft_ms: 200, request_ms: null, prompt_tokens: 512, output_tokens: 64, percentile: 99}
"""
LEAST = "model: llama7b\ngpu: l20\n"


def test_a_deployment_file(write):
    deployment = load_deployment(file=write("ranker.yaml", RANKER))
    assert (deployment.name, deployment.version, deployment.model.name) == ("ranker", "1.10", "llama7b")
    assert deployment.gpu == gpu_presets()["l20"]
    assert deployment.batch == BatchSpec((1, 2, 4), 2048)
    assert deployment.slo == SloSpec(tpot_ms=25, ttft_ms=200)


@pytest.mark.parametrize(
    "saved",
    [
        RANKER.encode("utf-8-sig"),
        RANKER.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{RANKER}".encode("utf-16-be"),
        RANKER.replace("\n", "\r\n").encode(),
        f"---\n{RANKER}---\n".encode(),
        RANKER.replace("llama7b", "Llama7B").replace("l20", "L20").encode(),
        RANKER.replace("25", "25ms").replace("200,", "0.2s,").encode(),
        RANKER.replace("1.10", '"1.10"').replace("[1, 2, 4]", "[4, '2', 1]").encode(),
        RANKER.replace("tpot_ms: 25, ", "").encode() + b"slo.tpot_ms: 25",
        RANKER.replace("tpot_ms: 25,", "<<: {tpot_ms: 25, ttft_ms: 1},").encode(),
        f"defaults: [config, _self_]\n{RANKER}".encode(),
    ],
    ids=["bom", "utf16", "utf16be", "crlf", "markers", "case", "units", "quotes", "dotted", "merge-key", "config"],
)
def test_how_a_file_was_saved_does_not_matter(write, saved):
    path = write("ranker.yaml", RANKER)
    clean = load_deployment(file=path)
    path.write_bytes(saved)
    assert repr(load_deployment(file=path)) == repr(clean)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_package_header_is_read_however_the_file_was_saved(write, encoding):
    write("limits.yaml", "").write_bytes("# @package slo\r\ntpot_ms: 7\r\n".encode(encoding))
    assert load_deployment(file=write("d.yaml", LEAST + "defaults: [limits]")).slo == SloSpec(tpot_ms=7)


@pytest.mark.parametrize("text", ["1.10", "0123456", "695e051", "1e-5", "off", "no", "0x1f", "2026-01-02", "12:30"])
def test_the_schema_decides_the_type(write, text):
    path = write("d.yaml", f"version: {text}\nmodel:\n  source: org/x\n  revision: {text}\ngpu: 4090")
    deployment = load_deployment(file=path)
    assert (deployment.version, deployment.model.revision, deployment.gpu.name) == (text, text, "rtx4090")


def test_numbers_are_decimal(write):
    deployment = load_deployment(file=write("d.yaml", LEAST + "slo: {tpot_ms: 1e1, prompt_tokens: 0100}"))
    assert (deployment.slo.tpot_ms, deployment.slo.prompt_tokens) == (10, 100)


def test_overrides_win_over_the_file(write):
    deployment = load_deployment(["+gpu=h100", "+batch=8", "slo.ttft_ms=null"], write("ranker.yaml", RANKER))
    assert deployment.gpu == gpu_presets()["h100"]
    assert (deployment.batch, deployment.slo) == (BatchSpec((8,), 2048), SloSpec(tpot_ms=25))


@pytest.mark.parametrize("override", ["slo=none", "slo=null", "~slo"])
def test_an_slo_can_be_switched_off(write, override):
    assert load_deployment([override], write("ranker.yaml", RANKER)).slo == SloSpec()


def test_paths_are_relative_to_the_file_that_holds_them(write):
    write("common/ckpt/config.json", "{}")
    write("common/cards/small.yaml", "defaults: [l20]\nsms: 46")
    base = write("common/base.yaml", "model: {source: ckpt}\ngpu: cards/small.yaml")
    write("envs/prod.yaml", "defaults: [../common/base]")
    deployment = load_deployment(file=Path("../repo/envs/prod.yaml"))
    assert deployment.model == ModelSpec("ckpt", str(base.resolve().parent / "ckpt"))
    assert deployment.gpu == replace(gpu_presets()["l20"], name="small", sms=46)


def test_a_file_never_picks_up_a_folder_from_the_working_directory(write):
    Path("ckpt").mkdir()
    path = write("d.yaml", "model: {source: ckpt}\ngpu: l20")
    assert load_deployment(file=path).model.source == str(path.parent / "ckpt")
    assert load_deployment(["model.source=ckpt"], path).model.source == str(Path.cwd() / "ckpt")


@pytest.mark.parametrize(
    ("text", "line", "says"),
    [
        ("version: 1\nversion: 2", 4, "version is set twice: here and at .*d.yaml:3"),
        ("slo:\n  tpot_ms: 1\n  tpot_ms: 2", 5, "tpot_ms is set twice"),
        ("slo: {tpot_ms: 1}\nslo.tpot_ms: 2", 4, "slo.tpot_ms is set twice"),
        ("slo:\n  ttft_ms: 1\n  tpot_sm: 5", 5, r"Did you mean slo.tpot_ms\?"),
        ("slo:\ntpot_ms: 5", 4, r"Did you mean slo.tpot_ms\?"),
        ("batch:\n  sizes:\n    - 1\n    - 128", 6, "batch.sizes.1 is '128': expected at most 64"),
        ("slo:\n\ttpot_ms: 5", 4, "not tabs"),
        ("name:\xa0ranker\nversion: 1", 4, "Line 3 has a no-break space"),
        ("name: a\x00b", 3, r"U\+0000"),
        ("name: !!python/object/apply:os.getcwd []", 3, "tag"),
        ("name: {{ name }}", 3, "Quote"),
        ("---\nname: other", 4, "second YAML document"),
        ("version: ${oc.env:USER}", 3, "environment"),
        ("pipeline:\n  - _target_: a.B\n    fast: off", 5, "true or false"),
        ("pipeline:\n  - _target_: a.B\n    seed: 010", 5, "leading zeros"),
        ("pipeline:\n  - _target_: Capture", 4, "import path"),
    ],
)
def test_an_error_names_file_line_and_cause(write, text, line, says):
    with pytest.raises(InputError, match=f"^.*d.yaml:{line}: .*{says}"):
        load_deployment(file=write("d.yaml", LEAST + text))


def test_all_bad_values_are_listed_at_once(write):
    with pytest.raises(InputError, match=r"d.yaml:3: batch.max_context.*\n.*d.yaml:4: slo.tpot_ms"):
        load_deployment(file=write("d.yaml", LEAST + "batch: {max_context: 4k}\nslo: {tpot_ms: -1}"))


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"", "No model is chosen in .*d.yaml"),
        (b"- llama7b", "d.yaml:1: expected lines of `key: value`"),
        (b"gpu: l20\nname: caf\xe9\n", "d.yaml:2: .*UTF-8"),
        (RANKER.encode("utf-16-be"), "d.yaml:1: .*byte order mark. Save the file as UTF-8"),
        (LEAST.encode("utf-16-le"), "d.yaml:1: .*save the file as UTF-8"),
        (LEAST.encode("utf-32"), "d.yaml:1: .*save the file as UTF-8"),
        ("# 模型模型模型\n\nname: a\x1b".encode(), r"d.yaml:3: .*U\+001B"),
        (b"name: &a [*a]", "alias contains itself"),
        (b"#" * (2 << 20), "too large"),
    ],
    ids=["empty", "list", "latin-1", "utf16be-no-bom", "utf16le-no-bom", "utf32", "escape", "alias", "large"],
)
def test_a_file_that_is_no_deployment(write, data, says):
    path = write("d.yaml", "")
    path.write_bytes(data)
    with pytest.raises(InputError, match=says):
        load_deployment(file=path)


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_a_file_that_cannot_be_read_is_never_skipped(name):
    with pytest.raises(InputError, match=f"Cannot read {name}"):
        load_deployment(["model=llama7b", "gpu=l20"], Path(name))
