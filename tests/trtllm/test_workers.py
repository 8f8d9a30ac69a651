"""Each way to start TensorRT-LLM, with the stand-in's worker in a process of its own."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from adamk.artifact.engines import read_options
from adamk.artifact.store import open_artifact
from adamk.cli.main import main
from adamk.gitops.servers import SERVERS
from adamk.runtime.plugins.trtllm import install
from adamk.store.places import lock, place
from tests.trtllm.samples import FLOAT32
from tests.trtllm_stand_in import FOLDER, stand_in

ROOT = Path(__file__).parents[2]
OURS = "adamk.runtime.plugins.trtllm.models"
PROMPT = list(range(20, 35))


def decode(trtllm, model, options, session=None):
    """Gives the name of the class that served."""
    llm = trtllm.LLM(model.checkpoint, device="cpu", _mpi_session=session, **options | FLOAT32)
    (result,) = llm.generate([PROMPT], trtllm.SamplingParams(max_tokens=4))
    llm.shutdown()
    assert result.outputs[0].token_ids == model.greedy(PROMPT, 4)
    return llm.model_class


def test_serve_starts_the_first_releases_artifact_through_its_own_shim(tmp_path, empty_cache):
    export, folder, report = tmp_path / "sample.tar", tmp_path / "artifact", tmp_path / "report.json"
    export.write_bytes(gzip.decompress((ROOT / "tests/releases/0.1.0/sample.tar.gz").read_bytes()))
    assert main(["pull", str(export), "--out", str(folder)]) == 0
    artifact = open_artifact(folder)
    options = read_options(artifact) | FLOAT32 | {"env_overrides": {"ADAMK_REPORT": str(report)}}
    (tmp_path / "options.yaml").write_text(yaml.safe_dump(options))
    script = tmp_path / "trtllm-serve"
    script.write_text(
        f"#!{sys.executable}\n"
        "import sys\n"
        "from tensorrt_llm.commands import serve\n"
        "serve.main(device='cpu').shutdown()\n"
        "sys.exit(int(sys.stdin.read()))\n"
    )
    script.chmod(0o755)
    paths = {"PYTHONPATH": f"{FOLDER}:{ROOT}", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = ["serve", folder, "--port=0", f"--engine-arg=--config={tmp_path / 'options.yaml'}"]
    words += SERVERS["trtllm"].arguments
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-m", "adamk", *words], env=os.environ | paths, text=True, **pipes
    ) as engine:
        served = json.loads(engine.stdout.readline())
        assert lock(place("leases", artifact.digest), wait=False) is None
        engine.communicate("7")
    assert (engine.returncode, served["port"], len(served["token_ids"])) == (7, "0", 6)
    assert served["model_class"] == f"{OURS}.llama.LlamaForCausalLM"
    written = json.loads(report.read_text())
    assert written["declined"] is None and written["batch_sizes"] == [2] and written["kernel_steps"] > 5


def test_from_python_the_worker_gets_settings_that_came_after_the_engines_import(built, monkeypatch, tmp_path):
    model = built()
    with stand_in(spawn=True) as trtllm:
        monkeypatch.setenv("ADAMK_REPORT", str(tmp_path / "report"))
        assert decode(trtllm, model, install(model.artifact.path)) == f"{OURS}.llama.LlamaForCausalLM"
    written = json.loads((tmp_path / "report").read_text())
    assert written["declined"] is None and written["batch_sizes"] == [1, 4] and written["kernel_steps"] > 3


def test_a_worker_that_is_already_running_serves_one_model_after_another(built, tmp_path):
    with stand_in(spawn=True) as trtllm:
        from tensorrt_llm._torch.models.modeling_utils import MODEL_CLASS_MAPPING
        from tensorrt_llm.mpi_session import MpiPoolSession

        session, report = MpiPoolSession(), tmp_path / "report"
        try:
            stock = decode(trtllm, built(), read_options(built().artifact), session)
            assert stock == "tensorrt_llm._torch.models.modeling_llama.LlamaForCausalLM"
            with pytest.raises(RuntimeError, match="Set ADAMK_ARTIFACT for the worker"):
                decode(trtllm, built(), install(built().artifact), session)
            for family, name in {"llama3": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}.items():
                model = built(family)
                variables = {"ADAMK_ARTIFACT": str(model.artifact.path), "ADAMK_REPORT": str(report)}
                served = decode(trtllm, model, install(model.artifact) | {"env_overrides": variables}, session)
                assert served == f"{OURS}.{name.lower()}.{name}ForCausalLM"
                written = json.loads(report.read_text())
                assert (written["artifact"], written["batch_sizes"]) == (model.artifact.digest, [1, 4])
            # Earlier builds of 1.3 send the class itself, by pickle (executor/worker.py, a67b04ab).
            install(built("mistral").artifact)
            received = session.submit_sync(repr, MODEL_CLASS_MAPPING["MistralForCausalLM"])
            assert received == f"<class '{OURS}.mistral.MistralForCausalLM'>"
        finally:
            session.shutdown()
