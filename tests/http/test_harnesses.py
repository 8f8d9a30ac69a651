"""guidellm and lm-eval as their users run them, against SmolLM2. `.ci/clients` installs them and runs this file."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from adamk.capture import capture
from adamk.runtime.weights.sources import find_weights
from tests.checkpoint.samples import read
from tests.http.harness import running
from tests.runtime.samples import write_artifact

FOLDER = os.environ.get("ADAMK_TEST_CLIENTS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="needs the environment that .ci/clients makes")

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a small town near Rome"], "answer": 0},
    {"question": "Ice is cold, and fire is", "choices": ["blue and wet", "hot", "聪"], "answer": 1},
]
EVALUATE = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

folder, models = sys.argv[1], json.loads(sys.argv[2])
tasks, scores = TaskManager(include_path=folder, include_defaults=False), {}
for model, arguments in models.items():
    found = simple_evaluate(model, arguments, ["local"], task_manager=tasks, batch_size=2, device="cpu")
    scores[model] = [answer for sample in found["samples"]["local"] for answer in sample["filtered_resps"]]
with open(f"{folder}/scores.json", "w") as file:
    json.dump(scores, file)
"""


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The server, and the checkpoint's folder."""
    checkpoint = read("HuggingFaceTB/SmolLM2-135M-Instruct")
    graph = capture(checkpoint.config, checkpoint.dtype)
    artifact = write_artifact(tmp_path_factory.mktemp("smollm2"), checkpoint, graph, max_context=64)
    with running(artifact, "--served-model-name", "smollm2") as served:
        yield served, find_weights(artifact, None).folder.path


def run(folder, program, *words):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "NO_PROXY": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    command = [Path(FOLDER, "bin", program), *words]
    done = subprocess.run(command, cwd=folder, env=os.environ | offline, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_guidellm_streams_all_its_requests(smollm2, tmp_path):
    served, checkpoint = smollm2
    options = {
        "backend": f"openai_http,target={served.url}",
        "profile": "synchronous",
        "constraint": "max_requests,count=2",
        "tokenizer": f"huggingface_auto,model={checkpoint}",
        "data": "synthetic_text,prompt_tokens=8,output_tokens=3",
        "output": "json,path=report.json",
    }
    run(tmp_path, "guidellm", "run", "--disable-console", *(f"--{name}=kind={it}" for name, it in options.items()))
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and [it["output_tokens"] for it in requests["successful"]] == [3, 3]
    assert all(it["time_to_first_token_ms"] > 0 and it["output"] for it in requests["successful"])


def test_lm_eval_gets_the_log_likelihoods_of_its_own_transformers_back_end(smollm2, tmp_path):
    served, checkpoint = smollm2
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    models = {
        "hf": f"pretrained={checkpoint},softmax_dtype=float32",
        "local-completions": f"model=smollm2,base_url={served.url}/v1/completions,tokenizer={checkpoint}",
    }
    run(tmp_path, "python", "-c", EVALUATE, str(tmp_path), json.dumps(models))
    theirs, ours = json.loads((tmp_path / "scores.json").read_text()).values()
    assert len(theirs) == 5 and [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    # Both sides work in bf16, whose rounding depends on the shape of a batch.
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=0.05)
