"""The real vLLM on the CPU, with shim.py for what its wheel lacks there. The graph runs in the kernel's place.

vLLM has an environment of its own: `ADAMK_TEST_VLLM=$(.ci/vllm-env) scripts/test tests/vllm_engine`.
"""

import json
import re
from pathlib import Path
from random import Random

import pytest
import torch

from adamk.artifact.engines import FAMILIES, RELATIVES
from adamk.artifact.store import open_artifact
from adamk.bench.peers import vllm_process
from adamk.bench.peers.vllm_model import model_config
from adamk.bench.peers.vllm_run import Job
from adamk.checkpoint.requested import FORMATS
from adamk.cli.host import engines
from adamk.cli.host.engines import serve_command
from adamk.cli.main import main
from adamk.graph.quantised import with_formats
from adamk.spec import ModelSpec, SpeculationSpec
from adamk.verify import engine_process
from tests.bench import samples as bench_samples
from tests.capture.harness import capture_config, run_pass
from tests.models import save_tiny, tiny_model
from tests.plugins.samples import rounded_model
from tests.quantised import write_gptq
from tests.vllm_engine.hybrid_samples import TAKEN
from tests.vllm_engine.samples import (
    CONTEXT,
    NEEDS_VLLM,
    PAGE_TOKENS,
    PYTHON,
    SIZES,
    UNLIKE_LLAMA,
    assert_taken,
    build,
    config_of,
    in_own_type,
    log_probabilities,
    run_jobs,
    save,
)

pytestmark = NEEDS_VLLM

SERVED = ("llama3", "mistral", "qwen2-windowed", "qwen3")
ROUTED = ("qwen3-moe", "glm", "oss", "gemma4-moe", "granite-moe", "qwen2-moe")
"""In these, the comparison follows the experts that vLLM chose."""
# Five requests for four places: prompts join decoding rows, and the batch passes through 3, which is not compiled.
PROMPTS = [Random(seed).choices(range(200), k=count) for seed, count in enumerate((29, 1, 60, 7, 33))]
TOKENS = [12, 30, 24, 6, 9]
WRITTEN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By family, an artifact's folder and its checkpoint's."""
    found = {}
    for name, family in {family: family for family in SERVED}.items() | {("packed", "qwen3")}:
        folder = tmp_path_factory.mktemp(name)
        checkpoint = save_tiny(folder / "checkpoint", config_of(family), dtype=torch.float32)
        graph = capture_config(config_of(family)).graph
        if name == "packed":
            graph = with_formats(graph, {name: FORMATS["w8a16"] for name in graph.tensors() if "o_proj" in name})
        found[name] = build(checkpoint, config_of(family), graph)
    for name, config in UNLIKE_LLAMA.items():
        found[name] = build(save(tmp_path_factory.mktemp(name) / "checkpoint", name), config)
    # Mistral publishes its own format beside transformers'.
    for file in ("params.json", "consolidated.safetensors"):
        Path(found["ministral3"]["model"], file).write_text("{}")
    checkpoint = save(tmp_path_factory.mktemp("suppressed") / "checkpoint", "gemma4")
    (checkpoint / "generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(190))}))
    found["suppressed"] = build(checkpoint, UNLIKE_LLAMA["gemma4"])
    folder, config = (
        tmp_path_factory.mktemp("gptq"),
        config_of("qwen3") | {"hidden_size": 128, "intermediate_size": 128},
    )
    write_gptq(save_tiny(folder / "plain", config), folder / "gptq", ordered=False)
    found["gptq"] = build(folder / "gptq", config, run_pass(ModelSpec("tiny", str(folder / "gptq"))).graph)
    checkpoint, drafts = Path(found["llama3"]["model"]), SpeculationSpec("lookup", tokens=7)
    found["chains"] = build(checkpoint, config_of("llama3"), speculation=drafts)
    found["chain kernel"] = build(checkpoint, config_of("llama3"), chain_rows=16)
    found["wide"] = build(checkpoint, config_of("llama3"), sizes=(64,))
    return found


@pytest.fixture(scope="module")
def results(environment, models, tmp_path_factory):
    def job(family, options=None, **others):
        options = {"dtype": "float32"} | (options or {})
        return models[family] | {"options": options, "prompts": PROMPTS, "tokens": TOKENS} | others

    jobs = {
        "unasked": job("llama3", asked=False),  # First, since the plugin's classes stay registered.
        **{family: job(family, always_follow=family in ROUTED) for family in (*SERVED, *UNLIKE_LLAMA)},
        **{f"{family} in bf16": in_own_type(models[family]) for family in (*SERVED, *UNLIKE_LLAMA)},
        "packed": job("packed"),
        "gptq": in_own_type(models["gptq"]),
        "chunked": job("llama3", {"max_num_batched_tokens": 4, "max_num_seqs": 2}),
        "chains": job("chains", {"max_num_batched_tokens": 20}, compare=True),
        "chain kernel": job("chain kernel", {"max_num_batched_tokens": 16}, packed=True),
        "wide": job("wide", prompts=[[token, 7] for token in range(64)], tokens=[4] * 64),
        "written": job("qwen3", packed=True, negate=WRITTEN, strict=True),
        "written experts": job("mixtral", negate="model.layers.1.block_sparse_moe.gate.weight"),
        "swapped": job("llama3", swap_keys_and_values=True),
        "swapped, unchecked": job("llama3", swap_keys_and_values=True, skip_comparison=True),
        "suppressed": job("suppressed"),
        "other blocks": job("llama3", {"block_size": 64}),
        "longer": job("llama3", {"max_model_len": 128}),
        "other model": job("qwen3", artifact=models["llama3"]["artifact"]),
        "other class": job("qwen3", strict=True, unextended="Qwen3ForCausalLM"),
        "interfaces": {"words": serve_command("vllm", open_artifact(models["qwen3"]["artifact"])).words[2:]},
    }
    folder = tmp_path_factory.mktemp("jobs")
    return run_jobs(folder, jobs)


def assert_as_transformers(result, family, model=None):
    model = model or (
        rounded_model(UNLIKE_LLAMA[family], torch.bfloat16) if family in UNLIKE_LLAMA else tiny_model(config_of(family))
    )
    for prompt, count, tokens, logprobs in zip(PROMPTS, TOKENS, result["tokens"], result["logprobs"], strict=True):
        assert len(tokens) == count
        torch.testing.assert_close(torch.tensor(logprobs), log_probabilities(model, prompt, tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", SERVED)
def test_both_paths_give_the_tokens_of_transformers(results, family):
    result, report = results[family], results[family]["report"]
    assert_as_transformers(result, family)
    assert (report["declined"], report["batch_sizes"], result["copied"]) == (None, list(SIZES), [])
    assert report["kernel_steps"] >= 15 and report["engine_steps"] >= 3
    assert result["model_class"] == {"mistral": "Mistral", "qwen3": "Qwen3"}.get(family, "Transformers") + "ForCausalLM"


@pytest.mark.parametrize("family", UNLIKE_LLAMA)
def test_other_families_copy_nothing_but_what_vllm_rearranges(results, family):
    result, report = results[family], results[family]["report"]
    assert_as_transformers(result, family)
    assert report["declined"] is None and report["kernel_steps"] >= 15
    assert max(step[key] for step in report["comparisons"] for key in ("logits", "keys", "values")) < 1e-4
    rearranged = "query_key_value" if family == "falcon40b" else r"\.(experts|gate|router)\.|layer_scalar"
    assert all(re.search(rearranged, name) for name in result["copied"])


@pytest.mark.parametrize("family", [*SERVED, *UNLIKE_LLAMA])
def test_the_megakernel_would_take_the_engines_tensors(results, family):
    assert_taken(results[f"{family} in bf16"])


def test_each_family_that_the_plugin_takes_runs_here():
    tried = {config["model_type"] for config in (*map(config_of, SERVED), *UNLIKE_LLAMA.values(), *TAKEN.values())}
    assert tried | set(RELATIVES) == set(FAMILIES["vllm"])


def test_a_multimodal_model_still_edits_the_logits(results):
    result = results["suppressed"]
    assert min(map(min, result["tokens"])) >= 190 and result["report"]["kernel_steps"] >= 15


def test_a_prompt_in_chunks_keeps_its_log_probabilities(results):
    """A chunk of one token is a decode step, and its logits are asked for twice."""
    assert_as_transformers(results["chunked"], "llama3")
    assert results["chunked"]["report"]["kernel_steps"] > 0


def test_chunks_of_prompts_run_on_the_kernel_beside_decoding_rows(results):
    """Every step was also compared with the engine's own, keys and values included."""
    assert_as_transformers(results["chains"], "llama3")
    report = results["chains"]["report"]
    assert report["declined"] is None and 32 in report["chain_sizes"]
    assert sum(step["chains"] and step["longest"] > PAGE_TOKENS for step in report["comparisons"]) >= 4


def test_a_default_builds_chain_kernel_takes_every_step_that_fits(results):
    """All but the decode-only batches of 3."""
    assert_as_transformers(results["chain kernel"], "llama3")
    report = results["chain kernel"]["report"]
    assert report["chain_sizes"] == [16] and report["packed_bytes"] > 0
    assert report["kernel_steps"] >= sum(map(len, PROMPTS)) // 16 + 15


def test_a_batch_of_64_runs_on_the_kernel(results):
    result, model = results["wide"], tiny_model(config_of("llama3"))
    for token, tokens in enumerate(result["tokens"]):
        log_probabilities(model, [token, 7], tokens)
    assert result["report"]["batch_sizes"] == [64] and result["report"]["kernel_steps"] >= 3


def test_only_packed_matrices_are_copied(results):
    result = results["packed"]
    assert result["copied"] == [f"model.layers.{layer}.self_attn.o_proj.weight" for layer in range(2)]
    assert result["report"]["declined"] is None and result["report"]["kernel_steps"] >= 15
    # Its second token is the first that the packed copy gives.
    ours, theirs = (torch.tensor(each["logprobs"][0][: len(PROMPTS[0]) + 1]) for each in (result, results["qwen3"]))
    assert torch.equal(ours[:-1], theirs[:-1]) and 0 < abs(ours[-1] - theirs[-1]) < 0.05


def test_a_quantised_checkpoint_loads_in_vllm_and_matches_the_plugins_copy(results):
    assert_taken(results["gptq"])
    assert sum(name.endswith("_proj.weight") for name in results["gptq"]["copied"]) == 2 * 7


def test_a_write_straight_into_a_parameter_takes_effect(results):
    result, model = results["written"], tiny_model(config_of("qwen3"))
    model.get_parameter(WRITTEN).data.neg_()
    assert_as_transformers(result, "qwen3", model)
    assert result["tokens"] != results["qwen3"]["tokens"]
    assert result["before"]["packed_bytes"] > 0 == result["report"]["packed_bytes"]
    assert result["report"]["kernel_steps"] >= result["before"]["kernel_steps"] + 15


def test_a_write_that_the_plugins_own_copy_cannot_follow_stops_the_engine(results):
    assert "gate.weight has changed" in results["written experts"]["stopped"]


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


def test_a_class_that_the_plugin_does_not_extend_stops_a_strict_engine(results):
    assert "does not extend" in results["other class"]["stopped"]


def test_vllm_takes_the_printed_command_and_the_model_state(results):
    """Prompts keep the CUDA graphs that they have without adamk's options."""
    parsed = {"context": CONTEXT, "block_size": PAGE_TOKENS, "backend": "FLASH_ATTN", "graphs": list(SIZES)}
    ours, stock = results["interfaces"]["prefill_graphs"]
    assert results["interfaces"] == parsed | {"prefill_graphs": [stock, stock]} and ours[-1] == 512


def test_verify_compares_and_times_both_paths(environment, models, monkeypatch, capsys):
    command = PYTHON, "-m", "tests.vllm_engine.shim", engine_process.COMMAND[-1]
    monkeypatch.setattr(engine_process, "COMMAND", command)
    monkeypatch.setattr(engines, "find_spec", lambda name: True)
    code = main(
        ["verify", models["llama3"]["artifact"], "--engine", "vllm", "--device", "cpu", "--json", "--seconds=1"]
    )
    output = capsys.readouterr()
    assert code == 0, output.err
    result = json.loads(output.out)
    assert [path["batch"] for path in result["paths"]] == [time["batch"] for time in result["times"]] == list(SIZES)
    assert all(
        path["steps"] > 8 and path["longest"] >= CONTEXT - 2 and path["logits"] < 0.04 for path in result["paths"]
    )
    assert result["share"]["kernel_steps"] > result["share"]["engine_steps"] > 0
    stream, first = result["stream"], result["first_token"]
    assert min(first["engine_ms"], first["plugin_ms"], stream["plugin"]["tpot_ms"], stream["engine"]["tpot_ms"]) > 0
    (load,) = {(stream[side]["requests"], stream[side]["requests_per_s"]) for side in ("plugin", "engine")}
    assert stream["share"]["kernel_steps"] > 0 and 0 < sum(stream["share"].values()) <= load[0] * CONTEXT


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


def test_stock_vllm_gets_a_capacity_under_the_same_slo(environment, tmp_path, monkeypatch, capsys):
    config, slo = config_of("qwen3"), {"request_ms": 1e6, "prompt_tokens": 5, "output_tokens": 2}
    artifact = bench_samples.write_artifact(tmp_path, capture_config(config).graph, config, max_context=16, **slo)
    monkeypatch.setattr(vllm_process, "COMMAND", (PYTHON, "-m", "tests.vllm_engine.shim", vllm_process.COMMAND[-1]))
    monkeypatch.setattr(engines, "find_spec", lambda name: True)
    options = "--requests", "20", "--weights", "random", "--device", "cpu", "--json"
    code = main(["bench", str(artifact), "--capacity", "--peer", "vllm", *options])
    output = capsys.readouterr()
    assert code == 0, output.err
    (line,) = json.loads(output.out)["capacity"]
    assert line["requests_per_s"] > 0 and line["peers"]["vllm"] > 0


@pytest.mark.parametrize(("timed", "sizes"), [("request", [1, 3]), ("search", [12, 130])])
def test_stock_vllm_gives_whole_requests_and_beam_searches_a_time(environment, tmp_path, monkeypatch, timed, sizes):
    """The wider beam gets a list of tokens, and the other free text."""
    config = config_of("qwen3") | {"vocab_size": 512}
    artifact = open_artifact(bench_samples.write_artifact(tmp_path, capture_config(config).graph, config))
    monkeypatch.setattr(vllm_process, "COMMAND", (PYTHON, "-m", "tests.vllm_engine.shim", vllm_process.COMMAND[-1]))
    job = Job(model_config(artifact), False, 9, sizes, timed=timed, lengths=[(size, 6, 2) for size in sizes])
    outcomes = vllm_process.time_vllm(job, torch.device("cpu")).outcomes
    assert [type(outcome) for outcome in outcomes] == [float, float], outcomes
