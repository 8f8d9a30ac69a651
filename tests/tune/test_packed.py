"""A quantised model from `adamk tune` through its build to `adamk trace`, on the emulator."""

import json
import shlex
from contextlib import nullcontext

from adamk.artifact.store import open_artifact
from adamk.cli.build import tune
from adamk.cli.main import main
from adamk.config import load_gpu
from adamk.tune import lab
from adamk.tune.gpu import LocalCard
from adamk.view.schedules import read_schedules
from tests.bench.samples import CONFIG
from tests.emulator import EmulatedKernel
from tests.tune.synthetic import H100, Inline
from tests.tune.test_gpu_card import CPU, compile_emulated
from tests.view.checks import assert_causal, assert_whole
from tests.view.emulated import emulate

DEPLOYMENT = """\
model: {source: ./tiny, dtype: bf16, quantization: w4a16, head_quantization: w8a16}
batch: {max_context: 32}
search: {record: tuned.yaml, pin: {page_bytes: 8192, loader_warps: 1, attention_splits: 1}}
"""


def test_a_packed_model_is_tuned_built_and_traced(tmp_path, monkeypatch, capsys):
    def run(*words):
        code, result = main([*words, "--json"]), json.loads(capsys.readouterr().out)
        assert code == 0, result
        return result

    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(CONFIG | {"tie_word_embeddings": True}))
    (tmp_path / "tiny.yaml").write_text(DEPLOYMENT)
    monkeypatch.chdir(tmp_path)
    card = LocalCard(CPU, compile_emulated, EmulatedKernel)
    monkeypatch.setattr(tune, "_open_card", lambda _, overrides, file: (load_gpu(overrides, file, H100), card))
    monkeypatch.setattr(lab, "workers", lambda: nullcontext(Inline()))

    words = "-f", "tiny.yaml", "+gpu=h100", "gpu.sms=3"
    tuned = run("tune", *words, "--no-calibrate", "--budget", "2", "--out", "tuned.yaml")
    assert (tuned["discarded"], [variant["measured"] for variant in tuned["variants"]]) == ([], [2])

    artifact = open_artifact(run(*shlex.split(tuned["command"])[1:], "+pipeline=traced")["path"])
    assert {form.label for form in artifact.graph.formats().values()} == {"w4a16", "w8a16"}
    emulate(monkeypatch, artifact)
    run("trace", str(artifact.path), "--out", "trace.json")
    (schedule,) = read_schedules(artifact).values()
    assert_causal(assert_whole(json.loads((tmp_path / "trace.json").read_bytes()), schedule), schedule)
    run("inspect", str(artifact.path), "--html", "page.html", "--trace", "trace.json")
