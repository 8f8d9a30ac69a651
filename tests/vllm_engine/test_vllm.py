"""The real vLLM on the CPU, with shim.py for what its wheel lacks there. The graph runs in the kernel's place.

vLLM has an environment of its own: `ADAMK_TEST_VLLM=$(.ci/vllm-env) scripts/test tests/vllm_engine`.
"""

import json
import os
import subprocess
from pathlib import Path
from random import Random

import pytest
import torch

from adamk.artifact.store import open_artifact
from adamk.bench.peers import vllm_process
from adamk.checkpoint import open_checkpoint
from adamk.checkpoint.requested import FORMATS
from adamk.cli.host import engines
from adamk.cli.host.engines import serve_command
from adamk.cli.main import main
from adamk.graph.quantised import with_formats
from adamk.spec import ModelSpec
from adamk.verify import engine_check
from tests.bench import samples as bench_samples
from tests.capture.harness import capture_config
from tests.models import FAMILIES, save_tiny, tiny_model
from tests.runtime.samples import write_artifact

PYTHON = os.environ.get("ADAMK_TEST_VLLM")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs ADAMK_TEST_VLLM, a Python from .ci/vllm-env")

ROOT = Path(__file__).parents[2]
SERVED = ("llama3", "mistral", "qwen2-windowed", "qwen3")
SIZES, CONTEXT, PAGE_TOKENS = (1, 2, 4), 96, 32
# Five requests for four places: prompts join decoding rows, and the batch passes through 3, which is not compiled.
PROMPTS = [Random(seed).choices(range(200), k=count) for seed, count in enumerate((29, 1, 60, 7, 33))]
TOKENS = [12, 30, 24, 6, 9]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        settings = {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_HOST_IP": "127.0.0.1",  # Otherwise it looks its address up with a socket to a public one.
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm")),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(ROOT),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield


def config_of(family):
    return FAMILIES[family] | {"head_dim": 32, "tie_word_embeddings": family == "llama3"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By family, an artifact's folder and its checkpoint's."""
    found = {}
    for name, family in {family: family for family in SERVED}.items() | {("packed", "qwen3")}:
        folder = tmp_path_factory.mktemp(name)
        checkpoint = save_tiny(folder / "checkpoint", config_of(family), dtype=torch.float32)
        opened, graph = open_checkpoint(ModelSpec("tiny", str(checkpoint))), capture_config(config_of(family)).graph
        if name == "packed":
            graph = with_formats(graph, {name: FORMATS["w8a16"] for name in graph.tensors() if "o_proj" in name})
        artifact = write_artifact(folder, opened, graph, SIZES, CONTEXT, page_tokens=PAGE_TOKENS)
        found[name] = {"artifact": str(artifact.path), "model": str(checkpoint)}
    return found


@pytest.fixture(scope="module")
def results(environment, models, tmp_path_factory):
    def job(family, options=None, **others):
        options = {"dtype": "float32"} | (options or {})
        return models[family] | {"options": options, "prompts": PROMPTS, "tokens": TOKENS} | others

    jobs = {
        "unasked": job("llama3", asked=False),  # First, since the plugin's classes stay registered.
        **{family: job(family) for family in SERVED},
        "packed": job("packed"),
        "chunked": job("llama3", {"max_num_batched_tokens": 4, "max_num_seqs": 2}),
        "swapped": job("llama3", swap_keys_and_values=True),
        "swapped, unchecked": job("llama3", swap_keys_and_values=True, skip_comparison=True),
        "other blocks": job("llama3", {"block_size": 64}),
        "longer": job("llama3", {"max_model_len": 128}),
        "other model": job("qwen3", artifact=models["llama3"]["artifact"]),
    }
    folder = tmp_path_factory.mktemp("jobs")
    (folder / "jobs").write_text(json.dumps(jobs))
    run("-m", "tests.vllm_engine.driver", folder / "jobs", folder / "results")
    return json.loads((folder / "results").read_text())


def run(*arguments):
    done = subprocess.run([PYTHON, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def assert_as_transformers(result, family):
    model = tiny_model(config_of(family))
    for prompt, count, tokens, logprobs in zip(PROMPTS, TOKENS, result["tokens"], result["logprobs"], strict=True):
        with torch.no_grad():
            chances = model(torch.tensor([prompt + tokens])).logits[0, :-1].log_softmax(-1)
        assert len(tokens) == count and chances[len(prompt) - 1 :].argmax(-1).tolist() == tokens
        expected = chances.gather(1, torch.tensor((prompt + tokens)[1:])[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", SERVED)
def test_both_paths_give_the_tokens_of_transformers(results, family):
    result, report = results[family], results[family]["report"]
    assert_as_transformers(result, family)
    assert (report["declined"], report["batch_sizes"], result["copied"]) == (None, list(SIZES), [])
    assert report["kernel_steps"] >= 15 and report["engine_steps"] >= 3
    assert result["model_class"] == {"mistral": "Mistral", "qwen3": "Qwen3"}.get(family, "Transformers") + "ForCausalLM"


def test_a_prompt_in_chunks_keeps_its_log_probabilities(results):
    """A chunk of one token is a decode step, and its logits are asked for twice."""
    assert_as_transformers(results["chunked"], "llama3")
    assert results["chunked"]["report"]["kernel_steps"] > 0


def test_only_packed_matrices_are_copied(results):
    result = results["packed"]
    assert result["copied"] == [f"model.layers.{layer}.self_attn.o_proj.weight" for layer in range(2)]
    assert result["report"]["declined"] is None and result["report"]["kernel_steps"] >= 15
    # Its second token is the first that the packed copy gives.
    ours, theirs = (torch.tensor(each["logprobs"][0][: len(PROMPTS[0]) + 1]) for each in (result, results["qwen3"]))
    assert torch.equal(ours[:-1], theirs[:-1]) and 0 < abs(ours[-1] - theirs[-1]) < 0.05


def test_the_plugin_does_nothing_until_asked(results):
    assert_as_transformers(results["unasked"], "llama3")
    assert results["unasked"]["report"] is None


def test_a_wrong_layout_fails_this_test(results):
    assert results["swapped, unchecked"]["report"]["kernel_steps"] > 0
    with pytest.raises(AssertionError):
        assert_as_transformers(results["swapped, unchecked"], "llama3")


@pytest.mark.parametrize(
    ("name", "family", "reason"),
    [
        ("swapped", "llama3", "does not match the engine's own: the logits differ"),
        ("other blocks", "llama3", "KV blocks hold 64 tokens, and the kernel's 32"),
        ("longer", "llama3", "sequences of 128 tokens, and the artifact 96"),
        ("other model", "qwen3", "'model_type' is \"qwen3\""),
    ],
)
def test_what_is_declined_is_served_by_the_engine(results, name, family, reason):
    assert reason in results[name]["report"]["declined"] and results[name]["report"]["kernel_steps"] == 0
    assert_as_transformers(results[name], family)


def test_vllm_takes_the_printed_command_and_the_model_state(environment, models):
    words = serve_command("vllm", open_artifact(models["qwen3"]["artifact"])).words
    parsed = json.loads(run("-m", "tests.vllm_engine.interfaces", *words[2:]).splitlines()[-1])
    assert parsed == {"context": CONTEXT, "block_size": PAGE_TOKENS, "backend": "FLASH_ATTN", "graphs": list(SIZES)}


def test_verify_compares_and_times_both_paths(environment, models, monkeypatch, capsys):
    monkeypatch.setattr(engine_check, "COMMAND", (PYTHON, "-m", "tests.vllm_engine.shim", engine_check.COMMAND[-1]))
    monkeypatch.setattr(engines, "find_spec", lambda name: True)
    code = main(["verify", models["llama3"]["artifact"], "--engine", "vllm", "--device", "cpu", "--json"])
    output = capsys.readouterr()
    assert code == 0, output.err
    result = json.loads(output.out)
    assert [path["batch"] for path in result["paths"]] == [time["batch"] for time in result["times"]] == list(SIZES)
    assert all(
        path["steps"] > 8 and path["longest"] >= CONTEXT - 2 and path["logits"] < 0.04 for path in result["paths"]
    )
    assert result["share"]["kernel_steps"] > result["share"]["engine_steps"] > 0


def test_bench_times_stock_vllm_beside_each_row(environment, tmp_path, monkeypatch, capsys):
    """The context is the model's longest, so half of the timed steps lie beyond it."""
    config = config_of("qwen3") | {"max_position_embeddings": 16}
    artifact = bench_samples.write_artifact(tmp_path, capture_config(config).graph, config, max_context=16, drafted=3)
    monkeypatch.setattr(vllm_process, "COMMAND", (PYTHON, "-m", "tests.vllm_engine.shim", vllm_process.COMMAND[-1]))
    monkeypatch.setattr(engines, "find_spec", lambda name: True)
    monkeypatch.setenv("ADAMK_ARTIFACT", str(tmp_path / "missing"))  # The plugin would stop the engine.
    monkeypatch.setenv("ADAMK_STRICT", "1")
    options = "--weights", "random", "--no-baseline", "--device", "cpu", "--json"
    code = main(["bench", str(artifact), "--peer", "vllm", *options])
    output = capsys.readouterr()
    assert code == 0, output.err
    rows = json.loads(output.out)["rows"]
    assert [(row["batch"], row["rows"], row["context"]) for row in rows] == [(1, 1, 16), (1, 4, 16)]
    assert all(0.1 < row["peers"]["vllm"] < 1000 for row in rows)
    assert "vLLM 0.35" in output.err
