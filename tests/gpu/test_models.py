"""Whole models on the card, from `adamk.build` to logits, against transformers. `-rP` shows the distances."""

import gc
import json
import os
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import adamk
from adamk.artifact.store import open_artifact
from adamk.cli.main import main
from adamk.graph.cost import weight_bytes
from adamk.measure.local import spec_of
from adamk.measure.reference import distance
from adamk.runtime.device.host import describe, select_device
from adamk.runtime.weights.given import random_weights
from adamk.verify.logits import MAX_RATIO, check_logits, check_tokens, teacher_forced
from adamk.verify.upstream import Dequantised, Upstream
from adamk.verify.variants import check_variants
from tests.gpu.host_memory import peak_growth_bytes
from tests.gpu.model_builds import CHAINED, EXPERTS, FULL_SIZE, LONG, PACKED, TINY, VALUES, build_all, unpack

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


@pytest.fixture(scope="module")
def card():
    return spec_of(describe(select_device(DEVICE)))


@pytest.fixture(scope="module")
def builds(request, tmp_path_factory, card):
    selected = [item for item in request.session.items if item.path == request.path]
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    gpu = [f"gpu.{name}={value}" for name, value in asdict(card).items()]
    return build_all({item.callspec.params["built"] for item in selected}, gpu, shared / "models")


@pytest.fixture
def built(request, builds):
    yield unpack(builds[request.param])
    gc.collect()
    torch.cuda.empty_cache()


def using(*names):
    return pytest.mark.parametrize("built", names, indirect=True)


def command(capsys, name, built, *arguments):
    """The exit code and the JSON object."""
    weights = ["--weights", built.weights] if built.weights else []
    code = main([name, built.path, *weights, *arguments, "--device", DEVICE, "--json"])
    return code, json.loads(capsys.readouterr().out)


def cache_distances(engine):
    """Of the keys and of the values that the decode steps wrote: ours, then transformers' own, from float32."""
    prompt, forced = check_tokens(engine)
    decoded = slice(len(prompt), len(prompt) + len(forced))
    model = Upstream.of(engine)
    _, following = teacher_forced(engine, prompt, forced)
    rounded, exact = (model.forward(prompt + forced, 1, float32, following) for float32 in (False, True))
    distances = {}
    for kind in ("keys", "values"):
        # A lone sequence takes the first pages, in order.
        ours = [pages.transpose(0, 1).flatten(1, 2) for pages in getattr(engine.runner.cache, kind)]
        truth, *results = (
            # Some versions of transformers cache a copy of a KV head for each of its query heads.
            torch.cat([it[:: len(it) // len(own), decoded].flatten() for it, own in zip(layers, ours, strict=True)])
            for layers in (getattr(exact, kind), ours, getattr(rounded, kind))
        )
        distances[kind] = tuple(distance(result, truth) for result in results)
    return distances


@using(*FULL_SIZE, "real-smollm2", *TINY, *PACKED, *EXPERTS)
def test_logits_and_cache_match_transformers(built, request):
    engine = adamk.load(built.path, built.weights, DEVICE)
    for pages in (*engine.runner.cache.keys, *engine.runner.cache.values):
        pages.fill_(torch.nan)  # shows a slot that is read too early, or never written

    check = check_logits(engine)
    distances = {"logits": (check.distance, check.transformers_distance)}
    # transformers caches the heads that a latent stands for.
    if engine.graph.states and "kv_lora_rank" not in engine.artifact.model_config:
        distances |= cache_distances(engine)
    shown = (f"{kind} {ours:.2e} (transformers {theirs:.2e})" for kind, (ours, theirs) in distances.items())
    print(f"{request.node.callspec.id}: {', '.join(shown)}")

    assert check.steps >= 64
    assert check.repeatable
    assert not check.faults
    for kind, (ours, theirs) in distances.items():
        assert ours <= MAX_RATIO * theirs, kind


@using(*CHAINED)
def test_the_chain_kernel_matches_transformers(built):
    checks = check_variants(adamk.load(built.path, built.weights, DEVICE))
    assert any(case.chained for case, _ in checks)
    assert not [(case, check) for case, check in checks if check.faults]


@using("packed-smollm2-gptq", "packed-smollm2-awq")
def test_repacking_on_the_card_keeps_every_value(built):
    engine = adamk.load(built.path, built.weights, DEVICE)
    loaded = Dequantised(engine.graph, engine.weights)
    assert bool(engine.graph.orders()) == ("gptq" in built.path)
    for name, values in load_file(Path(built.weights).parent / VALUES).items():
        assert torch.equal(loaded[name].cpu(), values.to(torch.float32)), name


@using("packed-smollm2-w8a16")
def test_verify_finds_that_8_bits_cost_little(built, capsys):
    code, result = command(capsys, "verify", built)
    print(result["quantization"])
    assert code == 0, result
    assert 0 < result["quantization"]["kl_divergence"] < 0.01


@using("packed-qwen2.5-1.5b-batch16")
def test_verify_passes_a_full_batch_and_times_its_prefill(built, capsys):
    code, result = command(capsys, "verify", built)
    print(result.get("variants"), result.get("requests"))
    assert code == 0, result
    assert {variant["batch"] for variant in result["variants"]} == {16}
    assert result["requests"]["first_token"]["median_ms"] > 0


@using("qwen3-moe-batches")
def test_verify_passes_a_mixtures_batches_and_times_its_prefill(built, capsys):
    code, result = command(capsys, "verify", built)
    assert code == 0, result
    assert {variant["batch"] for variant in result["variants"]} == {2, 8}
    assert result["requests"]["first_token"]["median_ms"] > 0


@using(*LONG)
def test_verify_passes_beyond_the_length_at_which_positions_are_scaled_anew(built, capsys):
    code, result = command(capsys, "verify", built)
    assert code == 0, result
    engine = adamk.load(built.path, built.weights, DEVICE)
    tokens = [(29 * place + 3) % engine.graph.vocabulary for place in range(engine.artifact.max_context)]
    last = range(len(tokens) - 16, len(tokens))
    ours = engine.teacher_force(tokens[: last.start], tokens[last.start :])
    rounded, exact = (Upstream.of(engine).logits_at(tokens, last, float32) for float32 in (False, True))
    assert distance(ours, exact) <= MAX_RATIO * distance(rounded, exact)


@using("llama7b-cp.async")
def test_the_l20s_path_keeps_to_its_budget(built):
    (kernel,) = open_artifact(built.path).kernels
    assert kernel.code_path == "cp.async"
    assert kernel.smem_bytes <= 101376


@using("real-smollm2", "mistral-fp16")
def test_run_picks_the_tokens_that_teacher_forcing_does(built, capsys):
    prompt = [1, 57, 120, 33, 198, 76, 9]
    ids = ",".join(map(str, prompt))
    code, result = command(capsys, "run", built, "--token-ids", ids, "--max-tokens", "70", "--ignore-eos")
    assert code == 0, result
    tokens = result["token_ids"]
    assert (len(tokens), result["finish_reason"]) == (70, "length")

    engine = adamk.load(built.path, built.weights, DEVICE)
    assert engine.teacher_force(prompt, tokens[:-1]).argmax(-1).tolist() == tokens[1:]
    # The first token comes from prefill, whose rounding may settle a near tie the other way.
    (logits,) = engine.teacher_force(prompt[:-1], prompt[-1:])
    assert logits.max() - logits[tokens[0]] <= 0.1 * logits.std()


@using("qwen3-bf16", "qwen3-moe-bf16", "mixtral-bf16")
def test_bench_gives_a_row_that_counts(built, capsys):
    code, result = command(capsys, "bench", built, "--context", "100", "--no-baseline")
    assert code == 0, result
    (row,) = result["rows"]
    assert (row["batch"], row["context"], row["format"]) == (1, 100, "bf16")
    assert 0 < row["limit_ms"] < row["step_ms"]
    assert 0 < row["error"] < 0.04


@using("hopeless-slo")
def test_verify_reports_a_missed_slo(built, capsys):
    code, result = command(capsys, "verify", built)
    assert result["logits"]["passed"], result
    assert result["time"]["percentile_ms"] >= result["time"]["median_ms"] > 0.001
    assert (code, result["verdict"]) == (3, "misses")


@using("for-an-l20")
def test_an_artifact_for_another_card_is_refused_before_any_weights_load(built, card, capsys, tmp_path):
    if card.name == "l20":
        pytest.skip("this card is an L20")
    # Whatever looked at these weights first would end with another exit code.
    absent = type(built)(built.path, str(tmp_path / "absent"))
    for name, *arguments in (("run", "--token-ids", "1,2,3"), ("verify",), ("bench",)):
        code, result = command(capsys, name, absent, *arguments)
        assert code == 4, result
        assert "L20" in result["error"]["message"]
        assert "adamk deploy" in result["error"]["message"]


@using("qwen3-0.6b")
def test_weights_reach_the_card_without_a_copy_in_host_memory(built, tmp_path):
    artifact = open_artifact(built.path)
    (tmp_path / "config.json").write_text(json.dumps(artifact.model_config))
    file = tmp_path / "model.safetensors"
    save_file({name: tensor.cpu() for name, tensor in random_weights(artifact.graph, DEVICE).items()}, file)
    try:
        growth = peak_growth_bytes(built.path, str(tmp_path), DEVICE)
    finally:
        file.unlink()  # pytest keeps the folders of its last runs
    size = weight_bytes(artifact.graph)
    print(f"loading {size / 2**20:.0f} MiB of weights raised host memory by {growth / 2**20:.0f} MiB")
    assert growth < size / 5  # less than the embedding table alone
