"""`adamk tune` on the card, through to a verified build."""

import json
import shlex

import pytest
import torch

from adamk.cli.main import main
from adamk.config.tuning import read_tuning
from tests.models import FAMILIES

pytestmark = pytest.mark.gpu


def command(capsys, *words):
    code = main([*map(str, words), "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_a_tuned_build_verifies(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["qwen3"]))
    slo = "slo={prompt_tokens: 32, output_tokens: 8, ttft_ms: 5s, request_ms: 10s, percentile: 50}"
    overrides = f"model.source={tmp_path}", "batch=[1,4]", "batch.max_context=128", slo
    code, tuned = command(capsys, "tune", *overrides, "--no-calibrate", "--budget", 4)
    assert (code, tuned["discarded"]) == (0, []), tuned
    assert all(each["measured"] == 4 and 0 < each["best_ms"] <= each["pick_ms"] for each in tuned["variants"])

    code, built = command(capsys, *shlex.split(tuned["command"])[1:])
    assert code == 0, built
    variants = read_tuning(tmp_path / tuned["path"]).variants
    assert [each["choices"] for each in built["plan"]["variants"]] == [each.choices for each in variants]

    code, verified = command(capsys, "verify", built["path"], "--weights", "random")
    assert (code, verified.get("verdict")) == (0, "meets"), verified
    assert [(each["batch"], each["context"]) for each in verified["variants"]] == [
        (v.batch, v.context) for v in variants
    ]
    assert [goal["key"] for goal in verified["goals"]] == ["ttft_ms", "request_ms"]


def test_another_card_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    other = "h100" if torch.cuda.get_device_capability() == (8, 9) else "l20"
    code, result = command(capsys, "tune", "+model=smollm2", f"+gpu={other}")
    assert code == 4
    assert "Tune on the target card" in result["error"]["message"]
    assert not list(tmp_path.iterdir())
